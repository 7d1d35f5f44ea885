"""Drawn tissue with twenty cells, and partial labels of it in several formats."""

import cv2
import numpy as np

from annotating import write_json
from fixtures_data import save
from labelling import write_coco, write_labelme
from tool_files import make_roi, qupath_object, write_rois

SIZE = 128, 160
CENTRES = [(20 + 30 * column, 19 + 30 * row) for row in range(4) for column in range(5)]
CENTRES[8] = CENTRES[7][0] + 15, CENTRES[7][1]  # It touches an outlined one.
OUTLINED = 0, 7, 11, 14, 18
RINGS = [cv2.ellipse2Poly(centre, (8, 8), 0, 0, 359, 20)[:-1] for centre in CENTRES]
DISCS = np.array([cv2.fillPoly(np.zeros(SIZE, np.uint8), [ring], 1) for ring in RINGS], bool)
IS_OUTLINED, IS_DISC = DISCS[list(OUTLINED)].any(axis=0), DISCS.any(axis=0)
FORMS = "ids", "classes", "imagej", "qupath", "labelme", "coco"
STROKES = [("cell", [[x - 5, y], [x + 5, y]]) for x, y in np.take(CENTRES, OUTLINED, axis=0).tolist()]
STROKES += [("background", [[10, 34], [70, 34]]), ("background", [[90, 94], [150, 94]])]


def write_tissue(path, seed):
    """Purple discs on uneven pink, which is darker in places than the discs are in others."""
    rng = np.random.default_rng(seed)
    shading = cv2.resize(rng.uniform(-25, 25, (4, 5)), SIZE[::-1], interpolation=cv2.INTER_CUBIC)[:, :, None]
    pixels = np.where(IS_DISC[:, :, None], [130, 100, 190], [200, 130, 160]) + shading + rng.normal(0, 6, (*SIZE, 3))
    save(path, pixels.clip(0, 255).astype(np.uint8))
    return path


def write_labels(folder, form, shapes, kind="polygon", images=2):
    """`shapes` are names with their corners. They are polygons, or lines that are three pixels wide."""
    entries = {}
    for number in range(images):
        image = write_tissue(folder / "images" / f"{'abcd'[number]}.png", number)
        if form in ("ids", "classes"):
            mask = np.zeros(SIZE, np.uint8)
            for index, (name, points) in enumerate(shapes, 1):
                value = index if form == "ids" else 1 + (name == "background")
                if kind == "polygon":
                    cv2.fillPoly(mask, [np.array(points)], value)
                elif form == "classes" or name != "background":
                    cv2.polylines(mask, [np.array(points)], False, value, 2)
            save(folder / "masks" / image.name, mask)
        elif form == "imagej":
            rois = [make_roi(points, "POLYGON" if kind == "polygon" else "POLYLINE") for _, points in shapes]
            write_rois(image.with_suffix(".zip"), rois)
        elif form == "qupath":
            features = [qupath_object(points, name) for name, points in shapes]
            for feature, (_, points) in zip(features, shapes, strict=True):
                if kind != "polygon":
                    feature["geometry"] = {"type": "LineString", "coordinates": points}
            write_json(image.with_suffix(".geojson"), {"type": "FeatureCollection", "features": features})
        elif form == "labelme":
            write_labelme(image, [(name, points, kind) for name, points in shapes])
        entries[f"images/{image.name}"] = [{"segmentation": [np.ravel(points).tolist()]} for _, points in shapes]
    if form == "coco":
        write_coco(folder / "labels.json", entries, size=SIZE)
    return folder


def outlines(which=OUTLINED):
    return [("cell", RINGS[index].tolist()) for index in which]
