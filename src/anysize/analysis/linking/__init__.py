"""Linking objects from plane to plane: through the slices of a volume, and through time."""

from anysize.analysis.linking.tracks import PARENT_TRACK, Doubt, Tracker

__all__ = ["PARENT_TRACK", "Doubt", "Tracker"]
