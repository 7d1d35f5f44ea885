"""The pixels that the exports of labelling tools give, against independent drawings and the tools' own files."""

import base64
import json
import shutil
import zlib
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import roifile
import shapely
import tifffile
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from rasterio.features import rasterize
from scipy.ndimage import label
from skimage import draw

from annotating import (
    SIZE,
    block,
    labels_of,
    named_points,
    opened,
    records_of,
    said,
    whole_masks,
    write_image,
    write_json,
    write_rows,
)
from anysize.errors import InputError
from anysize.formats.rle import RLE, split_components
from anysize.geometry import Window
from tool_files import (
    cvat_mask,
    cvat_polygon,
    encode_runs,
    make_roi,
    qupath_object,
    studio_brush,
    studio_region,
    studio_task,
    supervisely_image,
    to_percent,
    write_cvat_images,
    write_cvat_xml,
    write_rois,
)

NAMES = ["a.png", "b.png", "c.png"]
HOOK = block(20, 5, 14, 9) & ~block(24, 5, 10, 4)
"""A shape that no mirror or turn leaves as it is."""


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        write_image(tmp_path / name)
    return tmp_path


def box_ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def turned_ellipse(x, y, radius_x, radius_y, degrees):
    mask = np.zeros(SIZE, bool)
    mask[draw.ellipse(y - 0.5, x - 0.5, radius_y, radius_x, SIZE, -np.radians(degrees))] = True
    return mask


def class_indices(dataset, name=None):
    return labels_of(dataset, name).read()[:, :, 0]


def centred(geometry, size=SIZE):
    return rasterize([geometry], size).astype(bool)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_runs_transpose_and_split_as_their_pixels_do(mask):
    rle = RLE.from_mask(mask)
    assert np.array_equal(rle.transpose().decode(Window.of(mask.T.shape)), mask.T)
    assert len(split_components(rle, mask.shape, None)) == label(mask, np.ones((3, 3)))[1]


def test_cvat_shapes(folder):
    shapes = [
        cvat_mask("nut", HOOK[5:14, 20:34], 20, 5),
        '<ellipse label="nut" cx="30" cy="25" rx="14" ry="5" rotation="30"/>',
        cvat_polygon("nut", [[2, 35], [50, 35]], tag="polyline"),
        cvat_polygon("nut", box_ring(0, 0, 5, 5), 'group_id="3"'),
        cvat_polygon("nut", box_ring(50, 0, 55, 5), 'group_id="3"'),
        '<box label="ship" xtl="5" ytl="18" xbr="25" ybr="22" rotation="90"/><tag label="day"/>',
    ]
    write_cvat_images(folder / "annotations.xml", dict.fromkeys(NAMES, "".join(shapes)), SIZE)
    dataset = opened(folder, line_width=2)
    masks = whole_masks(labels_of(dataset))
    assert dataset.schema.names == ["nut", "ship"] and len(masks) == 5
    assert np.array_equal(masks[0], HOOK) and iou(masks[1], turned_ellipse(30, 25, 14, 5, 30)) > 0.95
    assert np.array_equal(masks[2], block(1, 34, 50, 2))
    assert np.array_equal(masks[3:], [block(0, 0, 5) | block(50, 0, 5), block(13, 10, 4, 20)])


def test_cvat_layers_and_broken_masks(folder):
    shapes = [
        cvat_polygon("small", box_ring(5, 5, 15, 15), 'z_order="0"'),
        cvat_polygon("large", box_ring(10, 0, 40, 30), 'z_order="1"'),
        '<mask label="small" rle="1, 999" left="45" top="0" width="5" height="5"/>',
    ]
    write_cvat_images(folder / "annotations.xml", dict.fromkeys(NAMES, "".join(shapes)), SIZE)
    dataset = opened(folder, "semantic")
    row = [dataset.schema.names[index] for index in class_indices(dataset)[10, [0, 7, 12]]]
    assert row == ["background", "small", "large"] and class_indices(dataset)[2, 47] == -1


