"""Time-lapses, z-stacks and multi-position files are checked, trained on and scored plane by plane."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import anysize
from drawn_discs import TINY, discs

MODEL = Path(__file__).parents[1] / "stored" / "format1" / "semantic"
SIZE = (40, 48)


def draw_stack(planes, seed=0):
    """Return (planes, h, w) images and masks with the values of the stored model. Every plane is another scene."""
    images, classes = zip(*(discs(SIZE, 100 * seed + plane) for plane in range(planes)), strict=True)
    return np.stack(images), 100 * np.stack(classes)


def write(path, array, axes=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if axes is None:
        tifffile.imwrite(path, array, photometric="minisblack")
    else:
        tifffile.imwrite(path, array, ome=True, photometric="minisblack", metadata={"axes": axes})


def write_stacks(root, stacks, axes=None, mask_axes=None):
    for name, (image, mask) in zip("abcdefgh", stacks, strict=False):
        write(root / "images" / f"{name}.tif", image, axes)
        write(root / "masks" / f"{name}.tif", mask, mask_axes)
    return root


def check(root, **options):
    return anysize.check(root, pretrained=False, **options)


def files_of(checked, text):
    return [file for finding in checked["findings"] if text in finding["message"] for file in finding["files"]]


def train(root, out, steps, **options):
    settings = {"model": "unet-plain", "pretrained": False, "device": "cpu", "set": TINY}
    return anysize.train(root, out=out, steps=steps, **settings | options)


@pytest.fixture(scope="module")
def scores_of_pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for kind, planes in zip(("images", "masks"), draw_stack(6), strict=True):
        (root / kind).mkdir()
        for number, plane in enumerate(planes):
            Image.fromarray(plane).save(root / kind / f"{number}.png")
    return anysize.evaluate(MODEL, root, device="cpu")


@pytest.mark.parametrize(
    ("shape", "axes", "mask_axes", "given", "last"),
    [
        ((6,), "TYX", "TYX", None, "[t=5]"),
        ((6,), "TYX", "ZYX", None, "[t=5]"),
        ((6,), "ZYX", None, None, "[z=5]"),
        ((6,), None, None, None, "[z=5]"),
        ((6,), "CYX", "CYX", "TYX", "[t=5]"),
        ((2, 3), "TZYX", None, None, "[t=1,z=2]"),
        ((2, 3), None, None, "ZTYX", "[t=2,z=1]"),
    ],
)
def test_a_stack_scores_as_its_planes_do_as_pictures(tmp_path, scores_of_pictures, shape, axes, mask_axes, given, last):
    stack = [array.reshape(*shape, *SIZE) for array in draw_stack(6)]
    scores = anysize.evaluate(MODEL, write_stacks(tmp_path, [stack], axes, mask_axes), axes=given, device="cpu")
    assert scores_of_pictures.miou > 70
    assert (scores.images, scores.miou) == (6, scores_of_pictures.miou)
    assert f"images/a.tif{last}" in str(scores.per_image)


def test_each_position_of_a_file_is_scored(tmp_path, scores_of_pictures):
    for kind, planes in zip(("images", "masks"), draw_stack(6), strict=True):
        (tmp_path / kind).mkdir()
        with tifffile.TiffWriter(tmp_path / kind / "a.ome.tif", ome=True) as file:
            for position in planes.reshape(3, 2, *SIZE):
                file.write(position, metadata={"axes": "TYX"})
    scores = anysize.evaluate(MODEL, tmp_path, device="cpu")
    assert (scores.images, scores.miou) == (6, scores_of_pictures.miou)


@pytest.mark.parametrize(("axes", "given"), [("ZCYX", None), (None, None), (None, "ZCYX")])
def test_a_label_stack_has_no_band_axis(tmp_path, axes, given):
    stacks = [(np.stack([image, 255 - image], 1), mask) for image, mask in (draw_stack(5, seed) for seed in range(3))]
    checked = check(write_stacks(tmp_path, stacks, axes), axes=given)
    assert (checked["splits"], checked["channels"]) == ({"train": 15}, 2)
    assert "15 planes of 3 stacks" in checked["layout"]
    assert "ZCYX" in checked["layout"]


def test_cached_results_belong_to_one_plane(tmp_path, monkeypatch, scores_of_pictures):
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path / "cache"))
    root = write_stacks(tmp_path / "data", [draw_stack(6)], "TYX", "TYX")
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    first = str(check(root))
    assert "train 6" in first
    assert str(check(root)) == first


def test_a_stack_with_one_mask_is_refused_and_the_remedy_reads_bands(tmp_path):
    stacks = [(image, mask[0]) for image, mask in (draw_stack(5, seed) for seed in range(4))]
    write_stacks(tmp_path / "declared", stacks, "TYX")
    with pytest.raises(anysize.InputError, match=r"stack \(5 time points\).*single plane.*--axes CYX"):
        check(tmp_path / "declared")
    for checked in (check(tmp_path / "declared", axes="CYX"), check(write_stacks(tmp_path / "pages", stacks))):
        assert (checked["splits"], checked["channels"]) == ({"train": 4}, 5)


def test_three_pages_with_three_binary_pages_are_asked_about(tmp_path):
    write_stacks(tmp_path, [(image, mask // 200) for image, mask in (draw_stack(3, seed) for seed in range(4))])
    with pytest.raises(anysize.InputError, match=r"--axes ZYX.*--axes CYX"):
        check(tmp_path)
    assert check(tmp_path, axes="ZYX")["splits"] == {"train": 12}


@pytest.mark.parametrize("options", [{"photometric": "rgb", "planarconfig": "separate"}, {"imagej": True}])
def test_three_frames_that_were_saved_as_bands_are_asked_about(tmp_path, options):
    for seed in range(4):
        for kind, array in zip(("images", "masks"), draw_stack(3, seed), strict=True):
            (tmp_path / kind).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / kind / f"{seed}.tif", array, **options)
    with pytest.raises(anysize.InputError, match="--axes TYX for time points"):
        check(tmp_path)
    assert check(tmp_path, axes="TYX")["splits"] == {"train": 12}


@pytest.mark.parametrize("axes", ["ZYX", None])
def test_a_label_stack_of_another_length_is_left_out(tmp_path, axes):
    stacks = [draw_stack(6, seed) for seed in range(3)] + [(draw_stack(6, 3)[0], draw_stack(5, 3)[1])]
    checked = check(write_stacks(tmp_path, stacks, axes))
    assert checked["splits"] == {"train": 18}
    assert [Path(file).name for file in files_of(checked, "5 x 40 x 48")] == ["d.tif"]


def test_the_planes_of_a_stack_stay_in_one_split(tmp_path):
    checked = check(write_stacks(tmp_path, [draw_stack(6, seed) for seed in range(5)], "ZYX"))
    held_out = files_of(checked, "held out for validation")
    assert len(held_out) == 6
    assert len({name.partition("[")[0] for name in held_out}) == 1


def test_a_single_stack_is_cut_into_runs_with_a_buffer(tmp_path):
    checked = check(write_stacks(tmp_path, [draw_stack(40)], "TYX"))
    assert files_of(checked, "held out for validation") == [f"images/a.tif[t={t}]" for t in range(32, 40)]
    assert files_of(checked, "on the border") == ["images/a.tif[t=30]", "images/a.tif[t=31]"]


def draw_balls(seed, contrast=150):
    """Return a z-stack of 20 slices with two balls that span the slices 4 to 14, and its ids."""
    rng = np.random.default_rng(seed)
    z, y, x = np.indices((20, *SIZE))
    ids = np.zeros((20, *SIZE), np.uint8)
    for number, column in ((1, 12), (2, 34)):
        ids[(1.6 * (z - 9)) ** 2 + (y - rng.integers(10, 30)) ** 2 + (x - column) ** 2 < 81] = number
    return (rng.integers(20, 60, ids.shape) + contrast * (ids > 0)).astype(np.uint8), ids


def label_only(stack, planes):
    image, ids = stack
    return image, ids * np.isin(np.arange(len(ids)), planes)[:, None, None]


def test_slices_beyond_the_objects_are_background(tmp_path):
    checked = check(write_stacks(tmp_path, [draw_balls(seed) for seed in range(3)]), task="instance")
    assert (checked["splits"], checked["objects"]) == ({"train": 60}, 3 * 11 * 2)
    assert not [finding for finding in checked["findings"] if finding["level"] != "note"]


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_slices_that_nobody_labelled_are_not_background(tmp_path, task):
    write_stacks(tmp_path, [label_only(draw_balls(seed), [7, 10]) for seed in range(3)], "ZYX")
    checked = check(tmp_path, task=task)
    assert checked["splits"] == {"train": 6}
    assert len(files_of(checked, "--set data.unlabelled=background")) == 3
    assert check(tmp_path, task=task, set=["data.unlabelled=background"])["splits"] == {"train": 60}


def test_frames_in_which_the_objects_are_gone_are_background(tmp_path):
    image, ids = draw_balls(0)
    order = [8, 9, 10, 0, 1, 2, 3, 16, 17, 18]
    assert check(write_stacks(tmp_path, [(image[order], ids[order])], "TYX"))["splits"] == {"train": 10}


def test_empty_planes_that_the_images_do_not_explain_are_asked_about(tmp_path):
    write_stacks(tmp_path, [label_only(draw_balls(seed, contrast=0), [7, 10]) for seed in range(3)], "ZYX")
    with pytest.raises(anysize.InputError, match="54 of the 60") as raised:
        check(tmp_path)
    counts = [check(tmp_path, set=[key])["splits"] for key in re.findall(r"--set (\S+?)\.?(?: |$)", str(raised.value))]
    assert counts == [{"train": 60}, {"train": 6}]


def write_keypoints(root, frames, axes):
    write(root / "movie.tif", draw_stack(12)[0], axes)
    images = [{"id": number, "file_name": "movie.tif", **frame} for number, frame in enumerate(frames)]
    points = [{"id": n, "image_id": n, "category_id": 1, "keypoints": [5 + n, 9, 2]} for n in range(len(frames))]
    categories = [{"id": 1, "name": "mouse", "keypoints": ["snout"]}]
    (root / "labels.json").write_text(json.dumps({"images": images, "annotations": points, "categories": categories}))
    return root


@pytest.mark.parametrize("axes", ["TYX", "ZYX", None])
def test_annotations_name_their_planes(tmp_path, axes):
    checked = check(write_keypoints(tmp_path, [{"frame": t} for t in range(10)], axes))
    assert (checked["task"], checked["splits"], checked["objects"]) == ("keypoints", {"train": 10}, 10)
    assert checked["channels"] == 1


@pytest.mark.parametrize(
    ("frames", "message"),
    [([{}], "does not say which plane"), ([{"frame": 1}, {"frame": 12}], r"12 time points.*\[t=12\]")],
)
def test_annotations_that_name_no_plane_of_a_stack_are_refused(tmp_path, frames, message):
    with pytest.raises(anysize.InputError, match=message):
        check(write_keypoints(tmp_path, frames, "TYX"))


def test_stacks_whose_bands_are_separate_files(tmp_path):
    for seed in range(3):
        image, mask = draw_stack(6, seed)
        write(tmp_path / "images" / f"case{seed}_0000.tif", image)
        write(tmp_path / "images" / f"case{seed}_0001.tif", 255 - image)
        write(tmp_path / "masks" / f"case{seed}.tif", mask)
    checked = check(tmp_path)
    assert (checked["splits"], checked["channels"]) == ({"train": 18}, 2)


def test_a_run_on_stacks_learns_resumes_and_scores_only_its_held_out_stack(tmp_path, capsys):
    stacks = [draw_stack(6, seed) for seed in range(4)]
    # Blank planes are equal in every stack.
    padded = [[np.pad(array, ((0, 1), (0, 0), (0, 0))) for array in stack] for stack in stacks]
    data, run = write_stacks(tmp_path / "data", padded), tmp_path / "run"
    train(data, run, 5, set=TINY | {"train.lr": 0.02})
    moved = shutil.move(data, tmp_path / "moved")
    model = train(moved, run, 80, resume=True, set=None)
    assert "Since the run was saved" not in "".join(capsys.readouterr())
    scores = model.evaluate(moved)
    assert (scores.images, len(scores.excluded)) == (7, 21)
    assert scores.miou > 70

    padded[1][1][2, :4] = 100
    write_stacks(moved, padded)
    train(moved, run, 81, resume=True, set=None)
    assert re.search(r"labels of images have changed: 1 file\.\s+images/b\.tif\[z=2\]", "".join(capsys.readouterr()))
