"""Reading a config's datasets: their pipelines, their class names, and where their files are on this machine."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.formats.settings import SplitPaths
from anysize.interop.section import ConfigSection
from anysize.io.open import list_images, open_stored
from anysize.structures.raster import sample_pixels

_SPLITS = ("train", "val", "test")
_MAX_SAMPLED_MASKS = 100
_MAX_TOTAL_PIXELS = 200_000_000
_SAMPLED_PIXELS_PER_MASK = 1 << 18


@dataclass(frozen=True)
class DatasetDefaults:
    """The default arguments of one of mmsegmentation's dataset classes."""

    image_suffix: str = ".jpg"
    mask_suffix: str = ".png"
    reduce_zero_label: bool = False


DATASET_CLASSES = {
    "ADE20KDataset": DatasetDefaults(reduce_zero_label=True),
    "BaseSegDataset": DatasetDefaults(),
    "BDD100KDataset": DatasetDefaults(),
    "ChaseDB1Dataset": DatasetDefaults(".png", "_1stHO.png"),
    "CityscapesDataset": DatasetDefaults("_leftImg8bit.png", "_gtFine_labelTrainIds.png"),
    "COCOStuffDataset": DatasetDefaults(mask_suffix="_labelTrainIds.png"),
    "CustomDataset": DatasetDefaults(),
    "DarkZurichDataset": DatasetDefaults("_rgb_anon.png", "_gt_labelTrainIds.png"),
    "DRIVEDataset": DatasetDefaults(".png", "_manual1.png"),
    "HRFDataset": DatasetDefaults(".png"),
    "iSAIDDataset": DatasetDefaults(".png", "_instance_color_RGB.png"),
    "ISPRSDataset": DatasetDefaults(".png", reduce_zero_label=True),
    "LIPDataset": DatasetDefaults(),
    "LoveDADataset": DatasetDefaults(".png", reduce_zero_label=True),
    "MapillaryDataset_v1": DatasetDefaults(),
    "MapillaryDataset_v2": DatasetDefaults(),
    "NightDrivingDataset": DatasetDefaults("_leftImg8bit.png", "_gtCoarse_labelTrainIds.png"),
    "PascalContextDataset": DatasetDefaults(),
    "PascalContextDataset59": DatasetDefaults(reduce_zero_label=True),
    "PascalVOCDataset": DatasetDefaults(),
    "PotsdamDataset": DatasetDefaults(".png", reduce_zero_label=True),
    "REFUGEDataset": DatasetDefaults(".png"),
    "STAREDataset": DatasetDefaults(".png", ".ah.png"),
    "SynapseDataset": DatasetDefaults(),
}


def list_datasets(config: ConfigSection, split: str) -> list[ConfigSection]:
    """List the datasets of `train`, `val` or `test` in a 1.x or 0.x config, without wrappers such as RepeatDataset."""

    def unwrap(dataset: ConfigSection) -> list[ConfigSection]:
        return [leaf for inner in _list_wrapped(dataset) for leaf in unwrap(inner)] or [dataset]

    return [leaf for dataset in _list_outermost(config, split) for leaf in unwrap(dataset)]


def get_pipeline(config: ConfigSection, split: str) -> list[ConfigSection]:
    """Return the steps that are applied to a split's first dataset, followed by those of its wrappers."""
    steps: list[ConfigSection] = []
    datasets = _list_outermost(config, split)
    while datasets:
        steps = datasets[0].sections("pipeline") + steps
        datasets = _list_wrapped(datasets[0])
    return steps


def note_sampling(config: ConfigSection) -> None:
    """Note the ways of choosing and preparing training images that are not followed."""
    sampler = config.section("train_dataloader").section("sampler")
    if sampler.kind not in ("", "InfiniteSampler", "DefaultSampler"):
        sampler.note_ignored(f"{sampler.kind} ({sampler.key}). All images are drawn alike")
    members = list_datasets(config, "train")
    for dataset in members:
        dataset.note_unless(indices=None)
        if dataset.values.get("pipeline") != members[0].values.get("pipeline"):
            dataset.note_ignored(f"{dataset.full_key('pipeline')}. All datasets share the first one's")


def _list_outermost(config: ConfigSection, split: str) -> list[ConfigSection]:
    return config.section(f"{split}_dataloader").sections("dataset") or config.section("data").sections(split)


def _list_wrapped(dataset: ConfigSection) -> list[ConfigSection]:
    return dataset.sections("dataset") or dataset.sections("datasets")


