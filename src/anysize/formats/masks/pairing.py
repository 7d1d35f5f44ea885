"""Distinguishing masks from images, and pairing them by their folders and names."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import product

from anysize.formats.masks.ambiguity import AmbiguityError
from anysize.formats.masks.by_content import find_masks_by_content
from anysize.formats.masks.candidates import choose_images, choose_masks, find_among_masks, find_derived_beside
from anysize.formats.masks.inner_words import pair_without_inner_word
from anysize.formats.masks.names import (
    MASK_WORDS,
    ROLE_WORDS,
    ImageFile,
    Pair,
    follows_first_rules,
    get_auxiliary_words,
    list_name_starts,
    parse_folders,
    split_words,
)
from anysize.formats.masks.planes import looks_like_mask
from anysize.formats.settings import DataSettings
from anysize.io.open import is_array_file

PairingResult = tuple[list[Pair], list[ImageFile], list[ImageFile]]
"""The pairs, the images without a mask, and the masks without an image."""
_Files = Sequence[ImageFile]
_IsMask = Callable[[ImageFile], bool]
_MayPair = Callable[[ImageFile, ImageFile], bool]
"""Says whether an image and a mask may pair although their folders have different names."""
_Affix = tuple[str, str]
"""A prefix and a suffix."""
_Rule = tuple[_Affix, _Affix]
"""The affix of the images and that of the masks. Files pair if their stems are equal without them."""

_MASK_LETTERS = frozenset({"l", "m"})
"""A stem that ends in one of these, such as `a_L`, may be a mask's."""
_MAX_OTHER_KINDS = 4
_MAX_AFFIXES = 24
_MAX_EXAMPLES = 8
_MAX_NAMESAKES = 32


class _FilesByName:
    """Looks up files by a name. Of many namesakes, as in the folders of videos, only the related ones are returned."""

    def __init__(self, named: Iterable[tuple[Hashable, ImageFile]]) -> None:
        self._files: dict[Hashable, list[ImageFile]] = defaultdict(list)
        self._by_word: dict[Hashable, list[ImageFile]] = defaultdict(list)
        for name, file in named:
            self._files[name].append(file)
        self._limit = math.inf if follows_first_rules() else _MAX_NAMESAKES
        for name, files in self._files.items():
            for file in files if len(files) > self._limit else ():
                for word in _list_folder_words(file):
                    self._by_word[name, word].append(file)

    def find(self, name: Hashable, partner: ImageFile) -> list[ImageFile]:
        """Return the files of this name, or if they are many, those that share a rare folder word with `partner`."""
        files = self._files.get(name, [])
        if len(files) <= self._limit:
            return files
        groups = (self._by_word.get((name, word), []) for word in _list_folder_words(partner))
        return min((group for group in groups if 0 < len(group) <= _MAX_NAMESAKES), key=len, default=[])


def _list_folder_words(file: ImageFile) -> list[str]:
    """Return the words of a file's folders, each whole folder name, and all of them together."""
    rest = file.folders.rest
    return list(dict.fromkeys([*" ".join(rest).split(), *rest, "/".join(rest), "/".join(rest[:-1])]))


