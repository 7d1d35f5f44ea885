"""Parsing file and folder names for the split, the role (image or mask) and the kind of mask."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from anysize.io.open import IMAGE_SUFFIXES
from anysize.io.source import ImageRef

SPLITS = {
    "train": "train training trainset trainingset trn",
    "val": "val valid validation validate valset validset validationset dev eval evaluation",
    "test": "test testing testset testingset",
}
_SPLIT_OF = {word: split for split, spellings in SPLITS.items() for word in spellings.split()}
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
ROLE_WORDS = MASK_WORDS | _IMAGE_WORDS
DERIVED_WORDS = frozenset(
    {"pred", "preds", "predicted", "prediction", "predictions", "prob", "probs", "probability", "probabilities"}
    | {"predict", "predicts", "inference"}
    | {"viz", "visualization", "visualizations", "visualisation", "overlay", "overlays", "preview", "previews"}
    | {"thumb", "thumbs", "thumbnail", "thumbnails", "quicklook", "resized", "downsampled", "downscaled", "lowres"}
    | {"dist", "distance", "distances", "edt", "sdf", "flows", "weight", "weights", "weightmap", "outlines"}
)
"""These words mark files that were computed from an image or from its labels."""
AUXILIARY_WORDS = DERIVED_WORDS | frozenset(
    {"color", "colour", "colored", "colormap", "colormaps", "rgb", "vis"}
    | {"instance", "instances", "inst", "ins", "object", "panoptic", "depth", "cp", "otsu"}
)
"""If an image has several masks, these words mark the ones that are not class masks, such as previews, or
the `_cp_masks` that Cellpose has predicted."""
DOCUMENT_WORDS = frozenset(
    {"doc", "docs", "fig", "figs", "figure", "figures", "assets", "readme", "overview", "teaser", "logo", "banner"}
    | {"screenshot", "diagram", "plot", "legend", "cover", "example", "examples"}
)
"""A few pictures with these words in their paths describe a dataset, and are not a part of it."""
_FILLER_WORDS = {"dir", "set", "data", "ground", "fine", "left", "bit", "class", "jpeg", "png", "list", "ids"}
_ANY_ROLE = "|".join(sorted(ROLE_WORDS, key=len, reverse=True))
_ANY_SPLIT = "|".join(sorted(_SPLIT_OF, key=len, reverse=True))
_ANY_COLLECTION = "data|dataset|crops?|patch|patches|tiles?|chips?|slices?|samples?|files|split|dir|folder|aug"
_COMPOUND = re.compile(
    rf"({_ANY_SPLIT})({_ANY_ROLE}|{_ANY_COLLECTION})|({_ANY_ROLE})({_ANY_SPLIT}|tr|ts)|({_ANY_COLLECTION})({_ANY_SPLIT})"
)
_LATER_SPLIT_WORDS = frozenset({"trainingset", "validset", "validationset", "testingset"})
_FIRST_SPLITS = "|".join(word for word in _ANY_SPLIT.split("|") if word not in _LATER_SPLIT_WORDS)
_FIRST_COMPOUND = re.compile(rf"({_FIRST_SPLITS})({_ANY_ROLE})|({_ANY_ROLE})({_FIRST_SPLITS}|tr|ts)")
_FIRST_AUXILIARY_WORDS = frozenset(
    {"color", "colour", "colored", "colormap", "colormaps", "rgb", "vis", "viz", "visualization", "overlay", "overlays"}
    | {"preview", "instance", "instances", "inst", "ins", "object", "panoptic", "pred", "preds", "predictions", "depth"}
)
_LABEL_RULES = ContextVar("label_rules", default=2)
_SHORT_SPLIT = re.compile(r"(?<=[^\W_][-_])T[RE](?=$|[-_][^\W\d_])")
"""Matches the TR of `SET-TR-Image`, but not the TE of `scan_TE_30`."""
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_WHOLE_FILE = ImageRef(Path())


@contextmanager
def use_label_rules(version: int) -> Iterator[None]:
    """Read names, pair files and choose among masks by this version of `data.label_rules`."""
    token = _LABEL_RULES.set(version)
    try:
        yield
    finally:
        _LABEL_RULES.reset(token)


def follows_first_rules() -> bool:
    """Return whether the data is read for a run of format 1, which must resume with the same splits and masks."""
    return _LABEL_RULES.get() == 1


def get_auxiliary_words() -> frozenset[str]:
    return _FIRST_AUXILIARY_WORDS if follows_first_rules() else AUXILIARY_WORDS


def canonical_split(name: str) -> str:
    """Return `train`, `val` or `test` for their usual spellings, and any other name unchanged."""
    if name.casefold() in _LATER_SPLIT_WORDS and follows_first_rules():
        return name
    return _SPLIT_OF.get(name.casefold(), name)


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words and numbers. `trainannot`, `imagesTr` and `gtFine` are two words each."""
    words, compounds = [], _FIRST_COMPOUND if follows_first_rules() else _COMPOUND
    name = _SHORT_SPLIT.sub(lambda match: {"TR": "train", "TE": "test"}[match[0]], name)
    for word in _WORD.findall(_CAMEL_CASE.sub(" ", name).casefold()):
        compound = compounds.fullmatch(word)
        words += [part for part in compound.groups() if part] if compound else [word]
    if len(words) == 2 and words[0] in ROLE_WORDS:
        words[1] = {"tr": "train", "ts": "test"}.get(words[1], words[1])
    return words


