"""Moved."""

from anysize.data.history import cached_digests as cached_digests  # MOVED
from anysize.data.history import format1_checksum as format1_checksum  # MOVED
from anysize.data.history import image_digest as image_digest  # MOVED
from anysize.data.history import image_digests as image_digests  # MOVED
from anysize.data.history import short_digest as short_digest  # MOVED
from anysize.io.digest import raster_digest as raster_digest  # MOVED
