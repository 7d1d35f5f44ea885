"""YOLO, LabelMe, VIA and GeoJSON."""

import base64
import json

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.features import rasterize
from rasterio.warp import transform_geom

from annotating import (
    block,
    labels_of,
    named_points,
    opened,
    records_of,
    said,
    square,
    whole_masks,
    write_image,
    write_json,
    write_rows,
)
from anysize.errors import InputError
from anysize.structures import IGNORE

YOLO_SQUARE = " ".join(map(str, (np.reshape(square(6, 4), (4, 2)) / (60, 40)).ravel()))


def write_yolo(folder, text, description, pattern="{split}/{kind}"):
    for split in ("train", "valid"):
        for number in range(2):
            write_image(folder / pattern.format(split=split, kind="images") / f"{number}.jpg")
            labels = folder / pattern.format(split=split, kind="labels")
            labels.mkdir(exist_ok=True, parents=True)
            (labels / f"{number}.txt").write_text(text)
    if description:
        (folder / "data.yaml").write_text(description)
    return folder


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        ("{split}/{kind}", "train: ../train/images\nval: ../valid/images"),
        ("{kind}/{split}", "path: /content/datasets/nuts\ntrain: images/train\nval: [images/valid]"),
        ("{split}", "train: C:\\data\\train\nval: C:\\data\\valid"),
        ("{kind}/{split}", ""),
    ],
)
@pytest.mark.parametrize("given", ["", "data.yaml"])
def test_yolo_segmentation(tmp_path, pattern, places, given):
    write_yolo(tmp_path, f"1 {YOLO_SQUARE}\n\n0 0.5 0.5 0.1 0.1\n", f"{places}\nnames:\n  0: nut\n  1: fig", pattern)
    write_image(tmp_path / pattern.format(split="train", kind="images") / "empty.jpg")
    dataset = opened(tmp_path / given)
    assert dataset.found == {"train": 3, "val": 2}
    assert [(entry.name, entry.value) for entry in dataset.schema.classes] == [("fig", 1)]
    assert np.array_equal(whole_masks(labels_of(dataset)), [block(6, 4)])
    assert ": 4." in said(dataset, "no mask").message


def test_yolo_splits_from_list_files(tmp_path):
    write_yolo(tmp_path, f"0 {YOLO_SQUARE}", "train: a.txt\nval: b.txt\nnames: [nut]", "{kind}/all")
    (tmp_path / "a.txt").write_text("./images/all/1.jpg\n")
    (tmp_path / "b.txt").write_text("D:\\set\\images\\all\\0.jpg\r\n")
    assert {name: own[0].image.stem for name, own in opened(tmp_path).splits.items()} == {"train": "1", "val": "0"}


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}"])
@pytest.mark.parametrize("description", [None, "names: [nut]"])
def test_a_yolo_image_without_a_label_file_stays_in_the_split_of_its_folder(tmp_path, pattern, description):
    write_yolo(tmp_path, f"0 {YOLO_SQUARE}", description, pattern)
    write_image(tmp_path / pattern.format(split="valid", kind="images") / "empty.jpg")
    stems = {split: [record.image.stem for record in records] for split, records in opened(tmp_path).splits.items()}
    assert stems == {"train": ["0", "1"], "val": ["0", "1", "empty"]}


def test_yolo_with_a_list_of_names_and_decimal_commas(tmp_path):
    write_yolo(tmp_path, f"1 {YOLO_SQUARE}".replace(".", ","), None)
    (tmp_path / "train/labels/classes.txt").write_text("nut\nfig\n")
    dataset = opened(tmp_path)
    assert dataset.schema.names == ["fig"]
    assert np.array_equal(whole_masks(labels_of(dataset)), [block(6, 4)])


def test_yolo_boxes_are_named(tmp_path):
    with pytest.raises(InputError, match="boxes-only"):
        opened(write_yolo(tmp_path, "0 0.5 0.5 0.1 0.1", "names: [nut]"))