def test_cvat_tracks_of_a_project(tmp_path):
    tracks = ""
    for subset, left in (("Train", 5), ("Validation", 30)):
        frames = [
            cvat_polygon("", box_ring(left + n, 5, left + n + 10, 15), f'frame="{n}" outside="{int(n == 3)}"')
            for n in range(4)
        ]
        tracks += f'<track label="car" subset="{subset}">{"".join(frames)}</track>'
        for frame in range(3):
            write_image(tmp_path / f"images/{subset}/frame_{frame:06d}.PNG")
    write_cvat_xml(tmp_path / "annotations.xml", tracks)
    dataset = opened(tmp_path)
    assert dataset.found == {"train": 3, "val": 3}
    assert np.array_equal(whole_masks(labels_of(dataset, "images/Validation/frame_000002.PNG")), [block(32, 5)])


def test_label_studio_shapes(folder):
    results = [
        studio_region("brushlabels", "nut", SIZE, "a", format="rle", rle=studio_brush(HOOK)),
        studio_region("ellipselabels", "nut", SIZE, "b", x=50, y=62.5, radiusX=25, radiusY=12.5, rotation=30),
        # The class of this polygon comes from a separate control.
        studio_region("polygon", None, SIZE, "c", points=to_percent(box_ring(3, 4, 13, 14), SIZE)),
        studio_region("labels", "fig", SIZE, "c", points=to_percent(box_ring(3, 4, 13, 14), SIZE)),
        studio_region("rectanglelabels", "ship", SIZE, "d", x=50, y=25, width=25, height=10, rotation=90),
    ]
    short = [{**result["value"], "original_width": SIZE[1], "original_height": SIZE[0]} for result in results]
    for content in [studio_task(name, results) for name in NAMES], [{"img": name, "tag": short} for name in NAMES]:
        dataset = opened(write_json(folder / "export.json", content))
        objects = labels_of(dataset)
        masks = whole_masks(objects)
        assert [dataset.schema.names[index] for index in objects.classes] == ["nut", "nut", "fig", "ship"]
        assert np.array_equal(masks[0], HOOK) and iou(masks[1], turned_ellipse(30, 25, 15, 5, 30)) > 0.95
        assert np.array_equal(masks[2:], [block(3, 4), block(26, 10, 4, 15)])


def test_supervisely_shapes_cover_the_pixels_that_opencv_fills(folder):
    outer, hole = np.array([[5, 5], [40, 8], [35, 30], [8, 25]]), np.array(box_ring(15, 12, 20, 18))
    points = {"exterior": outer.tolist(), "interior": [hole.tolist()]}
    for name in NAMES:
        objects = [{"classTitle": "nut", "geometryType": "polygon", "points": points}]
        write_json(folder / f"ann/{name}.json", supervisely_image(objects, SIZE, ["val"] if name == "c.png" else []))
    dataset = opened(folder)
    expected = cv2.fillPoly(cv2.fillPoly(np.zeros(SIZE, np.uint8), [outer], 1), [hole], 0).astype(bool)
    assert iou(whole_masks(labels_of(dataset))[0], expected) > 0.98 and dataset.found == {"train": 2, "val": 1}


def test_supervisely_graphs(folder):
    nodes = {"id-1": {"label": "head"}, "id-2": {"label": "tail"}}
    graph = {"nodes": nodes, "edges": [{"src": "id-1", "dst": "id-2"}]}
    write_json(folder / "meta.json", {"classes": [{"title": "fish", "shape": "graph", "geometry_config": graph}]})
    fish = {"classTitle": "fish", "nodes": {"id-2": {"loc": [30, 9]}, "id-1": {"loc": [4, 7]}}}
    for name in NAMES:
        write_json(folder / f"ds/ann/{name}.json", supervisely_image([fish], SIZE))
    dataset = opened(folder)
    assert named_points(dataset) == [("head", 4, 7), ("tail", 30, 9)]
    assert dataset.schema.keypoints.categories[0].skeleton == ((0, 1),)


