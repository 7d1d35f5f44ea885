"""Finding which files are the images and the masks of which split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.formats.annotations import FindingLog
from anysize.formats.bands import join_band_files, restore_path
from anysize.formats.image_finder import sort_splits, split_of_setting
from anysize.formats.index import FileIndex, relative_name, without_segment_ids
from anysize.formats.layouts.cell_tracking import find_cell_tracking_pairs
from anysize.formats.layouts.numbering import correct_numbering
from anysize.formats.layouts.outliers import drop_copies, drop_discarded, drop_odd_pairs, undo_stand_ins
from anysize.formats.layouts.unpaired import is_in_good_folder, select_members
from anysize.formats.masks.ambiguity import find_selecting_option
from anysize.formats.masks.candidates import choose_masks, mark_labelled_folders
from anysize.formats.masks.comparing import read_size, sample_evenly
from anysize.formats.masks.names import ImageFile, Pair, parse_folders
from anysize.formats.masks.pairing import PairingResult, find_pairs, pair_by, path_contains
from anysize.formats.settings import DataSettings, SplitPaths
from anysize.formats.split_files import ExampleLookup, SplitExample
from anysize.formats.splits import assign_splits, skip_test_split
from anysize.io.arrays import TEXT_SUFFIXES, ImageWithMasks, is_text_matrix
from anysize.io.ome_zarr import list_label_images
from anysize.io.open import is_array_file, is_image, open_stored
from anysize.io.source import ImageRef

_NOT_LABELS = frozenset({"", ".md", ".pdf", ".py", ".ipynb", ".db", ".ini", ".html", ".prj", ".tfw", ".pgw", ".jgw"})


class NoMasksError(InputError):
    """The folder contains no images with masks. It may still contain labels of another kind."""


class ImageWithoutMask(NamedTuple):
    """An image of the dataset that has no mask."""

    file: ImageFile
    split: str


@dataclass
class MaskLayout:
    """The pairs of an image and a mask in a folder."""

    root: Path
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    """Data with no split has one entry, `train`."""
    others: list[Path] = field(default_factory=list)
    """The files that are not images."""
    log: FindingLog = field(default_factory=FindingLog)
    """The findings that are reported if this layout is used."""
    without_mask: list[ImageWithoutMask] = field(default_factory=list)
    are_objects: bool = False
    """The layout declares that each value of a mask is one object."""

    @property
    def pairs(self) -> list[Pair]:
        return list(dict.fromkeys(pair for pairs in self.splits.values() for pair in pairs))

    @property
    def has_parts(self) -> bool:
        """Whether each image has a binary mask for each of its objects or classes."""
        return any(pairs[0].parts for pairs in self.splits.values())


def find_mask_layout(index: FileIndex) -> MaskLayout:
    """Pair the folders of `data.splits`, or else all images in the folder."""
    layout = MaskLayout(index.given)
    for name, paths in index.settings.splits.items():
        split = split_of_setting(name)
        try:
            pairs = _pair_stated_folders(layout, index, name, paths)
        except InputError as error:
            skip_test_split(layout.log, split, error)
            continue
        if pairs:
            layout.splits[split] = list(dict.fromkeys([*layout.splits.get(split, ()), *pairs]))
    if layout.log.lost_test_split is not None:
        layout.splits.pop("test", None)
    if layout.splits:
        layout.others = [path for path in layout.root.iterdir() if path.is_file()]
    elif layout.log.lost_test_split is not None:
        raise layout.log.lost_test_split
    else:
        _discover_layout(layout, index)
    layout.splits = {name: list(map(_restore_paths, pairs)) for name, pairs in sort_splits(layout.splits).items()}
    layout.without_mask = [image._replace(file=restore_path(image.file)) for image in layout.without_mask]
    _drop_unlabelled_splits(layout)
    _report_other_candidates(layout)
    return layout


def _restore_paths(pair: Pair) -> Pair:
    image, mask = restore_path(pair.image), restore_path(pair.mask)
    return pair if image is pair.image and mask is pair.mask else replace(pair, image=image, mask=mask)


def _drop_unlabelled_splits(layout: MaskLayout) -> None:
    has_unlabelled_test = "test" not in layout.splits and any(image.split == "test" for image in layout.without_mask)
    for split in dict.fromkeys(image.split for image in layout.without_mask if image.split not in layout.splits):
        names = tuple(image.file.name for image in layout.without_mask if image.split == split)
        message = f"Left out: {count(len(names), 'image')} with no mask. Nothing in the {split} split is labelled."
        # Competitions withhold the masks of both `val` and `test`.
        is_withheld = split == "test" or (split == "val" and has_unlabelled_test)
        layout.log.findings.append(
            Finding("note" if is_withheld else "warning", message, names, images_left_out=len(names))
        )
    layout.without_mask = [image for image in layout.without_mask if image.split in layout.splits]


def _report_other_candidates(layout: MaskLayout) -> None:
    by_reason: dict[str, tuple[Pair, list[ImageFile]]] = {}
    for pair in layout.pairs:
        for reason, rejected in pair.rejected:
            by_reason.setdefault(reason, (pair, []))[1].extend(rejected)
    for reason, (pair, masks) in by_reason.items():
        message = f"Masks such as {pair.mask.name} are read, and not those such as {masks[0].name}, because {reason}."
        others = [pair.image, pair.mask, *(mask for _, group in pair.rejected for mask in group if mask != masks[0])]
        if option := find_selecting_option("masks", masks[0], others):
            message += f" To read those instead, use {option}."
        layout.log.findings.append(Finding("note", message, tuple(mask.name for mask in masks)))


def _review_pairs(layout: MaskLayout, result: PairingResult, settings: DataSettings) -> PairingResult:
    """Correct what pairing by name got wrong. Of the images without a mask, only those of the dataset are returned."""
    pairs, lone_images, lone_masks = result
    if settings.label_rules > 1:
        pairs, undone = undo_stand_ins(pairs, lone_images)
        result = pairs, lone_images + [pair.image for pair in undone], lone_masks + [pair.mask for pair in undone]
        pairs, lone_images, lone_masks = correct_numbering(result, settings.mask_offset, layout.log)
        pairs = drop_copies(drop_odd_pairs(pairs, layout.log), layout.log)
        if lone_masks:
            # A folder of masks that is not read lacks no images.
            unread = {mask.path.parent for pair in pairs for _, group in pair.rejected for mask in group}
            unread -= {pair.mask.path.parent for pair in pairs}
            lone_masks = [mask for mask in lone_masks if mask.path.parent not in unread]
    return pairs, select_members(lone_images, pairs, layout.root, layout.log), lone_masks


def _report_lone_masks(layout: MaskLayout, masks: Sequence[ImageFile]) -> None:
    layout.log.masks_without_image += [mask.path for mask in masks]
    if masks:
        message = f"Left out: {count(len(masks), 'mask')} with no image."
        layout.log.findings.append(Finding("warning", message, tuple(mask.name for mask in masks)))


def _describe_files(paths: Iterable[Path], root: Path, folder: Path) -> list[ImageFile]:
    """Describe paths below `folder`. Only its subfolders determine a file's split and role."""
    start, depth = "" if folder == root else f"{relative_name(folder, root)}/", len(folder.parts)
    return [
        ImageFile(path, start + "/".join(path.parts[depth:] or [path.name]), parse_folders(path.parts[depth:-1]))
        for path in paths
    ]


