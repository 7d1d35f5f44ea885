"""What every exporter must do: its files read back as the same labels, and are laid out as their tool expects."""

import json
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import roifile
import tifffile
import yaml
from pycocotools.coco import COCO

from annotating import SIZE, named_points, opened, records_of, reference_mask, whole_masks, write_image
from anysize.errors import InputError
from anysize.formats import outlines
from anysize.formats.export import StillImageExporter
from anysize.formats.imagej_export import _make_roi
from anysize.structures import Schema
from anysize.structures.keypoints import VISIBLE, Keypoints, LabelledObject, PointCategory
from anysize.structures.objects import Objects
from anysize.structures.traits import INSTANCE, KEYPOINTS, SEMANTIC
from anysize.tasks.exports import EXPORTERS, list_formats
from anysize.tiling import regions
from exporting import awkward_ids, export, to_objects

NAMES = ["nut", "Schraube Ø: <M4>", "washer"]
OBJECTS = Schema(classes=[{"name": name, "value": value} for name, value in zip(NAMES, (2, 7, 3), strict=True)])
CLASSES = Schema(classes=[{"name": n, "value": v} for v, n in enumerate(["background", *NAMES])], background=0)
POINTS = Schema.of_keypoints([PointCategory(id=4, name="fly", keypoints=("head", "left_wing", "right_wing"))])
MASK_FORMATS = list_formats(SEMANTIC)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(outlines, "_BLOCK_SIDE", 23)
    monkeypatch.setattr(regions, "_BLOCK_SIDE", 23)


def describe(objects, schema):
    masks = whole_masks(objects)
    return sorted((schema.names[index], mask.tobytes()) for index, mask in zip(objects.classes, masks, strict=True))


def write_images(folder):
    return [write_image(folder / f"scan_{number}.png") for number in range(3)]


def test_every_format_for_masks_serves_every_task():
    assert {"coco", "cvat", "geojson", "gpkg", "imagej", "labelme", "qupath", "yolo"} == set(MASK_FORMATS)
    assert set(MASK_FORMATS) <= set(list_formats(INSTANCE)) & set(list_formats(KEYPOINTS))


@pytest.mark.parametrize("format", MASK_FORMATS)
def test_objects_read_back_unchanged(format, tmp_path):
    labels = {path: [to_objects(awkward_ids(SIZE, seed))] for seed, path in enumerate(write_images(tmp_path))}
    export(format, "instance", OBJECTS, labels)
    dataset = opened(tmp_path, predictions=True)
    records = records_of(dataset)
    assert dataset.task == "instance" and len(records) == len(labels)
    for path, (objects,) in labels.items():
        assert describe(dataset.annotations(records[path.name]), dataset.schema) == describe(objects, OBJECTS)


@pytest.mark.parametrize("format", MASK_FORMATS)
def test_classes_read_back_unchanged(format, tmp_path):
    labels = {path: [awkward_ids(SIZE, seed) % 4] for seed, path in enumerate(write_images(tmp_path))}
    export(format, "semantic", CLASSES, labels)
    dataset = opened(tmp_path, "semantic", predictions=True)
    for path, (indices,) in labels.items():
        found = dataset.open(records_of(dataset)[path.name])[1].class_indices()
        assert np.array_equal(np.array(dataset.schema.names)[found], np.array(CLASSES.names)[indices])


def make_poses(seed):
    """One fly with all its points, and one without a left wing."""
    positions = np.random.default_rng(seed).uniform(1, 39, (5, 2)).round(2)
    flies = [
        LabelledObject([0, 1, 2], positions[:3], [VISIBLE] * 3),
        LabelledObject([0, 2], positions[3:], [VISIBLE] * 2),
    ]
    return Objects.of_keypoints(Keypoints.of(flies, POINTS.keypoints, SIZE))


