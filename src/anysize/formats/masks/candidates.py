"""Choosing among several masks for one image, or several images for one mask, by their names and then their content."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import permutations

import numpy as np

from anysize.errors import InputError
from anysize.formats.masks.ambiguity import AmbiguityError
from anysize.formats.masks.comparing import read_size, sample_evenly, show_same_picture
from anysize.formats.masks.names import (
    DERIVED_WORDS,
    ROLE_WORDS,
    ImageFile,
    MaskKind,
    Pair,
    follows_first_rules,
    get_auxiliary_words,
    list_name_starts,
    parse_folders,
    split_words,
)
from anysize.formats.masks.planes import (
    COLOUR,
    have_same_aspect_ratio,
    looks_like_mask,
)
from anysize.formats.masks.thumbnails import MaskThumbnail

_SAMPLED_IMAGES = 6
_SAMPLED_MASKS = 32
_MAX_KINDS = 5
_DERIVED_MARK = re.compile(rf"[\W_](?:{'|'.join(sorted(DERIVED_WORDS))})(?![a-z])")
_MAX_OVERLAP = 0.15
"""The maximum overlap of separate objects. Two annotators' masks of one object overlap twice as much."""
_MIN_SHARED_AREA = 0.75
_ERODED = re.compile(r"no ?boundar|eroded")
_NOT_CLASS_NAMES = (
    ROLE_WORDS
    | {"old", "new", "final", "backup", "copy", "fixed", "corrected", "alt", "other", "obj", "objects"}
    | {"first", "second", "st", "nd", "rd", "th", "annotator", "rater", "expert", "observer"}
)
_LABELLED_WORDS = frozenset({"annotated", "labeled", "labelled"})
"""A folder with one of these words may hold masks, or the images that have masks, or overlays."""
_MAX_CLASS_IOU = 0.3
"""Classes in separate folders may overlap up to this IoU. Two annotators' masks agree better."""


def mark_labelled_folders(files: Sequence[ImageFile]) -> Sequence[ImageFile]:
    """Give the role of masks to the files of folders such as `annotated`, if they look like masks."""
    names = {file.folders.rest[-1] for file in files if file.folders.rest}
    names = {name for name in names if not _LABELLED_WORDS.isdisjoint(name.split())}
    if not names or follows_first_rules():
        return files
    folders: dict[str, list[ImageFile]] = defaultdict(list)
    for file in files:
        folder = file.name.rpartition("/")[0]
        if file.folders.role != "mask" and not _LABELLED_WORDS.isdisjoint(split_words(folder.rpartition("/")[2])):
            folders[folder].append(file)
    masks: set[ImageFile] = set()
    for group in folders.values():
        if all(looks_like_mask(file.ref) for file in sample_evenly(group, 4)):
            masks.update(group)
    return [replace(file, folders=file.folders._replace(role="mask")) if file in masks else file for file in files]


def find_derived_beside(images: Sequence[ImageFile], masks: Sequence[ImageFile]) -> set[ImageFile]:
    """Return the images such as `a_flows` that lie beside one such as `a` or `a_img`, and have no mask of their own."""
    marked = {image: image.stem[: found.start()] for image in images if (found := _DERIVED_MARK.search(image.stem))}
    if not marked:
        return set()
    sources = (image for image in images if image not in marked)
    source_starts = {(image.path.parent, start) for image in sources for start in list_name_starts(image.stem)}
    mask_starts = {start for mask in masks for start in list_name_starts(mask.stem)}
    return {
        image
        for image, start in marked.items()
        if (image.path.parent, start) in source_starts and image.stem not in mask_starts
    }


def find_among_masks(images: Sequence[ImageFile], masks: Sequence[ImageFile]) -> set[ImageFile]:
    """Return the images deep inside the folder of the masks, such as working files, if images have a folder too."""
    top, _, rest = masks[0].name.partition("/")
    roles = {folder: parse_folders((folder,)).role for folder in {image.name.partition("/")[0] for image in images}}
    if roles.get(top) != "mask" or "image" not in roles.values():
        return set()
    return {
        image for image in images if image.name.startswith(f"{top}/") and image.name.count("/") > rest.count("/") + 2
    }


