"""Exported files, compared with their model folders and run in plain ONNX Runtime."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image

import anysize
from anysize.interop.onnx import export, file, quantisation, script
from anysize.interop.onnx.export import find_disagreement
from anysize.interop.onnx.file import Session
from anysize.models.heads.maskrcnn.roi_heads import Detections
from drawn import discs, noise, random_model, write_discs
from objects import full_masks

STORED = Path(__file__).parents[1] / "stored/format1"
CPU = {"device": "cpu"}


@pytest.fixture(scope="module")
def semantic(tmp_path_factory):
    return anysize.export(STORED / "semantic", tmp_path_factory.mktemp("onnx") / "Scheiben ä.ONNX")


@pytest.fixture
def onnx_calls(monkeypatch):
    """The size of each image that goes through ONNX Runtime."""
    sizes, run = [], Session.__call__

    def record(self, image, *limit):
        sizes.append(image.shape[2:])
        return run(self, image, *limit)

    monkeypatch.setattr(Session, "__call__", record)
    return sizes


def run_in_onnxruntime(path, pixels):
    """The outputs for pixels (H, W) or (H, W, C), by name, as someone without anysize gets them."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    arrays = session.run(None, {"image": np.atleast_3d(pixels).transpose(2, 0, 1)[None].astype(np.float32)})
    return {output.name: array for output, array in zip(session.get_outputs(), arrays, strict=True)}


@pytest.mark.parametrize("size", [(1, 1), (21, 38), (101, 77)])
@pytest.mark.parametrize("options", [{}, {"tta": True}, {"whole": True}, {"tile": 32, "scale": 1.5}])
def test_a_semantic_file_predicts_as_its_folder_at_any_size(semantic, onnx_calls, size, options):
    image = discs(size, 3)[0].astype(np.float32)
    image[5:9, 5:12] = np.nan
    models = anysize.load(semantic), anysize.load(STORED / "semantic")
    actual, expected = (model.predict(image, scores=True, **options, **CPU) for model in models)
    assert onnx_calls
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    assert (actual.labels == expected.labels).mean() > 0.999


def test_a_file_is_evaluated_and_writes_masks(semantic, tmp_path):
    data = write_discs(tmp_path / "data", counts=(1, 2))
    assert anysize.evaluate(semantic, data).miou == pytest.approx(anysize.evaluate(STORED / "semantic", data).miou)
    (written,) = anysize.predict(semantic, STORED / "semantic/input.png", tmp_path / "out")
    assert (np.array(Image.open(written)) == np.load(STORED / "semantic/expected.npz")["labels"]).mean() > 0.999


def test_onnx_runtime_alone_gets_the_labels_from_raw_pixels(semantic):
    model = onnx.load(semantic, format="protobuf")
    onnx.checker.check_model(model, full_check=True)
    schema = json.loads({entry.key: entry.value for entry in model.metadata_props}["anysize.schema"])
    image, indices = discs((64, 88), 4)
    outputs = run_in_onnxruntime(semantic, image)
    assert list(outputs) == ["scores"]
    labels = np.array([entry["value"] for entry in schema["classes"]])[outputs["scores"][0].argmax(0)]
    assert (labels == 100 * indices).mean() > 0.97
    assert b".py" not in semantic.read_bytes()
    assert {entry.name for entry in semantic.parent.iterdir()} == {semantic.name, f"{semantic.stem}.py"}


def test_a_fixed_graph_falls_back_to_pytorch_for_other_sizes_with_a_note(tmp_path, onnx_calls, capsys):
    folder, image = anysize.load(STORED / "keypoints"), np.array(Image.open(STORED / "keypoints/input.png"))
    path = anysize.export(folder, tmp_path / "points.onnx", tile="40x48")
    model = anysize.load(path)
    for pixels, in_graph in ((image, True), (image[70:120, 20:70], False)):
        onnx_calls.clear()
        actual, expected = model.predict(pixels, scores=True, **CPU), folder.predict(pixels, scores=True, tile="40x48")
        assert expected.heatmaps.max() > 0.5
        np.testing.assert_allclose(actual.heatmaps, expected.heatmaps, atol=1e-3)
        assert (bool(onnx_calls), "run in PyTorch" in capsys.readouterr().err) == (in_graph, not in_graph)
    tile = image[52::2, :96:2]
    expected = folder.predict(tile, scores=True, scale=1, **CPU).heatmaps
    np.testing.assert_allclose(run_in_onnxruntime(path, tile)["heatmaps"][0], expected, atol=1e-4)


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    return anysize.export(STORED / "instance", tmp_path_factory.mktemp("onnx") / "parts.onnx")