def _discover_layout(layout: MaskLayout, index: FileIndex) -> None:
    root, settings = layout.root, index.settings
    chosen = []
    if settings.masks is not None:
        everything = _describe_files(filter(is_image, index.folders.all_files(root)), root, root)
        chosen = [file.path for file in everything if path_contains(file, settings.masks)]
    paths = index.folders.data_files(root, chosen)
    layout.others = [path for path in paths if not is_image(path)]
    others = set(layout.others)
    files = _describe_files((path for path in without_segment_ids(paths) if path not in others), root, root)
    files = [_reread_split(file, index) for file in files]
    if settings.masks is None and settings.images is None:
        if settings.label_rules > 1:
            files = drop_discarded(files, layout.log)
        files = list(mark_labelled_folders(files))
    lone_images: list[ImageFile] = []
    if settings.label_rules > 1 and (found := find_cell_tracking_pairs(files, settings, layout.log)):
        (pairs, lone_masks), layout.are_objects = found, True
    else:
        result = _pair_zarr_labels(files, settings) or _pair_with_corrections(layout, index, files)
        if not result[0]:
            result = _pair_text_masks(layout, files, settings)
        if result[0]:
            pairs, lone_images, lone_masks = _review_pairs(layout, result, settings)
        elif pairs := _pair_array_variables(files):
            lone_masks = []
        else:
            raise _explain_no_masks(layout, files)
    _report_lone_masks(layout, lone_masks)
    _assign_splits(layout, index, pairs, lone_images)