def test_imagej_shapes(tmp_path):
    write_image(tmp_path / "cells.png")
    triangle = [[3.25, 2.5], [20.75, 4.25], [8.5, 17.75]]
    ring = [0, 30, 2, 1, 50, 2, 1, 50, 22, 1, 30, 22, 4, 0, 35, 7, 1, 40, 7, 1, 40, 12, 1, 35, 12, 4]
    bulge = [0, 0, 20, 1, 20, 20, 3, 20, 36, 0, 36, 0, 20, 4]
    composites = [
        {"multi_coordinates": np.array(path, np.float32), "shape_roi_size": len(path)} for path in (ring, bulge)
    ]
    rois = [
        make_roi(triangle, "FREEHAND"),
        make_roi(kind="RECT", left=3, top=20, right=13, bottom=30),
        make_roi(kind="OVAL", left=20, top=24, right=40, bottom=36),
        *(make_roi(kind="RECT", **fields) for fields in composites),
        make_roi([[45, 30], [55, 30]], "POLYLINE", stroke_width=3),
        make_roi(kind="RECT", left=0, top=0, right=20, bottom=20, rounded_rect_arc_size=20),
    ]
    write_rois(tmp_path / "RoiSet.zip", rois)
    masks = whole_masks(labels_of(opened(tmp_path)))
    assert np.array_equal(masks[:2], [centred(shapely.Polygon(triangle)), block(3, 20)])
    assert iou(masks[2], turned_ellipse(30, 30, 10, 6, 0)) > 0.98
    assert np.array_equal(masks[3], block(30, 2, 20) & ~block(35, 7, 5))
    assert masks[4].sum() == pytest.approx(0.6 * 20 * 16, rel=0.03)  # This is the area under the cubic curve.
    assert np.array_equal(masks[5], block(44, 29, 13, 3)) and iou(masks[6], turned_ellipse(10, 10, 10, 10, 0)) > 0.97


@pytest.mark.parametrize("tool", ["imagej", "qupath"])
def test_shapes_lie_on_their_planes(tmp_path, tool):
    stack = np.random.default_rng(0).integers(0, 256, (2, 3, *SIZE), np.uint8)
    tifffile.imwrite(tmp_path / "movie.tif", stack, imagej=True, metadata={"axes": "TZYX"})
    planes = {(0, 0): 5, (0, 2): 15, (1, 1): 25}
    rings = {plane: box_ring(left, 5, left + 10, 15) for plane, left in planes.items()}
    if tool == "imagej":
        rois = [make_roi(ring, t_position=t + 1, z_position=z + 1) for (t, z), ring in rings.items()]
        write_rois(tmp_path / "RoiSet.zip", rois)
    else:
        features = [qupath_object(ring, plane={"c": -1, "t": t, "z": z}) for (t, z), ring in rings.items()]
        write_json(tmp_path / "movie.geojson", features)
    dataset = opened(tmp_path, unlabelled="skip")
    found = {
        (record.ref.t, record.ref.z): dataset.annotations(record).windows[:, 1].tolist()
        for record in records_of(dataset).values()
    }
    assert found == {plane: [left] for plane, left in planes.items()}


def test_imagej_sets_and_single_rois_find_their_images(tmp_path):
    for number in (1, 10, 2):
        write_image(tmp_path / f"images/well{number}.png")
        roi = make_roi(box_ring(number, 5, number + 10, 15))
        write_rois(tmp_path / f"rois/well{number}_nuclei.zip", [roi])
        write_rois(tmp_path / f"rois/RoiSet_well{number}_cells.zip", [make_roi(box_ring(30, 5, 40, 15))])
        (tmp_path / f"rois/well{number}").mkdir()
        roi.tofile(tmp_path / f"rois/well{number}/0010-0001.roi", name=roi.name)
    dataset = opened(tmp_path)
    assert dataset.schema.names == ["cells", "nuclei"] and dataset.objects == 6
    assert sorted(labels_of(dataset, "images/well10.png").windows[:, 1].tolist()) == [10, 30]


