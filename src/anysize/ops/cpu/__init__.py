"""Numba kernels. Only `anysize.ops.tuning` imports them, on first use."""