def _pair_zarr_labels(files: Sequence[ImageFile], settings: DataSettings) -> PairingResult | None:
    """Pair OME-Zarr images with the label images inside them, if they have any."""
    stores = [file for file in files if file.path.suffix.lower() == ".zarr" and path_contains(file, settings.images)]
    pairs = []
    for store in stores:
        for path in list_label_images(store.path):
            mask = ImageFile(
                path, f"{store.name}/{relative_name(path, store.path)}", store.folders._replace(role="mask")
            )
            if path_contains(mask, settings.masks):
                pairs.append(Pair(store, mask))
    if not (pairs := choose_masks(pairs, settings.parts)):
        return None
    paired = {pair.image for pair in pairs}
    return pairs, [store for store in stores if store not in paired], []


def _pair_text_masks(layout: MaskLayout, images: Sequence[ImageFile], settings: DataSettings) -> PairingResult:
    """Pair images with matrices of numbers in text files, if those have the images' sizes."""
    paths = [path for path in layout.others if path.suffix.lower() in TEXT_SUFFIXES]
    if not any(all(read_size(ImageRef(path))) for path in sample_evenly(paths, 3)):
        return [], [], []
    files = _describe_files(paths, layout.root, layout.root)
    masks = {file for file in files if path_contains(file, settings.masks) and is_text_matrix(file.path)}
    files = [*images, *(file for file in files if file in masks)]
    result = pair_by(files, masks.__contains__, settings.images, settings.parts)
    if not any(read_size(pair.image.ref) == read_size(pair.mask.ref) for pair in sample_evenly(result[0], 4)):
        return [], [], []
    used = {mask.path for mask in masks}
    layout.others = [path for path in layout.others if path not in used]
    return result


def _pair_array_variables(files: Sequence[ImageFile]) -> list[Pair]:
    """Pair each NumPy or MATLAB file that holds an image beside its mask with itself."""
    pairs = []
    for file in files:
        with suppress(InputError):
            if is_array_file(file.path) and isinstance(open_stored(file.ref), ImageWithMasks):
                pairs.append(Pair(file, file))
    return pairs


def _reread_split(file: ImageFile, index: FileIndex) -> ImageFile:
    """Return the file without the split that only the name of a project folder gave it."""
    if file.folders.split is None or not index.project_folders:
        return file
    return replace(file, folders=file.folders._replace(split=index.split_of(file.path)))


def _assign_splits(layout: MaskLayout, index: FileIndex, pairs: Sequence[Pair], images: Sequence[ImageFile]) -> None:
    """Put the pairs, and the `images` that have no mask, into splits."""
    examples = [SplitExample(p.image.path, p.mask.path, p.image.folders.split or p.mask.folders.split) for p in pairs]
    labelled_splits = {example.split or "train" for example in examples}
    examples += [SplitExample(image.path, None, image.folders.split) for image in images]
    # Data for anomaly detection has only good parts in `train`, and all its masks in `test`.
    good = tuple(image.name for image in images if image.folders.split == "train" and is_in_good_folder(image))
    if good and len(labelled_splits) == 1 and "train" not in labelled_splits and index.settings.label_rules > 1:
        (split,) = labelled_splits
        examples = [example._replace(split="train") if example.split == split else example for example in examples]
        message = (
            f"The train folder has only images that contain nothing, and all masks are in the {split} split. "
            f"So the two are used together as training data, and no {split} split is kept."
        )
        layout.log.findings.append(Finding("note", message, good))
    splits = assign_splits(index, examples, layout.log)
    for pair, names in zip(pairs, splits, strict=False):
        for name in names:
            layout.splits.setdefault(name or "train", []).append(pair)
    for image, names in zip(images, splits[len(pairs) :], strict=True):
        layout.without_mask += [ImageWithoutMask(image, name or "train") for name in names]
    outside = tuple(pair.image.name for pair, names in zip(pairs, splits, strict=False) if None in names)
    if 0 < len(outside) < len(pairs):
        message = f"Taken as training data: {count(len(outside), 'image')} outside the folders of the splits."
        layout.log.findings.append(Finding("note", message, outside))


def _explain_no_masks(layout: MaskLayout, files: Sequence[ImageFile]) -> NoMasksError:
    cause = "the folder holds no images"
    if files:
        names = some((file.name for file in files), 4)
        cause = f"no image has a mask among its {count(len(files), 'image file')} ({names})"
    # If the labels are in a format that is not read, they are likely to be the commonest of the other files.
    suffixes = Counter(path.suffix.lower() for path in layout.others if path.suffix.lower() not in _NOT_LABELS)
    if kinds := " and ".join(count(number, f"{suffix} file") for suffix, number in suffixes.most_common(2)):
        cause += f", and the labels cannot be read from its {kinds}"
    remedy = "Put files of the same names in images/ and masks/, or mark the masks with --set data.masks=TEXT."
    return NoMasksError(cause, remedy, layout.root)