@pytest.mark.parametrize(
    ("points", "description", "pairs"),
    [
        ("0.25 0.5 2 0.5 0.25 1 0 0 0", "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]", (("0", "1"),)),
        ("0.25 0.5 0.5 0.25 0 0", "kpt_shape: [3, 2]\nflip_idx: [1, 1, 7]", ()),
        ("0.25 0.5 2 0.5 0.25 1 0 0 0", "", ()),
    ],
)
def test_yolo_pose(tmp_path, points, description, pairs):
    dataset = opened(write_yolo(tmp_path, f"0 0.5 0.5 0.8 0.8 {points}", f"names: [mouse]\n{description}"))
    assert named_points(dataset) == [("0", 15, 20), ("1", 30, 10)]
    assert dataset.schema.keypoints.flip_pairs == pairs


def test_a_broken_flip_table_gives_way_to_the_names(tmp_path):
    description = "names: [mouse]\nkpt_shape: [2, 2]\nflip_idx: [0, 0]\nkpt_names:\n  0: [left, right]"
    dataset = opened(write_yolo(tmp_path, "0 0.5 0.5 0.8 0.8 0.1 0.1 0.2 0.2", description))
    assert dataset.schema.keypoints.flip_pairs == (("left", "right"),)
    assert said(dataset, "flip_idx").level == "warning"


def shape(label, kind, points, group=None, **more):
    return {
        "label": label,
        "shape_type": kind,
        "points": np.reshape(points, (-1, 2)).tolist(),
        "group_id": group,
    } | more


def write_labelme(folder, shapes, embedded=False):
    for number in range(3):
        image = write_image(folder / f"{number}.png")
        data = base64.b64encode(image.read_bytes()).decode() if embedded else None
        write_json(folder / f"{number}.json", {"shapes": shapes, "imagePath": "..\\old name.png", "imageData": data})
        if embedded:
            image.unlink()
    return folder


def disc(x, y, across, down=None):
    rows, columns = np.mgrid[:40, :60] + 0.5
    return ((columns - x) / across) ** 2 + ((rows - y) / (down or across)) ** 2 < 1


def test_labelme_shapes_groups_and_holes(tmp_path):
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(tmp_path / "eye", "PNG")
    shapes = [
        shape("nut", "polygon", square(0, 0), 1),
        shape("fig", "rectangle", [30, 15, 20, 5], 1),
        shape("nut", None, square(0, 20), 1),
        shape("_background_", "polygon", square(2, 2, 3)),
        shape("nut", "mask", [50, 0, 53, 3], mask=base64.b64encode((tmp_path / "eye").read_bytes()).decode()),
        shape("nut", "circle", [45, 25, 51, 33]),
        shape("nut", "line", [1, 1, 9, 9]),
    ]
    dataset = opened(write_labelme(tmp_path, shapes))
    labels = labels_of(dataset)
    parts, rectangle, diagonal, circle, line = whole_masks(labels)
    assert [dataset.schema.names[own] for own in labels.classes] == ["nut", "fig", "nut", "nut", "nut"]
    assert np.array_equal(parts, (block(0, 0) & ~block(2, 2, 3)) | block(0, 20))
    assert np.array_equal(rectangle, block(20, 5))
    assert np.argwhere(diagonal).tolist() == [[step, 50 + step] for step in range(4)]
    assert (circle ^ disc(45, 25, 10)).sum() <= 12
    assert (line[5, 5], line[0, 12]) == (True, False)
    assert said(dataset, "Lines")


def test_typed_labels_that_nearly_agree(tmp_path):
    names = ["caf\u00e9", "cafe\u0301 ", "Caf\u00e9"]
    dataset = opened(write_labelme(tmp_path, [shape(name, "Polygon", square(0, 0)) for name in names]))
    assert labels_of(dataset).classes.tolist() == [1, 1, 0]
    assert said(dataset, "letter case").level == "warning"


