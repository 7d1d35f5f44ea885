"""Moved."""

from anysize.formats.masks.class_table import is_background as is_background  # MOVED