def choose_images(pairs: Sequence[Pair]) -> list[Pair]:
    """Keep one image for each mask: the only one that does not look like a mask, or the best copy of one picture."""
    images: dict[ImageFile, list[ImageFile]] = defaultdict(list)
    for pair in pairs:
        images[pair.mask].append(pair.image)
    # Masks whose candidates are named in the same way are decided together, from three examples.
    cases: dict[object, list[ImageFile]] = defaultdict(list)
    for mask, candidates in images.items():
        if len(candidates) > 1:
            candidates.sort(key=lambda image: (_is_jpeg(image), image.name))
            cases[tuple((Pair(mask, image).kind, image.path.suffix) for image in candidates)].append(mask)
    for masks in cases.values():
        examples = [[image.ref for image in images[mask]] for mask in sample_evenly(masks, 3)]
        photos = [i for i in range(len(examples[0])) if not all(looks_like_mask(refs[i]) for refs in examples)]
        if len(photos) > 1 and follows_first_rules():
            if all(show_same_picture([refs[i] for i in photos]) for refs in examples):
                photos = photos[:1]
        elif len(photos) > 1:
            sizes = [read_size(ref) for ref in examples[0]]
            # Bands can look alike too. So files of one size are copies only if they are equal or one is a JPEG.
            is_lossy = len({sizes[i] for i in photos}) > 1 or any(map(_is_jpeg, images[masks[0]]))
            if all(show_same_picture([refs[i] for i in photos], 0.1 if is_lossy else 0) for refs in examples):
                mask_size = read_size(masks[0].ref)
                photos = [max(photos, key=lambda i: (sizes[i] == mask_size, math.prod(sizes[i])))]
        if len(photos) != 1:
            raise AmbiguityError(masks[0], images[masks[0]], "images")
        for mask in masks:
            images[mask] = [images[mask][photos[0]]]
    return [Pair(candidates[0], mask) for mask, candidates in images.items()]


def choose_masks(pairs: Sequence[Pair], parts: bool | None) -> list[Pair]:
    """Return one pair for each image, with its best mask or with all its masks as parts. `parts` is `data.parts`."""
    candidates: dict[ImageFile, list[Pair]] = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: (pair.image.name, len(pair.mask.name), pair.mask.name)):
        candidates[pair.image].append(pair)
    if len(candidates) == len(pairs):
        return [group[0] for group in candidates.values()]
    return _MaskChooser(candidates).choose(parts)


def _is_jpeg(file: ImageFile) -> bool:
    return file.path.suffix.lower() in (".jpg", ".jpeg", ".jpe", ".jfif")


_Thumbnails = dict[Pair, MaskThumbnail]


