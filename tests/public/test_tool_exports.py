"""The exports of labelling tools are read as they are, or refused with their true cause."""

import base64
import csv
import json
import re
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

import anysize
from tool_files import (
    cvat_mask,
    cvat_polygon,
    encode_runs,
    make_roi,
    qupath_object,
    studio_brush,
    studio_region,
    studio_task,
    supervisely_bitmap,
    supervisely_image,
    to_percent,
    write_cvat_images,
    write_rois,
)

SIZE = (40, 60)
STEMS = ["a", "b", "c"]


def ring(left, top=5, side=10):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def square(left, size=SIZE):
    mask = np.zeros(size, bool)
    mask[5:15, left : left + 10] = True
    return mask


def save_images(folder, stems=STEMS, size=SIZE):
    folder.mkdir(parents=True, exist_ok=True)
    for number, stem in enumerate(stems):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)).save(
            folder / f"{stem}.png"
        )
    return folder


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def save_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def check(data, **options):
    return anysize.check(data, pretrained=False, **options)


def summarise(checked):
    return [entry["name"] for entry in checked["classes"]], checked["objects"], sum(checked["splits"].values())


def write_cvat(folder):
    shapes = cvat_polygon("fig", ring(5)) + cvat_mask("nut", np.ones((10, 10), bool), 30, 5)
    return write_cvat_images(folder / "annotations.xml", {f"{stem}.png": shapes for stem in STEMS}, SIZE)


def write_label_studio(folder):
    results = [
        studio_region("polygonlabels", "fig", SIZE, points=to_percent(ring(5), SIZE)),
        studio_region("brushlabels", "nut", SIZE, format="rle", rle=studio_brush(square(30))),
    ]
    urls = ["/data/upload/7/0a1b2c3d-a.png", "/data/local-files/?d=set%201/b.png", "s3://bucket/set/c.png?signature=1"]
    return save_json(folder / "export.json", [studio_task(url, results) for url in urls])


def write_supervisely(folder):
    polygon = {"classTitle": "fig", "geometryType": "polygon", "points": {"exterior": ring(5), "interior": []}}
    content = supervisely_image([polygon, supervisely_bitmap("nut", np.ones((10, 10), bool), 30, 5)], SIZE)
    return [save_json(folder / f"ann/{stem}.png.json", content) for stem in STEMS][-1]


def write_imagej(folder):
    for stem in STEMS:
        write_rois(folder / f"{stem}_fig.zip", [make_roi(ring(5))])
        path = write_rois(folder / f"{stem}_nut.zip", [make_roi(kind="OVAL", left=30, top=5, right=40, bottom=15)])
    return path


def write_qupath(folder):
    cells = [qupath_object(ring(5), "fig", "cell"), qupath_object(ring(30), "nut", "detection")]
    features = [qupath_object(ring(0, 0, 39), "Tumor"), qupath_object(ring(5, 25), "Ignore*"), *cells]
    return [save_json(folder / f"{stem}.geojson", features) for stem in STEMS][-1]


def write_runs(folder):
    rows = [
        [f"{stem}.png", name, encode_runs(square(left))] for stem in STEMS for name, left in (("fig", 5), ("nut", 30))
    ]
    save_rows(folder / "sample_submission.csv", [["ImageId", "EncodedPixels"], ["d.png", "1 1"]])
    return save_rows(folder / "train.csv", [["ImageId", "ClassId", "EncodedPixels"], *rows])


@pytest.mark.parametrize(
    "write", [write_cvat, write_label_studio, write_supervisely, write_imagej, write_qupath, write_runs]
)
def test_an_export_is_read_from_its_folder_and_from_its_file(tmp_path, write):
    save_images(tmp_path / "img")
    path = write(tmp_path)
    assert summarise(check(tmp_path, task="instance")) == (["fig", "nut"], 6, 3)
    if write is not write_imagej:
        images = 3 if write in (write_cvat, write_label_studio, write_runs) else 1
        assert summarise(check(path, task="instance")) == (["fig", "nut"], 2 * images, images)


