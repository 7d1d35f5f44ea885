"""`--format`: what is refused, the rules of output folders, and training on the files after they were corrected."""

import json
import re
import shutil
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image

import anysize
from predicting import STORED, contents, read_json, read_rows, save, write_input

FILES = {
    "coco": "annotations.json",
    "cvat": "annotations.xml",
    "geojson": "a.geojson",
    "gpkg": "a.gpkg",
    "imagej": "a.rois.zip",
    "labelme": "a.json",
    "qupath": "a.qupath.geojson",
    "yolo": "a.txt",
}


@pytest.fixture(scope="module")
def model():
    return anysize.load(STORED / "instance")


@pytest.fixture(scope="module")
def predicted(model, tmp_path_factory):
    """A folder with `images`, and their predictions in every format in `out`."""
    root = tmp_path_factory.mktemp("formats")
    for seed, name in enumerate("abc"):
        write_input("instance", root / "images" / f"{name}.png", seed)
    written = model.predict_files(root / "images", root / "out", format=list(FILES))
    assert {root / "out" / name for name in FILES.values()} <= set(written)
    return root


@pytest.fixture
def root(predicted, tmp_path):
    return shutil.copytree(predicted, tmp_path / "data")


def delete_first_object(path):
    """Correct the image `a` as the format's tool would."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()[1:]}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    elif path.suffix == ".gpkg":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("DELETE FROM features WHERE fid = 1")
    elif path.suffix == ".txt":
        path.write_text(path.read_text().partition("\n")[2])
    elif path.suffix == ".xml":
        path.write_text(re.sub(r"<mask [^>]*>", "", path.read_text(), count=1))
    else:
        content = read_json(path)
        del content[next(key for key in ("annotations", "shapes", "features") if key in content)][0]
        path.write_text(json.dumps(content))


def count_objects(root, name):
    return sum(row["image"] == name for row in read_rows(root / "out" / "objects.csv"))


def test_unedited_files_are_not_labels(root):
    with pytest.raises(anysize.InputError, match="nobody has edited"):
        anysize.train(root, steps=1, out=root.parent / "run")


@pytest.mark.parametrize(
    ("format", "keeps_record"), [*((name, False) for name in FILES), ("gpkg", True), ("labelme", True), ("yolo", True)]
)
def test_only_the_corrected_image_is_labelled(root, format, keeps_record):
    delete_first_object(root / "out" / FILES[format])
    if not keeps_record:
        shutil.rmtree(root / "out" / ".anysize")
    report = anysize.check(root, pretrained=False)
    assert (report["splits"], report["objects"]) == ({"train": 1}, count_objects(root, "a.png") - 1)


@pytest.mark.parametrize("format", ["imagej", "yolo"])
def test_corrections_add_to_the_labels_of_another_format(root, format):
    write_input("instance", root / "images" / "d.png", 3)
    (root / "labels").mkdir()
    (root / "labels" / "d.txt").write_text("0 0.1 0.1 0.4 0.1 0.4 0.4\n")
    names = yaml.safe_load((root / "out" / "data.yaml").read_text())["names"]
    (root / "data.yaml").write_text(yaml.safe_dump({"names": list(names.values())[::-1]}))
    delete_first_object(root / "out" / FILES[format])
    report = anysize.check(root, pretrained=False)
    assert (report["splits"], report["objects"]) == ({"train": 2}, count_objects(root, "a.png"))


def test_an_image_that_was_corrected_in_two_formats_counts_once(root):
    for format in ("labelme", "cvat"):
        delete_first_object(root / "out" / FILES[format])
    report = anysize.check(root, pretrained=False)
    assert report["objects"] == count_objects(root, "a.png") - 1
    assert any("labelled twice" in finding["message"] for finding in report["findings"])


@pytest.mark.parametrize("format", ["coco", "qupath"])
def test_the_files_of_a_tracked_sequence_read_back_as_single_images(model, root, format):
    shutil.rmtree(root / "out")
    model.predict_files(root / "images", root / "out", format=format, track=True)
    (root / "out" / "predictions.json").unlink()
    for name in "abc":
        (root / "out" / f"{name}.png").unlink()
    report = anysize.check(root, pretrained=False, set=["data.predictions=true"])
    assert (report["splits"], report["objects"]) == ({"train": 3}, len(read_rows(root / "out" / "objects.csv")))


@pytest.mark.parametrize(("format", "task"), [("labelme", None), ("cvat", "semantic"), ("imagej", "semantic")])
def test_regions_that_were_corrected_as_shapes_add_to_masks(format, task, tmp_path):
    model, root = anysize.load(STORED / "semantic"), tmp_path / "data"
    images = [write_input("semantic", root / "images" / f"{name}.png", seed) for seed, name in enumerate("abcd")]
    for image in images[2:]:
        save(root / "masks" / image.name, model.predict(image).labels)
    model.predict_files(images[:2], root / "out", format=format)
    delete_first_object(root / "out" / FILES[format])
    report = anysize.check(root, task=task, pretrained=False)
    assert (report["task"], report["splits"]) == ("semantic", {"train": 3})
    assert {entry["value"] for entry in report["classes"]} <= {0, 100, 200}
    # The model disagrees with its corrected prediction only where the first region was.
    first = read_rows(root / "out" / "objects.csv")[0]
    pixels = 3 * model.predict(images[0]).labels.size
    assert model.evaluate(root, split="all").pixel_accuracy == pytest.approx(100 - 100 * int(first["area"]) / pixels)


def test_a_format_that_cannot_be_written_is_refused_with_those_that_can(model, tmp_path):
    image = write_input("instance", tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "b.tif", np.stack([Image.open(image)] * 2), imagej=True, metadata={"axes": "TYXS"})
    for format, cause in (("voc", "no format 'voc'"), ("dlc", "only for keypoints"), ("yolo", "single images")):
        with pytest.raises(anysize.InputError, match=f"{cause}.*coco.*imagej"):
            model.predict_files([image, tmp_path / "b.tif"], tmp_path / "out", format=format)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["a.txt", "a.gpkg", "annotations.xml"])
def test_a_corrected_file_is_never_overwritten(model, root, name):
    delete_first_object(root / "out" / name)
    before = contents(root / "out")
    with pytest.raises(anysize.InputError, match="was edited") as caught:
        model.predict_files(root / "images", root / "out", format=list(FILES))
    assert caught.value.path == root / "out" / name and contents(root / "out") == before


def test_batches_add_up_and_a_finished_job_resumes_as_done(model, root, predicted):
    shutil.rmtree(root / "out")
    for batch in ("ab", "c"):
        model.predict_files([root / "images" / f"{name}.png" for name in batch], root / "out", format=list(FILES))
    found, expected = contents(root / "out"), contents(predicted / "out")
    assert found.keys() == expected.keys()
    assert all(found[name] == expected[name] for name in found if not name.endswith(".gpkg"))  # It has a time stamp.
    written = (root / "out" / "a.txt").stat().st_mtime_ns
    model.predict_files(root / "images", root / "out", format=list(FILES), resume=True)
    assert (root / "out" / "a.txt").stat().st_mtime_ns == written and contents(root / "out") == found


def test_a_table_does_not_list_as_empty_what_was_predicted_without_it(model, root):
    model.predict_files(root / "images" / "a.png", root / "more")
    model.predict_files(root / "images" / "b.png", root / "more", format="coco")
    assert [image["file_name"] for image in read_json(root / "more" / "annotations.json")["images"]] == ["b.png"]


def test_no_output_takes_the_name_of_another(model, tmp_path):
    names = ["annotations.png", "x.png", "x.qupath.png"]
    images = [write_input("instance", tmp_path / name, seed) for seed, name in enumerate(names)]
    written = model.predict_files(images, tmp_path / "out", format=["coco", "labelme", "geojson", "qupath"])
    assert len(set(written)) == len(written) and "images" in read_json(tmp_path / "out" / "annotations.json")


def test_ids_open_in_imagej_with_their_calibration(model, tmp_path):
    pixels = np.asarray(Image.open(write_input("instance", tmp_path / "a.png")))
    for name, planes, axes in (("still", pixels, "YXS"), ("stack", np.stack([pixels] * 2), "ZYXS")):
        metadata = {"axes": axes, "unit": "um", "spacing": 3.0}
        tifffile.imwrite(tmp_path / f"{name}.tif", planes, imagej=True, resolution=(4, 4), metadata=metadata)
        model.predict_files(tmp_path / f"{name}.tif", tmp_path / "out", ids=True)
        with tifffile.TiffFile(tmp_path / "out" / f"{name}.tif") as tiff:
            page, stated = tiff.pages.first, tiff.imagej_metadata
            assert not page.is_tiled and page.resolution == (4, 4) and stated["unit"] == "um"
            assert tiff.asarray().shape == planes.shape[:-1] and tiff.asarray().any()
    assert (stated["spacing"], stated["slices"]) == (3.0, 2)


def test_labelme_finds_the_image(predicted):
    stated = read_json(predicted / "out" / "a.json")["imagePath"]
    assert (predicted / "out" / stated).samefile(predicted / "images" / "a.png")
