"""Finding masks by their pixels, where no name marks them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from anysize.formats.masks.names import ImageFile, follows_first_rules, split_words
from anysize.formats.masks.planes import looks_like_mask

_MAX_FILES_OPENED = 2000


def find_masks_by_content(files: Sequence[ImageFile], allow_noise: bool) -> set[ImageFile]:
    """Group the files by folder, file type, and common words, and open one file of each group."""
    words = {file: [word if word.isalpha() else "" for word in split_words(file.stem) or [""]] for file in files}
    if follows_first_rules():
        words = {file: [parts[0], parts[-1]] for file, parts in words.items()}
    counts = Counter(word for parts in words.values() for word in set(parts))
    groups: dict[Hashable, list[ImageFile]] = defaultdict(list)
    # If each image has a folder, there are too many groups to open, so folders with unique names count as one.
    folders = Counter(folder.name for folder in {file.path.parent for file in files})
    are_merged = len(folders) > _MAX_FILES_OPENED / 8 and len(files) < 8 * len(folders) and not follows_first_rules()
    for file, parts in words.items():
        first, last = (word if counts[word] >= len(files) / 4 else "" for word in (parts[0], parts[-1]))
        inner = frozenset(word for word in parts if counts[word] >= len(files) / 4)
        folder = None if are_merged and folders[file.path.parent.name] == 1 else file.path.parent
        if folder is None:
            last = parts[-1] if counts[parts[-1]] >= len(folders) / 4 else ""
        groups[folder, file.path.suffix.lower(), first, last, inner, bool(file.ref.band_files)].append(file)
    masks = set()
    for group in list(groups.values())[:_MAX_FILES_OPENED]:
        if looks_like_mask(group[len(group) // 2].ref, allow_noise):
            masks.update(group)
    return masks
