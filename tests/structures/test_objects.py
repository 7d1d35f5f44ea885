from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anysize.geometry import Transform, Window
from anysize.structures import Labels
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from objects import box, disc, from_masks, full_masks, scene


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.tuples(*[st.integers(-10, 30)] * 2, *[st.integers(1, 50)] * 2))
def test_flips_and_crops_move_pixels_exactly(seed, window):
    size, window = (37, 44), Window(*window)
    objects = scene(size, seed, 6)
    turned = full_masks(objects, size).transpose(0, 2, 1)[:, :, ::-1]
    wanted = np.pad(turned, ((0, 0), (10, 80), (10, 80)))[:, *window.shift(10, 10).slices]
    kept = wanted.any(axis=(1, 2))
    frame = Transform.identity(size).transpose().flip()
    for found in (objects.warp(frame.crop(window)), objects.warp(frame).crop(window)):
        assert np.array_equal(full_masks(found, window.size), wanted[kept])
        assert np.array_equal(found.windows, from_masks(wanted).windows)
        assert np.array_equal(found.scores, objects.scores[kept])


@pytest.mark.parametrize("side", [25, 50, 70, 130, 200, 400])
@pytest.mark.parametrize("degrees", [0, 33])
def test_resizing_and_turning_keep_shape_area_and_place(side, degrees):
    rng, zoom, errors = np.random.default_rng(0), side / 100, []
    frame = Transform.identity((100, 100)).resize((side, side)).rotate(degrees, (side / 2, side / 2))
    for _ in range(12):
        centre, radius = rng.uniform(42, 58, 2), rng.uniform(20, 30)
        found = from_masks([disc((100, 100), *centre, radius)]).warp(frame).patch(0)
        wanted = CroppedMask.tight(disc(frame.canvas, *frame.to_canvas(centre), radius * zoom))
        shared = found.shared_area(wanted)
        shift = np.subtract(found.centre(), frame.to_canvas(centre))
        errors.append([1 - shared / (found.area + wanted.area - shared), found.area / wanted.area - 1, *shift])
    assert (np.abs(np.mean(errors, axis=0)) < [0.04, 0.015, 0.1, 0.1]).all()


def test_halving_boxes_neither_grows_nor_shrinks_them():
    rng, size = np.random.default_rng(0), (40, 40)
    boxes = from_masks(box(size, *rng.integers(2, 10, 2), *rng.integers(10, 25, 2)) for _ in range(200))
    halved = boxes.warp(Transform.identity(size).resize((20, 20)))
    assert 4 * halved.pixel_counts().sum() / boxes.pixel_counts().sum() == pytest.approx(1, abs=0.02)


def test_an_object_longer_than_opencv_allows():
    line = Objects.of([CroppedMask(Window(2, 0, 4, 40_000), np.ones((4, 40_000), bool))], [0])
    assert line.warp(Transform.identity((8, 40_000)).resize((16, 80_000))).windows.tolist() == [[4, 0, 8, 80_000]]


def test_nothing_is_drawn_on_padding():
    frame = Transform.identity((30, 30)).rotate(30, (15, 15)).crop(Window(-5, -5, 50, 50))
    warped = from_masks([np.ones((30, 30), bool)]).warp(frame)
    assert np.array_equal(full_masks(warped, (50, 50))[0], frame.valid_mask())


def test_what_is_cut_loses_the_files_area_and_box_and_what_is_emptied_goes():
    size = (20, 20)
    masks = [box(size, 2, 2, 4, 4), box(size, 2, 8, 4, 4), np.eye(20, dtype=bool)[::-1] & ~box(size, 0, 0, 20, 14)]
    objects = from_masks(masks, [0, 1, 1], crowd=[False, True, False], areas=[15.5, 15.5, 6])
    objects = replace(objects, given_boxes=objects.boxes + 0.25)
    cropped = objects.crop(Window(1, 1, 19, 9))
    assert (cropped.areas.tolist(), cropped.crowd.tolist()) == ([15.5, 8], [False, True])
    assert cropped.given_boxes.tolist() == [[1.25, 1.25, 5.25, 5.25], [7, 1, 9, 5]]
    assert len(objects.crop(Window(0, 14, 2, 2))) == 0
    valid = box(size, 0, 0, 20, 10)
    assert objects.restrict_to(valid).pixel_counts().tolist() == [16, 8]
    assert (Labels(objects=objects).restrict_to(valid).labelled_mask() == valid).all()
    assert [Labels(objects=part).largest_share() for part in (objects, objects[:0])] == [22 / 38, 1]


def test_only_the_masks_in_a_crop_are_decoded():
    asked = []

    class Lazy(list):
        def __getitem__(self, index):
            asked.append(index)
            return np.ones((2, 2), bool)

    windows = np.array([[0, 3 * index, 2, 2] for index in range(50)])
    objects = Objects(windows, Lazy(), np.zeros(50, np.int64), np.zeros(50, bool))
    assert len(objects.crop(Window(0, 30, 5, 5))) == 2
    assert asked == [10, 11]