def test_labelmes_ignore_label(tmp_path):
    write_labelme(tmp_path, [shape("nut", "polygon", square(0, 0)), shape("__ignore__", "polygon", square(5, 5))])
    dataset, semantic = opened(tmp_path), opened(tmp_path, "semantic")
    assert (dataset.schema.names, dataset.objects, labels_of(dataset).crowd.tolist()) == (["nut"], 3, [False, True])
    painted = semantic.open(records_of(semantic)["0.png"])[1].class_indices()
    assert np.array_equal(painted, np.select([block(5, 5), block(0, 0)], [IGNORE, 1], 0))


def test_labelme_with_only_embedded_images(tmp_path):
    dataset = opened(write_labelme(tmp_path, [shape("nut", "polygon", square(0, 0))], embedded=True))
    assert np.array_equal(
        dataset.open(records_of(dataset)["1.json"])[0].read(), Image.open(write_image(tmp_path / "1.png"))
    )


@pytest.mark.parametrize(("groups", "objects"), [((1, 1, 2), [0, 0, 1, 1]), ((None, None, None), [0, 1, 2])])
def test_labelme_points(tmp_path, groups, objects):
    points = [("head", 1, 2), ("tail", 3, 4), ("head", 5, 6)]
    dataset = opened(
        write_labelme(
            tmp_path, [shape(own[0], "point", own[1:], group) for own, group in zip(points, groups, strict=True)]
        )
    )
    assert named_points(dataset) == points
    assert labels_of(dataset).objects.tolist() == objects


def test_ungrouped_points_that_never_repeat_are_one_object(tmp_path):
    dataset = opened(write_labelme(tmp_path, [shape("head", "point", [1, 2]), shape("tail", "point", [3, 4])]))
    assert dataset.schema.keypoints.one_object


VIA_REGIONS = [
    (
        {"name": "polygon", "all_points_x": [0, 10, 10, 0], "all_points_y": [0, 0, 10, 10]},
        {"note": "x", "Class": "nut"},
    ),
    ({"name": "rect", "x": 20, "y": 5, "width": 8, "height": 4}, {"Class": {"fig": True, "nut": False}}),
    ({"name": "ellipse", "cx": 45, "cy": 20, "rx": 15, "ry": 5, "theta": np.pi / 2}, {"Class": "nut"}),
]


@pytest.mark.parametrize("form", ["1", "2", "project", "csv"])
def test_via(tmp_path, form):
    regions = [{"shape_attributes": own, "region_attributes": attributes} for own, attributes in VIA_REGIONS]
    names = [write_image(tmp_path / f"{number}.png").name for number in range(3)]
    content = {
        f"{name}99": {"filename": name, "regions": dict(enumerate(regions)) if form == "1" else regions}
        for name in names
    }
    if form == "csv":
        rows = [[name, 99, *map(json.dumps, region)] for name in names for region in VIA_REGIONS]
        write_rows(
            tmp_path / "via.csv", [["#filename", "file_size", "region_shape_attributes", "region_attributes"], *rows]
        )
    else:
        write_json(tmp_path / "via.json", {"_via_img_metadata": content} if form == "project" else content)
    dataset = opened(tmp_path)
    polygon, rectangle, ellipse = whole_masks(labels_of(dataset))
    assert [dataset.schema.names[own] for own in labels_of(dataset).classes] == ["nut", "fig", "nut"]
    assert np.array_equal([polygon, rectangle], [block(0, 0), block(20, 5, 8, 4)])
    assert (ellipse ^ disc(45, 20, 5, 15)).sum() <= 12
    assert opened(tmp_path, class_key="note").schema.names == ["object", "x"]