class _MaskChooser:
    """Applies one preference after another, until each image has one mask. Files are opened only if needed."""

    def __init__(self, candidates: dict[ImageFile, list[Pair]]) -> None:
        self._candidates = candidates
        self._rejected: dict[ImageFile, dict[str, tuple[ImageFile, ...]]] = defaultdict(dict)
        self._regions: dict[ImageFile, ImageFile] = {}

    def choose(self, parts: bool | None) -> list[Pair]:
        self._prefer("they are named as class masks", lambda pair: get_auxiliary_words().isdisjoint(pair.kind.words))
        self._prefer("they hold the training ids", lambda pair: "trainids" in pair.mask.stem)
        self._prefer("they lie in a folder of masks", lambda pair: pair.mask.folders.role == "mask")
        self._prefer("the others are JPEG files", lambda pair: not _is_jpeg(pair.mask))
        self._prefer(
            "the others are pictures, or have another shape", lambda pair: pair.kind not in self._picture_kinds
        )
        self._find_fields_of_view()
        self._prefer("the others mark the same area in every image", lambda pair: pair.kind not in self._constant_kinds)
        if not parts and not follows_first_rules():
            self._prefer(
                "the others are their outlines or distances", lambda pair: pair.kind not in self._computed_kinds
            )
        names = _name_parts([pair for group in self._candidates.values() for pair in group], is_certain=bool(parts))
        if self._undecided() and names and (parts or (parts is None and self._are_disjoint())):
            return [
                self._add_reasons(replace(group[0], parts=tuple((pair.mask, names[pair.kind]) for pair in group)))
                for group in self._candidates.values()
            ]
        if self._undecided() and not follows_first_rules():
            self._prefer("they hold class numbers, and the others are black and white", self._has_class_numbers)
        self._prefer("the others add no information", lambda pair: pair.kind not in self._redundant_kinds)
        if not follows_first_rules():
            self._prefer("they divide the others' area into classes", lambda pair: pair.kind not in self._coarse_kinds)
            self._prefer("the others are eroded", lambda pair: not _ERODED.search(" ".join(pair.kind.words)))
        if any({"nd", "second"}.intersection(pair.kind.words) for group in self._undecided() for pair in group):
            self._prefer("they are named as the first", lambda pair: not {"st", "first"}.isdisjoint(pair.kind.words))
        counts = Counter(kind for group in self._candidates.values() for kind in {pair.kind for pair in group})
        self._prefer("few images have the others", lambda pair: 2 * counts[pair.kind] > len(self._candidates))
        if 2 * len(self._undecided()) < len(self._candidates):
            shortest = {group[0] for group in self._candidates.values()}
            self._prefer("their names are the shortest, and most images have only one mask", shortest.__contains__)
        if undecided := self._undecided():
            raise AmbiguityError(undecided[0][0].image, [pair.mask for pair in undecided[0]], "masks")
        return [self._add_reasons(group[0]) for group in self._candidates.values()]

    def _add_reasons(self, pair: Pair) -> Pair:
        return replace(pair, rejected=tuple(self._rejected[pair.image].items()), region=self._regions.get(pair.image))

    def _find_fields_of_view(self) -> None:
        """Note the masks that mark the same area in every image, if all that the other masks mark lies inside it."""
        inside: dict[MaskKind, list[bool]] = defaultdict(list)
        for masks in self._thumbnails_by_image():
            labels = [mask.foreground for pair, mask in masks.items() if pair.kind not in self._constant_kinds]
            for pair, mask in masks.items():
                if pair.kind in self._constant_kinds and not mask.foreground.all():
                    inside[pair.kind] += [mask.foreground[marked].mean() > 0.98 for marked in labels if marked.any()]
        kinds = {kind for kind, found in inside.items() if found and all(found)}
        self._regions = {pair.image: pair.mask for group in self._undecided() for pair in group if pair.kind in kinds}

    def _undecided(self) -> list[list[Pair]]:
        return [group for group in self._candidates.values() if len(group) > 1]

    def _prefer(self, reason: str, is_preferred: Callable[[Pair], bool]) -> None:
        """Reject the masks that are not preferred, wherever their image has one that is.

        A rejected kind of mask is also dropped where it is an image's only mask, so that kinds are never mixed.
        """
        rejected: set[Pair] = set()
        rejected_kinds: set[MaskKind] = set()
        for group in self._undecided():
            if preferred_kinds := {pair.kind for pair in group if is_preferred(pair)}:
                rejected.update(pair for pair in group if not is_preferred(pair))
                rejected_kinds |= {pair.kind for pair in group} - preferred_kinds
        if not rejected:
            return
        for image, group in list(self._candidates.items()):
            dropped = [
                pair for pair in group if pair in rejected or (pair.kind in rejected_kinds and not is_preferred(pair))
            ]
            if dropped:
                self._rejected[image][reason] = tuple(pair.mask for pair in dropped)
                self._candidates[image] = [pair for pair in group if pair not in dropped]
        self._candidates = {image: group for image, group in self._candidates.items() if group}

    @cached_property
    def _thumbnails(self) -> _Thumbnails:
        thumbnails: _Thumbnails = {}

        def read(group: Sequence[Pair]) -> None:
            for pair in group[:_SAMPLED_MASKS]:
                with suppress(InputError):
                    thumbnails[pair] = MaskThumbnail(pair.mask.ref)

        for group in sample_evenly(self._undecided(), _SAMPLED_IMAGES):
            read(group)
        # Blank masks say nothing about their kind. Its largest file is the least likely to be blank.
        blank = {pair.kind for pair in thumbnails} - {pair.kind for pair, mask in thumbnails.items() if mask.max_key}
        for kind in [] if follows_first_rules() else sorted(blank)[:_SAMPLED_IMAGES]:
            of_kind = {pair: group for group in self._undecided() for pair in group if pair.kind == kind}
            with suppress(OSError):
                read(of_kind[max(of_kind, key=lambda pair: pair.mask.path.stat().st_size)])
        return thumbnails

    def _thumbnails_by_image(self) -> list[_Thumbnails]:
        """Return the thumbnails of each sampled image that still has several masks."""
        known = self._thumbnails
        groups = ({pair: known[pair] for pair in group if pair in known} for group in self._undecided())
        return [group for group in groups if len(group) > 1]

    def _find_kinds(self, test: Callable[[_Thumbnails], bool]) -> set[MaskKind]:
        by_kind: dict[MaskKind, _Thumbnails] = defaultdict(dict)
        for pair, thumbnail in self._thumbnails.items():
            by_kind[pair.kind][pair] = thumbnail
        return {kind for kind, thumbnails in by_kind.items() if test(thumbnails)}

    @cached_property
    def _picture_kinds(self) -> set[MaskKind]:
        return self._find_kinds(lambda masks: all(_is_picture(mask, pair.image) for pair, mask in masks.items()))

    @cached_property
    def _constant_kinds(self) -> set[MaskKind]:
        return self._find_kinds(lambda masks: _mark_same_area(list(masks.values())))

    @cached_property
    def _computed_kinds(self) -> set[MaskKind]:
        votes: dict[MaskKind, list[bool]] = defaultdict(list)
        for masks in self._thumbnails_by_image():
            # Many masks of one image are its objects.
            for pair, mask in masks.items() if len(masks) <= _MAX_KINDS else ():
                others = (other for key, other in masks.items() if key.kind != pair.kind)
                votes[pair.kind].append(any(map(mask.is_computed_from, others)))
        return {kind for kind, found in votes.items() if 2 * sum(found) > len(found)}

    @cached_property
    def _coarse_kinds(self) -> set[MaskKind]:
        """The binary kinds whose area another kind divides into classes, as crop and weed divide the vegetation."""
        binary = self._find_kinds(lambda masks: all(len(mask.main_values) <= 2 for mask in masks.values()))
        overlaps: dict[tuple[MaskKind, MaskKind], list[float]] = defaultdict(list)
        for masks in self._thumbnails_by_image():
            for coarse, fine in permutations(masks, 2):
                if coarse.kind in binary and fine.kind not in binary and len(masks[fine].main_values) > 1:
                    overlaps[coarse.kind, fine.kind].append(masks[coarse].measure_overlap(masks[fine]))
        return {coarse for (coarse, _), found in overlaps.items() if np.median(found) >= _MIN_SHARED_AREA}

    def _has_class_numbers(self, pair: Pair) -> bool:
        return pair.kind in self._numbered_kinds

    @cached_property
    def _numbered_kinds(self) -> set[MaskKind]:
        """The kinds whose one small value differs from image to image, if all other kinds are black and white."""

        def is_numbered(masks: _Thumbnails) -> bool:
            values = {mask.max_key for mask in masks.values()} - {0}
            return len(values) > 1 and max(values) < 128 and all(mask.is_binary() for mask in masks.values())

        numbered = self._find_kinds(is_numbered)
        others = [mask for masks in self._thumbnails_by_image() for p, mask in masks.items() if p.kind not in numbered]
        # Compression leaves greys, so only the commonest bright value must be white.
        bright = [values[0] for mask in others if len(values := mask.main_values[mask.main_values > 100])]
        return numbered if bright and all(240 < value < 256 for value in bright) else set()

    def _are_disjoint(self) -> bool:
        groups = [list(group.values()) for group in self._thumbnails_by_image()]
        if not groups or not all(mask.is_binary() for group in groups for mask in group):
            return False
        coverage = np.array([np.sum([mask.foreground for mask in group], axis=0) for group in groups])
        if coverage.sum() - np.count_nonzero(coverage) < _MAX_OVERLAP * coverage.sum():
            return True
        return not follows_first_rules() and self._are_class_folders()

    def _are_class_folders(self) -> bool:
        """Whether each kind of mask has a folder, and no two kinds mark much the same areas."""
        areas: dict[tuple[MaskKind, MaskKind], np.ndarray] = defaultdict(lambda: np.zeros(2))
        for masks in self._thumbnails_by_image():
            for first, second in permutations(masks, 2):
                if first.kind.folders == second.kind.folders:
                    return False
                one, other = masks[first].foreground, masks[second].foreground
                areas[first.kind, second.kind] += (one & other).sum(), (one | other).sum()
        return all(shared < _MAX_CLASS_IOU * union for shared, union in areas.values())

    @cached_property
    def _redundant_kinds(self) -> set[MaskKind]:
        """The kinds that can be derived from another. Of two equivalent kinds, the commoner or the grey one is kept."""
        derivable: dict[tuple[MaskKind, MaskKind], bool] = {}
        for masks in self._thumbnails_by_image():
            for first, second in permutations(masks, 2):
                kinds = first.kind, second.kind
                derivable[kinds] = derivable.get(kinds, True) and masks[first].is_derivable_from(masks[second])
        counts = Counter(pair.kind for group in self._candidates.values() for pair in group)
        in_colour = self._find_kinds(lambda masks: any(mask.max_key >= COLOUR for mask in masks.values()))

        def rank(kind: MaskKind) -> tuple[int, bool, int, MaskKind]:
            return -counts[kind], kind in in_colour, len(kind.words), kind

        return {
            coarse
            for (coarse, fine), is_implied in derivable.items()
            if is_implied and (not derivable[fine, coarse] or rank(coarse) > rank(fine))
        }


