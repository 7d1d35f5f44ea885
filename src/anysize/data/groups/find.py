"""Moved."""

from anysize.data.groups.grouping import group_images as group_images  # MOVED
