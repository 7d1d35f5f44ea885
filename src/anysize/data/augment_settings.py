"""Moved."""

from anysize.data.sampling import AugmentSettings as AugmentSettings  # MOVED