@pytest.mark.parametrize("layer", ["proposer.predictors", "box_branch.regressor"])
def test_mask_rcnn_runs_when_no_box_is_left(instance, layer):
    model = onnx.load(instance)
    biases = [weight for weight in model.graph.initializer if layer in weight.name and weight.name.endswith("bias")]
    assert biases
    for bias in biases:
        bias.raw_data = np.full(bias.dims, -200, np.float32).tobytes()
    outputs = Session(model, ["region_masks", "masks"], instance)(255 * torch.rand(1, 3, 32, 40))
    assert [masks.shape for masks in outputs.values()] == [(0, 12, 12)] * 2


def test_mask_rcnn_finds_the_same_objects_at_any_size(instance, onnx_calls):
    image = np.array(Image.open(STORED / "instance/input.png"))
    models = anysize.load(instance), anysize.load(STORED / "instance")
    for pixels, options in (
        (image, {"tta": True}),
        (image[:40, 60:], {}),
        (np.tile(image, (1, 2, 1)), {"whole": True}),
    ):
        onnx_calls.clear()
        actual, expected = (model.predict(pixels, **options, **CPU).candidates for model in models)
        assert onnx_calls
        assert len(actual) == len(expected) > 0
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
        ids = [full_masks(found, pixels.shape[:2]).sum(0) for found in (actual, expected)]
        assert (ids[0] == ids[1]).mean() > 0.999
    outputs = run_in_onnxruntime(instance, image[:40, 56:88])
    assert list(outputs) == ["boxes", "classes", "scores", "masks"]
    np.testing.assert_allclose(outputs["boxes"][0], [10, 12, 28, 31], atol=4)
    assert run_in_onnxruntime(instance, np.full((24, 32, 3), 30))["masks"].shape == (0, 12, 12)


@pytest.mark.slow
def test_an_imported_mask2former_on_a_transformer(tmp_path, onnx_calls):
    case = Path(__file__).parents[1] / "interop/mmseg_cases/mask2former_beit"
    folder = anysize.convert(case / "checkpoint.pth", out=tmp_path / "model")
    model = anysize.load(path := anysize.export(folder, tmp_path / "model.onnx"))
    onnx_calls.clear()
    actual, expected = (each.predict(case / "input.png", scores=True, **CPU).scores for each in (model, folder))
    assert onnx_calls
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    tile = noise(*onnx_calls[0], 3)
    expected = folder.predict(tile, scores=True, scale=1, **CPU).scores
    np.testing.assert_allclose(run_in_onnxruntime(path, tile)["scores"][0], expected, atol=2e-3)


def test_a_file_of_a_custom_module_opens_with_that_module(tmp_path):
    module, image = torch.nn.Conv2d(3, 2, 4, 4), noise(40, 50, 3)
    model = anysize.load(module)
    path = anysize.export(model, tmp_path / "own.onnx", tile=16)
    actual = anysize.load(path, module=torch.nn.Conv2d(3, 2, 4, 4)).predict(image, scores=True, **CPU)
    np.testing.assert_allclose(actual.scores, model.predict(image, scores=True, tile=16, **CPU).scores, atol=1e-4)
    with pytest.raises(anysize.InputError, match="module="):
        anysize.load(path)


def test_a_failed_check_keeps_the_earlier_file(tmp_path, semantic, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(b"earlier")
    model = anysize.load(STORED / "semantic")
    monkeypatch.setattr(export, "build_graph", lambda *_: onnx.load(semantic, format="protobuf"))
    # What tracing would bake in: this network takes another branch on a blank image.
    model.network.backbone.register_forward_hook(
        lambda _, given, maps: maps if given[0].any() else [*map(torch.neg, maps)]
    )
    with pytest.raises(anysize.InputError, match=r"was not written.*blank image"):
        anysize.export(model, tmp_path / "model.onnx")
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("model.onnx", b"earlier")]