def find_pairs(files: _Files, settings: DataSettings) -> PairingResult:
    """Pair images with masks. The masks are recognised by `data.masks`, else by their names, else by their content."""
    if settings.masks is not None:
        # Other kinds of mask are not images, unless the images are also in a folder that is named for masks.
        kept: _Files = [file for file in files if file.folders.role != "mask" or path_contains(file, settings.masks)]
        if settings.images or all(path_contains(file, settings.masks) for file in kept):
            kept = files
        return pair_by(kept, lambda file: path_contains(file, settings.masks), settings.images, settings.parts)
    best: PairingResult = [], list(files), []
    ambiguity = None
    for is_mask, by_name in _propose_mask_tests(files, settings.images):
        if ambiguity is not None and not by_name:
            break
        try:
            result = pair_by(files, is_mask, settings.images, settings.parts)
        except AmbiguityError as error:
            if ambiguity is None and (by_name or not best[0]):
                ambiguity = error
            continue
        # Prefer pairing by content only if it finds over twice as many pairs as pairing by name.
        if len(result[0]) > len(best[0]) * (1 if by_name else 2):
            best = result
        pairs, unpaired_images, unpaired_masks = best
        if pairs and unpaired_images and not follows_first_rules():
            working_files = find_among_masks([pairs[0].image, *unpaired_images], [pairs[0].mask])
            unpaired_images = [image for image in unpaired_images if image not in working_files]
        if ambiguity is None and 2 * len(pairs) > len(unpaired_images) + len(unpaired_masks):
            break
    if ambiguity is not None:
        raise ambiguity
    return best


def pair_by(files: _Files, is_mask: _IsMask, text: str | None, parts: bool | None = None) -> PairingResult:
    """Pair the masks with those other files whose paths contain `text`. `parts` is the setting `data.parts`."""
    masks = [file for file in files if is_mask(file)]
    images = [file for file in files if not is_mask(file) and path_contains(file, text)]
    if not masks or not images:
        return [], images, masks
    derived = set() if follows_first_rules() else find_derived_beside(images, masks) | find_among_masks(images, masks)
    all_images = images
    images = [image for image in images if image not in derived]
    on_both_sides = {image.folders.rest for image in images} & {mask.folders.rest for mask in masks}

    def may_pair(image: ImageFile, mask: ImageFile) -> bool:
        # If two videos each have a folder of images and one of masks, their files never pair with each other.
        return image.folders.rest == mask.folders.rest or not {image.folders.rest, mask.folders.rest} <= on_both_sides

    pairs = _pair_by_folder(images, masks)
    pairs += _pair_within_splits(images, masks, pairs, None)
    pairs += _pair_within_splits(images, masks, pairs, may_pair)
    for _ in range(_MAX_OTHER_KINDS):
        if not (additional := _pair_another_kind(pairs, _unpaired(masks, pairs), may_pair)):
            break
        pairs += additional
    if leftover := _unpaired(masks, pairs):
        pairs += _pair_by_longer_name(pairs, images, leftover)
        if 2 * len(leftover := _unpaired(masks, pairs)) >= len(images) and not follows_first_rules():
            pairs += pair_without_inner_word(images, leftover)
    chosen = choose_masks(pairs, parts)
    return chosen, _unpaired(all_images, chosen), _unpaired(masks, pairs)


def path_contains(file: ImageFile, text: str | None) -> bool:
    return text is None or text.replace("\\", "/").casefold() in f"/{file.name.casefold()}"


def _unpaired(files: _Files, pairs: Sequence[Pair]) -> list[ImageFile]:
    paired = {file.name for pair in pairs for file in (pair.image, pair.mask)}
    return [file for file in files if file.name not in paired]