def test_the_only_image_of_a_folder_is_preferred_to_a_loose_match(tmp_path):
    for day, number in ((1, 2), (2, 1)):
        write_image(tmp_path / f"day{day}/{number}.png")
        write_rois(tmp_path / f"day{day}/RoiSet.zip", [make_roi(box_ring(day, 5, 20, 15))])
    assert labels_of(opened(tmp_path), "day1/2.png").windows[:, 1].tolist() == [1]


def test_a_set_that_lost_its_image_is_not_given_to_another(tmp_path):
    write_image(tmp_path / "left.png")
    for name, left in (("left", 5), ("right", 30)):
        write_rois(tmp_path / f"{name}.zip", [make_roi(box_ring(left, 5, left + 10, 15))])
    dataset = opened(tmp_path, skip_unusable=True)
    assert dataset.objects == 1 and "right.zip" in said(dataset, "no image has this file's name").message


def test_qupath_cells_and_their_parent(folder):
    nucleus = {"type": "Polygon", "coordinates": [box_ring(8, 8, 12, 12)]}
    features = [
        qupath_object(box_ring(0, 0, 30, 40), "Tumor"),
        qupath_object(box_ring(5, 5, 15, 15), "Positive", "cell", nucleusGeometry=nucleus),
        qupath_object(box_ring(5, 25, 15, 35), "Ignore*"),
    ]
    for name in NAMES:
        write_json(folder / f"{name}.geojson", {"type": "FeatureCollection", "features": features})
    for outline, expected in (("cell", block(5, 5)), ("nucleus", block(8, 8, 4))):
        dataset = opened(folder, cell_outline=outline)
        labels = dataset.open(records_of(dataset)["a.png"])[1]
        assert dataset.schema.names == ["Positive"] and np.array_equal(labels.labelled_mask(), block(0, 0, 30, 40))
        assert np.array_equal(whole_masks(labels.objects)[~labels.objects.crowd], [expected])
    assert opened(folder, "semantic").schema.names == ["background", "Tumor"]


@pytest.mark.parametrize("size", [(40, 60), (60, 40), (32, 64), (48, 48)])
@pytest.mark.parametrize("options", [{}, {"by_rows": True}, {"first": 0}, {"is_relative": True}])
def test_the_order_of_runs_is_found(tmp_path, size, options):
    rng, rows, masks = np.random.default_rng(0), [["id", "rle_mask"]], []
    for number in range(8):
        left, top = rng.integers(0, 12, 2) * min(number, 1)
        mask = block(left, top, 22, 11, size) & ~block(left + 9, top + 6, 13, 5, size)
        Image.fromarray((rng.integers(0, 90, size) + 60 * mask).astype(np.uint8)).save(tmp_path / f"{number}.png")
        rows.append([number, encode_runs(mask, **options)])
        masks.append(mask)
    dataset = opened(write_rows(tmp_path / "train.csv", rows))
    assert np.array_equal([class_indices(dataset, f"{number}.png") for number in range(8)], masks)


def test_runs_of_a_class_are_split_into_objects_on_request(folder):
    runs = encode_runs(block(5, 5) | block(30, 20))
    rows = [[f"{name}_{number}", runs if number == 2 else ""] for name in NAMES for number in (1, 2)]
    write_rows(folder / "train.csv", [["ImageId_ClassId", "EncodedPixels"], *rows])
    assert opened(folder).schema.names == ["background", "2"]
    assert np.array_equal(whole_masks(labels_of(opened(folder, "instance"))), [block(5, 5), block(30, 20)])


def test_runs_of_resized_images_need_their_size(folder):
    runs = encode_runs(block(80, 40, 20, size=(80, 120)))
    write_rows(folder / "train.csv", [["ImageId", "EncodedPixels"], *([name, runs] for name in NAMES)])
    with pytest.raises(InputError, match="add the columns height and width"):
        opened(folder)
    write_rows(
        folder / "train.csv",
        [["ImageId", "EncodedPixels", "height", "width"], *([name, runs, 80, 120] for name in NAMES)],
    )
    assert np.array_equal(class_indices(opened(folder)), block(40, 20))


