import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import errors as hub_errors
from safetensors.torch import load_file, save_file

import anysize
from anysize.errors import InputError
from anysize.geometry import Resize
from anysize.interop.huggingface.conversion import choose_task, convert_transformers
from anysize.interop.huggingface.files import SavedModel, is_transformers_source
from anysize.models.network import build_network
from transformers_kit import DINOV2, HEAD, RESNET, STAGES, SWIN, random_peer


def import_network(source):
    plan, weights = convert_transformers(str(source))
    network = build_network(plan.model, plan.input.channels, len(plan.labels.classes)).eval()
    network.load_state_dict(weights)
    return plan, network


@torch.no_grad()
def peer_scores(peer, images):
    output = peer(images)
    masks = F.interpolate(output.masks_queries_logits, images.shape[2:], mode="bilinear").sigmoid()
    return torch.einsum("nqk,nqhw->nkhw", output.class_queries_logits.softmax(dim=2)[:, :, :-1], masks)


@torch.no_grad()
def assert_agrees(source, peer, size=(75, 101)):
    plan, network = import_network(source)
    images = torch.randn(2, plan.input.channels, *size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(network(images), peer_scores(peer, images), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def peer():
    return random_peer(SWIN)


@pytest.fixture(scope="module")
def original(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    peer.save_pretrained(folder)
    transformers.Mask2FormerImageProcessor(size={"height": 96, "width": 128}).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "mödel one")


def edit(path, **changes):
    content = json.loads(path.read_bytes())
    changes["backbone_config"] = content.get("backbone_config", {}) | changes.get("backbone_config", {})
    path.write_text(json.dumps(content | changes, ensure_ascii=False), encoding="utf-8-sig")


def edit_weights(folder, change):
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    change(weights)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("size", [(75, 101), (128, 64)])
def test_swin_scores_agree_with_transformers(original, peer, size):
    assert_agrees(original, peer, size)


def test_maps_of_one_cell_agree_with_transformers(tmp_path):
    # At a width of 64, GroupNorm has two values a group here, and transformers is 4e-4 from its own float64 result.
    peer = random_peer(SWIN, feature_size=256)
    peer.save_pretrained(tmp_path)
    assert_agrees(tmp_path, peer, (9, 5))


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        (SWIN | {"patch_size": 2, "window_size": 5, "qkv_bias": False, "num_channels": 1}, {"pre_norm": True}),
        (RESNET, {"hidden_dim": 36, "num_attention_heads": 2, "activation_function": "gelu"}),
        (RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}, {"enforce_input_projection": True}),
        (RESNET | {"downsample_in_bottleneck": True}, {"decoder_layers": 2}),
        (DINOV2, {}),
        (DINOV2 | {"apply_layernorm": False, "qkv_bias": False}, {}),
    ],
)
def test_other_backbones_and_options_agree(backbone, head, tmp_path):
    peer = random_peer(backbone, **head)
    peer.save_pretrained(tmp_path)
    assert_agrees(tmp_path, peer)


@pytest.mark.parametrize("size", [(157, 211), (801, 450)])
def test_import_and_predict_equal_the_whole_pipeline_of_transformers(folder, peer, size, tmp_path):
    # It rounds this size up and resizes once, to 384x384, so its post-processing adds no further resize.
    processor = transformers.Mask2FormerImageProcessorPil(size={"height": 370, "width": 384})
    processor.save_pretrained(folder)
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    with torch.no_grad():
        output = peer(**processor(image, return_tensors="pt"))
    expected = processor.post_process_semantic_segmentation(output, [size], return_segmentation_scores=True)[0]
    anysize.convert(folder, out=tmp_path / "model")
    result = anysize.load(tmp_path / "model").predict(image, scores=True, device="cpu")
    np.testing.assert_allclose(result.scores, expected.segmentation_scores, atol=1e-3)
    assert (result.labels == expected.segmentation.numpy()).mean() >= 0.999


