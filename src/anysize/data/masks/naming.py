"""Moved."""

from anysize.formats.masks.names import MASK_WORDS as MASK_WORDS  # MOVED
from anysize.formats.masks.names import SPLITS as SPLITS  # MOVED
from anysize.formats.masks.names import canonical_split as canonical_split  # MOVED
from anysize.formats.masks.names import parse_folders, split_words

words = split_words  # MOVED
place_of = parse_folders  # MOVED