def test_real_cvat_masks(shared):
    root = shared / "data/exports/cvat/urban-masks"
    dataset = opened(root, skip_unusable=True)
    for name, record in records_of(dataset).items():
        image = ElementTree.parse(root / "annotations.xml").find(f"image[@name='{name.rpartition('/')[2]}']")
        objects = dataset.annotations(record)
        patches = [patch for patch, crowd in zip(objects.patches(), objects.crowd, strict=True) if not crowd]
        for patch, element in zip(patches, image.findall("mask"), strict=True):
            counts = np.array(element.get("rle").split(","), int)
            left, top, width, height = (int(element.get(key)) for key in ("left", "top", "width", "height"))
            expected = np.argwhere(np.repeat(np.arange(len(counts)) % 2, counts).reshape(height, width)) + np.array(
                [top, left]
            )
            assert np.array_equal(np.argwhere(patch.mask) + patch.window[:2], expected)


def test_real_cvat_skeletons(shared, tmp_path):
    shutil.copy(shared / "data/exports/cvat/video-skeletons/annotations.xml", tmp_path)
    with pytest.raises(InputError, match="Save images"):
        opened(tmp_path)
    for frame in range(2):
        write_image(tmp_path / f"images/frame_{frame:06d}.jpg", (720, 1280))
    dataset = opened(tmp_path, skip_unusable=True)
    assert named_points(dataset)[:2] == [("1", 711.95, 325.6), ("2", 824.01, 328.71)]
    assert len(dataset.schema.keypoints.categories[0].skeleton) == 8


def test_real_supervisely_bitmaps(shared):
    root = shared / "data/exports/supervisely"
    dataset = opened(root)
    assert dataset.schema.names == ["kiwi", "lemon"] and len(records_of(dataset)) == 6
    for record in records_of(dataset).values():
        entries = json.loads(record.labels.read_text())["objects"]
        for mask, entry in zip(whole_masks(dataset.annotations(record), record.size), entries, strict=True):
            data = np.frombuffer(zlib.decompress(base64.b64decode(entry["bitmap"]["data"])), np.uint8)
            expected = np.argwhere(cv2.imdecode(data, cv2.IMREAD_UNCHANGED)[:, :, 3]) + entry["bitmap"]["origin"][::-1]
            assert np.array_equal(np.argwhere(mask), expected)


def test_real_imagej_ovals(shared):
    root = shared / "data/exports/imagej-eggs"
    dataset = opened(root)
    objects, rois = labels_of(dataset), roifile.roiread(root / "RoiSet.zip")
    assert dataset.schema.names == ["object"] and len(rois) == 120
    for patch, roi in zip(objects.patches(), rois, strict=True):
        height, width = roi.bottom - roi.top, roi.right - roi.left
        expected = np.zeros((height, width), bool)
        expected[draw.ellipse((height - 1) / 2, (width - 1) / 2, height / 2, width / 2)] = True
        assert patch.window == (roi.top, roi.left, height, width) and iou(patch.mask, expected) > 0.99


def test_real_label_studio_keypoints(shared, tmp_path):
    shutil.copy(shared / "data/exports/label-studio/test_export_yolo/data_keypoints.json", tmp_path)
    write_image(tmp_path / "image1.jpg", (174, 216))
    dataset = opened(tmp_path)
    assert [category.name for category in dataset.schema.keypoints.categories] == ["person"]
    assert named_points(dataset)[0] == ("nose", 139.2, 68.366)


def test_real_qupath_cells(shared, tmp_path):
    path = shutil.copy(shared / "data/exports/qupath/Single_cells.geojson", tmp_path)
    features = json.loads((tmp_path / "Single_cells.geojson").read_text())["features"]
    cells = [feature["geometry"] for feature in features if feature["properties"]["objectType"] == "cell"]
    size = (1400, 1400)
    write_image(tmp_path / "slide.jpg", size)
    dataset = opened(path)
    assert said(dataset, "the labelled region") and "class_1" not in dataset.schema.names
    objects = labels_of(dataset)
    found = objects[objects.classes == dataset.schema.names.index("single_cells_demo")]
    assert iou(whole_masks(found, size).any(axis=0), rasterize(cells, size).astype(bool)) > 0.999
