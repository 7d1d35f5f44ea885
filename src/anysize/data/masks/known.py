"""Moved."""

from anysize.formats.masks.classes import read_by_schema as read_by_schema  # MOVED
