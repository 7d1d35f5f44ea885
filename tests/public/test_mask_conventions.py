"""Ways of storing masks and naming splits that are common in public datasets."""

import json
import re
import shlex

import cv2
import numpy as np
import pytest
import rasterio
from scipy import io

from mask_drawing import mosaic, photograph, save, scatter, scene, with_palette, write_pairs
from splitting import command

COLOURS = np.array([(60, 16, 152), (132, 41, 246), (254, 221, 58)], np.uint8)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def check(capsys):
    def run(folder, *options):
        code, out, err = command(capsys, "check", folder, "--json", "--no-pretrained", *options)
        return " ".join(err.split()) if code else json.loads(out)

    return run


def values(result):
    return [entry["value"] for entry in result["classes"]]


def messages(result, level):
    return [finding["message"] for finding in result["findings"] if finding["level"] == level]


def write(root, random, truths, masks=None, **options):
    return write_pairs(root, [photograph(truth, random) for truth in truths], masks or truths, **options)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (("traincrop", "valcrop", "testcrop"), {"train": 4, "val": 4, "test": 4}),
        (("trainhe", "validhe"), {"train": 4, "val": 4}),
        (("treino", "validação", "test"), {"train": 4, "val": 4, "test": 4}),
        (("训练集", "测试集"), {"train": 4, "test": 4}),
        (("trainer", "contest", "valve", "testis"), {"train": 16}),
    ],
)
def test_split_words_in_longer_names(tmp_path, random, check, folders, expected):
    for folder in folders:
        write(tmp_path / folder, random, [scene(random, 2) for _ in range(4)])
    assert check(tmp_path)["splits"] == expected


def test_thin_vessels_of_two_observers_inside_a_field_of_view(tmp_path, random, check):
    field = cv2.circle(np.zeros((256, 256), np.uint8), (128, 128), 120, 255, -1)
    for number in range(6):
        lines = random.integers(50, 200, (8, 2, 2)).astype(np.int32)
        first = cv2.polylines(np.zeros_like(field), lines, False, 255, 2)
        second = cv2.circle(first.copy(), lines[0, 0].tolist(), 6, 255, -1)
        save(tmp_path / f"images/{number}_eye.png", photograph(first, random))
        for name, mask in (("1st_manual/{}_manual1", first), ("mask/{}_eye", field)):
            save(tmp_path / f"{name.format(number)}.png", mask)
        tinted = with_palette(second > 0, [(4, 2, 4), (252, 254, 252)])
        save(tmp_path / f"2nd_manual/{number}_manual2.png", tinted)
    notes = " ".join(messages(check(tmp_path), "note"))
    assert "Masks such as 1st_manual/" in notes
    assert "inside these masks of the field of view" in notes


def test_classes_are_preferred_to_a_rough_inverted_mask_of_them_all(tmp_path, random, check):
    truths = [scene(random) for _ in range(6)]
    write(tmp_path, random, truths, [np.uint8(cv2.dilate(truth, np.ones((2, 2))) == 0) * 255 for truth in truths])
    for number, truth in enumerate(truths):
        save(tmp_path / f"annotations/{number}.png", truth)
    assert values(check(tmp_path)) == [0, 1, 2]


def test_unrelated_masks_are_asked_about_with_an_option_for_each(tmp_path, random, check):
    write(tmp_path, random, [scene(random) for _ in range(6)])
    for number in range(6):
        save(tmp_path / f"annotations/{number}.png", scene(random, 4))
    options = re.findall(r"add (--set \S+)\.", check(tmp_path))
    assert sorted(values(check(tmp_path, *shlex.split(option))) for option in options) == [[0, 1, 2], [0, 1, 2, 3]]