@pytest.mark.parametrize("column", [None, *Detections._fields])
def test_the_check_ignores_object_order_and_detects_a_change_in_any_field(column):
    torch.manual_seed(0)
    found = Detections(500 * torch.rand(9, 4), torch.arange(9), torch.rand(9), torch.randn(9, 6, 6))._asdict()
    other = {name: values.flip(0) + (name == column) for name, values in found.items()}
    problem = find_disagreement(lambda _: other, lambda _: found, {"noise": torch.randn(1, 1, 4, 4)}, 1e-3)
    assert problem == ("9 of 9 objects differ" if column else None)


def set_metadata(model, key, edit):
    entry = next(entry for entry in model.metadata_props if entry.key == f"anysize.{key}")
    entry.value = edit(entry.value)


def change_a_weight(model):
    weight = model.graph.initializer[0]
    weight.raw_data = bytes([weight.raw_data[0] ^ 1]) + weight.raw_data[1:]


def drop_plan(model):
    model.ClearField("metadata_props")
    model.graph.ClearField("doc_string")


def with_valid_checksum(edit):
    """Wrap an edit so that it also updates the checksum."""

    def apply(model):
        edit(model)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        set_metadata(model, "sha256", lambda _: file._compute_checksum(model, metadata))

    return apply


OUTSIDE = onnx.TensorProto(name="x", data_location="EXTERNAL", external_data=[{"key": "location", "value": "notes"}])
BRANCH = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["x"], value=OUTSIDE)], "branch", [], [])
EDITS = {
    "contains no plan": drop_plan,
    "layout version 2.*Upgrade": lambda model: set_metadata(model, "layout", lambda _: "2"),
    "format version 99.*Upgrade": lambda model: set_metadata(model, "plan", lambda _: "format_version: 99\nnew: 1"),
    "not valid YAML": lambda model: set_metadata(model, "plan", lambda _: "!!python/name:os.getcwd"),
    "is damaged": change_a_weight,
    "was changed": lambda model: set_metadata(model, "plan", lambda text: text.replace("name: dim", "name: dam")),
    "other files": with_valid_checksum(lambda model: model.graph.initializer.append(OUTSIDE)),
    "refers to": with_valid_checksum(
        lambda model: model.graph.node.append(onnx.helper.make_node("If", [], [], then_branch=BRANCH))
    ),
    "cannot be run.*": with_valid_checksum(lambda model: setattr(model.graph.node[0], "domain", "com.microsoft")),
    "cannot be run": with_valid_checksum(lambda model: model.graph.ClearField("node")),
    "one image input": with_valid_checksum(lambda model: model.graph.ClearField("input")),
}


