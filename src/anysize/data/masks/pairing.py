"""Moved."""

from anysize.formats.masks.names import ImageFile
from anysize.formats.masks.names import Pair as Pair  # MOVED

File = ImageFile  # MOVED
