"""The labelled region as a raster, and as the loss mask of training samples."""

import numpy as np
import pytest

from annotating import opened
from anysize.data import annotation_readers
from anysize.data.augment import AugmentSettings
from anysize.data.labelled_region import LabelledRegion
from anysize.data.sampling import Sampler
from anysize.formats.rle import RLE
from anysize.formats.settings import DataSettings
from anysize.formats.shapes import Bitmap
from anysize.geometry import Window
from anysize.models.targets import InstanceTargets
from labelling import SIZE, fill, square, write_labelme, write_picture


@pytest.mark.parametrize("seed", range(6))
def test_the_region_agrees_with_its_masks(seed):
    masks = np.random.default_rng(seed).random((3, 13, 17)) < 0.2
    shapes = [Bitmap(RLE.from_mask(mask)) for mask in masks]
    expected = ((masks[0] | masks[1]) if seed % 2 else True) & ~masks[2]
    region = LabelledRegion.of(shapes[:2] if seed % 2 else [], shapes[2:], (13, 17))
    assert np.array_equal(region.read(Window(2, 3, 8, 9))[:, :, 0], expected[2:10, 3:12])
    assert np.array_equal(region.contains(np.argwhere(np.ones_like(expected))), expected.ravel())
    locations = region.sample_locations()
    assert expected[tuple(locations.T)].all()
    assert np.array_equal(np.ptp(locations, axis=0), np.ptp(np.argwhere(expected), axis=0))


@pytest.mark.parametrize(("name", "max_crowd_pixels"), [("aoi", 1 << 22), ("ignore", 1 << 22), ("ignore", 100)])
def test_instances_are_supervised_only_where_they_were_labelled(tmp_path, monkeypatch, name, max_crowd_pixels):
    monkeypatch.setattr(annotation_readers, "_MAX_CROWD_PIXELS", max_crowd_pixels)
    area = square(0, 0, 30) if name == "aoi" else square(30, 0, 30)
    for number in range(5):
        write_labelme(write_picture(tmp_path / f"{number}.png"), [("part", square(4, 4)), (name, area)])
    dataset = opened(tmp_path)
    augment = AugmentSettings(crop=SIZE, flip=0)
    labels = Sampler(dataset, DataSettings(), augment, dataset.survey.input, 0).sample(0).labels
    targets = InstanceTargets.of(labels.objects, labels.labelled_mask())
    assert targets.boxes.tolist() == [[4, 4, 20, 20]]
    assert np.array_equal(targets.valid, fill([area]) == (name == "aoi"))
