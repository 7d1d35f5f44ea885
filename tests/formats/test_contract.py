"""What every format in the table must do. A new format needs a sample writer in `SAMPLES`, and inherits the rest."""

import json
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
import shapely

import anysize
from annotating import (
    SIZE,
    block,
    coco_content,
    named_points,
    opened,
    records_of,
    square,
    whole_masks,
    write_image,
    write_json,
    write_rows,
)
from anysize.errors import InputError
from anysize.formats.base import Format
from anysize.formats.index import FileIndex, FolderListings
from anysize.formats.settings import DataSettings
from anysize.formats.table import FORMATS, format_names
from anysize.structures.traits import TASK_TRAITS
from fixtures_data import save
from tool_files import (
    cvat_polygon,
    encode_runs,
    make_roi,
    qupath_object,
    studio_region,
    studio_task,
    supervisely_bitmap,
    supervisely_image,
    to_percent,
    write_cvat_images,
    write_layer,
    write_rois,
)

SPLITS = {"train": ["a0", "a1", "a2"], "val": ["b0", "b1", "b2"]}
CORNERS = {"fig": (5, 8), "nut": (30, 20)}
"""Each image has a square of ten pixels, or a keypoint, of each class at this (x, y)."""
CATEGORIES = [{"id": 1, "name": "fig"}, {"id": 2, "name": "nut"}]
IDS = (block(*CORNERS["fig"]) + 2 * block(*CORNERS["nut"])).astype(np.uint8)


def ring(name):
    return np.reshape(square(*CORNERS[name]), (4, 2)).tolist()


def write_coco(folder, stems):
    entries = [{"category_id": entry["id"], "segmentation": [square(*CORNERS[entry["name"]])]} for entry in CATEGORIES]
    return write_json(folder / "labels.json", coco_content({f"{stem}.png": entries for stem in stems}, CATEGORIES))


def write_panoptic(folder, stems):
    content = coco_content({f"{stem}.png": [] for stem in stems}, CATEGORIES)
    segments = [{"id": entry["id"], "category_id": entry["id"]} for entry in CATEGORIES]
    for number, stem in enumerate(stems):
        save(folder / "panoptic" / f"{stem}.png", np.dstack([IDS, 0 * IDS, 0 * IDS]))
        content["annotations"].append({"image_id": number, "file_name": f"{stem}.png", "segments_info": segments})
    return write_json(folder / "panoptic.json", content)


def write_labelme(folder, stems):
    shapes = [{"label": name, "points": ring(name)} for name in CORNERS]
    for stem in stems:
        path = write_json(folder / f"{stem}.json", {"imagePath": f"images/{stem}.png", "shapes": shapes})
    return path


def write_wkt(folder, stems):
    rows = [[stem, name, shapely.Polygon(ring(name)).wkt] for stem in stems for name in CORNERS]
    return write_rows(folder / "shapes.csv", [["ImageId", "class", "PolygonWKT_Pix"], *rows])


def write_geojson(folder, stems):
    features = [
        {"type": "Feature", "properties": {"class": name}, "geometry": {"type": "Polygon", "coordinates": [ring(name)]}}
        for name in CORNERS
    ]
    for stem in stems:
        path = write_json(folder / f"{stem}.geojson", {"type": "FeatureCollection", "features": features})
    return path


def write_via(folder, stems):
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": 10, "height": 10},
            "region_attributes": {"class": name},
        }
        for name, (x, y) in CORNERS.items()
    ]
    return write_json(folder / "via.json", {stem: {"filename": f"{stem}.png", "regions": regions} for stem in stems})


def write_deeplabcut(folder, stems):
    header = [["scorer", *["me"] * 4], ["bodyparts", "fig", "fig", "nut", "nut"], ["coords", "x", "y", "x", "y"]]
    rows = [[f"images/{stem}.png", *CORNERS["fig"], *CORNERS["nut"]] for stem in stems]
    return write_rows(folder / "CollectedData_me.csv", header + rows)


def write_sleap(folder, stems):
    sio = pytest.importorskip("sleap_io")
    skeleton, points = sio.Skeleton(["fig", "nut"]), np.array([CORNERS["fig"], CORNERS["nut"]], float)
    video = sio.Video.from_filename([str(folder / "images" / f"{stem}.png") for stem in stems])
    frames = [sio.LabeledFrame(video, n, [sio.Instance.from_numpy(points, skeleton)]) for n in range(len(stems))]
    sio.save_slp(sio.Labels(frames), str(folder / "labels.slp"), verbose=False)
    return folder / "labels.slp"


