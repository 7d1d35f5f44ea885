"""Pairing masks whose mark stands in the middle of the name, as in `scan_dots_003` for the image `scan_003`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from anysize.formats.masks.names import ROLE_WORDS, ImageFile, Pair, split_words


def pair_without_inner_word(images: Sequence[ImageFile], masks: Sequence[ImageFile]) -> list[Pair]:
    """Pair names that are equal without the words for images and masks, and those that many masks but no image has."""
    image_words = {word for image in images for word in split_words(image.stem)}
    counts = Counter(word for mask in masks for word in set(split_words(mask.stem)) if word.isalpha())
    marks = ROLE_WORDS | {word for word in counts.keys() - image_words if 2 * counts[word] >= len(images)}

    def describe(file: ImageFile) -> Hashable:
        return file.folders.split, *(word for word in split_words(file.unpadded_stem) if word not in marks)

    by_name: dict[Hashable, list[ImageFile]] = defaultdict(list)
    for image in images:
        by_name[describe(image)].append(image)
        by_name[describe(image), image.folders.rest].append(image)
    pairs = []
    for mask in masks:
        matches = by_name.get((describe(mask), mask.folders.rest)) or by_name.get(describe(mask), [])
        if len(matches) == 1 and matches[0].unpadded_stem != mask.unpadded_stem:
            pairs.append(Pair(matches[0], mask))
    return pairs if 2 * len(pairs) >= len(images) else []
