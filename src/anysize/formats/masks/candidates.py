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
from anysize.findings import some
from anysize.formats.masks.comparing import read_size, read_thumbnail, sample_evenly, show_same_picture
from anysize.formats.masks.names import (
    AUXILIARY_WORDS,
    DERIVED_WORDS,
    ROLE_WORDS,
    ImageFile,
    MaskKind,
    Pair,
    list_name_starts,
)
from anysize.formats.masks.planes import (
    COLOUR,
    find_edges,
    foreground,
    has_flat_areas,
    have_same_aspect_ratio,
    looks_like_mask,
    open_plane,
)
from anysize.io.source import ImageRef

_SAMPLED_IMAGES = 6
_SAMPLED_MASKS = 32
_MAX_KINDS = 5
_DERIVED_MARK = re.compile(rf"[\W_](?:{'|'.join(sorted(DERIVED_WORDS))})(?![a-z])")
_MAX_OVERLAP = 0.15
"""The maximum overlap of separate objects. Two annotators' masks of one object overlap twice as much."""
_NOT_CLASS_NAMES = (
    ROLE_WORDS
    | AUXILIARY_WORDS
    | {"old", "new", "final", "backup", "copy", "fixed", "corrected", "alt", "other", "obj", "objects"}
    | {"first", "second", "st", "nd", "rd", "th", "annotator", "rater", "expert", "observer"}
)


class AmbiguityError(InputError):
    """Several masks fit one image, or several images fit one mask. `key` is `masks` or `images`."""

    def __init__(self, file: ImageFile, candidates: Sequence[ImageFile], key: str) -> None:
        cause = f"it pairs with several {key}: {some(candidate.name for candidate in candidates)}"
        remedy = f"Choose the right ones with --set data.{key}=TEXT, where TEXT occurs only in their paths."
        if key == "masks":
            remedy += " If each mask marks one object or one class, use --set data.parts=true."
        else:
            remedy += (
                " The other files are then not used at all. If they are bands of one image, end their names in "
                "_0000, _0001 and so on, and put them in one folder."
            )
        super().__init__(cause, remedy, file.ref.path)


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
        if len(photos) > 1:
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


