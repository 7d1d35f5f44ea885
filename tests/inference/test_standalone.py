"""The exported script, compared with `predict`. PyTorch stands in for its graph here, since tracing takes seconds."""

import ast
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment

import anysize
from anysize.api.model import Model
from anysize.geometry import Resize, Transform
from anysize.interop.onnx import export, linker
from anysize.interop.onnx.file import Sizes
from anysize.interop.onnx.network import ExportedModel
from anysize.interop.onnx.script import choose_script_path, count_differences, link_script, write_script
from anysize.interop.onnx.standalone import instances, replacements, resizing
from anysize.models.network import fill_defaults
from anysize.ops.tuning import plain
from anysize.plan.files import build_plan_network
from anysize.plan.keys import merge_settings, nest_keys
from anysize.plan.plan import Plan
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from drawn import discs, noise, random_model

STORED = Path(__file__).parents[1] / "stored/format2"
ANY_SIZE = Sizes(None, 1)
LEVELS = {"low": 900, "median": 1000, "high": 3000, "min_contrast": 30}
LEVELS |= {"lowest": 800, "highest": 3500, "highest_low": 1000, "lowest_high": 2500}
MASK2FORMER = {"kind": "mask2former", "queries": 6, "width": 16, "groups": 4, "encoder_layers": 1, "decoder_layers": 1}
MASK2FORMER |= {"encoder_heads": 2, "decoder_heads": 2, "encoder_ffn": 16, "decoder_ffn": 16, "levels": 1}
WARPS_EXACTLY = cv2.warpAffine(np.float32([[0, 1]] * 2), np.array([[1, 0, -0.01], [0, 1, 0]]), (1, 1)).item() > 0
SIXTEEN_BITS = {"input.dtype": "uint16", "input.mean": [1500], "input.std": [800], "input.levels": [LEVELS]}


def change(model, settings):
    plan = Plan.model_validate(merge_settings(model.plan.model_dump(), nest_keys(settings)))
    return Model(plan, model.network, model.folder)


def load_script(model, sizes=ANY_SIZE):
    """The script's `Model`, on a session that runs the module that `export` traces."""
    namespace = {"__name__": "script"}
    exec(link_script(model.plan, model.network, sizes, "model.onnx", "0").text, namespace)
    exported = ExportedModel(model.plan, model.network)

    def run(names, inputs):
        with torch.no_grad():
            outputs = exported(**{name: torch.from_numpy(array) for name, array in inputs.items()})
        return [outputs[name].numpy() for name in names]

    script = object.__new__(namespace["Model"])
    script.session = SimpleNamespace(run=run)
    return script


def assert_same(actual, expected):
    """Return how many pixels, objects or points there are."""
    _, differing, total = count_differences(actual, expected)
    if hasattr(actual, "labels"):
        assert differing <= total / 1000 and (actual.labels != expected.labels).mean() <= 0.001
        assert actual.labels.dtype == expected.labels.dtype
        return total
    assert not differing
    if hasattr(actual, "ids"):
        assert count_regrouped(actual.ids, expected.ids) <= actual.ids.size / 1000
        assert sorted(actual.classes) == sorted(expected.classes)
    elif total:
        order = np.abs(actual.points[:, None] - expected.points).sum(2) + (np.c_[actual.names] != expected.names)
        assert not count_regrouped(actual.object_ids[order.argmin(0)], expected.object_ids)
    return total


def count_regrouped(ids, expected):
    table = np.zeros((int(ids.max()) + 1, int(expected.max()) + 1))
    np.add.at(table, (ids, expected), 1)
    return ids.size - table[linear_sum_assignment(-table)].sum()


def compare(model, images):
    if (model.plan.data.scale != 1 or model.plan.data.resize != Resize()) and not WARPS_EXACTLY:
        pytest.skip("this OpenCV rounds positions to 1/32 pixel, which changes what a random network gives")
    script = load_script(model)
    return sum(assert_same(script.predict(image), model.predict(image, device="cpu")) for image in images)


def cut_up(image):
    """An image, odd parts of it, one of many tiles, and a blank one."""
    large = np.concatenate([np.concatenate([image, image[::-1]]), np.concatenate([image[:, ::-1], image])], axis=1)
    return [image, image[:1, :1], image[3:24, 5:], large[7:, 4:], np.full_like(image[:70, :53], np.median(image))]


def read_stored(task):
    return anysize.load(STORED / task), np.array(Image.open(STORED / task / "input.png"))


