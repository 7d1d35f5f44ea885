"""Which files are the images and masks of which split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from anysize.data.folders import DataFiles, relative_name
from anysize.data.formats import panoptic
from anysize.data.masks.lists import find_lists, listed
from anysize.data.masks.naming import SPLITS, canonical_split, place_of, words
from anysize.data.masks.pairing import File, Pair
from anysize.data.masks.roles import Found, find_pairs, holds_text, pair_by
from anysize.data.splits import in_order
from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.settings import DataSettings, SplitPaths
from anysize.io.open import is_image


class NoMasksError(InputError):
    """The folder holds no images with masks. It may still hold labels of another kind."""


@dataclass
class Layout:
    root: Path
    files: DataFiles
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    """Data with no split has one entry, `train`."""
    findings: list[Finding] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    """The files that are not images."""

    @property
    def pairs(self) -> list[Pair]:
        return list(dict.fromkeys(pair for own in self.splits.values() for pair in own))

    @property
    def has_parts(self) -> bool:
        return any(own[0].parts for own in self.splits.values())

    def describe(self) -> str:
        pair = next(iter(self.splits.values()))[0]
        return f"images with masks, such as {pair.image.name} with {pair.mask.name}"

    def note_unpaired(self, images: Sequence[File], masks: Sequence[File]) -> None:
        for files, noun, other in ((images, "image", "mask"), (masks, "mask", "image")):
            if files:
                message = f"Left out: {count(len(files), noun)} with no {other}."
                self.findings.append(Finding("warning", message, tuple(file.name for file in files)))


def find_layout(root: Path, settings: DataSettings, files: DataFiles) -> Layout:
    layout = Layout(root, files)
    for name, paths in settings.splits.items():
        # `train+2` is more of `train`.
        if pairs := _explicit(layout, name, paths, settings):
            split = layout.splits.setdefault(canonical_split(name.partition("+")[0]), [])
            split[:] = dict.fromkeys([*split, *pairs])
    if layout.splits:
        layout.others = [path for path in root.iterdir() if path.is_file()]
    else:
        _discover(layout, settings)
    layout.splits = in_order(layout.splits)
    layout.findings += _on_rivals(layout.pairs)
    return layout


def _on_rivals(pairs: Sequence[Pair]) -> list[Finding]:
    reasons: dict[str, tuple[Pair, list[File]]] = {}
    for pair in pairs:
        for reason, masks in pair.passed:
            reasons.setdefault(reason, (pair, []))[1].extend(masks)
    return [
        Finding(
            "note",
            f"Masks such as {pair.mask.name} are read, and not those such as {masks[0].name}, because {reason}; "
            "--set data.masks=TEXT takes those whose paths hold the text.",
            tuple(mask.name for mask in masks),
        )
        for reason, (pair, masks) in reasons.items()
    ]


def _files(paths: Iterable[Path], root: Path, below: Path) -> list[File]:
    """`paths` lie in `below`, from which their places are read."""
    start, depth = "" if below == root else f"{relative_name(below, root)}/", len(below.parts)
    return [File(path, start + "/".join(path.parts[depth:]), place_of(path.parts[depth:-1])) for path in paths]


def _discover(layout: Layout, settings: DataSettings) -> None:
    root = layout.root
    named = [] if settings.masks is None else _files(filter(is_image, layout.files.everything_below(root)), root, root)
    paths = layout.files.below(root, chosen=[file.path for file in named if holds_text(file, settings.masks)])
    layout.others = [path for path in paths if not is_image(path)]
    id_folders = set(panoptic.id_folders(layout.others))
    files = _files((path for path in paths if is_image(path) and path.parent not in id_folders), root, root)
    pairs, images, masks = _pair_with_corrections(layout, files, settings)
    if not pairs:
        cause = f"no image has a mask among its {count(len(files), 'image file')} ({some((f.name for f in files), 4)})"
        remedy = "Put files of the same names in images/ and masks/, or mark the masks with --set data.masks=TEXT."
        raise NoMasksError((cause if files else "the folder holds no images") + _unread(layout.others), remedy, root)
    layout.note_unpaired(images, masks)
    split_of = {pair: pair.image.place.split or pair.mask.place.split for pair in pairs}
    if len(set(split_of.values())) == 1 and _apply_lists(layout, pairs):
        return
    if not any(split_of.values()):
        split_of |= _splits_in_names(layout, pairs)
    for pair, split in split_of.items():
        layout.splits.setdefault(split or "train", []).append(pair)
    if any(split_of.values()) and (loose := Counter(split_of.values())[None]):
        message = f"Taken as training data: {count(loose, 'image')} outside the folders of the splits."
        layout.findings.append(Finding("note", message, tuple(p.image.name for p in pairs if not split_of[p])))


def _pair_with_corrections(layout: Layout, files: Sequence[File], settings: DataSettings) -> Found:
    """Pair the files by their names. A corrected prediction needs no guess, since its record names its image."""
    corrections = layout.files.corrections(layout.root)
    edited = {correction.output.path for correction in corrections}
    pairs, images, masks = find_pairs([file for file in files if file.path not in edited], settings)
    labelled = {correction.image for correction in corrections}
    images = [file for file in images if file.path not in labelled]
    by_path = {file.path: file for file in files}
    corrected = [
        Pair(by_path[image], by_path[output.path]) for output, image in corrections if output.file.role == "mask"
    ]
    # Id rasters, and masks beside masks in parts, are read as annotations.
    if not corrected or (pairs and pairs[0].parts):
        return pairs, images, masks
    counts = Counter(pair.image for pair in corrected)
    image, number = counts.most_common(1)[0]
    if number > 1:
        names = some(pair.mask.name for pair in corrected if pair.image == image)
        raise InputError(f"has several corrected predictions: {names}", "Keep only the right one.", image.path)
    message = f"Predictions that a person has corrected are labels: {count(len(corrected), 'image')}."
    layout.findings.append(Finding("note", message, tuple(pair.mask.name for pair in corrected)))
    if replaced := [pair.mask.name for pair in pairs if pair.image in counts]:
        message = f"Corrected predictions take the place of {count(len(replaced), 'other mask')}."
        layout.findings.append(Finding("warning", message, tuple(replaced)))
    pairs = [pair for pair in pairs if pair.image not in counts] + corrected
    return sorted(pairs, key=lambda pair: pair.image.name), images, masks


def _unread(others: Sequence[Path]) -> str:
    """Labels of a kind that is not read are likely to be what the folder has most of."""
    counts = Counter(path.suffix.lower() for path in others).most_common(2)
    kinds = " and ".join(count(number, f"{suffix} file") for suffix, number in counts if suffix)
    return f", and the labels cannot be read from its {kinds}" if kinds else ""


def _splits_in_names(layout: Layout, pairs: Sequence[Pair]) -> dict[Pair, str]:
    """As in `train_1.png` and `test_1.png`, if every image is named so and some are for training."""
    named = {}
    for pair in pairs:
        splits = SPLITS.keys() & map(canonical_split, words(pair.image.path.stem))
        if len(splits) != 1:
            return {}
        named[pair] = splits.pop()
    if not {"train"} < set(named.values()):
        return {}
    layout.findings.append(Finding("note", "The splits are read from the images' names."))
    return named


def _apply_lists(layout: Layout, pairs: Sequence[Pair]) -> bool:
    for split, path in find_lists(layout.others).items():
        chosen, findings = listed(path, pairs)
        layout.findings += findings
        if chosen:
            layout.splits[split] = chosen
            message = f"The {split} split is the {count(len(chosen), 'image')} in {relative_name(path, layout.root)}."
            layout.findings.append(Finding("note", message))
    taken = {pair for chosen in layout.splits.values() for pair in chosen}
    rest = [pair for pair in pairs if pair not in taken]
    if taken and rest and layout.splits.setdefault("train", rest) is not rest:
        message = f"Left out: {count(len(rest), 'image')} that no list names."
        layout.findings.append(Finding("warning", message, tuple(pair.image.name for pair in rest)))
    return bool(taken)


def _explicit(layout: Layout, name: str, paths: SplitPaths, settings: DataSettings) -> list[Pair]:
    def located(text: str) -> Path:
        path = layout.root / Path(text).expanduser()
        return path if path.exists() else layout.root / Path(text.replace("\\", "/")).expanduser()

    def side(folder: Path, suffix: str) -> dict[Path, File]:
        everything = [path for path in layout.files.everything_below(folder) if is_image(path)]
        found = [path for path in layout.files.below(folder, chosen=everything) if is_image(path)]
        ending = [path for path in found if path.name.casefold().endswith(suffix.casefold())]
        files = _files(ending or found, layout.root, folder)
        return {file.path: replace(file, place=file.place._replace(split=None)) for file in files}

    folders = located(paths.images), located(paths.masks)
    if missing := [folder for folder in folders if not folder.is_dir()]:
        layout.findings.append(Finding("warning", f"data.splits.{name} is not used: there is no folder {missing[0]}."))
        return []
    images, masks = side(folders[0], paths.image_suffix), side(folders[1], paths.mask_suffix)
    files = list((images | masks).values())
    if images.keys() == masks.keys():
        pairs, lone_images, lone_masks = find_pairs(files, settings)
    else:
        # Where one side's files include the other's, the narrower side keeps them.
        mask_paths = masks.keys() - images.keys() if images.keys() < masks.keys() else masks.keys()
        pairs, lone_images, lone_masks = pair_by(files, lambda file: file.path in mask_paths, None, settings.parts)
    if not pairs:
        cause = f"none of its {count(len(images), 'image')} has a mask in {folders[1]}"
        raise InputError(cause, f"Check data.splits.{name}; an image and its mask share a name.", folders[0])
    if paths.list_file is None:
        layout.note_unpaired(lone_images, lone_masks)
        return pairs
    pairs, findings = listed(located(paths.list_file), pairs)
    if not pairs:
        raise InputError(f"names none of the images in {folders[0]}", "List one name a line.", located(paths.list_file))
    layout.findings += findings
    return pairs