def test_some_palette_masks_and_unpainted_black_cause_no_warning(tmp_path, random, check):
    truths = [mosaic(random, [0, 1, 2] * 4) for _ in range(12)]
    masks = [COLOURS[truth] for truth in truths]
    masks[0], masks[1] = with_palette(truths[0], COLOURS), with_palette(2 - truths[1], COLOURS[::-1])
    masks[5][:8, :8] = masks[6][:9, :9] = 0
    result = check(write_pairs(tmp_path, [photograph(truth, random, COLOURS) for truth in truths], masks))
    assert (values(result), result["ignore"], messages(result, "warning")) == (COLOURS.tolist(), [[0, 0, 0]], [])


def test_colours_painted_over_the_grey_image(tmp_path, random, check):
    truths = [scene(random) for _ in range(6)]
    images, paints = [photograph(truth, random) for truth in truths], np.uint8([(0, 0, 0), (255, 0, 0), (0, 0, 255)])
    masks = [np.where(t[..., None] > 0, paints[t], image[..., None]) for t, image in zip(truths, images, strict=True)]
    result = check(write_pairs(tmp_path, images, masks))
    assert (values(result), messages(result, "warning")) == ([[0, 0, 0], [0, 0, 255], [255, 0, 0]], [])


def test_berkeley_structs(tmp_path, random, check):
    (tmp_path / "groundTruth").mkdir()
    for number in range(8):
        truth = scene(random, 3 if number < 2 else 2)
        save(tmp_path / f"image/{number}.png", photograph(truth, random))
        fields = {"Segmentation": truth + 1, "Boundaries": cv2.Canny(truth * 100, 1, 1) // 255}
        io.savemat(tmp_path / f"groundTruth/{number}.mat", {"groundTruth": fields})
    result = check(tmp_path)
    assert (result["task"], values(result), result["ignore"]) == ("semantic", [1, 2], [3])


@pytest.mark.parametrize("radius", [0, 2])
def test_dots_are_keypoints(tmp_path, random, check, radius):
    for number in range(6):
        dots = np.zeros((96, 96), np.uint8)
        for place in random.permutation(64)[:5].tolist():
            cv2.circle(dots, (place % 8 * 11 + 8, place // 8 * 11 + 8), radius, 255, -1)
        save(tmp_path / f"marrow_{number // 2}_{number:03}.png", photograph(cv2.dilate(dots, np.ones((5, 5))), random))
        save(tmp_path / f"marrow_{number // 2}_dots_{number:03}.png", dots)
    for options in ((), ("--task", "keypoints")):
        result = check(tmp_path, *options)
        assert (result["task"], result["objects"], len(result["keypoints"])) == ("keypoints", 30, 1)
    assert values(check(tmp_path, "--task", "semantic")) == [0, 255]


def test_a_file_of_ids_for_each_class_loses_no_object(tmp_path, random, check):
    for number in range(5):
        truth = scatter(random, range(1, 9))
        save(tmp_path / f"images/{number}.png", photograph(truth, random))
        save(tmp_path / f"masks/cell/{number}.png", truth * (truth <= 4))
        save(tmp_path / f"masks/debris/{number}.png", np.maximum(truth, 4) - 4)
    result = check(tmp_path, "--set", "data.parts=true")
    assert (result["task"], result["objects"]) == ("instance", 40)


def test_a_band_of_ids_for_each_class(tmp_path, random, check):
    truths = [scatter(random, range(1, count + 1)) for count in (3, 9, 9, 6, 7, 8)]
    masks = [np.dstack([*(t * (t % 3 == band) for band in range(3)), t == 0]).astype(float) for t in truths]
    result = check(write(tmp_path, random, truths, masks, suffix="npy"))
    assert (result["task"], result["objects"], len(result["classes"])) == ("instance", 42, 3)
    assert values(check(tmp_path, "--task", "semantic")) == [0, 1, 2, 3]


def test_the_same_few_objects_in_each_mask_are_not_silently_classes(tmp_path, random, check):
    write(tmp_path, random, [scatter(random, [1, 2, 3]) for _ in range(8)])
    (warning,) = messages(check(tmp_path), "warning")
    assert check(tmp_path, *re.search(r"add (--task .*?)\. ", warning)[1].split())["objects"] == 24


def test_good_training_images_are_not_called_test_images(tmp_path, random, check):
    for number in range(6):
        truth = scene(random, 2)
        save(tmp_path / f"test/crack/{number}.png", photograph(truth, random))
        save(tmp_path / f"ground_truth/crack/{number}_mask.png", truth)
        save(tmp_path / f"train/good/{number}.png", photograph(0 * truth, random))
    assert check(tmp_path)["splits"] == {"train": 12}


def test_distant_map_tiles_are_not_a_sequence(tmp_path, random, check):
    for number in range(8):
        truth = scene(random, 2)
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 500000 + 1000 * number, 0, -1, 5e6)}
        for folder, pixels in (("images", photograph(truth, random)), ("masks", truth)):
            (tmp_path / folder).mkdir(exist_ok=True)
            with rasterio.open(
                tmp_path / folder / f"t{number}.tif", "w", "GTiff", 96, 96, 1, dtype="uint8", **place
            ) as file:
                file.write(pixels, 1)
    assert not re.search("sequence|contiguous|folders and names", json.dumps(check(tmp_path)["findings"]))


@pytest.mark.parametrize(
    ("shapes", "task"),
    [([(3, 3)], "keypoints"), ([(2, 3), (3, 2)], "semantic"), ([(3, 3)] * 11 + [(2, 2)], "semantic")],
)
def test_only_identical_dots_are_keypoints(tmp_path, random, check, shapes, task):
    truths = np.zeros((6, 96, 96), np.uint8)
    for truth in truths:
        for number, place in enumerate(random.permutation(64)[:12]):
            (top, left), (height, width) = 5 + 11 * np.array(divmod(place, 8)), shapes[number % len(shapes)]
            truth[top : top + height, left : left + width] = 255
    write(tmp_path, random, list(truths))
    assert check(tmp_path)["task"] == task
    assert values(check(tmp_path, "--task", "semantic")) == [0, 255]


def test_dated_masks_whose_values_keep_neighbours_apart(tmp_path, random, check):
    for number in range(6):
        truth = np.zeros((160, 160), np.uint8)
        for cluster, place in enumerate(random.permutation(16)[:12]):
            top, left = 4 + 40 * np.array(divmod(place, 4))
            for cell in range((1, 1, 2, 3)[cluster % 4]):
                centre = int(left + 5 + 11 * (cell % 2)), int(top + 5 + 11 * (cell // 2))
                cv2.circle(truth, centre, 5, 25 * (cell + 1), -1)
        save(tmp_path / f"img_{number}.tif", photograph(truth, random))
        save(tmp_path / f"img_{number}_res_23_Mar_15_{10 + 7 * number}_{59 - 3 * number}.png", truth)
    result = check(tmp_path)
    assert result["splits"] == {"train": 6} and len(result["classes"]) == 2
    assert values(check(tmp_path, "--task", "semantic", "--set", "data.ids=classes")) == [0, 25, 50, 75]


def test_withheld_masks_are_routine(tmp_path, random, check):
    for number, truth in enumerate(scene(random, 2) for _ in range(6)):
        save(tmp_path / f"train/{number}_sat.png", photograph(truth, random))
        save(tmp_path / f"train/{number}_mask.png", truth)
    for name in ("valid/7_sat.png", "test_set/all/test_1.png"):
        save(tmp_path / name, photograph(scene(random, 2), random))
    result = check(tmp_path)
    assert result["splits"] == {"train": 6} and not messages(result, "warning")


@pytest.mark.parametrize("folders", [("traincrop", "valcrop"), ("trainingset", "validationset")])
def test_the_first_rules_know_no_later_split_names(tmp_path, random, check, folders):
    for folder in folders:
        write(tmp_path / folder, random, [scene(random, 2) for _ in range(4)])
    assert check(tmp_path)["splits"] == {"train": 4, "val": 4}
    assert check(tmp_path, "--set", "data.label_rules=1")["splits"] == {"train": 8}
