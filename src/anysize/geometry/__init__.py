"""Sizes, windows, transforms and tile grids. Sizes are (height, width), and points are (x, y)."""

from anysize.geometry.sizes import Resize, Size, Window, describe, nearest_indices, round_up, scale_size
from anysize.geometry.transform import Transform

__all__ = ["Resize", "Size", "Transform", "Window", "describe", "nearest_indices", "round_up", "scale_size"]