@pytest.mark.parametrize("words", EDITS)
def test_a_foreign_or_changed_file_is_refused(semantic, tmp_path, words):
    model = onnx.load(semantic, format="protobuf")
    EDITS[words](model)
    (tmp_path / "edited.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(anysize.InputError, match=rf"edited\.onnx.*{words}"):
        anysize.load(tmp_path / "edited.onnx")


def test_a_damaged_file_is_refused_or_predicts_the_same(semantic, tmp_path):
    whole, rng, image = semantic.read_bytes(), np.random.default_rng(0), noise(8, 8)
    expected = anysize.load(semantic).predict(image, scores=True).scores
    places = rng.integers(len(whole), size=40).tolist()
    damaged = [whole[:place] for place in (0, *places[:8])] + [whole[:at] + b"\xff" + whole[at + 1 :] for at in places]
    for content in damaged:
        (tmp_path / "damaged.onnx").write_bytes(content)
        try:
            scores = anysize.load(tmp_path / "damaged.onnx").predict(image, scores=True).scores
        except anysize.InputError as error:
            assert error.path == tmp_path / "damaged.onnx"
        else:
            np.testing.assert_array_equal(scores, expected)


def test_what_cannot_be_exported_is_refused_at_once(semantic, tmp_path, monkeypatch):
    model = random_model(tmp_path)
    (tmp_path / "file").touch()
    for source, out, words in (
        (model, tmp_path, "is a folder"),
        (model, tmp_path / "weights.safetensors", "does not end in .onnx"),
        (model, tmp_path / "file/model.onnx", "cannot be written"),
        (semantic, tmp_path / "again.onnx", "exported already"),
        (tmp_path / "absent.onnx", tmp_path / "again.onnx", "cannot be read"),
    ):
        with pytest.raises(anysize.InputError, match=words):
            anysize.export(source, out)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for call in (lambda: anysize.export(model, tmp_path / "model.onnx"), lambda: anysize.load(semantic)):
        with pytest.raises(anysize.InputError, match=r"onnxruntime.*anysize\[onnx\]"):
            call()


WITHOUT_ANYSIZE = """
import runpy, sys
class OnlyNumpyAndOnnxRuntime:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in sys.stdlib_module_names | {"numpy", "onnxruntime"}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, OnlyNumpyAndOnnxRuntime())
import numpy as np
for path, name in zip(sys.argv[1::2], sys.argv[2::2]):
    model = runpy.run_path(path)["Model"]()
    for key, image in np.load(f"{name}.npz").items():
        np.savez(f"{name}-{key}.npz", **model.predict(image)._asdict())
"""


def test_the_scripts_predict_without_anysize(semantic, instance, tmp_path):
    files, images = {"semantic": semantic, "instance": instance}, {}
    for task in files:
        image = np.array(Image.open(STORED / task / "input.png"))
        large = np.concatenate([image, image[::-1, ::-1]])
        images[task] = {"odd": image[3:38, 52:], "blank": np.zeros_like(image), "large": large}
        np.savez(tmp_path / task, **images[task])
    arguments = [part for task, path in files.items() for part in (path.with_suffix(".py"), task)]
    subprocess.run([sys.executable, "-I", "-c", WITHOUT_ANYSIZE, *arguments], cwd=tmp_path, check=True)
    models = {task: anysize.load(STORED / task) for task in files}
    for key in ("odd", "blank", "large"):
        expected = {task: model.predict(images[task][key], **CPU) for task, model in models.items()}
        actual = {task: np.load(tmp_path / f"{task}-{key}.npz") for task in files}
        assert (actual["semantic"]["labels"] == expected["semantic"].labels).mean() >= 0.999
        assert (actual["instance"]["ids"] == expected["instance"].ids).mean() >= 0.999
        np.testing.assert_allclose(actual["instance"]["scores"], expected["instance"].scores, atol=1e-3)
    assert len(expected["instance"]) > 5


def test_a_script_refuses_the_file_of_another_export(semantic, instance):
    namespace = {"__name__": "script"}
    exec(semantic.with_suffix(".py").read_text("utf-8"), namespace)
    with pytest.raises(ValueError, match="different exports"):
        namespace["Model"](instance)


@pytest.fixture
def quick_export(semantic, monkeypatch):
    """Export the stored semantic model without tracing it again."""
    monkeypatch.setattr(export, "build_graph", lambda *_: onnx.load(semantic, format="protobuf"))
    return lambda path, **options: anysize.export(STORED / "semantic", path, **options)


def test_a_script_that_differs_from_predict_is_not_kept(quick_export, tmp_path, monkeypatch):
    describe = script._describe_input
    monkeypatch.setattr(script, "_describe_input", lambda spec: describe(spec) | {"VALUE_RANGE": [[0], [90]]})
    with pytest.raises(anysize.InputError, match=r"model\.onnx.*script does not agree with `predict`"):
        quick_export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_int8_calibrates_on_training_images_and_reports_the_change(quick_export, tmp_path, capsys, monkeypatch):
    calibrated, read = [], quantisation._read_tiles
    monkeypatch.setattr(quantisation, "_read_tiles", lambda *given: calibrated.extend(given[2]) or read(*given))
    data = write_discs(tmp_path / "data", counts=(4, 2))
    (tmp_path / "small.py").write_text("mine")
    path = quick_export(tmp_path / "small.onnx", int8=True, data=data)
    printed = capsys.readouterr().err
    assert {record.image.parent.name for record in calibrated} == {"training"}
    before, after = (anysize.evaluate(model, data).miou for model in (STORED / "semantic", path))
    assert re.search(rf"mIoU on 2 held-out images +{before:.1f} +{after:.1f}\n.*Milliseconds", printed)
    assert after == pytest.approx(before, abs=2)
    assert sum(weight.data_type == onnx.TensorProto.INT8 for weight in onnx.load(path).graph.initializer) > 3
    assert (tmp_path / "small.py").read_text() == "mine" and "small.py is left as it is" in printed
    namespace, image = {"__name__": "script", "__file__": tmp_path / "small_2.py"}, discs((70, 91), 5)[0]
    exec((tmp_path / "small_2.py").read_text(), namespace)
    assert (namespace["Model"]().predict(image).labels == anysize.load(path).predict(image).labels).mean() >= 0.999

    for kind in ("images", "annotations"):
        shutil.rmtree(data / kind / "training")
    for options in ({"int8": True, "data": data}, {"int8": True}, {"data": data}):
        with pytest.raises(anysize.InputError, match=r"train|--int8"):
            quick_export(tmp_path / "other.onnx", **options)


def optimise(source, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(source.read_bytes(), options)
    return path


@pytest.mark.parametrize("task", ["semantic", "instance", "keypoints"])
def test_an_optimised_file_of_an_earlier_release_predicts_as_its_folder(tmp_path, task):
    folder = STORED.parent / "format2" / task
    model = anysize.load(optimise(folder / "model.onnx", tmp_path / "fast.onnx"))
    actual, expected = (each.predict(folder / "input.png", **CPU) for each in (model, anysize.load(folder)))
    _, differing, total = script.count_differences(actual, expected)
    assert total and differing <= total / 1000


def test_an_optimised_mask_rcnn_raises_its_limits_in_the_graph(instance, tmp_path):
    image = np.tile(np.array(Image.open(STORED / "instance/input.png")), (2, 2, 1))
    models = anysize.load(optimise(instance, tmp_path / "fast.onnx")), anysize.load(STORED / "instance")
    actual, expected = (model.predict(image, tile=256, **CPU) for model in models)
    one_pass = models[1].predict(image, tile=256, set={"instance.redo_crowded": False}, **CPU)
    assert len(one_pass) < len(expected) and not script.count_differences(actual, expected)[1]


def test_a_quantised_file_is_used_even_if_it_lost_its_metadata(semantic, tmp_path):
    path, data = tmp_path / "small.onnx", write_discs(tmp_path / "data", counts=(1, 2))
    quantize_dynamic(onnx.load(semantic, format="protobuf"), path, weight_type=QuantType.QUInt8)
    score, model = anysize.evaluate(path, data).miou, onnx.load(path)
    assert 0 < abs(score - anysize.evaluate(semantic, data).miou) < 3
    model.ClearField("metadata_props")
    onnx.save(model, path)
    assert anysize.evaluate(path, data).miou == score
    drop_plan(model)
    onnx.save(model, path)
    plan = (STORED / "semantic/plan.yaml").read_text()
    path.with_suffix(".yaml").write_text(plan)
    assert anysize.evaluate(path, data).miou == score
    path.with_suffix(".yaml").write_text(re.sub(r"  - name: dim\n.*\n.*\n", "", plan))
    with pytest.raises(anysize.InputError, match="do not fit the classes"):
        anysize.load(path).predict(noise(9, 9))


def test_the_precision_of_training_does_not_carry_over_to_a_graph(semantic, onnx_calls, monkeypatch):
    monkeypatch.setattr(
        "anysize.plan.hardware.find_fastest_precision", lambda model, candidates: next(iter(candidates), "fp32")
    )
    model = anysize.load(semantic)
    train = model.plan.train.model_copy(update={"precision": "bf16"})
    model.plan = model.plan.model_copy(update={"train": train, "automatic": ("train.precision",)})
    model.predict(noise(20, 20), **CPU)
    assert onnx_calls
