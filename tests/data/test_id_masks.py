"""Objects from mask files."""

import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from annotating import SIZE, block, coco_content, labels_of, opened, said, whole_masks, write_image, write_json
from anysize.errors import InputError
from anysize.formats.rle import connected_components
from anysize.geometry import Window
from anysize.structures.raster import ArrayRaster
from fixtures_data import save

BLOCKS = [block(0, 0), block(10, 0), block(30, 20), block(45, 25)]


def write_masks(folder, values, dtype=np.uint8, kind="masks"):
    """A mask for each row of `values`, which gives the blocks their values."""
    (folder / kind).mkdir(exist_ok=True)
    for number, own in enumerate(values):
        write_image(folder / f"images/{number}.png")
        mask = np.zeros((*SIZE, *np.shape(own)[1:]), dtype)
        for place, value in zip(BLOCKS, own, strict=False):
            mask[place] = value
        Image.fromarray(mask).save(folder / kind / f"{number}.png")
    return folder


@given(st.integers(0, 1 << 32))
def test_pieces_are_scipys_components(seed):
    rng = np.random.default_rng(seed)
    plane = rng.choice([0, 0, 3, -70_000], (rng.integers(1, 9), rng.choice([1, 7, 270]))) * rng.integers(2)
    pieces = connected_components(ArrayRaster(plane), 0, "mask")
    for value in (3, -70_000):
        labels, count = ndimage.label(plane == value, np.ones((3, 3)))
        found = [part.decode(Window.of(plane.shape)).tobytes() for part in pieces.get(value, [])]
        assert sorted(found) == sorted((labels == own + 1).tobytes() for own in range(count))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([[1, 2, 3, 4], [1, 2], [2, 1, 3]], np.uint8),
        ([[301, 402, 503, 604], [17, 18], [60_000, 5]], np.uint16),
        ([[(9, 0, 0), (9, 9, 0), (90, 0, 0), (200, 5, 5)], [(0, 77, 1)], [(3, 2, 200)]], np.uint8),
    ],
)
def test_a_value_for_each_object(tmp_path, values, dtype):
    dataset = opened(write_masks(tmp_path, values, dtype), "instance")
    assert (dataset.schema.names, dataset.objects) == (["object"], sum(map(len, values)))
    assert np.array_equal(whole_masks(labels_of(dataset)), BLOCKS)
    assert "data.ids=" in said(dataset, "each value is one object").message


def test_a_binary_mask_gives_its_connected_parts(tmp_path):
    dataset = opened(write_masks(tmp_path, [[255] * 4] * 3), "instance")
    assert np.array_equal(whole_masks(labels_of(dataset)), [BLOCKS[0] | BLOCKS[1], *BLOCKS[2:]])


def test_values_that_recur_apart_are_classes_unless_told_otherwise(tmp_path):
    dataset = opened(write_masks(tmp_path, [[1, 2, 1, 2]] * 3), "instance")
    assert (labels_of(dataset).classes.tolist(), [own.value for own in dataset.schema.classes]) == (
        [0, 0, 1, 1],
        [1, 2],
    )
    assert said(dataset, "values are classes")
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path, "instance", ids="objects")))[0], BLOCKS[0] | BLOCKS[2])


def test_cityscapes_coding(tmp_path):
    dataset = opened(write_masks(tmp_path, [[24_000, 24_001, 24, 7], [26_000], [26_000]], np.uint16), "instance")
    assert [own.value for own in dataset.schema.classes] == [24, 26]
    assert labels_of(dataset).crowd.tolist() == [True, False, False]


def test_object_masks_are_preferred_and_their_void_ignored(tmp_path):
    write_masks(tmp_path, [[5, 5, 255]] * 3, kind="SegmentationClass")
    labels = labels_of(opened(write_masks(tmp_path, [[1, 2, 255]] * 3, kind="SegmentationObject"), "instance"))
    assert np.array_equal(whole_masks(labels), BLOCKS[:3])
    assert labels.crowd.tolist() == [False, False, True]


def test_objects_take_their_classes_from_the_class_masks(tmp_path):
    write_masks(tmp_path, [[2, 2, 1]] * 3, kind="SegmentationClass")
    (tmp_path / "class_names.txt").write_text("_background_\ncat\ndog")
    dataset = opened(write_masks(tmp_path, [[1, 2, 3]] * 3, kind="SegmentationObject"), "instance")
    assert (dataset.schema.names, labels_of(dataset).classes.tolist()) == (["cat", "dog"], [1, 1, 0])
    assert np.array_equal(whole_masks(labels_of(dataset)), BLOCKS[:3])


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ([[1], [1, 2], [2, 1, 3], [1, 2, 3, 4]], "instance"),
        ([[1, 2], [1, 2, 3], [1, 2, 3]], "semantic"),
        ([[1, 2, 3, 4]] * 4, "semantic"),
        ([[1], [2, 3], [4, 1, 2], [1, 2, 3, 4]], "semantic"),
    ],
)
def test_the_values_choose_the_task(tmp_path, values, task):
    assert opened(write_masks(tmp_path, values)).task == task


