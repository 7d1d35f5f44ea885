"""Moved."""

from anysize.formats.masks.planes import COLOUR as COLOUR  # MOVED
from anysize.formats.masks.planes import NAN_KEY, MaskPlane, find_runs
from anysize.formats.masks.planes import foreground as foreground  # MOVED
from anysize.formats.masks.planes import key_of as key_of  # MOVED
from anysize.formats.masks.planes import open_plane as open_plane  # MOVED
from anysize.formats.masks.planes import value_of as value_of  # MOVED

BLANK = NAN_KEY  # MOVED
runs = find_runs  # MOVED
Plane = MaskPlane  # MOVED
