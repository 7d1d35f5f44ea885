"""Moved."""

from anysize.formats.masks.pairing import PairingResult, path_contains
from anysize.formats.masks.pairing import find_pairs as find_pairs  # MOVED
from anysize.formats.masks.pairing import pair_by as pair_by  # MOVED

Found = PairingResult  # MOVED
holds_text = path_contains  # MOVED
