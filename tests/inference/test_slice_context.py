"""A model with `input.context` sees the neighbouring slices, alike in training, in files and in arrays."""

import numpy as np
import pytest
import tifffile
import torch

import anysize
from anysize.data.augment import AugmentSettings
from anysize.data.sampling import Sampler
from anysize.io.slices import add_context, measure_stretch
from anysize.structures.raster import ArrayRaster
from drawn import noise, random_model


def write_stack(path, pixels, axes="ZYX", step=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": axes} | ({"spacing": step, "unit": "um"} if step else {})
    tifffile.imwrite(path, pixels, imagej=True, metadata=metadata, resolution=(2, 2) if step else None)
    return path


def run_network(model, slices):
    """Return the best class at each pixel, for slices (S, H, W) that are given as channels."""
    with torch.no_grad():
        return model.network((torch.tensor(slices[None]).float() - 128) / 64)[0].argmax(0).numpy() * 100


@pytest.mark.parametrize("as_file", [False, True])
def test_each_slice_is_predicted_with_its_neighbours_in_its_own_time_point(tmp_path, as_file):
    model, pixels = random_model(tmp_path / "model", bands=1, input__context=1), noise(2, 3, 32, 32)
    result = model.predict(write_stack(tmp_path / "a.tif", pixels, "TZYX") if as_file else pixels, axes="TZYX")
    for t, z in np.ndindex(2, 3):
        expected = run_network(model, pixels[t, np.clip([z - 1, z, z + 1], 0, 2)])
        assert (result.labels[t, z] == expected).mean() > 0.995


def test_slices_are_skipped_in_a_finer_stack(tmp_path):
    model = random_model(tmp_path / "model", bands=1, input__context=1, input__slice_step=2)
    pixels = noise(5, 32, 32)
    result = model.predict(write_stack(tmp_path / "a.tif", pixels, step=1))
    assert (result.labels[2] == run_network(model, pixels[::2])).mean() > 0.995


def test_a_single_plane_stands_in_for_its_neighbours_with_a_warning(tmp_path, capsys):
    model, pixels = random_model(tmp_path / "model", bands=1, input__context=1), noise(32, 32)
    assert (model.predict(pixels).labels == run_network(model, np.stack([pixels] * 3))).mean() > 0.995
    assert "no neighbouring slices" in capsys.readouterr().err


def test_an_exported_model_sees_the_same_slices(tmp_path):
    model, pixels = random_model(tmp_path / "model", bands=1, input__context=1), noise(3, 32, 32)
    anysize.export(model, tmp_path / "model.onnx", tile=32)
    exported = anysize.load(tmp_path / "model.onnx").predict(pixels, axes="ZYX")
    assert (exported.labels[1] == run_network(model, pixels)).mean() > 0.995


def write_balls(root, axes):
    z, y, x = np.mgrid[:7, :48, :48]
    for number in range(3):
        ids = np.zeros(z.shape, np.uint16)
        for index, (row, column) in enumerate([(10, 10), (12, 34), (34, 12), (36, 32)], 1):
            ids[4 * (z - 3) ** 2 + (y - row) ** 2 + (x - column - number) ** 2 < 30] = index
        pixels = (100 + 900 * (number + 1) * (ids > 0) + noise(*z.shape, seed=number) // 8).astype(np.uint16)
        write_stack(root / "images" / f"{'abc'[number]}.tif", pixels, axes, step=2)
        write_stack(root / "masks" / f"{'abc'[number]}.tif", ids, axes)
    return root


def test_objects_in_z_stacks_get_context_and_time_lapses_do_not(tmp_path):
    checked = anysize.check(write_balls(tmp_path / "z", "ZYX"), task="instance", pretrained=False)
    plan, dataset = checked.plan, checked.dataset
    assert (plan.input.context, plan.input.slice_step, plan.input.normalisation) == (3, 2, "image")
    sampler = Sampler(dataset, plan.data, AugmentSettings(crop=(48, 48), flip=0), plan.input, seed=0)
    record = next(record for record in dataset.splits["train"] if record.ref.z == 1)
    image, _ = dataset.open(record)
    stack = tifffile.imread(record.image)
    assert np.array_equal(add_context(image, plan.input).read(), stack[[0, 0, 0, 1, 2, 3, 4]].transpose(1, 2, 0))
    assert sampler.sample(0).image.shape == (7, 48, 48)

    # The empty first slice is as dark as the background of the others.
    first = dataset.open(next(other for other in dataset.splits["train"] if other.ref == record.ref._replace(z=0)))[0]
    assert np.array_equal(measure_stretch(first, plan.input), measure_stretch(image, plan.input))
    assert measure_stretch(first, plan.input).gain < measure_stretch(ArrayRaster(stack[0, :, :, None]), plan.input).gain

    assert anysize.check(write_balls(tmp_path / "t", "TYX"), task="instance", pretrained=False).plan.input.context == 0