def _pair_with_corrections(layout: MaskLayout, index: FileIndex, files: Sequence[ImageFile]) -> PairingResult:
    """Pair the files by their names. A corrected prediction needs no guess, since its record names its image."""
    corrections = index.folders.corrections(layout.root)
    edited = {correction.output.path for correction in corrections}
    files = join_band_files(files, index, layout.log)
    unedited = [file for file in files if file.ref.path not in edited]
    pairs, lone_images, lone_masks = find_pairs(unedited, index.settings)
    labelled = {correction.image for correction in corrections}
    lone_images = [file for file in lone_images if file.ref.path not in labelled]
    by_path = {path: file for file in files for path in (file.ref.path, *file.ref.band_files)}
    corrected = [
        Pair(by_path[image], by_path[output.path])
        for output, image in corrections
        if output.file.role == "mask" and image in by_path
    ]
    # Edited id rasters, and edited masks beside binary masks, are read as annotations instead.
    if not corrected or (pairs and pairs[0].parts):
        return pairs, lone_images, lone_masks
    counts = Counter(pair.image for pair in corrected)
    image, number = counts.most_common(1)[0]
    if number > 1:
        names = some(pair.mask.name for pair in corrected if pair.image == image)
        raise InputError(f"has several corrected predictions: {names}", "Keep only the right one.", image.path)
    message = f"Predictions that a person has corrected are labels: {count(len(corrected), 'image')}."
    layout.log.findings.append(Finding("note", message, tuple(pair.mask.name for pair in corrected)))
    if replaced := [pair.mask.name for pair in pairs if pair.image in counts]:
        message = f"Corrected predictions take the place of {count(len(replaced), 'other mask')}."
        layout.log.findings.append(Finding("warning", message, tuple(replaced)))
    pairs = [pair for pair in pairs if pair.image not in counts] + corrected
    return sorted(pairs, key=lambda pair: pair.image.name), lone_images, lone_masks


def _pair_stated_folders(layout: MaskLayout, index: FileIndex, name: str, paths: SplitPaths) -> list[Pair]:
    """Return the pairs of the entry `name` of `data.splits`."""

    def list_images(folder: Path, suffix: str) -> dict[Path, ImageFile]:
        everything = list(filter(is_image, index.folders.all_files(folder)))
        found = list(filter(is_image, index.folders.data_files(folder, chosen=everything)))
        with_suffix = [path for path in found if path.name.casefold().endswith(suffix.casefold())]
        files = _describe_files(with_suffix or found, layout.root, folder)
        return {file.path: replace(file, folders=file.folders._replace(split=None)) for file in files}

    image_folder, mask_folder = index.resolve(paths.images), index.resolve(paths.masks)
    if missing := [folder for folder in (image_folder, mask_folder) if not folder.is_dir()]:
        message = f"data.splits.{name} is not used: there is no folder {missing[0]}."
        layout.log.findings.append(Finding("warning", message))
        return []
    images, masks = list_images(image_folder, paths.image_suffix), list_images(mask_folder, paths.mask_suffix)
    files = join_band_files(list((images | masks).values()), index, layout.log)
    if images.keys() == masks.keys():
        pairs, lone_images, lone_masks = find_pairs(files, index.settings)
    else:
        # If one side's files include all of the other's, the shared files belong to the smaller side.
        mask_paths = masks.keys() - images.keys() if images.keys() < masks.keys() else masks.keys()
        parts = index.settings.parts
        pairs, lone_images, lone_masks = pair_by(files, lambda file: file.ref.path in mask_paths, None, parts)
    if not pairs:
        cause = f"none of its {count(len(images), 'image')} has a mask in {mask_folder}"
        raise InputError(cause, f"Check data.splits.{name}; an image and its mask share a name.", image_folder)
    pairs, lone_images, lone_masks = _review_pairs(layout, (pairs, lone_images, lone_masks), index.settings)
    if paths.list_file is None:
        _report_lone_masks(layout, lone_masks)
    else:
        list_file = index.resolve(paths.list_file)
        examples = [SplitExample(pair.image.path, pair.mask.path) for pair in pairs]
        listed = ExampleLookup(examples + [SplitExample(image.path, None) for image in lone_images]).read_list(
            list_file
        )
        lone_images = [lone_images[position - len(pairs)] for position in listed.members if position >= len(pairs)]
        if not (pairs := [pairs[position] for position in listed.members if position < len(pairs)]):
            raise InputError(f"names none of the images in {image_folder}", "List one name per line.", list_file)
        layout.log.findings += listed.report()
    layout.without_mask += [ImageWithoutMask(image, split_of_setting(name)) for image in lone_images]
    return pairs
