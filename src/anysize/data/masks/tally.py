"""Moved."""

from anysize.formats.masks.values import JPEG_NOISE

NOISE = JPEG_NOISE  # MOVED