def test_only_submitted_annotations_are_labels(tmp_path):
    def polygons(name, number):
        return [
            studio_region("polygonlabels", name, SIZE, points=to_percent(ring(12 * n), SIZE)) for n in range(number)
        ]

    save_images(tmp_path, [*STEMS, "skipped", "predicted"])
    tasks = [studio_task(f"{stem}.png", polygons("nut", 1), updated_at="2024-02-01") for stem in STEMS]
    tasks[0]["annotations"].append({"result": polygons("older", 4), "updated_at": "2024-01-01"})
    tasks[1]["annotations"].append({"result": polygons("nut", 3), "updated_at": "2024-01-01", "ground_truth": True})
    tasks.append(studio_task("skipped.png", polygons("cancelled", 1), was_cancelled=True))
    tasks.append(
        {"data": {"image": "predicted.png"}, "annotations": [], "predictions": [{"result": polygons("guess", 1)}]}
    )
    checked = check(save_json(tmp_path / "export.json", tasks))
    assert summarise(checked)[:2] == (["nut"], 5)
    assert not any("background" in finding["message"] for finding in checked["findings"])


def test_the_names_of_rois_are_classes_only_on_request(tmp_path):
    names = ["live-1", "live-2", "dead-1", "dead-2"]
    for stem in STEMS:
        folder = save_images(tmp_path / stem, ["image"])
        write_rois(folder / "RoiSet.zip", [make_roi(ring(12 * n), name=name) for n, name in enumerate(names)])
    assert summarise(check(tmp_path)) == (["object"], 12, 3)
    assert summarise(check(tmp_path, set={"data.class_key": "name"})) == (["dead", "live"], 12, 3)


def test_runs_that_could_go_either_way_are_asked_about(tmp_path):
    size = (48, 48)
    save_images(tmp_path, size=size)
    rows = [[stem, encode_runs(square(left, size))] for stem in STEMS for left in (20, 35)]
    save_rows(tmp_path / "train.csv", [["ImageId", "EncodedPixels"], *rows])
    with pytest.raises(anysize.InputError, match="down the columns or along the rows") as raised:
        check(tmp_path)
    choices = re.findall(r"--set (data\.\w+)=(\w+)", raised.value.remedy)
    assert [summarise(check(tmp_path, set={key: value})) for key, value in choices] == [(["object"], 6, 3)] * 2


def write_voc(folder):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    (folder / "a.xml").write_text(
        f"<annotation><filename>a.png</filename><object><name>nut</name>{box}</object></annotation>"
    )


def write_cvat_boxes(folder):
    box = '<box label="nut" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    write_cvat_images(folder / "annotations.xml", {f"{stem}.png": box for stem in STEMS}, SIZE)


def write_entities(folder):
    text = '<!DOCTYPE annotations [<!ENTITY a "nut">]><annotations><image name="&a;"/></annotations>'
    (folder / "annotations.xml").write_text(text)


def write_huge_roi_set(folder):
    with (
        zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("1.roi", "w") as member,
    ):
        for _ in range(257):
            member.write(bytes(1 << 20))


def write_huge_bitmap(folder):
    data = base64.b64encode(zlib.compress(bytes(129 << 20), 1)).decode()
    save_json(
        folder / "a.png.json",
        supervisely_image([{"classTitle": "nut", "bitmap": {"data": data, "origin": [0, 0]}}], SIZE),
    )


def write_header(folder):
    save_rows(folder / "train.csv", [["ImageId", "EncodedPixels"]])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (write_voc, "boxes only"),
        (write_cvat_boxes, "boxes-only"),
        (write_entities, "declares entities"),
        (write_huge_roi_set, "limit of .* 256 MB"),
        (write_huge_bitmap, "limit of 128 MB"),
        (write_header, "no usable row"),
    ],
)
def test_a_file_that_cannot_be_used_gets_its_true_cause(tmp_path, write, cause):
    write(save_images(tmp_path))
    with pytest.raises(anysize.InputError, match=cause):
        check(tmp_path)
