"""Sizes, windows, frames and tile grids. Sizes are (height, width); points are (x, y)."""

from anysize.geometry.resize import Resize
from anysize.geometry.transform import Transform
from anysize.geometry.window import Size, Window, describe, round_up

__all__ = ["Resize", "Size", "Transform", "Window", "describe", "round_up"]
