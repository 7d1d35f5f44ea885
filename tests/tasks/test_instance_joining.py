from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anysize.geometry import Transform, Window
from anysize.structures import boxes
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from anysize.tiling import stitching
from objects import box, disc, from_masks, full_masks, prediction, scene, view


def as_set(objects):
    rows = zip(objects.patches(), objects.classes.tolist(), objects.scores.round(6).tolist(), strict=True)
    return sorted((patch.window, patch.mask.tobytes(), label, score) for patch, label, score in rows)


def in_pieces(objects):
    """As a detector reports them that cannot know what meets beyond its tile."""
    pieces = []
    for index, (window, mask) in enumerate(objects.patches()):
        count, labels = cv2.connectedComponents(mask.astype(np.uint8))
        pieces += [(CroppedMask.tight(labels == part, *window[:2]), index) for part in range(1, count)]
    owners = [index for _, index in pieces]
    return Objects.of([patch for patch, _ in pieces], objects.classes[owners], scores=objects.scores[owners])


@st.composite
def grids(draw):
    size = draw(st.tuples(st.integers(1, 90), st.integers(1, 90)))
    tile = draw(st.tuples(st.integers(16, 50), st.integers(16, 50)))
    return size, tile, tuple(draw(st.integers(side // 2, side - 1)) for side in tile)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(grids(), st.integers(0, 10**6), st.booleans())
def test_a_perfect_detector_gives_each_object_whole_and_once(grid, seed, split):
    size, tile, stride = grid
    truth = scene(size, seed)
    detect = (lambda window: in_pieces(truth.crop(window))) if split else truth.crop
    assert as_set(prediction(size, view(size, detect, tile, stride)).objects()) == as_set(truth)


def rough(truth, size, seed):
    """A detector with the faults of real ones: near its edges, and in doubtful extra guesses."""
    rng = np.random.default_rng(seed)

    def detect(window):
        inner = Window.between(
            2 * (window.top > 0),
            2 * (window.left > 0),
            window.height - 2 * (window.bottom < size[0]),
            window.width - 2 * (window.right < size[1]),
        )
        masks, classes, scores = [], [], []
        for mask, label in zip(full_masks(truth, size), truth.classes, strict=True):
            part = mask[window.slices] & box(window.size, *inner)
            share = part.sum() / mask.sum()
            if share > 0.1 or rng.random() < 0.5:
                masks.append(part)
                classes.append(label if share > 0.3 else rng.integers(3))
                scores.append(rng.uniform(0.9, 1) if share > 0.3 else rng.uniform(0.3, 0.9))
        blobs = [masks[index] | masks[index + 1] for index in range(len(masks) - 1)]
        return from_masks(masks + blobs, classes + classes[1:], scores=scores + [0.1] * len(blobs))

    return detect


@pytest.mark.parametrize("seed", range(4))
def test_touching_objects_survive_a_rough_detector(seed):
    size, rng = (150, 170), np.random.default_rng(seed)
    cells = [box(size, top, left, 25, 34) for top in range(0, 150, 25) for left in range(0, 170, 34)]
    truth = from_masks(cells, rng.integers(0, 2, len(cells)))
    found = prediction(size, view(size, rough(truth, size, seed), (64, 64), (40 + seed, 44 - seed))).objects()
    sure = found[found.scores >= 0.5]
    assert sorted(zip(sure.windows.tolist(), sure.classes, strict=True)) == sorted(
        zip(truth.windows.tolist(), truth.classes, strict=True)
    )


def test_objects_that_meet_on_a_tile_edge_stay_two():
    size = (20, 56)
    for seam in (24, 28, 32):
        truth = from_masks([box(size, 2, 0, 9, seam), box(size, 2, seam, 9, 56 - seam)], scores=[0.9, 0.9])
        assert as_set(prediction(size, view(size, truth.crop, (32, 32), (24, 24))).objects()) == as_set(truth)


def test_tiles_without_overlap_join_what_meets_across_their_seam():
    size = (64, 64)
    truth = from_masks([disc(size, 30, 33, 14), box(size, 2, 10, 4, 40), box(size, 6, 20, 4, 30)], scores=[0.9] * 3)
    assert as_set(prediction(size, view(size, truth.crop, (32, 32))).objects()) == as_set(truth)


def test_a_sliver_that_the_better_placed_tile_does_not_confirm_is_dropped():
    size = (40, 70)
    sliver = from_masks([box((40, 40), 10, 36, 10, 4)], scores=[0.9])
    tiles = view(size, lambda window: sliver if window.left == 0 else sliver[:0], (40, 40), (30, 30))
    assert len(prediction(size, tiles).objects()) == 0


def test_duplicates_go_and_a_mask_of_two_classes_counts_once():
    size = (30, 30)
    masks = [disc(size, 15, 15, radius) for radius in (10, 10.5, 10, 4, 2)]
    seen = from_masks(masks, [0, 0, 1, 0, 0], scores=[0.8, 0.7, 0.9, 0.3, 0.01])
    lazy = prediction(size, view(size, seen.crop), duplicate_cover=1)
    found = lazy.objects()
    assert found.scores.tolist() == [0.9, 0.8, 0.3]
    assert lazy.find_counted(found).tolist() == [True, False, False]


def test_parts_of_objects_and_masks_over_several_go_but_another_class_may_nest():
    size = (30, 30)
    left, right, part = box(size, 0, 0, 20, 10), box(size, 0, 8, 20, 10), box(size, 2, 2, 5, 5)
    seen = from_masks([left, right, left | right, part, part], [0, 0, 0, 0, 1], scores=[0.9, 0.8, 0.7, 0.6, 0.55])
    lazy = prediction(size, view(size, seen.crop))
    found = lazy.objects()
    assert found.scores[lazy.find_counted(found)].tolist() == found.scores.tolist() == [0.9, 0.8, 0.55]


def test_the_working_scale_is_undone_and_padding_is_cut_off():
    size, working = (200, 280), (50, 70)
    seen = from_masks([disc((64, 96), 30, 25, 15), box((64, 96), 40, 60, 24, 36)], scores=[0.9, 0.8])
    padded = view((64, 96), seen.crop, (32, 32), (24, 24))
    found = full_masks(prediction(size, type(padded)(working, False, padded.grid, padded.run)).objects(), size)
    wanted = disc(size, 120, 100, 60)
    assert (found[0] & wanted).sum() / (found[0] | wanted).sum() > 0.97
    assert (found[1] ^ box(size, 160, 240, 40, 40)).sum() <= 4
    assert found[1, -1, -1]


def test_views_are_fused_and_what_only_one_saw_is_doubted():
    size = (60, 80)
    truth = from_masks([disc(size, 20, 30, 14), disc(size, 60, 20, 12)], [0, 1], scores=[0.9, 0.6])
    mirrored = truth[:1].warp(Transform.identity(size).flip())
    doubled = truth[:1].warp(Transform.identity(size).resize((120, 160)))
    views = view(size, truth.crop), view(size, mirrored.crop, mirrored=True), view((120, 160), doubled.crop, (64, 64))
    found = prediction(size, *views).objects()
    assert np.array_equal(full_masks(found, size), full_masks(truth, size))
    assert found.scores == pytest.approx([0.9, 0.2])


def test_a_region_runs_only_its_tiles():
    size, region, asked = (90, 90), Window(50, 45, 40, 30), []
    truth = scene(size, 3)
    tiles = view(size, lambda window: asked.append(window) or truth.crop(window), (32, 32), (24, 24))
    found = prediction(size, tiles).objects(region)
    assert all(window.intersect(region).area for window in asked)
    wanted = truth.crop(region)
    assert np.array_equal(full_masks(found, region.size).sum(0), full_masks(wanted, region.size).sum(0))


def test_nodata_is_no_part_of_an_object():
    size = (40, 40)
    pixels = np.ones(size, np.float32)
    pixels[:, 25:] = np.nan
    seen = from_masks([box(size, 0, 20, 9, 9), box(size, 10, 30, 5, 5), box(size, 20, 2, 5, 5)], scores=[0.9, 0.8, 0.7])
    found = prediction(ArrayRaster(pixels), view(size, seen.crop)).objects()
    assert found.windows.tolist() == [[0, 20, 9, 5], [20, 2, 5, 5]]


def test_overlapping_boxes_are_found_without_comparing_all(monkeypatch):
    rng = np.random.default_rng(0)
    first, second = (boxes.windows_to_boxes(rng.integers(1, (3000, 3000, 40, 40), (2000, 4))) for _ in range(2))
    first[0] = 0, 0, 3000, 2000
    areas, compared = boxes.shared_box_areas, []
    wanted = np.nonzero(areas(first[:, None], second))
    monkeypatch.setattr(boxes, "shared_box_areas", lambda *pair: compared.append(areas(*pair)) or compared[-1])
    assert np.array_equal(boxes.find_overlaps(first, second), wanted)
    assert sum(part.size for part in compared) < 2000**2 / 5


@pytest.mark.parametrize(("size", "stride"), [((150, 60), (15, 15)), ((30, 520), (15, 15)), ((130, 50), (20, 20))])
def test_joining_line_by_line_gives_the_same_objects_and_holds_few_tiles(size, stride, monkeypatch):
    rng = np.random.default_rng(0)
    masks = [disc(size, *rng.uniform(0, size[::-1]), rng.uniform(2, 9)) for _ in range(30)]
    detect = cache(rough(from_masks(masks, rng.integers(0, 3, 30)), size, 0))
    lazy, counts, group = prediction(size, view(size, detect, (20, 20), stride)), [], stitching._group_fragments
    monkeypatch.setattr(stitching, "_group_fragments", lambda *given: counts.append(len(given[0])) or group(*given))
    expected = as_set(lazy.objects())
    monkeypatch.setattr(stitching, "FRAGMENTS_AT_ONCE", 0)
    assert as_set(lazy.objects()) == expected != []
    assert len(counts) > 2 and np.median(counts[1:]) < counts[0]