def read_class_names(config: ConfigSection) -> tuple[str, ...]:
    """Return the class names that are written in the config, if there are any."""
    for split in _SPLITS:
        for dataset in list_datasets(config, split):
            for section in (dataset.section("metainfo"), dataset):
                if isinstance(names := section.values.get("classes"), list | tuple):
                    return tuple(map(str, names))
    return ()


def reduces_zero_label(config: ConfigSection) -> bool:
    """Return whether mmsegmentation would treat 0 in the training masks as unlabelled."""
    split = next((split for split in _SPLITS if list_datasets(config, split)), None)
    if split is None:
        return False
    for step in get_pipeline(config, split):
        if step.kind == "LoadAnnotations" and "reduce_zero_label" in step:
            return step.get("reduce_zero_label", bool)
    dataset = list_datasets(config, split)[0]
    defaults = DATASET_CLASSES.get(dataset.kind, DatasetDefaults())
    return dataset.get("reduce_zero_label", bool, defaults.reduce_zero_label)


def masks_start_at_one(root: Path, split: SplitPaths, class_count: int) -> bool:
    """Return whether a sample of the split's masks uses the class values 1 to `class_count`.

    People often copy the ADE20K config, which sets `reduce_zero_label`, for masks in which 0 is the background.
    Following the config would silently drop that class, so this check decides instead.
    """
    files = [file for file in list_images(root / split.masks) if file.name.lower().endswith(split.mask_suffix.lower())]
    values: set[float] = set()
    pixels = 0
    for index in np.random.default_rng(0).permutation(len(files))[:_MAX_SAMPLED_MASKS]:
        with suppress(InputError):  # A damaged file is reported later, when the whole dataset is checked.
            raster = open_stored(files[index]).raster
            values.update(np.unique(sample_pixels(raster, _SAMPLED_PIXELS_PER_MASK)[:, :, :3]).tolist())
            pixels += raster.size[0] * raster.size[1]
        if pixels > _MAX_TOTAL_PIXELS:
            break
    values -= {0, 255}
    # If there are many classes, the last few may be too rare to occur in the sample.
    reaches_last_class = class_count - class_count // 10 <= max(values, default=0) <= class_count
    # Half of the classes, or ten of them, must occur. This rules out a binary mask such as {0, 150}.
    has_enough_classes = len(values) >= min(class_count / 2, 10)
    return reaches_last_class and has_enough_classes


def locate(path: str | Path, config_file: Path) -> Path | None:
    """Find a path from a config. A relative one is tried from the working folder, then from those above the config."""
    folders = (Path.cwd(), *config_file.absolute().parents)
    return _find_existing(folder / _to_path(path) for folder in folders)


def find_data(config: ConfigSection, data: str | None) -> tuple[Path, dict[str, SplitPaths]]:
    """Return the data's root folder and its splits. Without splits, the layout is to be detected from the folder.

    If `data` is given, it replaces the config's root, and the config's sub-folders are used only if they are all in it.
    """
    datasets = {split: _expand_folder_lists(list_datasets(config, split)) for split in _SPLITS}
    if data is not None:
        root = _to_path(data).absolute()
        splits = {}
        for name in ("train", "val"):
            if datasets[name]:
                split = _find_split(datasets[name][0], root, replaces_root=True)
                if split is None or split.images == split.masks:
                    return root, {}
                splits[name] = split
        is_usable = "train" in splits and splits["train"] != splits.get("val")
        return root, splits if is_usable else {}

    first = datasets["train"][0] if datasets["train"] else config.make_child("train_dataloader.dataset", {})
    root = _find_root(first)
    splits = {}
    for name, members in datasets.items():
        for index, dataset in enumerate(members):
            split = _find_split(dataset, root)
            if split is None:
                if name != "test":
                    config.note(f"The folders of {dataset.key} were not found, or contain no images.")
            elif name != "test" or split != splits.get("val"):  # Many configs reuse the validation set for testing.
                # Further datasets of one split are named `train+2`, `train+3` and so on.
                splits[f"{name}+{index + 1}" if name in splits else name] = split
    if "train" in splits:
        return root, splits
    if "data_root" not in first:
        raise _data_not_found_error(first, _read_folders(first)[0])
    config.note(f"The layout of {root} is detected from the folder itself.")
    return root, {}