class _MaskThumbnail:
    """A mask's keys at a small fixed size, so that any two masks can be compared pixel by pixel."""

    def __init__(self, mask: ImageRef) -> None:
        plane = open_plane(mask, by_colour=True).keys
        self.keys = read_thumbnail(plane)[:, :, 0].astype(np.int64)
        self.full_size = plane.size
        self.has_flat_areas = has_flat_areas(plane, allow_noise=True)
        self.max_key = int(self.keys.max())
        self.foreground = foreground(self.keys, self.max_key)

    def is_binary(self) -> bool:
        """Return whether the mask has one value on black, apart from antialiased edges."""
        top = self.max_key
        if top < 128 or top >= COLOUR:
            return bool(np.isin(self.keys, (0, top)).all())
        _, counts = np.unique(self.keys[(self.keys > top / 8) & (self.keys < 7 * top / 8)], return_counts=True)
        return bool(counts.max(initial=0) <= 0.02 * self.foreground.sum())

    def is_derivable_from(self, other: "_MaskThumbnail") -> bool:
        """Return whether this mask is a function of the values of `other`, and so adds no information."""
        fine, coarse = (np.unique(mask.keys, return_inverse=True)[1].ravel() for mask in (other, self))
        combinations, counts = np.unique(fine * (coarse.max() + 1) + coarse, return_counts=True)
        explained = np.zeros(fine.max() + 1, np.int64)
        np.maximum.at(explained, combinations // (coarse.max() + 1), counts)
        # The errors are compared with the foreground area, or any two sparse masks would agree.
        return bool(len(fine) - explained.sum() <= 0.02 * (len(fine) - np.bincount(coarse).max()))

    def is_computed_from(self, other: "_MaskThumbnail") -> bool:
        """Return whether this is the outline of the regions of `other`, or the distance to their edges."""
        import cv2

        edges = find_edges(other.keys)
        if not edges.any() or not self.keys.any():
            return False
        distances = cv2.distanceTransform((~edges).astype(np.uint8), cv2.DIST_L2, 3)
        if self.is_binary():
            # The thumbnail of a small mask is enlarged, and so are its lines.
            reach = 2.5 * max(len(edges) / min(self.full_size), 1)
            to_outline = cv2.distanceTransform((~self.foreground).astype(np.uint8), cv2.DIST_L2, 3)
            is_thick = (distances[other.keys > 0] > reach).any()
            on_edges, covered = np.mean(distances[self.foreground] <= reach), np.mean(to_outline[edges] <= reach)
            return bool(is_thick and on_edges > 0.95 and covered > 0.8)
        inside = other.keys > 0
        if len(np.unique(self.keys[inside])) < 5 or distances[inside].std() == 0:
            return False
        return bool(np.corrcoef(self.keys[inside], distances[inside])[0, 1] > 0.7)


_Thumbnails = dict[Pair, _MaskThumbnail]


class _MaskChooser:
    """Applies one preference after another, until each image has one mask. Files are opened only if needed."""

    def __init__(self, candidates: dict[ImageFile, list[Pair]]) -> None:
        self._candidates = candidates
        self._rejected: dict[ImageFile, dict[str, tuple[ImageFile, ...]]] = defaultdict(dict)

    def choose(self, parts: bool | None) -> list[Pair]:
        self._prefer("they are named as class masks", lambda pair: AUXILIARY_WORDS.isdisjoint(pair.kind.words))
        self._prefer("they hold the training ids", lambda pair: "trainids" in pair.mask.stem)
        self._prefer("they lie in a folder of masks", lambda pair: pair.mask.folders.role == "mask")
        self._prefer("the others are JPEG files", lambda pair: not _is_jpeg(pair.mask))
        self._prefer(
            "the others are pictures, or have another shape", lambda pair: pair.kind not in self._picture_kinds
        )
        self._prefer("the others mark the same area in every image", lambda pair: pair.kind not in self._constant_kinds)
        if not parts:
            self._prefer(
                "the others are their outlines or distances", lambda pair: pair.kind not in self._computed_kinds
            )
        names = _name_parts([pair for group in self._candidates.values() for pair in group], is_certain=bool(parts))
        if self._undecided() and names and (parts or (parts is None and self._are_disjoint())):
            return [
                self._add_reasons(replace(group[0], parts=tuple((pair.mask, names[pair.kind]) for pair in group)))
                for group in self._candidates.values()
            ]
        self._prefer("the others add no information", lambda pair: pair.kind not in self._redundant_kinds)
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
        return replace(pair, rejected=tuple(self._rejected[pair.image].items()))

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
        thumbnails = {}
        for group in sample_evenly(self._undecided(), _SAMPLED_IMAGES):
            for pair in group[:_SAMPLED_MASKS]:
                with suppress(InputError):
                    thumbnails[pair] = _MaskThumbnail(pair.mask.ref)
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

    def _are_disjoint(self) -> bool:
        groups = [list(group.values()) for group in self._thumbnails_by_image()]
        if not groups or not all(mask.is_binary() for group in groups for mask in group):
            return False
        coverage = np.array([np.sum([mask.foreground for mask in group], axis=0) for group in groups])
        return bool(coverage.sum() - np.count_nonzero(coverage) < _MAX_OVERLAP * coverage.sum())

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
    kept = [word for word in words if word not in _NOT_CLASS_NAMES]
    return " ".join(kept) if any(len(word) > 1 or not word.isascii() for word in kept) else ""


def _is_picture(mask: _MaskThumbnail, image: ImageFile) -> bool:
    if not mask.has_flat_areas:
        return True
    if not all(size := read_size(image.ref)):
        return False
    # EXIF may rotate either file.
    return not (have_same_aspect_ratio(mask.full_size, size) or have_same_aspect_ratio(mask.full_size, size[::-1]))


def _mark_same_area(masks: Sequence[_MaskThumbnail]) -> bool:
    """Return whether masks of different images mark nearly the same large area, such as a lens's field of view."""
    marked = np.array([mask.foreground for mask in masks])
    agree = marked.all(axis=0).sum() >= 0.9 * marked.any(axis=0).sum()
    return bool(len(masks) > 1 and agree and marked.mean() > 0.4 and all(mask.is_binary() for mask in masks))
