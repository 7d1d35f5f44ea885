"""Linking objects from plane to plane: through the slices of a volume, and through time."""

from anysize.analysis.linking.tracks import FRAMES_AHEAD, PARENT_TRACK, WEAK_SHARE, Doubt, Tracker
from anysize.analysis.linking.volumes import Volume

__all__ = ["FRAMES_AHEAD", "PARENT_TRACK", "WEAK_SHARE", "Doubt", "Tracker", "Volume"]