def write_map(path, east=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    place = rasterio.Affine(0.5, 0, 733_000 + east, 0, -0.5, 3_725_000)
    with rasterio.open(path, "w", "GTiff", 60, 40, 1, "EPSG:32616", place, "uint16") as file:
        file.write(np.random.default_rng(east).integers(1, 4000, (1, 40, 60), np.uint16))


def feature(rings, crs="EPSG:32616", **properties):
    corners = [
        (np.reshape([*ring, *ring[:2]], (-1, 2)) * (0.5, -0.5) + (733_000, 3_725_000)).tolist() for ring in rings
    ]
    geometry = transform_geom("EPSG:32616", crs, {"type": "Polygon", "coordinates": corners})
    return {"type": "Feature", "properties": properties, "geometry": dict(geometry)}


@pytest.mark.parametrize(
    ("crs", "stated"), [("EPSG:4326", None), ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"), ("EPSG:32616", None)]
)
def test_geojson_is_reprojected_onto_each_raster(tmp_path, crs, stated):
    write_map(tmp_path / "west.tif")
    write_map(tmp_path / "east.tif", 30)
    features = [
        feature([square(5, 5, 20), square(10, 10, 4)], crs, label="barn"),
        feature([square(55, 20)], crs, label="shed"),
    ]
    content = {"type": "FeatureCollection", "features": features, "crs": stated and {"properties": {"name": stated}}}
    dataset = opened(write_json(tmp_path / "labels.geojson", content).parent)
    assert dataset.schema.names == ["barn", "shed"]
    assert np.array_equal(
        whole_masks(labels_of(dataset, "west.tif")), [block(5, 5, 20) & ~block(10, 10, 4), block(55, 20)]
    )
    assert np.array_equal(whole_masks(labels_of(dataset, "east.tif")), [block(0, 20, 5, 10)])


def test_geojson_pairs_by_number_and_files_name_classes(tmp_path):
    for number in (1, 2):
        write_map(tmp_path / f"images/RGB_img{number}.tif", number - 1)
        write_json(tmp_path / f"numbered/roofs_img{number}.geojson", feature([square(10 * number, 5)]))
    assert labels_of(opened(tmp_path), "images/RGB_img2.tif").windows.tolist() == [[5, 18, 10, 10]]
    for name in ("roofs", "water"):
        write_json(tmp_path / f"layers/{name}.geojson", feature([square(5, 5)]))
    assert opened(tmp_path / "layers", images="../images").schema.names == ["roofs", "water"]


def test_geojson_that_misses_its_raster_is_refused(tmp_path):
    write_map(tmp_path / "a.tif")
    with pytest.raises(InputError, match="none of its shapes lies on"):
        opened(write_json(tmp_path / "a.geojson", feature([square(5000, 5)])))


def test_real_geojson_equals_gdal(shared):
    dataset = opened(shared / "data/buildings-geojson", "semantic")
    features = json.loads((shared / "data/buildings-geojson/tile.geojson").read_text())["features"]
    with rasterio.open(shared / "data/buildings/images/tile.tif") as image:
        expected = rasterize([own["geometry"] for own in features], image.shape, transform=image.transform)
    assert np.array_equal(dataset.open(dataset.splits["train"][0])[1].semantic.read()[:, :, 0], expected)


def test_labelme_drawn_before_the_images_were_shrunk(tmp_path):
    for path in write_labelme(tmp_path, [shape("nut", "polygon", square(90, 50, 20))]).glob("*.json"):
        write_json(path, json.loads(path.read_text()) | {"imageHeight": 80, "imageWidth": 120})
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path))), [block(45, 25)])


@pytest.mark.parametrize(("numbers", "task"), [("pose", "keypoints"), ("polygon", "instance")])
def test_yolo_points_without_flags_or_a_description_are_told_from_polygons(tmp_path, numbers, task):
    for number in range(5):
        write_image(tmp_path / f"images/{number}.png")
        corners = 0.1 * np.array([[-1, -1], [0, -1], [1, -1], [1, 1], [-1, 1]]) + (0.3 + 0.1 * number, 0.5)
        row = [0.3 + 0.1 * number, 0.5, 0.2, 0.2] * (numbers == "pose") + corners.ravel().tolist()
        (tmp_path / "labels").mkdir(exist_ok=True)
        (tmp_path / f"labels/{number}.txt").write_text(" ".join(map(str, [0, *row])))
    assert opened(tmp_path).task == task
