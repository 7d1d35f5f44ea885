"""What the names of folders and files say: split, and image or mask."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

Role = Literal["image", "mask"]

SPLITS = {
    "train": "train training trainset trn",
    "val": "val valid validation validate valset dev eval evaluation",
    "test": "test testing testset",
}
_SPLIT_OF = {word: split for split, words in SPLITS.items() for word in words.split()}
MASK_WORDS = frozenset(
    {"mask", "masks", "msk", "label", "labels", "lbl", "lbls", "lab", "gt", "gts", "groundtruth", "truth", "truths"}
    | {"annotation", "annotations", "annot", "annots", "anno", "annos", "ann", "anns", "target", "targets", "manual"}
    | {"seg", "segs", "segm", "segmap", "segmaps", "segmentation", "segmentations", "semantic", "semseg"}
    | {"labelmap", "labelmaps", "trimap", "trimaps", "gtfine", "gtcoarse", "segmentationclass"}
)
_IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "im", "ims", "jpegimages", "leftimg", "photo", "photos", "picture", "pictures"}
    | {"input", "inputs", "raw", "original", "originals", "frame", "frames", "sat"}
)
ASIDE_WORDS = frozenset(
    {"color", "colour", "colored", "colormap", "colormaps", "rgb", "vis", "viz", "visualization", "overlay", "overlays"}
    | {"preview", "instance", "instances", "inst", "ins", "object", "panoptic", "pred", "preds", "predictions", "depth"}
)
"""Where an image has several masks, these mark the pictures and the instance ids among them."""
_FILLERS = frozenset({"dir", "set", "data", "ground", "fine", "left", "bit", "class", "jpeg", "png", "list", "ids"})
ROLE_WORDS = MASK_WORDS | _IMAGE_WORDS
_ROLES = "|".join(sorted(ROLE_WORDS, key=len, reverse=True))
_SPLIT_WORDS = "|".join(sorted(_SPLIT_OF, key=len, reverse=True))
_JOINED = re.compile(rf"({_SPLIT_WORDS})({_ROLES})|({_ROLES})({_SPLIT_WORDS}|tr|ts)")
_SHORT_SPLIT = re.compile(r"(?<=[^\W_][-_])T[RE](?=$|[-_][^\W\d_])")
"""As in `SET-TR-Image`, but not in `scan_TE_30`."""


def canonical_split(name: str) -> str:
    """`train`, `val` or `test` for their usual spellings; any other name as it is."""
    return _SPLIT_OF.get(name.casefold(), name)


def words(name: str) -> list[str]:
    """The lower-case words and numbers of a name; `trainannot`, `imagesTr` and `gtFine` hold two each."""
    found = []
    name = _SHORT_SPLIT.sub(lambda match: {"TR": "train", "TE": "test"}[match[0]], name)
    for word in re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()):
        joined = _JOINED.fullmatch(word)
        found += [part for part in joined.groups() if part] if joined else [word]
    if len(found) == 2 and found[0] in ROLE_WORDS:
        found[1] = {"tr": "train", "ts": "test"}.get(found[1], found[1])
    return found


class Place(NamedTuple):
    split: str | None
    role: Role | None
    rest: tuple[str, ...]
    """What else the folders say, which an image and its mask have in common."""


@lru_cache(maxsize=4096)
def place_of(folders: tuple[str, ...]) -> Place:
    """Read the folders between a dataset's root and a file. The deepest one that speaks has the last word."""
    split, split_is_plain, role, rest = None, False, None, []
    for folder in folders:
        parts = words(folder)
        splits = {_SPLIT_OF[word] for word in parts if word in _SPLIT_OF}
        roles = [word for word in parts if word in ROLE_WORDS]
        others = [word for word in parts if word not in _SPLIT_OF and word not in ROLE_WORDS and word not in _FILLERS]
        plain = all(word.isdigit() for word in others)
        # `train/test_tubes` is training data.
        if len(splits) == 1 and (plain or not split_is_plain):
            split, split_is_plain = splits.pop(), plain
        if roles:
            role = "mask" if MASK_WORDS.intersection(roles) else "image"
        if others:
            rest.append(" ".join(others))
    return Place(split, role, tuple(rest))  # type: ignore[arg-type]