@pytest.mark.parametrize("format", MASK_FORMATS)
def test_keypoints_read_back_unchanged(format, tmp_path):
    labels = {path: [make_poses(seed)] for seed, path in enumerate(write_images(tmp_path))}
    export(format, "keypoints", POINTS, labels)
    dataset = opened(tmp_path, predictions=True)
    for path, (objects,) in labels.items():
        points = objects.keypoints
        expected = zip(np.array(POINTS.names)[points.names], *(points.positions - 0.5).round(3).T, strict=True)
        assert sorted(named_points(dataset, path.name)) == sorted(expected)
        if format in ("coco", "cvat", "labelme", "yolo"):
            found = dataset.annotations(records_of(dataset)[path.name])
            assert sorted(np.bincount(found.objects[found.present])) == [2, 3]


@pytest.mark.parametrize(
    "format", [name for name in MASK_FORMATS if not issubclass(EXPORTERS[name], StillImageExporter)]
)
@pytest.mark.parametrize("axes", ["TZYX", "TYX"])
def test_the_planes_of_a_stack_read_back(format, axes, tmp_path):
    shape = (2, 2) if axes == "TZYX" else (4,)
    pixels = np.random.default_rng(0).integers(0, 255, (*shape, *SIZE), np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", pixels, imagej=True, metadata={"axes": axes})
    planes = [to_objects(awkward_ids(SIZE, 3 * number + 2)) for number in range(4)]
    export(format, "instance", OBJECTS, {tmp_path / "stack.tif": planes})
    dataset = opened(tmp_path, predictions=True)
    assert sum(dataset.found.values()) == len(planes)
    for record in records_of(dataset).values():
        objects = planes[(record.ref.t or 0) * len(shape) + (record.ref.z or 0)]
        assert describe(dataset.annotations(record), dataset.schema) == describe(objects, OBJECTS)


@pytest.mark.parametrize("format", MASK_FORMATS)
def test_an_image_without_objects_reads_back_as_empty(format, tmp_path):
    labels = {path: [to_objects(awkward_ids(SIZE, 2) * (n > 0))] for n, path in enumerate(write_images(tmp_path))}
    export(format, "instance", OBJECTS, labels)
    dataset = opened(tmp_path, predictions=True)
    assert len(dataset.annotations(records_of(dataset)["scan_0.png"])) == 0


@pytest.mark.parametrize("format", ["imagej", "qupath"])
def test_of_a_stack_that_its_tool_saved_again_only_the_changed_planes_count(format, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (3, *SIZE), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, metadata={"axes": "TYX"})
    export(format, "instance", OBJECTS, {tmp_path / "a.tif": [to_objects(awkward_ids(SIZE, n)) for n in range(3)]})
    if format == "imagej":
        rois = roifile.roiread(tmp_path / "a.rois.zip")[::-1]
        rois[0].group = rois[0].group % 3 + 1
        roifile.roiwrite(tmp_path / "a.rois.zip", rois, mode="w")
    else:
        features = json.loads((tmp_path / "a.qupath.geojson").read_text())["features"][::-1]
        features[0]["geometry"]["coordinates"][0][1][0] -= 1
        (tmp_path / "a.qupath.geojson").write_text(json.dumps(features, indent=1))
    assert {record.ref.t for record in records_of(opened(tmp_path)).values()} == {2}


@pytest.mark.parametrize("format", ["coco", "cvat", "imagej", "qupath", "yolo"])
def test_keypoints_that_nobody_has_moved_are_not_labels(format, tmp_path):
    export(format, "keypoints", POINTS, {path: [make_poses(n)] for n, path in enumerate(write_images(tmp_path))})
    with pytest.raises(InputError, match="nobody has edited"):
        opened(tmp_path)


def export_one(format, folder):
    objects = to_objects(awkward_ids(SIZE, 2))
    export(format, "instance", OBJECTS, {write_image(folder / "a.png"): [objects]})
    return whole_masks(objects), [NAMES[index] for index in objects.classes]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_reads_the_regions_of_classes(tmp_path):
    indices = awkward_ids(SIZE, 1) % 4
    export("coco", "semantic", CLASSES, {write_image(tmp_path / "a.png"): [indices]})
    coco = COCO(tmp_path / "annotations.json")
    assert np.array_equal(sum(coco.annToMask(entry) * entry["category_id"] for entry in coco.anns.values()), indices)


def test_yolo_has_one_polygon_in_each_row_and_classes_from_0(tmp_path):
    masks, names = export_one("yolo", tmp_path)
    classes = yaml.safe_load((tmp_path / "data.yaml").read_text("utf-8"))["names"]
    assert classes == {0: NAMES[0], 1: NAMES[2], 2: NAMES[1]}
    found = []
    for number, *values in map(str.split, (tmp_path / "a.txt").read_text().splitlines()):
        corners = np.array(values, float).reshape(-1, 2)
        assert corners.min() >= 0 and corners.max() <= 1 and len(corners) >= 3
        found.append((classes[int(number)], reference_mask([(corners * SIZE[::-1]).ravel().tolist()]).tobytes()))
    assert sorted(found) == sorted(zip(names, (mask.tobytes() for mask in masks), strict=True))


def test_cvat_has_runs_along_the_rows_of_each_box(tmp_path):
    masks, names = export_one("cvat", tmp_path)
    root = ElementTree.parse(tmp_path / "annotations.xml").getroot()
    assert [label.text for label in root.iterfind("meta/task/labels/label/name")] == NAMES
    for shape, mask, name in zip(root.find("image"), masks, names, strict=True):
        left, top, width, height = (int(shape.get(key)) for key in ("left", "top", "width", "height"))
        counts = list(map(int, shape.get("rle").split(",")))
        pixels = np.repeat(np.arange(len(counts)) % 2, counts).reshape(height, width)
        assert shape.get("label") == name and pixels.sum() == mask.sum()
        assert np.array_equal(pixels, mask[top : top + height, left : left + width])


def test_imagej_has_a_named_roi_for_each_object(tmp_path):
    masks, _ = export_one("imagej", tmp_path)
    rois = roifile.roiread(tmp_path / "a.rois.zip")
    assert zipfile.ZipFile(tmp_path / "a.rois.zip").namelist() == [f"{roi.name}.roi" for roi in rois]
    for roi in rois:
        number = int(roi.name.split()[-1])
        rows, columns = np.nonzero(masks[number - 1])
        assert (roi.top, roi.left, roi.bottom, roi.right) == (min(rows), min(columns), max(rows) + 1, max(columns) + 1)
        assert roi.group == number % 3 + 1 and (roi.composite or roi.roitype.name == "TRACED")
    assert len(rois) == len(masks) and {roi.composite for roi in rois} == {True, False}


@pytest.mark.parametrize("left", [40_000, 62_000, 200_000])
def test_imagej_places_rois_beyond_16_bits(left):
    ring = [[left, 5], [left + 9, 5], [left + 9, 8], [left, 8], [left, 5]]
    roi = roifile.ImagejRoi.frombytes(_make_roi({"type": "Polygon", "coordinates": [ring]}).tobytes())
    assert roi.coordinates(multi=True)[0][:4].tolist() == ring[:4]


def test_qupath_has_classified_annotations_or_many_detections(tmp_path, monkeypatch):
    masks, names = export_one("qupath", tmp_path)
    features = json.loads((tmp_path / "a.qupath.geojson").read_text())["features"]
    for properties in (feature["properties"] for feature in features):
        index = int(properties["measurements"]["id"]) - 1
        assert (properties["objectType"], properties["classification"]["name"]) == ("annotation", names[index])
        assert properties["measurements"]["area"] == masks[index].sum()
        assert {type(value) for value in properties["measurements"].values()} == {float}
    monkeypatch.setattr("anysize.formats.qupath._MAX_ANNOTATIONS", len(features) - 1)
    export_one("qupath", tmp_path)
    assert '"annotation"' not in (tmp_path / "a.qupath.geojson").read_text()