@pytest.mark.parametrize(
    "settings",
    [
        {"inference.tile": 32},
        {"inference.tile": 48, "inference.overlap": 10, "data.scale": 1.3},
        {"inference.tile": "24x40", "inference.stride": 16, "inference.blend": "uniform", "data.scale": 0.3},
        {"inference.whole": True, "inference.pad_multiple": 32, "data.resize": {"long_side": 90, "min_short_side": 30}},
        {"semantic.calibrated_threshold": 0.9, "semantic.calibrated_min_area": 40, "inference.halo": 1},
        {"semantic.outline_threshold": 0.5, "semantic.calibrated_threshold": 0.9},
        {"semantic.threshold": 0, "semantic.min_area": 25},
        {"data.resampling": "bilinear", "data.resize": {"factor": 0.7, "multiple": 16}, "inference.pad_size": 64},
        {"input.filters": [{"gamma": 1.3}, {"clahe": 2, "after_resize": True}], "data.resampling": "bilinear"}
        | {"data.resize": {"factor": 0.5}},
        {"data.resampling": "pillow", "data.resize": {"short_side": 40}},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_pixel_classes(tmp_path, settings):
    model = change(random_model(tmp_path, bands=1, labels__background=0), settings)
    compare(model, cut_up(discs((61, 75), 1)[0] // 2 + noise(61, 75) // 2))


def test_scores_are_resized_with_aligned_corners_if_the_head_does(tmp_path):
    model = random_model(tmp_path, data__scale=0.5)
    model.network.head.align_corners = True
    compare(model, [noise(41, 300, 3)])


def test_grey_colour_and_alpha_are_converted(tmp_path):
    for bands in (1, 3):
        compare(random_model(tmp_path, bands=bands), [noise(20, 31, count) for count in (1, 2, 3, 4)])
    selecting = random_model(tmp_path, bands=2, input__selection=[4, 2], input__file_bands=4)
    compare(selecting, [noise(20, 31, 4), noise(20, 31, 2)])


@pytest.mark.parametrize("image", [noise(9, 9, 5), noise(9, 9).astype(np.uint16), noise(2, 9, 9, 3), noise(0, 9)])
def test_an_array_that_the_script_cannot_convert_is_refused(tmp_path, image):
    with pytest.raises(ValueError, match=r"shape must be|Convert it to uint8"):
        load_script(random_model(tmp_path)).predict(image)


@pytest.mark.parametrize("normalisation", ["fixed", "image"])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_levels_units_and_nodata(tmp_path, normalisation, dtype):
    settings = {"input.normalisation": normalisation, "input.dtype": dtype, "input.find_nodata": True}
    settings |= {"data.scale": 0.5, "inference.tile": 32, "semantic.min_area": 3}
    model = change(random_model(tmp_path, bands=1), SIXTEEN_BITS | settings)
    image = (900 + 8.0 * discs((70, 90), 2)[0] + noise(70, 90) / 4).astype(dtype)
    holed, other_units = image.copy(), image * 16 if dtype == "uint16" else image / 4095
    holed[:50, :58] = 65535 if dtype == "uint16" else -9999
    compare(model, [image, holed, other_units, np.zeros_like(image)])
    assert (load_script(model).predict(holed).indices[:50, :58] == -1).all()


def test_slices_see_their_neighbours(tmp_path):
    model = change(random_model(tmp_path, bands=1, input__context=1), SIXTEEN_BITS | {"input.normalisation": "image"})
    stack, script = noise(4, 21, 30) * np.arange(2, 6, dtype=np.uint16)[:, None, None], load_script(model)
    for actual, expected in zip(script.predict_slices(stack), model.predict(stack, axes="ZYX"), strict=True):
        assert_same(actual, expected)
    with pytest.warns(UserWarning, match="predict_slices"):
        assert_same(script.predict(stack[0]), model.predict(stack[0]))


@pytest.mark.parametrize(
    "settings", [{}, {"data.scale": 0.8, "instance.min_area": 150, "instance.score_threshold": 0.1}]
)
def test_mask_rcnn(settings):
    model, image = read_stored("instance")
    assert compare(change(model, settings), cut_up(image)) > 10


def test_mask_rcnn_raises_its_limits_on_a_crowded_tile():
    model, image = read_stored("instance")
    model.network.head.max_objects = 2
    assert compare(change(model, {"inference.tile": 256}), [image]) > 2


def build_random(tmp_path, settings):
    """A model of any task and head with random weights."""
    plan = random_model(tmp_path, bands=1).plan.model_dump() | {"model": {"name": "tiny"}}
    defaults = {"model.backbone": {"kind": "plain", "widths": [4, 8]}, "model.head": {"kind": "unet", "width": 4}}
    plan = Plan.model_validate(merge_settings(plan, nest_keys(defaults | {"inference.tile": 48} | settings)))
    plan = plan.model_copy(update={"model": fill_defaults(plan.model)})
    torch.manual_seed(0)
    network = build_plan_network(plan)
    for name, weight in network.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight)
        elif "classifier" in name:
            torch.nn.init.zeros_(weight)
    return Model(plan, network, tmp_path)


def draw_blobs(size, seed=0):
    """Smooth, but nowhere flat, so that a random network has no ties."""
    coarse = Image.fromarray(noise(size[0] // 6 + 2, size[1] // 6 + 2, seed=seed)).resize(size[::-1], Image.BICUBIC)
    return np.array(coarse) // 8 * 7 + noise(*size) // 8


@pytest.mark.filterwarnings("ignore:A tile has as many")
@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_mask2former(tmp_path, task):
    settings = {"task": task, "model.head": MASK2FORMER, "labels.background": 0}
    settings |= {"instance.score_threshold": 0.1} if task == "instance" else {"semantic.threshold": 0.6}
    assert compare(build_random(tmp_path, settings), [draw_blobs((21, 40)), draw_blobs((70, 101))]) > 1


@pytest.mark.parametrize(("scale", "dtype"), [(1, "float32"), (0.6, "uint8"), (1.5, "uint8"), (2, "float32")])
def test_flows(tmp_path, scale, dtype):
    settings = {"task": "instance", "data.scale": scale, "input.dtype": dtype}
    model = build_random(tmp_path, settings | {"instance.score_threshold": 0.05, "instance.min_area": 4})
    image = draw_blobs((75, 101)).astype(dtype)
    image[20:45, 30:70] = np.nan if dtype == "float32" else 0
    assert compare(model, [image, image[:1, :1], image[:9]]) > 5


@pytest.mark.parametrize("settings", [{}, {"keypoints.one_object": False, "keypoints.calibrated_shift": [0.3, -0.2]}])
def test_heatmaps(settings):
    model, image = read_stored("keypoints")
    images = cut_up(image) if settings else [image, image[3:100, 5:], np.full((33, 201), 128, np.uint8)]
    assert compare(change(model, settings), images) > (8 if settings else 2)


def test_grouped_keypoints(tmp_path):
    labels = anysize.load(STORED / "keypoints").plan.labels.model_dump()
    settings = {"task": "keypoints", "labels": labels, "data.scale": 0.8, "keypoints.one_object": False}
    settings |= {"keypoints.grouped": True, "keypoints.object_size": 24, "keypoints.min_object_score": 0.4}
    model, image = build_random(tmp_path, settings), draw_blobs((370, 90))
    assert compare(model, [image, image[:31, :17]]) > 100
    result = load_script(model).predict(image)
    assert result.object_ids.max() < 0.8 * len(result.points)


def test_a_fixed_graph_pads_small_tiles_and_says_so(tmp_path):
    model, image = random_model(tmp_path, inference__tile=32), noise(20, 70, 3)
    assert "only the size 32x32" in link_script(model.plan, model.network, Sizes((32, 32), 1), "", "").notes[0]
    with pytest.warns(UserWarning, match=r"padded to \(32, 32\)"):
        actual = load_script(model, Sizes((32, 32), 1)).predict(image)
    assert_same(actual, model.predict(image, set={"inference.pad_size": 32}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"inference.tta": True}, "no test-time augmentation"),
        ({"semantic.min_area": "5um2"}, "does not apply the model's minimum area"),
        ({"input.pixel_size": "0.5um"}, "pixels of 0.5um"),
        ({"inference.precision": "bf16"}, "float32"),
    ],
)
def test_what_the_script_does_not_do_is_stated(tmp_path, settings, words):
    model = change(random_model(tmp_path), settings)
    script = link_script(model.plan, model.network, ANY_SIZE, "", "")
    assert words in script.notes[0] and words in ast.get_docstring(ast.parse(script.text))


def test_a_minimum_area_with_a_unit_applies_at_the_pixel_size_of_the_model(tmp_path):
    model, image = random_model(tmp_path, input__pixel_size="0.5um", semantic__min_area="5um2"), noise(40, 50, 3)
    assert_same(load_script(model).predict(image), model.predict(image, pixel_size="0.5um"))


def test_names_stay_data(tmp_path):
    names = ['"""\nraise SystemExit #', "'\\", "{notes} IGNORE \N{SNOWMAN}\r" + "long name " * 30]
    classes = [{"name": name, "value": value} for value, name in enumerate(names)]
    assert load_script(random_model(tmp_path, labels__classes=classes)).predict(noise(4, 4)).names == names


def test_only_the_parts_that_the_model_needs_are_written(tmp_path):
    model = random_model(tmp_path)
    text = link_script(model.plan, model.network, ANY_SIZE, "", "").text
    assert len(text.splitlines()) < 400
    assert not any(word in text for word in ("Objects", "Peaks", "Stretch", "MIN_AREA", "interpolate", "import torch"))


def test_code_that_needs_another_library_is_not_linked():
    with pytest.raises(ImportError, match="would need"):
        linker.link("anysize.data.warp", "resize_whole", [], {})


def test_a_script_that_a_person_made_or_edited_is_kept(tmp_path):
    model, path = random_model(tmp_path), tmp_path / "net.onnx"
    write_script(link_script(model.plan, model.network, ANY_SIZE, "", "0" * 64), choose_script_path(path))
    assert choose_script_path(path).name == "net.py"
    (tmp_path / "net.py").write_text((tmp_path / "net.py").read_text().replace("512", "256"))
    assert choose_script_path(path).name == "net_2.py"
    (tmp_path / "net_2.py").write_text("import torch\n")
    assert choose_script_path(path).name == "net_3.py"


def test_the_assignment_is_the_best():
    rng = np.random.default_rng(0)
    for _ in range(200):
        gains = rng.random(rng.integers(1, 8, 2))
        gains *= rng.random(gains.shape) < 0.5
        rows, columns = np.nonzero(gains)
        chosen = replacements.assign(rows, columns, gains[rows, columns])
        assert len(set(rows[chosen])) == len(set(columns[chosen])) == len(chosen)
        assert gains[rows, columns][chosen].sum() == pytest.approx(gains[linear_sum_assignment(-gains)].sum())


@pytest.mark.skipif(not WARPS_EXACTLY, reason="this OpenCV rounds positions to 1/32 pixel")
def test_masks_and_images_are_resized_as_by_opencv_and_pillow():
    rng, differing, total = np.random.default_rng(0), 0, 0
    for seed in range(60):
        size, new_size = (tuple(rng.integers(12, 60, 2).tolist()) for _ in range(2))
        new_size = (size[0] // 2, size[1] // 2) if seed % 4 == 0 else new_size
        image = draw_blobs(size, seed)
        by_pillow = np.array(Image.fromarray(image).resize(new_size[::-1], Image.BILINEAR))
        assert np.abs(resizing.resize_as_pillow(image[:, :, None], new_size)[:, :, 0] - 1.0 * by_pillow).max() <= 1
        errors = resizing.resize_as_opencv(image[:, :, None], new_size)[:, :, 0] - 1.0 * cv2.resize(
            image, new_size[::-1]
        )
        assert np.abs(errors).max() <= 1 and np.abs(errors).mean() < 0.001
        cropped, masks = CroppedMask.tight(image[3:, :-4] > 128, 3, 0), np.zeros((2, *new_size), bool)
        (expected,) = Objects.of([cropped], [0]).warp(Transform.identity(size).resize(new_size)).patches()
        for mask, part in zip(masks, (expected, instances.resize_mask(cropped, size, new_size)), strict=True):
            mask[part.window.slices] = part.mask
        differing, total = differing + (masks[0] != masks[1]).sum(), total + masks[0].size
    assert differing < total / 2000


@pytest.mark.slow
def test_attention_is_traced_with_free_sides(tmp_path):
    """Converting the trace to ONNX would take several times as long."""
    backbone = {"kind": "swin", "width": 8, "depths": [2], "heads": [1], "out_indices": [0], "window": 3}
    model = build_random(tmp_path, {"task": "instance", "model.backbone": backbone, "model.head": MASK2FORMER})
    exported, image = ExportedModel(model.plan, model.network).eval(), 255 * torch.rand(1, 1, 36, 68)
    with torch.no_grad(), plain():
        traced = export._trace(exported, None, model.network.spec.multiple).module()
        torch.testing.assert_close(traced(image), exported(image), atol=1e-3, rtol=1e-3)
