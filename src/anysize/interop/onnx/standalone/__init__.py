"""The source of the script that `export` writes, which predicts with NumPy and ONNX Runtime alone.

anysize never runs these modules in place. `linker.py` copies one method's `Model` into the script, with all the
definitions that it needs, from here and from the rest of anysize. Private constants are imported, so that they have
one value.
"""