def test_objects_equal_those_of_transformers(folder, peer, tmp_path):
    processor = transformers.Mask2FormerImageProcessorPil(size={"height": 384, "width": 384}, do_reduce_labels=True)
    processor.save_pretrained(folder)
    image = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8).repeat(32, 0).repeat(32, 1)
    with torch.no_grad():
        output = peer(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_instance_segmentation(output, threshold=0.05, return_binary_maps=True)
    model = anysize.convert(folder.rename(tmp_path / "nuts-instance"), out=tmp_path / "model")
    result = anysize.load(model.folder).predict(image, device="cpu", set={"instance.score_threshold": 0.05})
    # transformers' masks may overlap, as the candidates do. The counted objects do not.
    result = replace(result, objects=result.candidates[result.candidates.scores >= 0.05])
    wanted = sorted(expected["segments_info"], key=lambda segment: -segment["score"])
    assert len(wanted) > 3
    assert result.classes.tolist() == [segment["label_id"] for segment in wanted]
    np.testing.assert_allclose(result.scores, [segment["score"] for segment in wanted], atol=1e-3)
    masks = expected["segmentation"][[segment["id"] for segment in wanted]].bool().numpy()
    assert (result.masks != masks).mean() < 1e-4
    assert (model.plan.labels.ignore, model.plan.data.reduce_zero_label) == ((), False)


@pytest.mark.parametrize(
    ("place", "card", "names", "task"),
    [
        ("instances/mine", "", ["a"], "semantic"),
        ("Cells_Instance/checkpoint-500", "", ["a"], "instance"),
        ("mask2former-coco-panoptic", "---\ntags:\n- instance-segmentation\n---", ["a"], "semantic"),
        ("mine", "\ufeff---\r\ntags:\r\n- instance-segmentation\r\n---\r\n", ["a"], "instance"),
        ("mine", "---\nbase_model: a/instance-segmentation\n---\nFrom instance segmentation.", ["a"], "semantic"),
        ("mine", "", ["person", "rider", *"abcdef"], "instance"),
    ],
)
def test_the_task_follows_the_evidence(tmp_path, place, card, names, task):
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "README.md").write_bytes(card.encode())
    saved, notes = SavedModel(str(tmp_path / place)), []
    assert choose_task(saved, names, None, notes) == task
    assert "--task" in notes[0]
    assert [choose_task(saved, names, asked, []) for asked in ("semantic", "instance")] == ["semantic", "instance"]
    with pytest.raises(InputError, match="keypoints"):
        choose_task(saved, names, "keypoints", [])


def test_names_that_transformers_5_uses_in_memory(folder, peer):
    (folder / "model.safetensors").unlink()
    torch.save(peer.state_dict(), folder / "pytorch_model.bin")
    assert_agrees(folder, peer)


def test_the_layout_of_transformers_4(folder, peer):
    def as_4(weights):
        for name in list(weights):
            if ".swin.layernorm." in name:
                del weights[name]
            elif name.endswith("attention.self.relative_position_bias_table"):
                weights[name.replace("bias_table", "index")] = torch.zeros(16, 16, dtype=torch.int64)

    edit_weights(folder, as_4)
    config = json.loads((folder / "config.json").read_bytes()) | {"backbone_config": SWIN | STAGES, "backbone": None}
    (folder / "config.json").write_text(json.dumps(config))
    assert_agrees(folder, peer)


def test_shards(peer, tmp_path):
    peer.save_pretrained(tmp_path, max_shard_size="500KB")
    assert_agrees(tmp_path, peer)
    last = sorted(tmp_path.glob("model-*"))[-1]
    last.unlink()
    with pytest.raises(InputError, match=f"lacks {last.name}"):
        convert_transformers(str(tmp_path))


def test_half_precision_files_become_float32(folder):
    edit_weights(folder, lambda weights: weights.update({name: value.bfloat16() for name, value in weights.items()}))
    assert {value.dtype for value in convert_transformers(str(folder))[1].values()} == {torch.float32}


def test_the_plan(folder):
    edit(folder / "config.json", dice_weight=3.0)
    edit_weights(folder, lambda weights: weights["criterion.empty_weight"][1].fill_(4))
    plan, _ = convert_transformers(str(folder / "config.json"))
    assert [(entry.value, entry.name) for entry in plan.labels.classes] == list(HEAD["id2label"].items())
    assert plan.labels.ignore == (255,)
    assert plan.data.resize == Resize(size=(96, 128), multiple=32)
    assert plan.inference.whole
    assert (plan.model.head["dice_weight"], plan.model.loss.class_weights) == (3.0, (1, 4, 1))
    assert any("384x384" in note for note in plan.notes)