def _name_parts(pairs: Sequence[Pair], is_certain: bool) -> dict[MaskKind, str]:
    """Name the class of each kind of mask, for data with a file for each object or class. "" stands for no class.

    Unless `is_certain`, the result is empty if the file names do not look like those of such data.
    """
    kinds = {pair.kind for pair in pairs}
    masks_per_image = Counter(pair.image for pair in pairs)
    in_one_folder = len({(pair.image, pair.mask.path.parent) for pair in pairs}) == len(masks_per_image)
    # Names that seldom recur are the ids of objects.
    if in_one_folder and len(kinds) > max(len(pairs) / 2, *masks_per_image.values()):
        return dict.fromkeys(kinds, "")
    shared = set.intersection(*(set(kind.folders) for kind in kinds))
    names = {
        kind: _name_class([word for word in kind.folders if word not in shared]) or _name_class(kind.stem)
        for kind in kinds
    }
    are_distinct = all(names.values()) and len(set(names.values())) == len(kinds)
    return names if is_certain or (in_one_folder if len(kinds) == 1 else are_distinct) else {}


def _name_class(words: Sequence[str]) -> str:
    kept = [word for word in words if word not in _NOT_CLASS_NAMES and word not in get_auxiliary_words()]
    if _LABELLED_WORDS.issuperset(kept) and not follows_first_rules():
        return ""
    return " ".join(kept) if any(len(word) > 1 or not word.isascii() for word in kept) else ""


def _is_picture(mask: MaskThumbnail, image: ImageFile) -> bool:
    if not mask.has_flat_areas:
        return True
    if not all(size := read_size(image.ref)):
        return False
    # EXIF may rotate either file.
    return not (have_same_aspect_ratio(mask.full_size, size) or have_same_aspect_ratio(mask.full_size, size[::-1]))


def _mark_same_area(masks: Sequence[MaskThumbnail]) -> bool:
    """Return whether masks of different images mark nearly the same large area, such as a lens's field of view."""
    marked = np.array([mask.foreground for mask in masks])
    agree = marked.all(axis=0).sum() >= 0.9 * marked.any(axis=0).sum()
    return bool(len(masks) > 1 and agree and marked.mean() > 0.4 and all(mask.is_binary() for mask in masks))
