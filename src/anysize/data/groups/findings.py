"""Moved."""

from anysize.data.groups.holdout import describe_holdout as describe_holdout  # MOVED
from anysize.data.groups.leaks import find_leaks as find_leaks  # MOVED
