"""Writing YOLO's labels: a text file for each image, and one `data.yaml` that names the classes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

from anysize.formats.coco import encode_keypoints
from anysize.formats.export import Destination, EncodedPlane, ImageResult, SeriesShape, StillImageExporter
from anysize.formats.outlines import COCO_CLEARANCE, join_rings, trace_outlines
from anysize.io.atomic import atomic_file, write_text
from anysize.io.digest import value_digest
from anysize.structures.keypoints import PointNames

UNEDITED_KEY = "unedited_labels"
"""Under this key, `data.yaml` lists the digests by which training recognises the files that nobody has edited."""
_BOX_MARGIN, _MIN_BOX_MARGIN = 0.1, 4
"""The box of a pose is larger than its points by this share of its longer side, and by at least these pixels."""


class YoloExporter(StillImageExporter):
    name = "yolo"
    tables = ("data.yaml",)

    def explain_refusal(self, series: SeriesShape) -> str | None:
        names = self.schema.keypoints
        if names is not None and len({len(category.keypoints) for category in names.categories}) > 1:
            return "YOLO needs the same number of keypoints in every category"
        return super().explain_refusal(series)

    def endings(self, series: SeriesShape) -> list[str]:
        return [".txt"]

    def encode(self, result: ImageResult) -> Iterable[Any]:
        sides = np.array(result.image.size[::-1])
        decimals = len(str(sides.max())) + 3
        names = self.schema.keypoints
        rows = self._list_polygons(result, sides) if names is None else _list_poses(result, names, sides)
        return (" ".join(f"{value:.{decimals}f}".rstrip("0").rstrip(".") for value in row) for row in rows)

    def _list_classes(self) -> list[int]:
        """Return the indices of the classes in YOLO's order, which is that of their values."""
        indices = (index for index in range(len(self.schema.classes)) if index != self.schema.background)
        return sorted(indices, key=lambda index: self.schema.classes[index].value)

    def _list_polygons(self, result: ImageResult, sides: np.ndarray) -> Iterator[list[float]]:
        numbers = {index: number for number, index in enumerate(self._list_classes())}
        for outline in trace_outlines(result, COCO_CLEARANCE):
            ring = join_rings([ring for rings in outline.parts for ring in rings])
            yield [numbers[outline.class_index], *(ring / sides).ravel().tolist()]

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        with atomic_file(destination.path(".txt")) as file:
            file.writelines(f"{row}\n".encode() for row in planes[0].entries())

    def write_tables(self, planes: Sequence[EncodedPlane], folder: Path) -> None:
        names = self.schema.keypoints
        content: dict[str, Any]
        if names is None:
            content = {"names": dict(enumerate(self.schema.classes[index].name for index in self._list_classes()))}
        else:
            content = _describe_poses(names)
        content[UNEDITED_KEY] = " ".join(labels_digest(plane.name, plane.entries()) for plane in planes)
        write_text(folder / self.tables[0], yaml.safe_dump(content, allow_unicode=True, sort_keys=False))


def labels_digest(name: str, rows: Iterable[str]) -> str:
    """Return a digest of one file's rows, in any order. `name` is that of the file or of its image."""
    total = sum(int(value_digest(row.split()), 16) for row in rows if row.strip())
    return value_digest(PurePosixPath(name).name.partition(".")[0], total)


def _list_poses(result: ImageResult, names: PointNames, sides: np.ndarray) -> Iterator[list[float]]:
    assert result.labels.objects is not None
    numbers = {category.id: number for number, category in enumerate(names.categories)}
    for entry in encode_keypoints(result.labels.objects, names):
        corner, extent = np.reshape(entry["bbox"], (2, 2))
        margin = max(_BOX_MARGIN * extent.max(), _MIN_BOX_MARGIN)
        box = (np.array([corner - margin, corner + extent + margin]) / sides).clip(0, 1)
        points = np.reshape(entry["keypoints"], (-1, 3)).astype(np.float64)
        points[:, :2] = (points[:, :2] / sides).clip(0, 1)
        yield [numbers[entry["category_id"]], *box.mean(axis=0), *(box[1] - box[0]), *points.ravel()]


def _describe_poses(names: PointNames) -> dict[str, Any]:
    first = names.categories[0].keypoints
    content: dict[str, Any] = {
        "names": {number: category.name for number, category in enumerate(names.categories)},
        "kpt_shape": [len(first), 3],
        "kpt_names": {number: list(category.keypoints) for number, category in enumerate(names.categories)},
    }
    partners = dict(names.flip_pairs) | {second: one for one, second in names.flip_pairs}
    if partners and all(category.keypoints == first for category in names.categories):
        content["flip_idx"] = [first.index(partners[name]) if name in partners else i for i, name in enumerate(first)]
    return content
