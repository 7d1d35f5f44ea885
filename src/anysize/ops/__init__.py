"""Performance-critical tensor operations: lazy score fields, and kernels with their PyTorch references."""