def write_panoptic(folder):
    ids = [70_000, 3, 0x050505]
    segments = [
        {"id": own, "category_id": category, "iscrowd": 0} for own, category in zip(ids, (7, 7, 9), strict=True)
    ]
    names = [write_image(folder / f"val2017/{number}.jpg").name for number in range(4)]
    content = coco_content(
        dict.fromkeys(names, ()), [{"id": 7, "name": "nut", "isthing": 1}, {"id": 9, "name": "sky", "isthing": 0}]
    )
    content["annotations"] = [
        {"image_id": own, "file_name": f"{own}.png", "segments_info": segments} for own in range(4)
    ]
    write_json(folder / "annotations/panoptic_val2017.json", content)
    spelt = [[tuple(own.to_bytes(3, "little")) for own in ids]] * 4
    write_masks(folder / "annotations", spelt, kind="panoptic_val2017")
    shutil.rmtree(folder / "annotations/images")
    return folder


def test_panoptic_things_are_objects(tmp_path):
    dataset = opened(write_panoptic(tmp_path))
    assert (dataset.task, dataset.schema.names) == ("instance", ["nut"])
    assert np.array_equal(whole_masks(labels_of(dataset)), BLOCKS[:2])


def test_panoptic_segments_are_classes_and_the_rest_is_unlabelled(tmp_path):
    (write_panoptic(tmp_path) / "annotations/panoptic_val2017/3.png").unlink()
    dataset = opened(tmp_path, "semantic")
    assert [(own.name, own.value) for own in dataset.schema.classes] == [("nut", 7), ("sky", 9)]
    assert np.array_equal(labels_of(dataset).read()[:, :, 0], (BLOCKS[0] | BLOCKS[1]) + 2 * BLOCKS[2] - 1)
    assert said(dataset, "3.png").level == "error"


def test_damage_to_a_panoptic_file_is_refused_or_left_out(tmp_path):
    path = write_panoptic(tmp_path) / "annotations/panoptic_val2017.json"
    text, rng = path.read_text(), np.random.default_rng(0)
    values = list(re.finditer(r'"[^"]*"|\d+', text))
    for match in rng.choice(np.array(values), 40):
        damage = rng.choice(["null", "[]", "{}", '"x"', "-1", "1e999", "9" * 30, '"a\\u0000"'])
        path.write_text(text[: match.start()] + damage + text[match.end() :])
        with suppress(InputError):
            assert opened(tmp_path).objects <= 12


def test_coded_objects_are_named_by_the_class_masks(tmp_path):
    for number in range(3):
        stem = f"train/ulm/ulm_{number:06}_000019"
        write_image(tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png")
        for ending, values in (("labelIds", [24, 26, 26, 7]), ("instanceIds", [24_000, 26_000, 26, 7])):
            save(tmp_path / f"gtFine/{stem}_gtFine_{ending}.png", np.tensordot(values, BLOCKS, 1).astype(np.uint16))
    dataset = opened(tmp_path, "instance")
    assert [(own.name, own.value) for own in dataset.schema.classes] == [("person", 24), ("car", 26)]
    assert labels_of(dataset).crowd.tolist() == [True, False, False]


def test_empty_masks_do_not_make_classes_look_like_object_ids(tmp_path):
    for number, values in enumerate([[5], [2, 4], [1, 3, 5], [1, 2, 4, 5], *[[]] * 36]):
        mask = sum((value * block(11 * value - 10, 5) for value in values), start=0 * block(0, 0))
        write_image(tmp_path / "images" / f"{number}.png")
        save(tmp_path / "masks" / f"{number}.png", mask.astype(np.uint8))
    dataset = opened(tmp_path)
    assert (dataset.task, [entry.value for entry in dataset.schema.classes]) == ("semantic", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize("settings", [{"ignore": 0}, {"reduce_zero_label": True}])
@pytest.mark.parametrize("values", [[[1, 2, 3, 4], [1, 2], [2, 1, 3]], [[255] * 4] * 3])
def test_zero_can_mean_unlabelled(tmp_path, values, settings):
    dataset = opened(write_masks(tmp_path, values), "instance", **settings)
    record = next(record for records in dataset.splits.values() for record in records if record.name.endswith("0.png"))
    objects = dataset.open(record)[1].objects
    assert np.array_equal(np.asarray(whole_masks(objects))[objects.crowd], [~np.any(BLOCKS, axis=0)])


@pytest.mark.parametrize(("marker_top", "border"), [(25, 6), (4, 4), (0, 0)])
def test_the_challenges_border_is_not_background(tmp_path, marker_top, border):
    """The cell's radius is 6.8. The second marker has no mask, so its surroundings are unlabelled as well."""
    cells, markers = np.zeros((2, 64, 64), np.uint16)
    cells[marker_top:, 10:22][:12] = markers[marker_top:, 14:17][:3] = 1
    markers[40:43, 40:43] = 2
    for number in range(3):
        save(tmp_path / f"01/t{number:03}.tif", (cells * 200 + number).astype(np.uint8))
        save(tmp_path / f"01_ST/SEG/man_seg{number:03}.tif", cells)
        save(tmp_path / f"01_GT/TRA/man_track{number:03}.tif", markers)
    dataset = opened(tmp_path, task="instance")
    labels = dataset.open(dataset.splits["train"][0])[1]
    labelled = labels.labelled_mask() if border else ~whole_masks(labels.objects[labels.objects.crowd], (64, 64))[0]
    assert labelled[cells > 0].all() and not labelled[35:48, 35:48].any()
    assert labelled[:, 27].tolist() == [border <= row < 64 - border for row in range(64)]