def write_yolo(folder, stems):
    (folder.parent / "classes.txt").write_text("fig\nnut\n")
    rows = [[number, *np.divide(ring(name), SIZE[::-1]).ravel()] for number, name in enumerate(CORNERS)]
    for stem in stems:
        path = write_rows(folder / "labels" / f"{stem}.txt", rows, delimiter=" ")
    return path


def write_qupath(folder, stems):
    features = [qupath_object(ring(name), name) for name in CORNERS]
    for stem in stems:
        path = write_json(folder / f"{stem}.geojson", {"type": "FeatureCollection", "features": features})
    return path


def write_gis(folder, stems, suffix):
    for stem in stems:
        polygons = [shapely.Polygon(ring(name)) for name in CORNERS]
        path = write_layer(folder / f"{stem}{suffix}", polygons, crs=None, label=list(CORNERS))
    return path


def write_cvat(folder, stems):
    shapes = "".join(cvat_polygon(name, ring(name)) for name in CORNERS)
    return write_cvat_images(folder / "annotations.xml", {f"{stem}.png": shapes for stem in stems}, SIZE)


def write_label_studio(folder, stems):
    results = [studio_region("polygonlabels", name, SIZE, points=to_percent(ring(name), SIZE)) for name in CORNERS]
    return write_json(
        folder / "export.json", [studio_task(f"/data/upload/1/0a1b2c3d-{stem}.png", results) for stem in stems]
    )


def write_supervisely(folder, stems):
    objects = [supervisely_bitmap(name, np.ones((10, 10), bool), *corner) for name, corner in CORNERS.items()]
    for stem in stems:
        path = write_json(folder / "ann" / f"{stem}.png.json", supervisely_image(objects, SIZE))
    return path


def write_imagej(folder, stems):
    for stem in stems:
        path = write_rois(folder / f"{stem}_RoiSet.zip", [make_roi(ring(name), name=f"{name}-1") for name in CORNERS])
    return path


def write_rle_table(folder, stems):
    rows = [[stem, name, encode_runs(block(*corner))] for stem in stems for name, corner in CORNERS.items()]
    return write_rows(folder / "labels.csv", [["ImageId", "ClassId", "EncodedPixels"], *rows])


def write_each(folder, stems, suffix, text):
    for stem in stems:
        (path := folder / f"{stem}{suffix}").write_text(text.replace("STEM", stem))
    return path


def tag_corners(name, tag):
    return "".join(f'<{tag} X="{x}" Y="{y}"/>' for x, y in ring(name))


def join_classes(template, **more):
    """Fill in the template for each class."""
    return "".join(
        template.format(name=name, x=x, y=y, **{key: value(name) for key, value in more.items()})
        for name, (x, y) in CORNERS.items()
    )


APERIO = join_classes(
    '<Annotation Name="{name}"><Regions><Region><Vertices>{ring}</Vertices></Region></Regions></Annotation>',
    ring=partial(tag_corners, tag="Vertex"),
)
ASAP = join_classes(
    '<Annotation PartOfGroup="{name}"><Coordinates>{ring}</Coordinates></Annotation>',
    ring=partial(tag_corners, tag="Coordinate"),
)
PARTS = join_classes('<part name="{name}" x="{x}" y="{y}"/>')
DLIB = f'<image file="STEM.png"><box left="0" top="0" width="40" height="30">{PARTS}</box></image>'
MARKERS = join_classes(
    "<Marker_Type><Name>{name}</Name><Marker><MarkerX>{x}</MarkerX><MarkerY>{y}</MarkerY></Marker></Marker_Type>"
)
TPS = join_classes("{x} {up}\n", up=lambda name: SIZE[0] - 1 - CORNERS[name][1])
PTS = "".join(f"{x + 1} {y + 1}\n" for x, y in CORNERS.values())
ROOT = '<root><geometry><polyline><point x="5" y="{0}"/><point x="30" y="{0}"/></polyline></geometry>'
RSML = f"<rsml><scene><plant>{ROOT.format(8)}{ROOT.format(25)}</root></root></plant></scene></rsml>"
CITYSCAPES = {"imgHeight": SIZE[0], "objects": [{"label": name, "polygon": ring(name)} for name in CORNERS]}
ISAT = {
    "info": {"description": "ISAT", "name": "STEM.png"},
    "objects": [{"category": name, "segmentation": ring(name)} for name in CORNERS],
}
DARWIN = {
    "item": {"name": "STEM.png", "slots": [{}]},
    "annotations": [
        {"name": name, "polygon": {"paths": [[{"x": x, "y": y} for x, y in ring(name)]]}} for name in CORNERS
    ],
}


