"""Tensor operations that decide speed and memory: lazy score fields, and kernels beside their PyTorch references."""