def list_name_starts(stem: str) -> list[str]:
    """Return each start of a stem that ends before a separator, and the stem itself."""
    return [stem[: separator.start()] for separator in re.finditer(r"[\W_]|$", stem)]


class FolderInfo(NamedTuple):
    """What the names of a file's parent folders indicate."""

    split: str | None
    role: Literal["image", "mask"] | None
    rest: tuple[str, ...]
    """The other words of each folder, such as the name of a video. An image and its mask usually share them."""


def parse_folders(folders: tuple[str, ...]) -> FolderInfo:
    """Read the names of the folders between a dataset's root and a file. A deeper folder overrides a higher one."""
    return _parse_folders(folders, follows_first_rules())


@lru_cache(maxsize=4096)
def _parse_folders(folders: tuple[str, ...], by_first_rules: bool) -> FolderInfo:
    split_of = {word: split for word, split in _SPLIT_OF.items() if not (by_first_rules and word in _LATER_SPLIT_WORDS)}
    split, split_is_certain, rest = None, False, []
    role: Literal["image", "mask"] | None = None
    for folder in folders:
        words = split_words(folder)
        splits = {split_of[word] for word in words if word in split_of}
        others = [word for word in words if not (word in split_of or word in ROLE_WORDS or word in _FILLER_WORDS)]
        # A folder with extra words does not override one without: `train/test_tubes` is training data.
        is_certain = all(word.isdigit() for word in others)
        if len(splits) > 1 and not is_certain and not by_first_rules:
            # In `pump_validation_train`, the first word is a part of a project's name. `pump_train_val` is no split.
            first, *_, last = (word for word in words if word in _SPLIT_OF)
            if first in ("validation", "evaluation", "test", "testing"):
                splits = {_SPLIT_OF[last]}
        if len(splits) == 1 and (is_certain or not split_is_certain):
            split, split_is_certain = splits.pop(), is_certain
        if ROLE_WORDS.intersection(words):
            role = "mask" if MASK_WORDS.intersection(words) else "image"
        if others:
            rest.append(" ".join(others))
    return FolderInfo(split, role, tuple(rest))


@dataclass(frozen=True)
class ImageFile:
    """An image or a mask in a dataset."""

    path: Path
    name: str
    """The path below the dataset's folder, with forward slashes."""
    folders: FolderInfo
    ref: ImageRef = _WHOLE_FILE
    """What gets opened. It is `ImageRef(path)`, unless this is a plane of a stack or has its bands in several files."""

    def __post_init__(self) -> None:
        if self.ref is _WHOLE_FILE:
            object.__setattr__(self, "ref", ImageRef(self.path))

    def __hash__(self) -> int:
        return hash((self.name, self.ref.series, self.ref.t, self.ref.z))

    @cached_property
    def stem(self) -> str:
        """The stem in lower case. The stem of `a.jpg.png` is `a`."""
        stem = unicodedata.normalize("NFC", self.path.stem).casefold()
        inner, dot, suffix = stem.rpartition(".")
        return inner if inner and dot + suffix in IMAGE_SUFFIXES else stem

    @cached_property
    def unpadded_stem(self) -> str:
        """The stem without leading zeros in its numbers, so that `a007` pairs with `a7`."""
        return re.sub(r"(?<!\d)0+(?=\d)", "", self.stem)


class MaskKind(NamedTuple):
    """The words in a mask's path that its image's path lacks. All `*_color.png` masks are one kind, for example."""

    folders: tuple[str, ...]
    stem: tuple[str, ...]

    @property
    def words(self) -> tuple[str, ...]:
        return self.folders + self.stem


@dataclass(frozen=True)
class Pair:
    """An image and its mask."""

    image: ImageFile
    mask: ImageFile
    parts: tuple[tuple[ImageFile, str], ...] = field(default=(), compare=False)
    """If the image has a binary mask for each object or class, these are all of them, each with a class name or ""."""
    rejected: tuple[tuple[str, tuple[ImageFile, ...]], ...] = field(default=(), compare=False)
    """Each reason for preferring this mask, with the image's other masks that were rejected for that reason."""
    region: ImageFile | None = field(default=None, compare=False)
    """A binary mask of the image's field of view, outside which nothing is labelled."""

    @cached_property
    def kind(self) -> MaskKind:
        image_words = Counter(split_words(self.image.path.stem))
        shared_folders = {*self.image.name.casefold().split("/")[:-1], self.image.stem}
        folders = [folder for folder in self.mask.name.split("/")[:-1] if folder.casefold() not in shared_folders]
        words = [word for folder in folders for word in split_words(folder) if word.isalpha() and word not in _SPLIT_OF]
        # A very short image name may equal a word of the folder by chance.
        if len(self.image.stem) >= 4:
            words = [word for word in words if word not in image_words]
        stem_words = Counter(split_words(self.mask.path.stem)) - image_words
        return MaskKind(tuple(words), tuple(filter(str.isalpha, stem_words)))
