"""Without a validation split, whole videos, scenes and patients are held out. A user's leaking split is named."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

import anysize

SIDE = 64


def landscape(seed, height=SIDE, width=SIDE):
    """Smooth hills with a fine grain."""
    random = np.random.default_rng(seed)
    layers = (
        cv2.resize(random.normal(size=(height // cell + 1, width // cell + 1, 3)), (width, height), interpolation=2)
        for cell in (16, 4)
    )
    return np.clip(128 + 40 * next(layers) + 15 * next(layers), 0, 255).astype(np.uint8)


def with_disc(pixels, x=32, y=32, label=1, radius=6):
    mask = cv2.circle(np.zeros(pixels.shape[:2], np.uint8), (int(x), int(y)), radius, label, -1)
    return np.where(mask[:, :, None] > 0, 240, pixels).astype(np.uint8), mask


def photo(seed, label=1):
    return with_disc(landscape(seed), *np.random.default_rng(seed).integers(10, SIDE - 10, 2), label)


def video(seed, frames):
    """The camera pans by two pixels a frame."""
    scene = landscape(1000 + seed, SIDE, SIDE + 2 * frames)
    return [with_disc(scene[:, 2 * frame : 2 * frame + SIDE]) for frame in range(frames)]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write(root, samples):
    for name, (pixels, mask) in samples.items():
        save(root / "images" / f"{name}.png", pixels)
        save(root / "masks" / f"{name}.png", mask)
    return root


def write_photos(root, names):
    return write(root, {name: photo(number) for number, name in enumerate(names)})


def check(root, task=None, **settings):
    overrides = {f"data.{key}": value for key, value in settings.items()}
    return anysize.check(root, task=task, pretrained=False, set=overrides).as_json()["findings"]


def listed(findings, words):
    files = (name for finding in findings if words in finding["message"] for name in finding["files"])
    return {re.sub(r"^images/|\.\w+$", "", name) for name in files}


def held_out(root, **settings):
    return listed(check(root, **settings), "held out")


def leaks(root, **settings):
    return {
        finding["message"]: finding["files"] for finding in check(root, **settings) if "flatters" in finding["message"]
    }


@pytest.mark.parametrize(
    "pattern",
    [
        "video{s}/frame_{i:04}",
        "{word}/frame_{i:04}",
        "video{s}_frame{i:04}",
        "frame{i}_video{s}",
        "scene{s}_{y}_{x}",
        "{word}_{y}_{x}",
        "scene{s}_r{r}_c{c}",
        "patient{s}_slice{i}",
        "day{r}/patient{s}_{c}",
        "20240105_{word}_mp4-{i}_jpg.rf.{s}a{i}",
    ],
)
@pytest.mark.parametrize("count", [2, 5])
def test_a_named_source_is_held_out_whole(tmp_path, pattern, count):
    words = ["harbour", "north", "kitchen", "yard", "bridge"]
    sources = [
        {pattern.format(s=s, word=words[s], i=i, r=i // 3, c=i % 3, y=i // 3 * 256, x=i % 3 * 256) for i in range(6)}
        for s in range(count)
    ]
    assert held_out(write_photos(tmp_path, sorted(set().union(*sources)))) in sources


@pytest.mark.parametrize("task", ["semantic", "instance", "keypoints"])
def test_annotation_files_are_split_by_source_too(tmp_path, task):
    images, annotations = [], []
    for number in range(24):
        images.append({"id": number, "file_name": f"clip{number % 4}_{number}.png", "height": SIDE, "width": SIDE})
        save(tmp_path / images[-1]["file_name"], landscape(number))
        shape = {"segmentation": [[9, 9, 30, 9, 30, 30]], "bbox": [9, 9, 21, 21], "keypoints": [20, 12, 2]}
        annotations.append({"id": number, "image_id": number, "category_id": 1, **shape})
    categories = [{"id": 1, "name": "fin", "keypoints": ["tip"]}]
    (tmp_path / "labels.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    val = held_out(tmp_path, task=task)
    assert len(val) == 6 and len({name[:5] for name in val}) == 1


@pytest.mark.parametrize("pattern", ["IMG_{i:04}", "2024010{k}_{i}", "{kind}_{i}", "{kind}/{i}", "case{i}/scan"])
def test_dates_and_kinds_are_no_sources(tmp_path, pattern):
    names = [pattern.format(i=i, k=1 + i // 20, kind=("benign", "malignant")[i // 20]) for i in range(40)]
    val = held_out(write_photos(tmp_path, names))
    assert len(val) == 8 and val & set(names[:20]) and val & set(names[20:])


def test_numbered_folders_that_are_classes_are_in_both_splits(tmp_path):
    write(tmp_path, {f"{i // 10}/{i}": photo(i, 1 + i // 10) for i in range(30)})
    val = held_out(tmp_path)
    assert {name[0] for name in val} == set("012") and len(val) <= 8


def test_the_only_video_with_a_class_is_trained_on(tmp_path):
    write(tmp_path, {f"video{i // 8}_{i}": photo(i, 2 if i == 11 else 1) for i in range(16)})
    assert held_out(tmp_path) == {f"video0_{i}" for i in range(8)}


@pytest.mark.parametrize("pattern", ["frame_{:04}", "IMG_{:04}", "{}"])
def test_one_video_gives_a_block_with_a_gap(tmp_path, pattern):
    names = [pattern.format(frame) for frame in range(40)]
    findings = check(write(tmp_path, dict(zip(names, video(0, 40), strict=True))))
    assert listed(findings, "held out") == set(names[32:])
    assert names[31] in listed(findings, "on the border") and listed(findings, "on the border") <= set(names[28:32])


def test_videos_under_arbitrary_names_are_found_by_their_pixels(tmp_path):
    names = [f"{number:08x}" for number in np.random.default_rng(0).integers(1 << 32, size=40)]
    write(tmp_path, dict(zip(names, [frame for seed in range(4) for frame in video(seed, 10)], strict=True)))
    findings = check(tmp_path)
    assert listed(findings, "held out") in [set(names[start : start + 10]) for start in range(0, 40, 10)]
    assert any("4 groups" in finding["message"] and "near-duplicate" in finding["message"] for finding in findings)


def test_resized_and_compressed_copies_stay_together(tmp_path):
    numbers = np.random.default_rng(0).permutation(40).reshape(20, 2).tolist()
    for seed, (first, second) in enumerate(numbers):
        pixels, mask = photo(seed)
        larger = cv2.imencode(".jpg", cv2.resize(pixels, (96, 96)), [cv2.IMWRITE_JPEG_QUALITY, 60])[1]
        write(
            tmp_path,
            {first: (pixels, mask), second: (cv2.imdecode(larger, 1), cv2.resize(mask, (96, 96), interpolation=0))},
        )
    val = held_out(tmp_path)
    assert len(val) == 8 and all((str(first) in val) == (str(second) in val) for first, second in numbers)


def test_parts_on_one_background_are_different_images(tmp_path):
    random = np.random.default_rng(0)
    samples = [with_disc(landscape(number % 2), *random.integers(6, SIDE - 6, 2), radius=3) for number in range(60)]
    findings = check(write(tmp_path, dict(enumerate(samples))))
    val = listed(findings, "held out")
    assert 11 <= len(val) <= 14 and {int(name) % 2 for name in val} == {0, 1} and not listed(findings, "on the border")


def write_tiles(root, corners):
    """Tiles of unrelated pixels, so that only their georeference can tell of the overlap."""
    for number, (name, (top, left)) in enumerate(corners.items()):
        pixels, mask = photo(number)
        folder, _, stem = name.rpartition("/")
        save(root / folder / "masks" / f"{stem}.png", mask)
        (root / folder / "images").mkdir(exist_ok=True)
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.3, 0, 5e5 + 0.3 * left, 0, -0.3, 4e6 - 0.3 * top)}
        with rasterio.open(
            root / folder / "images" / f"{stem}.tif", "w", "GTiff", SIDE, SIDE, 3, dtype="uint8", **place
        ) as file:
            file.write(pixels.transpose(2, 0, 1))
    return root


def test_overlapping_map_tiles_are_never_on_both_sides(tmp_path):
    numbers = np.random.default_rng(0).permutation(40).tolist()
    corners = {str(number): (at // 10 * 32, at % 10 * 32) for at, number in enumerate(numbers)}
    findings = check(write_tiles(tmp_path, corners))
    val = listed(findings, "held out")
    train = corners.keys() - val - listed(findings, "on the border")
    assert (len(train), len(val)) == (28, 8)
    assert all(np.abs(np.subtract(corners[one], corners[other])).max() >= SIDE for one in train for other in val)


def test_the_split_survives_a_move_and_can_be_overridden(tmp_path):
    root = write_photos(tmp_path / "a", [f"{site}/video{v}_{i}" for site in "pq" for v in range(5) for i in range(3)])
    assert held_out(root) == held_out(shutil.copytree(root, tmp_path / "video7" / "b"))
    assert len({name[0] for name in held_out(root, group="folder")}) == 1 and len(held_out(root, group="folder")) == 15
    by_number = held_out(root, group=r"_(\d)\.png")
    assert len(by_number) == 10 and len({name[-1] for name in by_number}) == 1
    ungrouped = listed(anysize.check(root, pretrained=False, set=["data.group=none"]).as_json()["findings"], "held out")
    assert len(ungrouped) == 6 and len({name[:-2] for name in ungrouped}) > 2
    for value, cause in (("(video", "not a regular expression"), ("folders", "matches the path of no image")):
        with pytest.raises(anysize.InputError, match=cause):
            check(root, group=value)


def test_a_source_in_both_of_the_users_splits_is_named(tmp_path):
    write_photos(tmp_path / "train", [f"patient{p}_slice{i}" for p in (1, 2) for i in range(4)])
    write(tmp_path / "val", {"patient2_slice4": photo(20), "patient3_slice0": photo(21)})
    ((message, files),) = leaks(tmp_path).items()
    assert "patient2" in message and files[0] == "val/images/patient2_slice4.png" and len(files) == 5


def test_near_duplicates_and_overlap_in_the_users_splits_are_named(tmp_path):
    first, second = video(0, 2)
    write(tmp_path / "a" / "train", {"x": first} | {number: photo(number) for number in range(8)})
    write(tmp_path / "a" / "val", {"y": second, "z": photo(9)})
    assert list(leaks(tmp_path / "a").values()) == [["val/images/y.png", "train/images/x.png"]]
    write_tiles(tmp_path / "b", {"train/a": (0, 0), "train/b": (0, 64), "val/c": (32, 96), "val/d": (64, 0)})
    assert list(leaks(tmp_path / "b").values()) == [["val/images/c.tif", "train/images/b.tif"]]


@pytest.mark.parametrize("pattern", ["{i:04}", "frame_{i:04}", "video1/frame_{i}", "video1_{i}_jpg.rf.{split}"])
def test_names_that_restart_in_each_split_are_no_leak(tmp_path, pattern):
    for seed, split in enumerate(("train", "val")):
        write(tmp_path / split, {pattern.format(i=i, split=split): frame for i, frame in enumerate(video(seed, 10))})
    assert not leaks(tmp_path)


def test_frames_that_are_only_numbered_on_are_no_leak(tmp_path):
    write(tmp_path / "train", {f"frame_{number}": photo(number) for number in range(12)})
    write(tmp_path / "val", {f"frame_{number}": photo(number) for number in range(12, 16)})
    assert not leaks(tmp_path)


def test_a_flipped_export_in_the_users_validation_split_is_named(tmp_path):
    write_photos(tmp_path / "train", [f"{number}_jpg.rf.a" for number in range(8)])
    write(tmp_path / "val", {"3_jpg.rf.b": [part[:, ::-1] for part in photo(3)], "4_jpg.rf.b": photo(99)})
    assert list(leaks(tmp_path).values()) == [["val/images/3_jpg.rf.b.png", "train/images/3_jpg.rf.a.png"]]


def test_all_leaks_between_two_splits_are_one_warning(tmp_path):
    first, second = video(0, 2)
    write(tmp_path / "train", {"x": first} | {number: photo(number) for number in range(8)})
    write(tmp_path / "val", {"y": second, "z": photo(3), "w": photo(9)})
    (message,) = leaks(tmp_path)
    assert "2 val images (the same image: 1; near-duplicates: 1)" in message


def test_evaluate_repeats_the_warning_and_says_what_it_leaves_out_of_new_data(tmp_path):
    first, second = video(0, 2)
    write(tmp_path / "data/train", {"x": first} | {number: photo(number) for number in range(8)})
    write(tmp_path / "data/val", {"y": second, "w": photo(9)})
    model = anysize.train(tmp_path / "data", out=tmp_path / "run", steps=1, pretrained=False)
    (finding,) = model.evaluate(tmp_path / "data").findings
    assert finding.message.startswith("1 of the 2 scored images are near-dup") and finding.files == (
        "val/images/y.png",
    )

    write(tmp_path / "new/train", {number: photo(number) for number in range(20, 23)})
    write(tmp_path / "new/val", {"z": photo(23)})
    (finding,) = model.evaluate(tmp_path / "new").findings
    assert finding.message == "Only the val split is scored. --split all adds the other 3 images."
    assert not model.evaluate(tmp_path / "new", split="all").findings


def test_many_photos_saved_under_one_name_are_no_copies(tmp_path):
    write_photos(tmp_path / "train", ["upload", *(f"upload ({number})" for number in range(1, 9))])
    write(tmp_path / "val", {f"upload ({number})": photo(number) for number in range(9, 12)})
    assert not leaks(tmp_path)
