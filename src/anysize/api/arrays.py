"""Images and labels that are given as arrays. They are written to temporary files, and read as any other data is."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL.Image import Image

from anysize.errors import InputError
from anysize.io.atomic import report_write_errors
from anysize.io.axes import parse_axes
from anysize.io.open import as_raster
from anysize.progress import track
from anysize.structures.traits import TASK_TRAITS

Arrays = Sequence[Any] | np.ndarray | Image
"""A list of arrays or PIL images, an array whose first axis counts them, or a single one."""

ARRAYS_FOLDER = ".arrays"
"""The folder in a run where the files are, while it trains."""

_STORED_AXES = "TZYXC"
_MAX_CLASSIC_TIFF_BYTES = 1 << 31


class _Example(NamedTuple):
    """An image with its labels. The arrays are views, with their axes in the order of `_STORED_AXES`."""

    image: np.ndarray
    axes: str
    """Those of the image, which always end in C."""
    labels: np.ndarray | Image
    """A mask, which ends in C too, a PIL image with a palette, or (objects, points, 3) x, y and visibility."""


@dataclass(frozen=True)
class ArrayData:
    """Arrays that are known to fit each other."""

    splits: dict[str, list[_Example]]
    """The examples by the folder that they are written to, which is "" if there is no validation pair."""
    point_names: tuple[str, ...] | None
    """The names of the keypoints, or None if the labels are masks."""

    @contextmanager
    def write(self, parent: Path | None = None) -> Iterator[Path]:
        """Yield a folder of lossless files in `parent`, or else in the temporary folder, and remove it afterwards."""
        removed = parent / ARRAYS_FOLDER if parent else Path(tempfile.mkdtemp(prefix="anysize-"))
        folder = (removed if parent else removed / "arrays").resolve()
        shutil.rmtree(folder, ignore_errors=True)  # A run that was killed leaves its files behind.
        try:
            with report_write_errors(folder):
                for split, examples in self.splits.items():
                    _write_split(folder / split, examples, self.point_names)
            yield folder
        except InputError as error:
            raise _name_arrays(error, folder) from error.__cause__
        finally:
            shutil.rmtree(removed, ignore_errors=True)


def collect_arrays(
    images: Any,
    labels: Any,
    validation: Any,
    axes: str | None,
    task: str | None,
    point_names: Sequence[str] = (),
) -> ArrayData | None:
    """Check the arrays of a call, or return None if `images` is a path. `point_names` name keypoints that have none."""
    if isinstance(images, str | os.PathLike):
        if labels is not None or validation is not None:
            cause = "labels and validation are for arrays, but the first argument is a path"
            raise InputError(cause, "Pass only the data folder, or a list of arrays and a list of their labels.")
        return None
    if labels is None:
        raise InputError("the images have no labels", "Pass a list with the labels of each as the second argument.")
    given = {"": (images, labels)}
    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise InputError("validation is not a pair", "Pass validation=(images, labels).")
        given = {"train": (images, labels), "val": (validation[0], validation[1])}
    letters = None if axes is None else parse_axes(axes)
    has_points = task in TASK_TRAITS and TASK_TRAITS[task].keypoints
    names = list(point_names)
    splits: dict[str, list[_Example]] = {}
    for split, (split_images, split_labels) in given.items():
        splits[split] = []
        for number, (image, label) in enumerate(_list_pairs(split_images, split_labels, letters, has_points)):
            image_name, label_name = (_name_item(split, kind, number) for kind in ("images", "labels"))
            pixels, order = _read_image(image, letters, image_name)
            if has_points:
                label = _read_points(label, order, names, label_name)
            else:
                label = _read_mask(label, pixels, order, np.shape(image), label_name)
            splits[split].append(_Example(*_reorder(pixels, order), label))
    return ArrayData(splits, tuple(names) if has_points else None)


def locate_data(source: Any, arrays: ArrayData | None) -> AbstractContextManager[Path]:
    """Return a context that gives the path of the data: `source` itself, or a temporary copy of the arrays."""
    return nullcontext(Path(source)) if arrays is None else arrays.write()


def _name_item(split: str, kind: str, number: int | str) -> str:
    return f"{'validation ' if split == 'val' else ''}{kind}[{number}]"


def _name_arrays(error: InputError, folder: Path) -> InputError:
    """Return the error with the arrays' names in place of the paths of their files."""
    pattern = rf"(?:{re.escape(str(folder))}[/\\])?(?:(train|val)[/\\])?(images|labels)[/\\](\d+)\.(?:tif|png)"

    def rename(text: str) -> str:
        return re.sub(pattern, lambda match: _name_item(*match.groups("")), text)

    if error.path is None or not Path(error.path).is_relative_to(folder):
        return error
    path = None if Path(error.path) == folder else rename(str(error.path))
    return InputError(rename(error.cause), error.remedy, path)


