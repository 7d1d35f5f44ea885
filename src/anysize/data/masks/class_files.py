"""Moved."""

from anysize.formats.masks.class_files import find_class_files as find_class_files  # MOVED