def write_point_table(folder, stems):
    rows = [[f"{stem}.png", name, *corner] for stem in stems for name, corner in CORNERS.items()]
    return write_rows(folder / "points.csv", [["image", "name", "x", "y"], *rows])


def each(suffix, text):
    return partial(write_each, suffix=suffix, text=text)


def write_masks(folder, stems):
    (folder.parent / "classes.txt").write_text("background\nfig\nnut\n")
    for stem in stems:
        save(path := folder / "masks" / f"{stem}.png", IDS)
    return path


def write_corrections(folder, stems):
    """Predict masks with a tiny model and paint over them. They replace COCO labels that lie in the wrong place."""
    wrong = [{"category_id": entry["id"], "segmentation": [square(0, 0, 4)]} for entry in CATEGORIES]
    write_json(folder / "labels.json", coco_content({f"{stem}.png": wrong for stem in stems}, CATEGORIES))
    source = folder.parent.parent / "model"
    if not source.exists():
        data = write_sample(folder.parent.parent / "labelled", write_masks)[0]
        quick = {"augment.crop": 32, "train.batch": 2}
        anysize.train(data, out=source, model="unet-plain", pretrained=False, steps=1, set=quick)
    for path in anysize.load(source).predict_files(folder / "images", folder / "predicted"):
        save(path, IDS)
    return path


class Sample(NamedTuple):
    write: Callable[[Path, list[str]], Path]
    """Writes the labels of the images in `folder/images` with these stems, and returns the last label file."""
    task: str = "instance"
    settings: Mapping[str, str] = {}
    names: tuple[str, ...] = tuple(CORNERS)
    """The names of the classes, which some formats cannot store."""


SAMPLES = {
    "Panoptic": Sample(write_panoptic),
    "Coco": Sample(write_coco),
    "LabelMe": Sample(write_labelme),
    "GeoJson": Sample(write_geojson),
    "QuPath": Sample(write_qupath),
    "Shapefile": Sample(partial(write_gis, suffix=".shp")),
    "GeoPackage": Sample(partial(write_gis, suffix=".gpkg")),
    "Wkt": Sample(write_wkt),
    "Cvat": Sample(write_cvat),
    "LabelStudio": Sample(write_label_studio),
    "Supervisely": Sample(write_supervisely),
    "ImageJ": Sample(write_imagej, settings={"class_key": "name"}),
    "RleTable": Sample(write_rle_table),
    "Via": Sample(write_via),
    "DeepLabCut": Sample(write_deeplabcut, "keypoints"),
    "Sleap": Sample(write_sleap, "keypoints"),
    "Yolo": Sample(write_yolo),
    "Isat": Sample(each(".json", json.dumps(ISAT))),
    "Darwin": Sample(each(".json", json.dumps(DARWIN))),
    "Cityscapes": Sample(each("_gtFine_polygons.json", json.dumps(CITYSCAPES))),
    "Aperio": Sample(each(".xml", f"<Annotations>{APERIO}</Annotations>")),
    "Asap": Sample(each(".xml", f"<ASAP_Annotations><Annotations>{ASAP}</Annotations></ASAP_Annotations>")),
    "Rsml": Sample(each(".rsml", RSML), "semantic", names=("primary", "lateral")),
    "Tps": Sample(each(".tps", f"LM=2\n{TPS}IMAGE=STEM.png\n"), "keypoints", names=("1", "2")),
    "Pts": Sample(each(".pts", f"n_points: 2\n{{\n{PTS}}}"), "keypoints", names=("1", "2")),
    "Dlib": Sample(each(".xml", f"<dataset><images>{DLIB}</images></dataset>"), "keypoints"),
    "CellCounter": Sample(each(".xml", f"<CellCounter_Marker_File>{MARKERS}</CellCounter_Marker_File>"), "keypoints"),
    "PointTable": Sample(write_point_table, "keypoints"),
    "ClassMasks": Sample(write_masks, "semantic"),
    "IdMasks": Sample(write_masks, settings={"ids": "classes"}),
    "Corrections": Sample(write_corrections, "semantic"),
}