def _list_pairs(images: Any, labels: Any, axes: str | None, has_points: bool) -> list[tuple[Any, Any]]:
    is_single = isinstance(images, Image)
    if hasattr(images, "ndim"):
        is_single = images.ndim == len(axes) if axes else images.ndim == 2
        is_single |= not (axes or has_points) and getattr(labels, "ndim", None) == 2
    if is_single:
        return [(images, labels)]
    try:
        images, labels = list(images), list(labels)
    except TypeError:
        cause = f"the images are a {type(images).__name__}, and the labels a {type(labels).__name__}"
        raise InputError(cause, "Pass two lists of NumPy arrays or PIL images.") from None
    if len(images) != len(labels) or not images:
        cause = f"the list of images has the length {len(images)}, and that of their labels {len(labels)}"
        raise InputError(cause, "Pass at least one image, and one item of labels for each image.")
    return list(zip(images, labels, strict=True))


def _as_numbers(item: Any, name: str) -> np.ndarray:
    if isinstance(item, str | os.PathLike):
        raise InputError("this is a path", "Pass arrays or PIL images, or pass the data folder alone.", name)
    try:
        array = np.asarray(item)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"this is not an array ({error})", "Pass a NumPy array or a PIL image.", name) from None
    if array.dtype.kind not in "buif" or not array.ndim:
        cause = f"this {type(item).__name__} has the type {array.dtype} and the shape {array.shape}"
        raise InputError(cause, "Pass an array of numbers.", name)
    return array


def _read_image(image: Any, axes: str | None, name: str) -> tuple[np.ndarray, str]:
    """Return the pixels and their axes. Without `axes`, an array is read as `predict` reads it."""
    if not isinstance(image, Image):
        image = _as_numbers(image, name)
        if axes is not None:
            if len(axes) != image.ndim or not image.size:
                cause = f"the axes {axes} do not fit an array of shape {image.shape}"
                raise InputError(cause, "Give one letter for each axis of an image, in order.", name)
            return (image * np.uint8(255) if image.dtype.kind == "b" else image), axes
    try:
        return as_raster(image).read(), "YXC"
    except InputError as error:
        raise InputError(error.cause, f'{error.remedy} For a stack, pass its axes, as in axes="ZYXC".', name) from None


def _reorder(array: np.ndarray, axes: str) -> tuple[np.ndarray, str]:
    if "C" not in axes:
        array, axes = array[..., None], axes + "C"
    order = "".join(letter for letter in _STORED_AXES if letter in axes)
    return array.transpose([axes.index(letter) for letter in order]), order


def _read_mask(mask: Any, pixels: np.ndarray, axes: str, given: tuple[int, ...], name: str) -> np.ndarray | Image:
    """`pixels` has `axes`, and `given` is the shape with which the user passed the image."""
    values = _as_numbers(mask, name)
    mask_axes = axes.replace("C", "")
    expected = tuple(length for letter, length in zip(axes, pixels.shape, strict=True) if letter != "C")
    has_colours = values.shape[:-1] == expected and values.shape[-1] in (1, 3, 4)
    if values.shape != expected and not has_colours:
        remedy = "Give one value for each pixel of the image."
        if values.ndim > 2 and values.shape == given:
            remedy = 'If they are stacks, pass their axes, as in axes="ZYX" or axes="TYX".'
        elif values.shape == given[1:]:
            remedy = 'If the first axis of the image is its bands, pass axes="CYX".'
        elif values.shape[-1] in (2, 3) and values.size < np.prod(expected):
            remedy += ' If these are points, pass task="keypoints".'
        raise InputError(f"the mask has the shape {values.shape}, and its image the shape {given}", remedy, name)
    if values.dtype.kind == "f" and len(fractions := values[np.isfinite(values) & (values != np.rint(values))]):
        cause = f"the mask holds fractions, such as {fractions[0]:.4g}"
        raise InputError(cause, "Threshold or round it to one whole number for each class or object.", name)
    if isinstance(mask, Image) and mask.mode == "P":
        return mask
    return _reorder(values, mask_axes + "C" if has_colours else mask_axes)[0]


