"""Writing a set of ROIs, as ImageJ's ROI Manager saves it."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from anysize.formats.export import Destination, EncodedPlane, Exporter, ImageResult, SeriesShape
from anysize.formats.features import list_rings, make_features, plane_checksum
from anysize.io.atomic import atomic_file

ROIS_ENDING = ".rois.zip"
_MAX_GROUPS = 255
_MAX_SHORT_COORDINATE = 60_000
"""A polygon's corners are stored in 16 bits, of which ImageJ reads the top 5,000 values as negative."""
_MAX_POLYGON_CORNERS = (1 << 16) - 1
_MOVE, _LINE, _CLOSE = 0, 1, 4


class ImageJExporter(Exporter):
    """A ROI's group is its class. ImageJ keeps the names of groups in its settings, so every ROI lists them."""

    name = "imagej"

    def explain_refusal(self, series: SeriesShape) -> str | None:
        if len(self._number_groups()) > _MAX_GROUPS:
            return f"ImageJ has only {_MAX_GROUPS} groups for the model's classes"
        return None

    def endings(self, series: SeriesShape) -> list[str]:
        return [ROIS_ENDING]

    def encode(self, result: ImageResult) -> Iterable[Any]:
        features = make_features(result._replace(rows=None), self.schema)
        return ([found.properties["id"], found.class_index, found.geometry] for found in features)

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        series, groups = destination.series, self._number_groups()
        names, colours = self.schema.names, self.schema.colours().tolist()
        listed = "".join(f"group{group}: {quote(names[index])}\n" for index, group in groups.items())
        with atomic_file(destination.path(ROIS_ENDING)) as file, zipfile.ZipFile(file, "w") as archive:
            for _, plane, entries in planes:
                seen = Counter[str]()
                checksum = plane_checksum((names[index], list_rings(geometry)) for _, index, geometry in entries())
                for number, class_index, geometry in entries():
                    roi = _make_roi(geometry)
                    # The name is also that of a file. roifile cannot store letters that take two UTF-16 units.
                    roi.name = re.sub(r"[^\w .+-]|[^\0-\uffff]", "_", f"{names[class_index]} {number}")
                    seen[roi.name] += 1
                    roi.name += f" {seen[roi.name]}" if seen[roi.name] > 1 else ""
                    roi.group, roi.props = groups[class_index], f"{listed}checksum: {checksum}\n"
                    roi.stroke_color = bytes([255, *colours[class_index]])
                    if series.is_stack:
                        roi.position = (plane.t or 0) * series.slices + (plane.z or 0) + 1
                        roi.t_position = (plane.t or 0) + 1 if series.frames > 1 else 0
                        roi.z_position = (plane.z or 0) + 1 if series.slices > 1 else 0
                        roi.name += f"_{roi.position}"
                    archive.writestr(zipfile.ZipInfo(f"{roi.name}.roi"), roi.tobytes(), zipfile.ZIP_DEFLATED)

    def _number_groups(self) -> dict[int, int]:
        indices = (index for index in range(len(self.schema.classes)) if index != self.schema.background)
        return {index: group for group, index in enumerate(indices, 1)}


def read_group_names(rois: Iterable[Any]) -> dict[int, str]:
    """Return the classes that predicted ROIs list in their properties, by group."""
    lines = (line for text in {roi.props for roi in rois} for line in re.findall(r"(?m)^group(\d{1,3}): ?(\S+)", text))
    return {int(group): unquote(name) for group, name in sorted(lines)}


def read_checksums(rois: Iterable[Any]) -> set[float]:
    return {
        float(found) for text in {roi.props for roi in rois} for found in re.findall(r"(?m)^checksum: ?(\d+)", text)
    }


def _make_roi(geometry: dict[str, Any]) -> Any:
    """Return a point, a traced outline, or for an object with holes or several parts a composite ROI."""
    from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

    kind = geometry["type"]
    # ImageJ's points have pixel centres at whole numbers, and its rings do not repeat their first corner.
    rings = [np.array(ring) - 0.5 if kind == "Point" else np.array(ring[:-1]) for ring in list_rings(geometry)]
    corners = np.concatenate(rings)
    roi, start = ImagejRoi(version=228), np.floor(corners.min(axis=0)).astype(np.int32)
    (roi.left, roi.top), (roi.right, roi.bottom) = start.tolist(), np.ceil(corners.max(axis=0)).astype(int).tolist()
    if kind == "Point":
        roi.roitype, roi.options = ROI_TYPE.POINT, ROI_OPTIONS.SUB_PIXEL_RESOLUTION
        roi.n_coordinates, roi.integer_coordinates, roi.subpixel_coordinates = 1, np.zeros((1, 2), np.int32), corners
    elif len(rings) == 1 and corners.max() <= _MAX_SHORT_COORDINATE and len(corners) <= _MAX_POLYGON_CORNERS:
        roi.roitype, roi.n_coordinates, roi.integer_coordinates = ROI_TYPE.TRACED, len(corners), corners - start
    else:
        commands = (np.column_stack([np.where(np.arange(len(ring)), _LINE, _MOVE), ring]) for ring in rings)
        roi.roitype, roi.multi_coordinates = ROI_TYPE.RECT, np.concatenate([np.append(c, _CLOSE) for c in commands])
        roi.shape_roi_size = len(roi.multi_coordinates)
    return roi