def _propose_mask_tests(files: _Files, image_text: str | None) -> Iterator[tuple[_IsMask, bool]]:
    """Yield tests for whether a file is a mask, the most reliable first, each with whether it uses the name."""
    yield (lambda file: file.folders.role == "mask"), True
    markers = {}
    for file in files:
        words = split_words(file.path.stem)
        last_word = words[-1:] if len(words) > 1 else []
        markers[file] = MASK_WORDS.intersection(words) | _MASK_LETTERS.intersection(last_word)
    # `a_L` may also be a photograph of a left eye, so a few such files are opened.
    lettered = [file for file in files if markers[file] and markers[file] <= _MASK_LETTERS]
    if not any(looks_like_mask(file.ref, allow_noise=True) for file in lettered[:: len(lettered) // 3 + 1]):
        markers |= dict.fromkeys(lettered, frozenset())
    yield (lambda file: bool(markers[file])), True
    # The images may have a mask word too, as in seg_01.png with seg_01_mask.png, so each word is also tried alone.
    for word, _ in Counter(word for found in markers.values() for word in sorted(found)).most_common(4):
        yield {file for file in files if word in markers[file]}.__contains__, True
    if image_text is not None:
        yield (lambda file: not path_contains(file, image_text)), False
    else:
        for allow_noise in (False, True):
            yield find_masks_by_content(files, allow_noise).__contains__, False


def _pair_by_folder(images: _Files, masks: _Files) -> list[Pair]:
    """Pair masks whose folder is named after an image (`masks/a/1.png`), or contains only one (`a/masks/1.png`)."""
    images_below = Counter(folder for image in images for folder in _list_folders(image))
    only_image = {
        folder: image
        for image in images
        for folder in _list_folders(image)
        if images_below[folder] == 1 and parse_folders((folder.rpartition("/")[2],)).rest
    }
    # A folder for each image counts only if that is how most of the dataset is laid out.
    if 2 * len(set(only_image.values())) <= max(len(images), 2):
        only_image = {}
    # A folder that contains images is named after a sequence, not after an image.
    sequence_names = {folder.rpartition("/")[2].casefold() for folder in images_below}
    by_stem = _FilesByName((image.stem, image) for image in images if image.stem not in sequence_names)
    pairs = []
    for mask in masks:
        folders = _list_folders(mask)
        name = folders[-1].rpartition("/")[2].casefold() if folders else ""
        matches = [image for image in by_stem.find(name, mask) if mask.folders.split in (None, image.folders.split)]
        if len(matches) != 1:
            matches = [only_image[folder] for folder in folders if folder in only_image]
        if matches:
            pairs.append(Pair(matches[0], mask))
    return pairs


def _list_folders(file: ImageFile) -> list[str]:
    return [file.name[: slash.start()] for slash in re.finditer("/", file.name)]


def _pair_within_splits(images: _Files, masks: _Files, earlier: list[Pair], may_pair: _MayPair | None) -> list[Pair]:
    splits_with_masks = {mask.folders.split for mask in masks}
    images, masks = _unpaired(images, earlier), _unpaired(masks, earlier)
    pairs: list[Pair] = []
    for split, _ in Counter(image.folders.split for image in images).most_common():
        # The images or the masks of all splits may be in one folder.
        candidates = [
            mask
            for mask in masks
            if mask.folders.split == split or (split not in splits_with_masks and None in (split, mask.folders.split))
        ]
        in_split = [image for image in images if image.folders.split == split]
        pairs += choose_images(_pair_by_name(in_split, candidates, may_pair, earlier + pairs))
    return pairs


def _pair_another_kind(pairs: Sequence[Pair], leftover: _Files, may_pair: _MayPair) -> list[Pair]:
    """Pair the unpaired masks of a split if they give most of its images an additional mask."""
    found = []
    for split in dict.fromkeys(mask.folders.split for mask in leftover):
        images = list(dict.fromkeys(pair.image for pair in pairs if pair.mask.folders.split == split))
        additional = _pair_by_name(images, [mask for mask in leftover if mask.folders.split == split], may_pair)
        covers_most = 2 * len({pair.image for pair in additional}) > len(images)
        if covers_most and len({pair.mask for pair in additional}) == len(additional):
            found += additional
    return found


def _pair_by_longer_name(pairs: Sequence[Pair], images: _Files, leftover: _Files) -> list[Pair]:
    """Pair the unpaired masks whose names start with an image's name, such as `a_mask_2` or `a_hair` with `a`."""
    mask_stems = {pair.image: pair.mask.unpadded_stem for pair in pairs}
    by_stem = _FilesByName((image.unpadded_stem, image) for image in images)
    found = []
    for mask in leftover:
        stem = mask.unpadded_stem
        starts = list_name_starts(stem)
        matches = next(filter(None, (by_stem.find(start, mask) for start in reversed(starts))), [])
        matches = [image for image in matches if mask.folders.split in (None, image.folders.split)]
        if len(matches) > 1:
            matches = [image for image in matches if image.folders.rest == mask.folders.rest[: len(image.folders.rest)]]
        if len(matches) == 1:
            # `a_2` is the mask of a missing image, unless the mask that `a` already has is numbered too.
            numbered = re.compile(re.escape(matches[0].unpadded_stem) + r"[\W_]*\d")
            if not numbered.match(stem) or numbered.match(mask_stems.get(matches[0], "")):
                found.append(Pair(matches[0], mask))
    # Each mask's name may go on in another way, such as with the time at which it was drawn.
    if not pairs and len(images) < 2 * len(found) == 2 * len({pair.image for pair in found}):
        return [] if follows_first_rules() else found
    # An image that has no mask so far only accepts a kind of mask that other images have.
    kinds = {pair.kind for pair in (*pairs, *found) if pair.image in mask_stems}
    return [pair for pair in found if pair.kind in kinds]


def _pair_by_name(images: _Files, masks: _Files, may_pair: _MayPair | None, earlier: Sequence[Pair] = ()) -> list[Pair]:
    """Pair by the rules that match the most names, and repeat with the files that are left.

    A file may get several partners. Without `may_pair`, files pair only if their folders have the same names.
    `earlier` are the dataset's other pairs, which serve as examples of its prefixes and suffixes.
    """
    if not images:
        return []
    earlier_in_split = sum(pair.image.folders.split == images[0].folders.split for pair in earlier)
    min_pairs = max(earlier_in_split, min(len(images), len(masks))) / 2
    pairs: list[Pair] = []
    while images and masks:
        rules = _find_best_rules(images, masks, min_pairs, earlier[:_MAX_EXAMPLES])
        found = _apply_rules(images, masks, rules, may_pair)
        if not found:
            break
        pairs += found
        images, masks = _unpaired(images, found), _unpaired(masks, found)
    return pairs


def _find_best_rules(images: _Files, masks: _Files, min_pairs: float, examples: Sequence[Pair]) -> list[_Rule]:
    """Return the rules that tie for the most pairs. A rule with an unusual affix must make at least `min_pairs`."""
    equal_stems = Counter(file.unpadded_stem for file in images) & Counter(file.unpadded_stem for file in masks)
    if equal_stems.total() == len(masks):
        return [(("", ""), ("", ""))]
    image_names = _count_stripped_names(images, [pair.image for pair in examples])
    mask_names = _count_stripped_names(masks, [pair.mask for pair in examples])
    scores = {}
    for rule in product(image_names, mask_names):
        first, second = image_names[rule[0]], mask_names[rule[1]]
        pairs = sum(min(first[name], second[name]) for name in first.keys() & second.keys())
        is_usual = all(map(_is_usual, rule))
        if pairs and (is_usual or (pairs >= min_pairs and not _differ_only_in_numbers(rule))):
            scores[rule] = pairs, is_usual
    best = max(scores.values(), default=None)
    return [rule for rule, score in scores.items() if score == best]


def _count_stripped_names(files: _Files, examples: _Files) -> dict[_Affix, Counter[str]]:
    """For each likely affix, count the names that are left when it is stripped."""
    counts: Counter[_Affix] = Counter()
    for file in [*files[:: max(len(files) // 2000, 1)], *examples]:
        stem = file.unpadded_stem
        words = list(re.finditer(r"[^\W\d_]+|\d+", stem))
        prefixes = ["", *(stem[: word.end()] for word in words[:2])]
        suffixes = ["", *(stem[word.start() :] for word in words[-4:])]
        for affix in product(prefixes, suffixes):
            name = _strip_affix(file, affix)
            if name or (name == "" and _is_usual(affix)):
                counts[affix] += 1
    repeated = [affix for affix, number in counts.most_common() if number > 1 and not _is_usual(affix)]
    affixes = [*filter(_is_usual, counts), *repeated[:_MAX_AFFIXES]]
    if len(files) == 1:
        # Nothing can repeat in a single file, so every affix without a number is tried.
        affixes += [affix for affix in counts if not re.search(r"\d", "".join(affix))]
    return {
        affix: Counter(name for file in files if (name := _strip_affix(file, affix)) is not None)
        for affix in dict.fromkeys(affixes)
    }


def _strip_affix(file: ImageFile, affix: _Affix) -> str | None:
    """Return the file's stem without the affix, or None if it does not have the affix."""
    stem, (prefix, suffix) = file.unpadded_stem, affix
    if not (stem.startswith(prefix) and stem[len(prefix) :].endswith(suffix)):
        return None
    return stem[len(prefix) : len(stem) - len(suffix)].strip(" _-.") if prefix or suffix else stem


def _is_usual(affix: _Affix) -> bool:
    return all(word in ROLE_WORDS for word in split_words(" ".join(affix)))


def _differ_only_in_numbers(rule: _Rule) -> bool:
    """Such a rule would pair the image `a_1` with the mask `a_2`, which belongs to another image."""
    sides = [split_words(" ".join(affix)) for affix in rule]
    first, second = ([word for word in words if not word.isdigit() and word not in ROLE_WORDS] for words in sides)
    return first == second and all(any(word.isdigit() for word in words) for words in sides)


def _apply_rules(images: _Files, masks: _Files, rules: Sequence[_Rule], may_pair: _MayPair | None) -> list[Pair]:
    masks_of: dict[ImageFile, list[ImageFile]] = defaultdict(list)
    for image_affix, mask_affix in rules:
        names = ((_strip_affix(mask, mask_affix), mask) for mask in masks)
        index = _FilesByName(
            ((name, () if may_pair else mask.folders.rest), mask) for name, mask in names if name is not None
        )
        for image in images:
            for mask in index.find((_strip_affix(image, image_affix), () if may_pair else image.folders.rest), image):
                if may_pair is None or may_pair(image, mask):
                    masks_of[image].append(mask)
    images_of: dict[ImageFile, list[ImageFile]] = defaultdict(list)
    for image, candidates in masks_of.items():
        for mask in _keep_closest_names(image, list(dict.fromkeys(candidates)), are_images=False):
            images_of[mask].append(image)
    return [
        Pair(image, mask)
        for mask, candidates in images_of.items()
        for image in _keep_closest_names(mask, candidates, are_images=True)
    ]


def _keep_closest_names(file: ImageFile, candidates: list[ImageFile], are_images: bool) -> list[ImageFile]:
    if len(candidates) == 1:
        return candidates
    folder_words = set(split_words(" ".join(file.folders.rest)))
    numbers = set(re.findall(r"\d+", file.stem))
    non_image_words = get_auxiliary_words() - {"rgb", "color", "colour"}
    # Each score breaks the ties of the one before it.
    scores: tuple[Callable[[ImageFile], int], ...] = (
        # A mask that was thresholded from an image is named after it more closely than a drawn one.
        lambda other: are_images or follows_first_rules() or "otsu" not in split_words(other.name),
        lambda other: len(folder_words.intersection(split_words(" ".join(other.folders.rest)))),
        lambda other: are_images and other.folders.role == "image",
        lambda other: are_images and non_image_words.isdisjoint(Pair(file, other).kind.words),
        lambda other: are_images and not is_array_file(other.path),
        lambda other: len(numbers.intersection(re.findall(r"\d+", other.stem))),
        lambda other: other.path.name.startswith(file.path.name) or file.path.name.startswith(other.path.name),
        lambda other: other.path.stem == file.path.stem,
        lambda other: other.stem == file.stem,
    )
    for score in scores:
        best = max(map(score, candidates))
        candidates = [other for other in candidates if score(other) == best]
    return candidates