def _read_points(points: Any, axes: str, names: list[str], name: str) -> np.ndarray:
    """Return (objects, points, 3) x, y and visibility. `names` are filled in by the first labels that have points."""
    if set(axes) & set("TZ"):
        raise InputError("keypoints cannot be given for a stack", "Pass its labelled planes as images.", name)
    if isinstance(points, Mapping) and points:
        names[:] = names or map(str, points)
        by_name = {str(key): np.atleast_2d(_as_numbers(value, name)) for key, value in points.items()}
        if by_name.keys() != set(names) or len({value.shape for value in by_name.values()}) > 1:
            cause = f"these labels do not have equally many of each of the keypoints {', '.join(names)}"
            raise InputError(cause, "Give every name in all labels, with NaN for a point that is not labelled.", name)
        points = np.stack([by_name[key] for key in names], axis=1)
    rows = _as_numbers([] if isinstance(points, Mapping) else points, name).astype(np.float64)
    if not rows.size:
        return np.zeros((0, 0, 3))
    if rows.ndim not in (2, 3) or rows.shape[-1] not in (2, 3) or (names and rows.shape[-2] != len(names)):
        count = len(names) or "points"
        remedy = f"Give x and y as ({count}, 2) for one object, or as (objects, {count}, 2)."
        raise InputError(f"the keypoints have the shape {rows.shape}", remedy, name)
    rows = rows.reshape(-1, *rows.shape[-2:])
    names[:] = names or (f"point {number + 1}" for number in range(rows.shape[1]))
    if rows.shape[2] == 2:
        rows = np.concatenate([rows, np.full_like(rows[:, :, :1], 2)], axis=2)
    return np.where(np.isfinite(rows).all(axis=2, keepdims=True), rows, 0)


def _write_split(folder: Path, examples: Sequence[_Example], point_names: Sequence[str] | None) -> None:
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, example in enumerate(track(examples, "Copying arrays")):
        _write_tiff(folder / "images" / f"{number}.tif", example.image, example.axes, is_mask=False)
        if isinstance(example.labels, Image):
            example.labels.save(folder / "labels" / f"{number}.png")
        elif point_names is None:
            _write_tiff(folder / "labels" / f"{number}.tif", example.labels, example.axes, is_mask=True)
    if point_names is not None:
        (folder / "keypoints.json").write_text(json.dumps(_to_coco(examples, point_names)), encoding="utf-8")


def _write_tiff(path: Path, array: np.ndarray, axes: str, *, is_mask: bool) -> None:
    """Write an array whose axes end in YXC plane by plane, so that a memory-mapped stack is never loaded whole."""
    bands, dtype = array.shape[-1], array.dtype.newbyteorder("=")
    if dtype.kind == "b" or (is_mask and dtype.kind != "f" and dtype.itemsize == 8):
        dtype = np.promote_types(np.min_scalar_type(int(array.min())), np.min_scalar_type(int(array.max())))
    if bands == 1:
        array, axes = array[..., 0], axes[:-1]
    planes = (np.ascontiguousarray(array[index], dtype) for index in np.ndindex(array.shape[: axes.index("Y")]))
    tifffile.imwrite(
        path,
        planes,
        shape=array.shape,
        dtype=dtype,
        bigtiff=array.nbytes > _MAX_CLASSIC_TIFF_BYTES,
        photometric="rgb" if bands in (3, 4) else "minisblack",
        planarconfig="contig" if bands > 1 else None,
        extrasamples=["unassalpha"] if bands in (2, 4) else None,
        metadata={"axes": axes.replace("C", "S")},
    )


def _to_coco(examples: Sequence[_Example], names: Sequence[str]) -> dict[str, Any]:
    images, annotations = [], list[dict[str, Any]]()
    for number, example in enumerate(examples):
        height, width = example.image.shape[:2]
        images.append({"id": number, "file_name": f"images/{number}.tif", "height": height, "width": width})
        for points in np.asarray(example.labels):
            entry = {"id": len(annotations) + 1, "image_id": number, "category_id": 1}
            annotations.append(entry | {"keypoints": points.ravel().tolist()})
    categories = [{"id": 1, "name": "object", "keypoints": list(names)}]
    return {"images": images, "annotations": annotations, "categories": categories}