def name_of(format):
    return type(format).__name__


def write_images(folder, stems):
    for stem in stems:
        write_image(folder / "images" / f"{stem}.png")


def write_sample(root, write):
    """Return the folder, and the last label file of the validation split."""
    for split, stems in SPLITS.items():
        write_images(root / split, stems)
        last = write(root / split, stems)
    return root, last


class Written(NamedTuple):
    format: Format
    task: str
    settings: Mapping[str, str]
    root: Path
    last_file: Path


@pytest.fixture(scope="module", params=FORMATS, ids=name_of)
def written(request, tmp_path_factory):
    write, task, settings, _ = SAMPLES[name_of(request.param)]
    return Written(request.param, task, settings, *write_sample(tmp_path_factory.mktemp("format") / "data", write))


def assert_exact(dataset, names=tuple(CORNERS)):
    assert [name for name in dataset.schema.names if name != "background"] == list(names)
    for name, record in records_of(dataset).items():
        image, labels = dataset.open(record)
        assert image.size == SIZE
        if dataset.task == "keypoints":
            assert named_points(dataset, name) == [
                (point, *corner) for point, corner in zip(names, CORNERS.values(), strict=True)
            ]
        elif "lateral" in names:
            assert labels.class_indices()[[8, 16, 25], 15].tolist() == [1, 0, 2]
        elif dataset.task == "semantic":
            np.testing.assert_array_equal(labels.class_indices(), IDS)
        else:
            assert labels.objects.classes.tolist() == [0, 1]
            np.testing.assert_array_equal(whole_masks(labels.objects), [IDS == 1, IDS == 2])


def test_only_the_right_annotation_format_detects_its_files(written):
    def detects(format):
        settings = DataSettings(path=str(written.root))
        return any(format.detect(FileIndex(written.root, settings, TASK_TRAITS[written.task], FolderListings(False))))

    assert detects(written.format)
    others = [format for format in FORMATS if format.kind == "annotations" and format is not written.format]
    if written.format.kind != "corrections":
        # QuPath's files are GeoJSON too, and the table gives them to the more specific format.
        assert list(map(name_of, filter(detects, others))) == (
            ["GeoJson"] if name_of(written.format) == "QuPath" else []
        )


def test_classes_splits_and_labels_are_exact(written):
    dataset = opened(written.root, written.task, **written.settings)
    assert {split: [record.image.stem for record in records] for split, records in dataset.splits.items()} == SPLITS
    assert_exact(dataset, SAMPLES[name_of(written.format)].names)
    assert_exact(cloudpickle.loads(cloudpickle.dumps(dataset)), SAMPLES[name_of(written.format)].names)  # In a worker.


def test_the_setting_chooses_the_format(written):
    assert opened(written.root, written.task, format=written.format.title.lower()).found == {"train": 3, "val": 3}


def test_a_damaged_file_is_named(written, tmp_path):
    root = shutil.copytree(written.root, tmp_path / "data")
    damaged = root / written.last_file.relative_to(written.root)
    data = damaged.read_bytes()
    # Half of a JSON file or an image is damaged. Half of a table may still be valid, so it gets a bad row instead.
    damaged.write_bytes(data + b"x,y,z,z,z\n" if damaged.suffix in (".csv", ".txt") else data[: len(data) // 2])
    try:
        dataset = opened(root, written.task)
    except InputError as error:
        assert "the val split is lost" in error.cause and error.path == damaged
    else:
        (finding,) = (finding for finding in dataset.findings if finding.level == "error")
        assert [root / file for file in finding.files] == [damaged]
        assert damaged not in {record.labels for record in records_of(dataset).values()}
        assert len(dataset.splits["val"]) == (3 if written.format.kind == "corrections" else 2)


def test_an_unknown_format_is_refused_with_the_choices(tmp_path):
    with pytest.raises(InputError, match=", ".join(sorted(format_names()))):
        opened(tmp_path, format="xyz")
