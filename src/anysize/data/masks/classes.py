"""Moved."""

from anysize.formats.masks.classes import decide_classes as decide_classes  # MOVED