def _expand_folder_lists(datasets: list[ConfigSection]) -> list[ConfigSection]:
    """Split each 0.x dataset that gives lists of folders into one dataset for each entry."""
    expanded = []
    for dataset in datasets:
        keys = [key for key in ("img_dir", "ann_dir", "split") if isinstance(dataset.values.get(key), list | tuple)]
        if not keys:
            expanded.append(dataset)
        for entries in zip(*(dataset.values[key] for key in keys), strict=False):
            expanded.append(replace(dataset, values=dataset.values | dict(zip(keys, entries, strict=True))))
    return expanded


def _read_folders(dataset: ConfigSection) -> tuple[str, str]:
    """Return the image folder and the mask folder as the config writes them, with "" for a missing one."""
    prefix = dataset.section("data_prefix")
    images = prefix.get("img_path", str) or dataset.get("img_dir", str, "")
    masks = prefix.get("seg_map_path", str) or dataset.get("ann_dir", str, "")
    return images, masks


def _find_root(dataset: ConfigSection) -> Path:
    """Return the dataset's `data_root`, or else the nearest folder that contains both its images and its masks."""
    if data_root := dataset.get("data_root", str):
        root = locate(data_root, dataset.path)
        if root is None:
            raise _data_not_found_error(dataset, data_root)
        return root
    folders = _read_folders(dataset)
    images, masks = (locate(folder, dataset.path) if folder else None for folder in folders)
    if images is None or masks is None:
        raise _data_not_found_error(dataset, folders[0])
    return next((folder for folder in (images, *images.parents) if folder in masks.parents), Path(images.anchor))


def _data_not_found_error(dataset: ConfigSection, folder: str) -> InputError:
    cause = f"its data, '{folder}', was not found from here or from the config's folders" if folder else "names no data"
    return InputError(cause, "Give the folder with --data DIR.", dataset.path)


def _find_split(dataset: ConfigSection, root: Path, *, replaces_root: bool = False) -> SplitPaths | None:
    """Return the dataset's paths, relative to `root` if they are inside it, or None if any of them is missing.

    If `replaces_root` is set, paths are resolved in `root` instead of the location in the config.
    """

    def find(text: str) -> Path | None:
        path = _to_path(text)
        if not replaces_root:
            return locate(_to_path(dataset.get("data_root", str, "")) / path, dataset.path)
        parts = [part for part in path.parts if part not in (path.anchor, "..")]
        if "data_root" in dataset and not path.anchor:
            return _find_existing([root.joinpath(*parts)])
        # The path starts with the data's old location, so drop leading folders until it exists.
        return _find_existing(root.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1)))

    def make_relative(path: Path) -> str:
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    image_folder, mask_folder = _read_folders(dataset)
    if image_folder and not mask_folder:  # Test sets often have no labels.
        return None
    images, masks = find(image_folder), find(mask_folder)
    list_name = next((dataset.get(key, str) for key in ("ann_file", "split") if dataset.values.get(key)), None)
    list_file = find(list_name) if list_name else None
    if not (images and masks and images.is_dir() and masks.is_dir()) or (list_name and not list_file):
        return None
    defaults = DATASET_CLASSES.get(dataset.kind, DatasetDefaults(image_suffix="", mask_suffix=""))
    image_suffix = _choose_suffix(dataset, "img_suffix", defaults.image_suffix, images)
    mask_suffix = _choose_suffix(dataset, "seg_map_suffix", defaults.mask_suffix, masks)
    if image_suffix is None or mask_suffix is None:
        return None
    return SplitPaths(
        images=make_relative(images),
        masks=make_relative(masks),
        image_suffix=image_suffix,
        mask_suffix=mask_suffix,
        list_file=make_relative(list_file) if list_file and list_file.is_file() else None,
    )


def _choose_suffix(dataset: ConfigSection, key: str, default: str, folder: Path) -> str | None:
    """Return the dataset's suffix if a file in `folder` has it, "" if none does, or None if there are no images."""
    suffix = dataset.get(key, str, default)
    files = list_images(folder)
    if not files:
        return None
    if any(file.name.lower().endswith(suffix.lower()) for file in files):
        return suffix
    dataset.note(f"Where no file ends in '{suffix}' ({key}), files are paired by their names.")
    return ""


def _to_path(path: str | Path) -> Path:
    """Expand `~`, and accept either kind of slash."""
    return Path(os.path.expanduser(str(path).replace("\\", "/")))  # noqa: PTH111 (Path.expanduser can raise)


def _find_existing(paths: Iterable[Path]) -> Path | None:
    return next((Path(os.path.normpath(path)) for path in paths if os.path.exists(path)), None)  # noqa: PTH110
