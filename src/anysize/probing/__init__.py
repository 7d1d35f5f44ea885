"""Finding which input sizes a user's module accepts, by running it at many sizes, and explaining why a size fails.

`search.find_contract` and `failure.explain_failure` are the entry points. Most runs use fake tensors: PyTorch's meta
tensors, which have a shape and no values, so that a forward pass computes nothing.
"""
