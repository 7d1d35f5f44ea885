"""Stacks are predicted plane by plane, from files and from Python, and come out as stacks."""

import re

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import anysize
from predicting import MEASURED, STORED, contents, read_json, read_rows, save
from splitting import command

TASKS = ["semantic", "instance", "keypoints"]


@pytest.fixture(scope="module")
def models():
    return {task: anysize.load(STORED / task) for task in TASKS}


def draw_planes(task, *lengths):
    """A stack in which the stored model of a task finds something, at another place in each plane."""
    image = np.asarray(Image.open(STORED / task / "input.png"))
    planes = [np.roll(image, 3 * index, axis=1) for index in range(np.prod(lengths))]
    return np.reshape(planes, (*lengths, *image.shape))


def write_stack(path, pixels, axes, resolution=None, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    axes += "S" * (pixels.ndim - len(axes))
    tifffile.imwrite(path, pixels, imagej=True, resolution=resolution, metadata={"axes": axes, **metadata})
    return path


def read_stack(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.series[0].axes, tiff.asarray()


@pytest.fixture
def predict(capsys):
    """Runs `anysize predict` with the stored model of a task, and gives the exit code."""

    def predict(task, *arguments):
        code, _, predict.message = command(capsys, "predict", STORED / task, *arguments)
        return code

    return predict


@pytest.mark.parametrize(("axes", "lengths"), [("TYX", [3]), ("ZYX", [4]), ("TZYX", [2, 3])])
def test_a_stack_gets_a_stack_of_the_masks_of_its_planes(tmp_path, predict, models, axes, lengths):
    pixels = draw_planes("semantic", *lengths)
    stack = write_stack(tmp_path / "a.tif", pixels, axes)
    assert predict("semantic", stack, "--out", tmp_path / "out", "--scores", "--overlay") == 0
    assert set(contents(tmp_path / "out")) == {"a.tif", "a.scores.tif", "a.overlay.tif", *MEASURED}
    written = [read_stack(tmp_path / "out" / name) for name in ("a.tif", "a.scores.tif", "a.overlay.tif")]
    assert [letters for letters, _ in written] == [axes, axes.replace("YX", "CYX"), axes + "S"]
    masks, scores, overlays = (array for _, array in written)
    for index in np.ndindex(*lengths):
        alone = models["semantic"].predict(pixels[index], scores=True)
        assert np.array_equal(masks[index], alone.labels) and len(np.unique(alone.labels)) > 1
        assert np.allclose(scores[index], alone.probabilities, atol=1e-5)
        assert np.array_equal(overlays[index], alone.overlay())


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_the_outputs_of_a_stack_keep_its_calibration(tmp_path, predict, kind):
    pixels = draw_planes("semantic", 2, 2)
    if kind == "imagej":
        write_stack(tmp_path / "a.tif", pixels, "TZYX", (2, 4), unit="um", spacing=1.5, finterval=3, tunit="min")
    else:
        sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 1500, "PhysicalSizeZUnit": "nm"}
        metadata = {"axes": "TZYX", "TimeIncrement": 3, "TimeIncrementUnit": "min", **sizes}
        tifffile.imwrite(tmp_path / "a.tif", pixels, ome=True, metadata=metadata)
    assert predict("semantic", tmp_path / "a.tif", "--out", tmp_path / "out", "--scores", "--overlay") == 0
    for name in ("a.tif", "a.scores.tif", "a.overlay.tif"):
        with tifffile.TiffFile(tmp_path / "out" / name) as tiff:
            found = tiff.imagej_metadata
            assert tiff.pages.first.resolution == (2, 4)
        assert [found[key] for key in ("unit", "spacing", "finterval", "tunit")] == ["um", pytest.approx(1.5), 3, "min"]


def test_a_frame_interval_is_kept_without_a_pixel_size(tmp_path, predict):
    write_stack(tmp_path / "a.tif", draw_planes("semantic", 2), "TYX", finterval=0.25)
    assert predict("semantic", tmp_path / "a.tif", "--out", tmp_path / "out") == 0
    with tifffile.TiffFile(tmp_path / "out/a.tif") as tiff:
        assert tiff.imagej_metadata["finterval"] == 0.25 and "unit" not in tiff.imagej_metadata


def test_each_position_gets_its_own_output(tmp_path, predict, models):
    movie = draw_planes("instance", 3)
    positions = [movie[:2], movie[2, :-8]]
    with tifffile.TiffWriter(tmp_path / "plate.tif", ome=True) as tiff:
        for pixels, axes in zip(positions, ("TYXS", "YXS"), strict=True):
            tiff.write(pixels, photometric="rgb", metadata={"axes": axes})
    assert predict("instance", tmp_path / "plate.tif", "--out", tmp_path / "out", "--ids") == 0
    first, second = (tifffile.imread(tmp_path / f"out/plate.series{index}.tif") for index in range(2))
    assert np.array_equal(first, models["instance"].predict(positions[0], axes="TYXC").ids)
    assert np.array_equal(second, models["instance"].predict(positions[1]).ids)
    rows = read_rows(tmp_path / "out/objects.csv")
    assert {(row["series"], row["frame"]) for row in rows} == {("0", "0"), ("0", "1"), ("1", "")}
    in_memory = models["instance"].predict(tmp_path / "plate.tif")
    assert np.array_equal(in_memory[0].ids, first) and np.array_equal(in_memory[1].ids, second)


def test_ids_are_unique_in_a_stack_and_the_tables_say_which_plane(tmp_path, predict):
    pixels = draw_planes("instance", 2, 2)
    write_stack(tmp_path / "in/b.tif", pixels, "TZYX")
    save(tmp_path / "in/a.png", pixels[0, 0])
    assert predict("instance", tmp_path / "in", "--out", tmp_path / "out") == 0
    axes, ids = read_stack(tmp_path / "out/b.tif")
    lines = (tmp_path / "out/objects.csv").read_text().splitlines()
    assert axes == "TZYX" and ",map_y,frame,z," in lines[0] and len({line.count(",") for line in lines}) == 1
    rows = read_rows(tmp_path / "out/objects.csv")
    assert {(row["frame"], row["z"]) for row in rows if row["image"] == "a.png"} == {("", "")}
    rows = [row for row in rows if row["image"] == "b.tif"]
    assert [int(row["id"]) for row in rows] == np.unique(ids)[1:].tolist()
    for row in rows:
        is_object = ids == int(row["id"])
        assert is_object.sum() == is_object[int(row["frame"])].sum() == int(row["area"])
        assert float(row["z"]) == pytest.approx(np.nonzero(is_object)[1].mean(), abs=0.01)
    assert any(row["depth"] == "2" for row in rows)
    coco = read_json(tmp_path / "out/predictions.json")
    planes = [(image["file_name"], image.get("frame"), image.get("z")) for image in coco["images"]]
    assert planes == [("a.png", None, None), *(("b.tif", t, z) for t, z in np.ndindex(2, 2))]
    for image in coco["images"][1:]:
        found = [entry for entry in coco["annotations"] if entry["image_id"] == image["id"] and entry["counted"]]
        present = np.unique(ids[image["frame"], image["z"]])[1:].tolist()
        assert present and sorted(entry["track_id"] for entry in found) == present


def test_keypoints_of_a_time_lapse_have_their_frame(tmp_path, predict, models):
    pixels = draw_planes("keypoints", 3)
    stack = write_stack(tmp_path / "in/deep/a.tif", pixels, "TYX")
    assert predict("keypoints", tmp_path / "in", "--out", tmp_path / "out", "--scores") == 0
    rows = read_rows(tmp_path / "out/keypoints.csv")
    assert list(rows[0]) == ["image", "name", "x", "y", "score", "frame"] and {row["image"] for row in rows} == {
        "a.tif"
    }
    in_memory = models["keypoints"].predict(stack)
    for frame, plane in enumerate(pixels):
        points = [(float(row["x"]), float(row["y"])) for row in rows if row["frame"] == str(frame)]
        expected = models["keypoints"].predict(plane).points
        assert points and np.allclose(points, expected, atol=0.01) and np.allclose(in_memory[frame].points, expected)
    assert len(tifffile.imread(tmp_path / "out/deep/a.scores.tif")) == 3


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_undeclared_pages_are_asked_about_and_each_answer_works(tmp_path, predict, task):
    pixels = draw_planes(task, 3)
    pixels = pixels[..., 0] if pixels.ndim == 4 else pixels
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", metadata=None)
    assert predict(task, tmp_path / "a.tif", "--out", tmp_path / "out") == 2
    choices = re.findall(r"--axes (\w+)", predict.message)
    assert sorted(choices) == ["CYX", "TYX", "ZYX"] and not (tmp_path / "out").exists()
    # Each answer replaces the last, even with --resume.
    for axes in choices:
        assert predict(task, tmp_path / "a.tif", "--out", tmp_path / "out", "--ids", "--resume", "--axes", axes) == 0
        assert read_stack(tmp_path / "out/a.tif")[0] == axes.removeprefix("C")


def test_batches_of_stacks_add_up_and_resume(tmp_path, predict):
    for name, count in (("a", 2), ("b", 3)):
        write_stack(tmp_path / f"in/{name}.tif", draw_planes("instance", count), "TYX")
        assert predict("instance", tmp_path / f"in/{name}.tif", "--out", tmp_path / "batches") == 0
    assert predict("instance", tmp_path / "in", "--out", tmp_path / "together") == 0
    assert contents(tmp_path / "batches") == contents(tmp_path / "together")
    assert len(read_json(tmp_path / "batches/predictions.json")["images"]) == 5
    assert predict("instance", tmp_path / "in", "--out", tmp_path / "batches", "--resume") == 0
    assert "2 of 2 inputs are done" in predict.message
    assert contents(tmp_path / "batches") == contents(tmp_path / "together")


def test_a_stack_that_was_edited_in_its_last_plane_is_kept(tmp_path, predict):
    stack = write_stack(tmp_path / "a.tif", draw_planes("semantic", 3), "TYX")
    assert predict("semantic", stack, "--out", tmp_path / "out") == 0
    masks = tifffile.imread(tmp_path / "out/a.tif")
    masks[2, :4, :4] = masks.max()
    edited = write_stack(tmp_path / "out/a.tif", masks, "TYX").read_bytes()
    assert predict("semantic", stack, "--out", tmp_path / "out") == 2
    assert predict("semantic", stack, "--out", tmp_path / "out", "--resume") == 0
    assert (tmp_path / "out/a.tif").read_bytes() == edited


def test_a_stack_with_a_damaged_plane_leaves_no_output(tmp_path, predict):
    stack = tmp_path / "a.tif"
    tifffile.imwrite(stack, draw_planes("semantic", 12), compression="zlib", imagej=True, metadata={"axes": "TYX"})
    with tifffile.TiffFile(stack) as tiff:
        offset = tiff.pages[-1].dataoffsets[0]
    with stack.open("rb+") as file:
        file.seek(offset)
        file.write(bytes(20))
    assert predict("semantic", stack, "--out", tmp_path / "out") == 2
    assert not (tmp_path / "out").exists()


def test_the_output_folder_does_not_name_the_folders_of_the_inputs(tmp_path, predict):
    image = save(tmp_path / "patient-miller/a.png", draw_planes("semantic", 1)[0])
    assert predict("semantic", image, "--out", tmp_path / "out") == 0
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(files) > 1 and not any(b"miller" in path.read_bytes() for path in files)


def test_only_the_corrected_planes_of_a_predicted_stack_become_labels(tmp_path, predict):
    for name in "ab":
        write_stack(tmp_path / f"images/{name}.tif", np.roll(draw_planes("instance", 4), ord(name), axis=1), "TYX")
    assert predict("instance", tmp_path / "images", "--out", tmp_path / "predicted") == 0
    ids = tifffile.imread(tmp_path / "predicted/a.tif")
    for frame in (1, 3):
        ids[frame][ids[frame] != ids[frame].max()] = 0
    # An editor may save the planes without their axes.
    tifffile.imwrite(tmp_path / "predicted/a.tif", ids, photometric="minisblack", metadata=None)
    report = anysize.check(tmp_path, pretrained=False)
    assert (report.task, sum(report.splits.values()), report.objects) == ("instance", 2, 2)


def test_a_predicted_stack_serves_as_a_label_stack(tmp_path, predict):
    write_stack(tmp_path / "images/a.tif", draw_planes("semantic", 2, 3), "TZYX")
    assert predict("semantic", tmp_path / "images", "--out", tmp_path / "masks") == 0
    scores = anysize.evaluate(STORED / "semantic", tmp_path, split="all", set={"data.predictions": True})
    assert (scores.images, scores.miou) == (6, 100)


def test_bands_in_separate_files_are_one_input(tmp_path, predict, models):
    pixels = draw_planes("instance", 2)
    for index, image in enumerate(pixels):
        for band, name in enumerate(("red", "green", "blue")):
            save(tmp_path / f"in/scene{index}_{name}.png", image[:, :, band])
    assert predict("instance", tmp_path / "in", "--out", tmp_path / "out", "--ids") == 0
    assert set(contents(tmp_path / "out")) == {"scene0.png", "scene1.png", "predictions.json", *MEASURED}
    assert np.array_equal(Image.open(tmp_path / "out/scene1.png"), models["instance"].predict(pixels[1]).ids)
    save(tmp_path / "in/scene1_blue.png", pixels[0, :, :, 2])
    assert predict("instance", tmp_path / "in", "--out", tmp_path / "out", "--ids", "--resume") == 0
    assert "1 of 2 inputs are done" in predict.message


def test_colour_images_with_the_names_of_bands_stay_apart(tmp_path, predict):
    for name, pixels in zip(("red", "green", "blue"), draw_planes("instance", 3), strict=True):
        save(tmp_path / f"in/car_{name}.png", pixels)
    assert predict("instance", tmp_path / "in", "--out", tmp_path / "out") == 0
    assert len(read_json(tmp_path / "out/predictions.json")["images"]) == 3


@pytest.mark.parametrize("given", ["in", "in/a.zarr"])
def test_a_zarr_store_is_one_input(tmp_path, predict, models, given):
    pixels = draw_planes("semantic", 3)
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2, 0.5, 0.5]}]}
    store = zarr.open_group(tmp_path / "in/a.zarr", mode="w", zarr_format=2)
    store.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]
    array = store.create_array("0", shape=pixels.shape, dtype="u1", chunks=(1, 32, 32))
    for planes in (pixels, pixels[::-1]):
        array[:] = planes
        assert predict("semantic", tmp_path / given, "--out", tmp_path / "out", "--resume") == 0
        assert list(contents(tmp_path / "out")) == ["a.tif", *MEASURED]
        with tifffile.TiffFile(tmp_path / "out/a.tif") as tiff:
            assert (tiff.series[0].axes, tiff.imagej_metadata["spacing"]) == ("ZYX", 2)
            assert np.array_equal(tiff.asarray(), models["semantic"].predict(planes, axes="ZYX").labels)


