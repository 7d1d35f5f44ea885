"""Moved."""

from anysize.formats.masks.planes import ClassIndices as ClassIndices  # MOVED
from anysize.formats.masks.planes import LookupTable

Coding = LookupTable  # MOVED
