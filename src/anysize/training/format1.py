"""Recovering which images a run of format 1 trained on. Later formats store that as an `ImageHistory`."""

import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from anysize.data.dataset import Dataset
from anysize.data.history import ImageHistory, format1_checksum, pack, short_digest
from anysize.data.open import open_dataset
from anysize.errors import InputError
from anysize.formats.masks.names import canonical_split, split_words
from anysize.formats.settings import DataSettings
from anysize.plan.plan import Plan
from anysize.training.state import list_images

Checksums = dict[str, tuple[int, int]]
"""The size and CRC of each image and label file, by its path below the data's folder."""


def stored_checksums(state: Mapping[str, Any]) -> Checksums:
    return {name: (size, checksum) for name, (size, _, checksum) in state.get("fingerprints", {}).items()}


def current_checksums(dataset: Dataset) -> Checksums:
    root = dataset.root if dataset.root.is_dir() else dataset.root.parent
    records = [*dataset.splits["train"], *dataset.splits["val"]]
    is_label = {record.image: False for record in records} | {record.labels: True for record in records}
    checksums = {}
    for path in filter(Path.is_file, is_label):
        name = (Path(os.path.relpath(path, root)) if path.anchor == root.anchor else path).as_posix()
        checksums[name] = format1_checksum(path, is_label=is_label[path])
    return checksums


def history_from_state(state: Mapping[str, Any]) -> ImageHistory | None:
    """Read the history from a checkpoint, which lists the sorted training images and then the validation images.

    The result is None if the boundary between the two lists cannot be found.
    """
    names = list(state.get("files", {}))
    # The checksums of the images come first, in the same order, and those of the label files follow.
    digests = [short_digest(*checksum) for checksum in islice(stored_checksums(state).values(), len(names))]
    first_val = _first_validation_image(names)
    if first_val is None or len(digests) != len(names):
        return None
    return ImageHistory(trained=pack(digests[:first_val]), held_out=pack(digests[first_val:]), has_checksums=True)


def history_of_all(checksums: Checksums) -> ImageHistory:
    """Assume that every image was trained on, which is the safe choice where the split is unknown."""
    return ImageHistory(trained=pack(short_digest(*checksum) for checksum in checksums.values()), has_checksums=True)


def _first_validation_image(names: list[str]) -> int | None:
    paths = list(map(PurePosixPath, names))
    is_val = ["val" in map(canonical_split, split_words(str(path.parent))) for path in paths]
    if is_val and not is_val[0] and is_val[-1] and is_val == sorted(is_val):
        return is_val.index(True)
    # The sorted order restarts at the boundary. Mask datasets were sorted as strings, and others by path components.
    by_text = [index for index in range(1, len(names)) if names[index] < names[index - 1]]
    by_components = [index for index in range(1, len(paths)) if paths[index] < paths[index - 1]]
    restarts = min(by_text, by_components, key=len)
    return restarts[0] if len(restarts) == 1 else None


def history_from_data(plan: Plan, data: DataSettings) -> ImageHistory | None:
    """Split `data` as the run did, if it is at the run's path or has the run's statistics. Otherwise return None."""
    if plan.data.group != "image" or data.path is None:
        return None
    try:
        dataset = open_dataset(data, task=plan.task)
    except InputError:
        return None
    found, stored = dataset.survey.input, plan.input
    is_same_path = plan.data.path is not None and Path(plan.data.path) == Path(data.path).resolve()
    is_same_data = found.channels == stored.channels and np.allclose(
        [found.mean, found.std], [stored.mean, stored.std], rtol=1e-9, atol=0
    )
    if not (is_same_path or is_same_data):
        return None
    return ImageHistory().add(image.use for image in list_images(dataset))