def test_a_list_gives_a_list_of_results(tmp_path, models):
    model, pixels = models["semantic"], draw_planes("semantic", 3)
    results = model.predict([save(tmp_path / "a.png", pixels[0]), pixels[1, :-5], Image.fromarray(pixels[2])])
    assert isinstance(results, list) and model.predict([]) == []
    for result, plane in zip(results, [pixels[0], pixels[1, :-5], pixels[2]], strict=True):
        assert np.array_equal(result.labels, model.predict(plane).labels)


def test_a_stack_in_python_has_its_axes_and_indexes_to_planes(tmp_path, models):
    model, pixels = models["semantic"], draw_planes("semantic", 2, 3)
    expected = np.array([[model.predict(plane).labels for plane in volume] for volume in pixels])
    from_file = model.predict(write_stack(tmp_path / "a.tif", pixels, "TZYX", (2, 2), unit="um"))
    assert from_file.spacing.x.value == 0.5
    for result in (from_file, model.predict(pixels, axes="TZYX"), model.predict(pixels.swapaxes(0, 1), axes="ZTYX")):
        assert result.axes == "TZ" and len(result) == 2 and np.array_equal(result.labels, expected)
        assert np.array_equal(result[1, 2].labels, expected[1, 2]) and np.array_equal(
            result[1][2].labels, expected[1, 2]
        )
        assert result[:, 1].axes == "T" and np.array_equal(result[:, 1].labels, expected[:, 1])
    assert np.array_equal(model.predict(pixels[0, :1], axes="TYX").labels, expected[0, :1])


@pytest.mark.parametrize("count", [3, 6, 100])
def test_an_array_that_could_be_bands_or_planes_is_asked_about(models, count):
    with pytest.raises(anysize.InputError, match='axes="TYX"'):
        models["semantic"].predict(np.zeros((count, 32, 40), np.uint8))
