"""Flows: they describe any objects that do not overlap, whatever the tiles and the blocks."""

import csv

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.measure import label
from skimage.segmentation import expand_labels

import anysize
from anysize.geometry import Window
from anysize.geometry.tiles import Axis, TileGrid
from anysize.methods.flows import FLOW_GAIN, Flows
from anysize.methods.settings import InstanceSettings
from anysize.ops.cpu.flows import find_sinks
from anysize.ops.fields import StoredField
from anysize.ops.flows import find_sinks_by_doubling, label_objects, make_flows
from anysize.structures import Schema
from anysize.structures.raster import ArrayRaster
from anysize.tiling.view import View

MIN_DIVERGENCE = InstanceSettings().min_divergence


def draw_cells(size, count, seed, radius=9):
    """Return ids of round cells that flatten where they touch. Their centres are at least eight pixels apart."""
    rng, seeds = np.random.default_rng(seed), np.zeros(size, np.int32)
    for number in range(1, count + 1):
        row, column = (int(rng.integers(side)) for side in size)
        if not seeds[max(row - 8, 0) : row + 9, max(column - 8, 0) : column + 9].any():
            seeds[row, column] = number
    return label(expand_labels(seeds, radius), connectivity=1)


def assert_same_objects(found, truth):
    assert np.array_equal(found > 0, truth > 0)
    assert len(np.unique(found.astype(np.int64) << 32 | truth)) == len(np.unique(truth)) == len(np.unique(found))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(5, 14))
def test_touching_cells_come_back_from_their_flows(seed, radius):
    ids = draw_cells((70, 90), 40, seed, radius)
    ids[np.bincount(ids.ravel())[ids] < 12] = 0  # Specks join their neighbours.
    assert_same_objects(label_objects(ids > 0, make_flows(ids), MIN_DIVERGENCE), ids)


def test_rings_spirals_and_rods_that_touch_come_back():
    ids = np.zeros((120, 200), np.int32)
    cv2.circle(ids, (30, 30), 25, 1, cv2.FILLED)
    cv2.circle(ids, (30, 30), 15, 2, cv2.FILLED)
    angles = np.linspace(0, 5 * np.pi, 300)
    spiral = np.stack([130 + 3 * angles * np.cos(angles), 60 + 3 * angles * np.sin(angles)], axis=1)
    cv2.polylines(ids, [spiral.astype(np.int32)], False, 3, 6)
    ids[70:115, 10:40] = 4 + np.arange(30) // 5
    assert_same_objects(label_objects(ids > 0, make_flows(ids), MIN_DIVERGENCE), ids)


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=60))
def test_the_kernel_finds_the_sinks_of_its_reference(numbers):
    successors = torch.tensor(numbers) % len(numbers)
    assert torch.equal(find_sinks(successors), find_sinks_by_doubling(successors))


def predict_from_truth(ids, tile, mirrored=False, region=None):
    """Return the objects from tiles that are cut from perfect outputs. Odd ids have the class 1."""
    planes = np.stack([np.where(ids > 0, 9, -9), *(FLOW_GAIN * make_flows(ids)), 1 - ids % 2, ids % 2])
    planes = torch.from_numpy(planes).float()
    if mirrored:
        planes = planes.flip(2) * torch.tensor([1, 1, -1, 1, 1])[:, None, None]
    grid = TileGrid(*(Axis.cover(side, min(tile, side), min(tile, side) * 3 // 4, None) for side in ids.shape))
    view = View(ids.shape, mirrored, grid, run=lambda windows: [StoredField(planes[:, *w.slices]) for w in windows])
    schema = Schema.model_validate({"classes": [{"name": "even", "value": 1}, {"name": "odd", "value": 2}]})
    image = ArrayRaster(np.zeros(ids.shape, np.uint8))
    return Flows(InstanceSettings(margin=8)).merge(image, [view], None, schema).objects(region)


@pytest.mark.parametrize(
    ("tile", "mirrored", "seed"), [(1000, False, 0), (48, False, 1), (40, False, 2), (64, True, 3)]
)
def test_tiles_and_blocks_do_not_cut_or_double_objects_of_any_length(monkeypatch, tile, mirrored, seed):
    monkeypatch.setattr("anysize.tiling.sweep.BLOCK_BYTES", 1 << 14)
    ids = draw_cells((150, 300), 150, seed)
    long = np.zeros(ids.shape, np.uint8)
    cv2.polylines(long, [np.array([(20, 130), (60, 10), (150, 140), (280, 30)])], False, 1, 7)
    ids = label(np.where(cv2.dilate(long, np.ones((3, 3))), 1000 * long.astype(int), ids), connectivity=1)
    ids[np.bincount(ids.ravel())[ids] < 10] = 0
    objects, found = predict_from_truth(ids, tile, mirrored), np.zeros_like(ids)
    for number, (window, mask) in enumerate(objects.patches(), 1):
        assert not found[window.slices][mask].any()
        found[window.slices][mask] = number
        assert objects.classes[number - 1] == ids[window.slices][mask][0] % 2
    assert_same_objects(found, ids)


def test_a_region_gets_the_parts_of_the_objects_that_reach_into_it():
    ids, region = draw_cells((150, 300), 150, seed=2), Window(40, 100, 60, 90)
    objects = predict_from_truth(ids, 64, region=region)
    assert sorted(objects.pixel_counts()) == sorted(np.unique(ids[region.slices], return_counts=True)[1][1:])


@pytest.mark.slow
def test_id_masks_of_cells_train_predict_and_export(tmp_path):
    def photograph(ids):
        depth = sum(cv2.distanceTransform(np.uint8(ids == i), cv2.DIST_L2, 3) for i in range(1, ids.max() + 1))
        return np.uint8(np.minimum(30 * depth + 40 * (ids > 0), 255))

    for kind in ("images", "masks"):
        (tmp_path / "data" / kind).mkdir(parents=True)
    for seed in range(6):
        ids = draw_cells((64, 64), 14, seed)
        Image.fromarray(photograph(ids)).save(tmp_path / f"data/images/{seed}.png")
        Image.fromarray(np.uint16(ids)).save(tmp_path / f"data/masks/{seed}.png")
    assert anysize.check(tmp_path / "data").plan.model.name == "unet-resnet18"
    small = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 48, "train.lr": 0.01}
    small |= {"train.batch": 4, "train.validate_every": 150}
    model = anysize.train(tmp_path / "data", out=tmp_path / "run", model="unet-plain", steps=150, set=small)
    ids = draw_cells((100, 150), 60, seed=9)
    result = model.predict(photograph(ids))
    assert len(result) == pytest.approx(ids.max(), abs=2) and label(ids > 0).max() < 0.6 * ids.max()

    Image.fromarray(photograph(ids)).save(tmp_path / "new.png")
    anysize.predict(anysize.export(tmp_path / "run", tmp_path / "model.onnx"), tmp_path / "new.png", tmp_path / "out")
    with (tmp_path / "out/objects.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(result)
