"""Naming the classes of masks that are stored as a file for each object, or for each class."""

from collections import Counter
from collections.abc import Sequence

from anysize.data.masks.naming import ASIDE_WORDS, ROLE_WORDS
from anysize.data.masks.pairing import Kind, Pair

# These tell versions and people apart, not classes.
_NO_CLASS = ROLE_WORDS | ASIDE_WORDS | {"old", "new", "final", "backup", "copy", "fixed", "corrected", "alt", "other"}
_NO_CLASS |= {"first", "second", "st", "nd", "rd", "th", "annotator", "rater", "expert", "observer", "obj", "objects"}


def part_names(pairs: Sequence[Pair], is_sure: bool) -> dict[Kind, str]:
    """Each kind's class, or "" for plain objects. Unless `is_sure`, none if the names do not read as parts."""
    kinds = Counter(pair.kind for pair in pairs)
    together = len({(pair.image, pair.mask.path.parent) for pair in pairs}) == len({pair.image for pair in pairs})
    # Names that seldom recur are ids.
    if together and len(kinds) > max(len(pairs) / 2, max(Counter(pair.image for pair in pairs).values())):
        return dict.fromkeys(kinds, "")
    shared = set.intersection(*(set(kind.folders) for kind in kinds))
    names = {kind: _name([word for word in kind.folders if word not in shared]) or _name(kind.stem) for kind in kinds}
    named = all(names.values()) and len(set(names.values())) == len(kinds)
    return names if is_sure or (together if len(kinds) == 1 else named) else {}


def _name(words: Sequence[str]) -> str:
    kept = [word for word in words if word not in _NO_CLASS]
    return " ".join(kept) if any(len(word) > 1 or not word.isascii() for word in kept) else ""
