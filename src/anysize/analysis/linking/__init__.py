"""Linking objects from plane to plane: through the slices of a volume, and through time."""

from anysize.analysis.linking.tracks import FRAMES_AHEAD, PARENT_TRACK, Doubt, Tracker
from anysize.analysis.linking.volumes import Volume, separate

__all__ = ["FRAMES_AHEAD", "PARENT_TRACK", "Doubt", "Tracker", "Volume", "separate"]