def test_a_stale_id2label_is_corrected_from_the_weights(folder):
    edit(folder / "config.json", id2label={"1": "road", "7": "car"}, ignore_value=0)
    plan, _ = convert_transformers(str(folder))
    assert (plan.labels.names, plan.labels.ignore) == (["class 0", "road", "class 2"], ())
    assert any("id2label" in note for note in plan.notes)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"height": 50, "width": 70}, "size_divisor": 0},
        {"size": {"shortest_edge": 96, "longest_edge": 200}, "image_mean": 0.5, "image_std": 0.25},
        {"size": 64, "max_size": 90, "do_normalize": False},
        {"size": {"max_height": 80, "max_width": 80}, "rescale_factor": 0.5},
        {"do_resize": False, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
    ],
)
def test_size_and_normalisation_agree_with_the_processor(folder, settings):
    processor = transformers.Mask2FormerImageProcessor(**settings)
    processor.save_pretrained(folder)
    plan, _ = convert_transformers(str(folder))
    for size in [(60, 80), (300, 100)]:
        image = np.full((*size, 3), [200, 30, 90], np.uint8)
        expected = processor(image, return_tensors="np")["pixel_values"][0]
        assert plan.data.working_size(size) == expected.shape[1:]
        ours = plan.input.normalise(image[:1, :1], np.ones((1, 1), bool))
        np.testing.assert_allclose(ours, expected[:, :1, :1], rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "segformer"}, "model_type = 'segformer'"),
        ({"activation_function": "silu"}, "activation_function = 'silu'"),
        ({"common_stride": 2}, "common_stride 2"),
        ({"encoder_layers": 10**9}, "encoder_layers"),
        ({"encoder_layers": 1}, "unexpected: head.pixel_decoder.layers.1."),
        ({"decoder_layers": 6}, "missing: head.layers.4."),
        ({"num_queries": 10}, "wrong shape: head.query_"),
        ({"enforce_input_projection": True}, "transformers 4 neither trained nor saved"),
        ({"backbone_config": {"model_type": "convnextv2"}}, "'convnextv2' is not supported"),
        ({"backbone_config": {"use_absolute_embeddings": True}}, "use_absolute_embeddings"),
        ({"backbone_config": {"layer_norm_eps": 1e-6}}, "layer_norm_eps"),
        ({"backbone_config": {"out_features": ["stage2", "stage3", "stage4"]}}, "out_features"),
    ],
)
def test_what_cannot_be_followed_is_named(folder, changes, named):
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=re.escape(named)) as raised:
        convert_transformers(str(folder))
    assert str(folder) in str(raised.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: weights.update({"depth_head.weight": torch.ones(2)}), "depth_head.weight"),
        (lambda weights: weights.pop("class_predictor.bias"), "no class_predictor"),
        (lambda weights: weights["class_predictor.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_every_weight_is_accounted_for(folder, change, named):
    edit_weights(folder, change)
    with pytest.raises(InputError, match=named):
        convert_transformers(str(folder))


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_file_that_is_truncated_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        convert_transformers(str(folder))


def test_sources_are_told_apart(folder, tmp_path):
    assert all(map(is_transformers_source, ["hf:a/b", str(folder), str(folder / "model.safetensors")]))
    (tmp_path / "config.json").write_text('{"model": {"type": "EncoderDecoder"}}')
    others = [tmp_path / "config.json", tmp_path / "config.py", tmp_path / "absent", "x" * 5000]
    assert not any(is_transformers_source(str(source)) for source in others)


def test_the_hub(folder, peer, monkeypatch):
    def download(repository, name, revision):
        if (repository, revision) != ("someone/model", "v2"):
            raise hub_errors.LocalEntryNotFoundError("no connection")
        if not (folder / name).exists():
            raise hub_errors.EntryNotFoundError(name)
        return str(folder / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    (folder / "preprocessor_config.json").unlink()
    assert_agrees("hf:someone/model@v2", peer)
    with pytest.raises(InputError, match=r"hf:someone/other: config.json cannot be downloaded \(no connection\)"):
        convert_transformers("hf:someone/other")
