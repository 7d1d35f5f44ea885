"""Telling masks from images."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from anysize.data.masks.homes import further_masks, pair_by_home
from anysize.data.masks.naming import MASK_WORDS, words
from anysize.data.masks.pairing import AmbiguityError, File, MayCross, Pair, pair_up, unpaired
from anysize.data.masks.planes import looks_like_mask
from anysize.data.masks.rivals import one_image_each, one_labelling_each
from anysize.formats.settings import DataSettings

IsMask = Callable[[File], bool]
Found = tuple[list[Pair], list[File], list[File]]
"""The pairs, the images without a mask and the masks without an image."""

_LAST_LETTERS = frozenset({"l", "m"})
_GROUPS_OPENED = 2000
_RIVAL_ROUNDS = 4


def find_pairs(files: Sequence[File], settings: DataSettings) -> Found:
    """Masks are told by the settings, or else by folder or file name, or else by what the files hold."""
    if settings.masks is not None:
        # Masks of other kinds are not images, unless all the files lie below a folder that is named for masks.
        kept = [file for file in files if file.place.role != "mask" or holds_text(file, settings.masks)]
        kept = list(files) if settings.images or all(holds_text(file, settings.masks) for file in kept) else kept
        return pair_by(kept, lambda file: holds_text(file, settings.masks), settings.images, settings.parts)
    best: Found = [], list(files), []
    doubt = None
    for is_mask, by_name in _ways(files, settings.images):
        if doubt is not None and not by_name:
            break
        try:
            found = pair_by(files, is_mask, settings.images, settings.parts)
        except AmbiguityError as error:
            doubt = doubt or (error if by_name or not best[0] else None)
            continue
        # Looks may overrule names only by explaining far more.
        if len(found[0]) > len(best[0]) * (1 if by_name else 2):
            best = found
        if doubt is None and 2 * len(best[0]) > len(best[1]) + len(best[2]):
            break
    if doubt is not None:
        raise doubt
    return best


def pair_by(files: Sequence[File], is_mask: IsMask, text: str | None, parts: bool | None = None) -> Found:
    masks = [file for file in files if is_mask(file)]
    images = [file for file in files if not is_mask(file) and holds_text(file, text)]
    if not masks or not images:
        return [], images, masks
    liked = {image.place.rest for image in images} & {mask.place.rest for mask in masks}

    def may_cross(image: File, mask: File) -> bool:
        """Folders that each have their like on the other side, as two videos do, do not lend each other files."""
        return image.place.rest == mask.place.rest or not {image.place.rest, mask.place.rest} <= liked

    pairs = pair_by_home(images, masks)
    for rule in (None, may_cross):
        pairs += _within_splits(unpaired(images, pairs), unpaired(masks, pairs), masks, pairs, rule)
    for _ in range(_RIVAL_ROUNDS):
        if not (rivals := _rivals(pairs, unpaired(masks, pairs), may_cross)):
            break
        pairs += rivals
    if spare := unpaired(masks, pairs):
        pairs += further_masks(pairs, images, spare)
    chosen = one_labelling_each(pairs, parts)
    return chosen, unpaired(images, chosen), unpaired(masks, pairs)


def _within_splits(
    images: Sequence[File],
    spare: Sequence[File],
    masks: Sequence[File],
    made: Sequence[Pair],
    may_cross: MayCross | None,
) -> list[Pair]:
    pairs: list[Pair] = []
    with_masks = {mask.place.split for mask in masks}
    for split, _ in Counter(image.place.split for image in images).most_common():
        # Either side may lie in one folder for all splits.
        candidates = [
            mask
            for mask in spare
            if mask.place.split == split or (split not in with_masks and None in (split, mask.place.split))
        ]
        own = [image for image in images if image.place.split == split]
        pairs += one_image_each(pair_up(own, candidates, may_cross, [*made, *pairs]))
    return pairs


def _rivals(pairs: Sequence[Pair], spare: Sequence[File], may_cross: MayCross) -> list[Pair]:
    """The spare masks that would serve most of a split's images too."""
    found = []
    for split in dict.fromkeys(mask.place.split for mask in spare):
        images = list(dict.fromkeys(pair.image for pair in pairs if pair.mask.place.split == split))
        own = pair_up(images, [mask for mask in spare if mask.place.split == split], may_cross)
        if 2 * len({pair.image for pair in own}) > len(images) and len({pair.mask for pair in own}) == len(own):
            found += own
    return found


def holds_text(file: File, text: str | None) -> bool:
    return text is None or text.replace("\\", "/").casefold() in f"/{file.name.casefold()}"


def _ways(files: Sequence[File], images: str | None) -> Iterator[tuple[IsMask, bool]]:
    """Ways to tell the masks, the surest first, and whether each goes by names."""
    yield from ((is_mask, True) for is_mask in _by_name(files))
    if images is not None:
        yield (lambda file: not holds_text(file, images)), False
    else:
        yield from ((_by_content(files, roughly), False) for roughly in (False, True))


def _by_name(files: Sequence[File]) -> Iterator[IsMask]:
    yield lambda file: file.place.role == "mask"
    marks = {file: _marks(file) for file in files}
    # A last letter may also stand for the left eye.
    lettered = [file for file in files if marks[file] and marks[file] <= _LAST_LETTERS]
    if not any(looks_like_mask(file.path, roughly=True) for file in lettered[:: len(lettered) // 3 + 1]):
        marks |= dict.fromkeys(lettered, frozenset())
    yield lambda file: bool(marks[file])
    # The images may have such a word too, as in seg_01.png with seg_01_mask.png.
    for word, _ in Counter(word for found in marks.values() for word in sorted(found)).most_common(4):
        yield lambda file, word=word: word in marks[file]  # type: ignore[misc]


def _marks(file: File) -> frozenset[str]:
    parts = words(file.path.stem)
    return MASK_WORDS.intersection(parts) | _LAST_LETTERS.intersection(parts[1:][-1:])


def _by_content(files: Sequence[File], roughly: bool) -> IsMask:
    """Judge files that are named alike by one of them."""
    groups: dict[tuple[object, ...], list[File]] = defaultdict(list)
    ends = {file: [word if word.isalpha() else "" for word in words(file.stem) or [""]] for file in files}
    common = Counter(word for parts in ends.values() for word in {parts[0], parts[-1]})
    for file, parts in ends.items():
        first, last = (word if common[word] >= len(files) / 4 else "" for word in (parts[0], parts[-1]))
        groups[file.path.parent, file.path.suffix.lower(), first, last].append(file)
    opened = list(groups.values())[:_GROUPS_OPENED]
    flat = (group for group in opened if looks_like_mask(group[len(group) // 2].path, roughly))
    return {file for group in flat for file in group}.__contains__
