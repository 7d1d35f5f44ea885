from pathlib import Path

import pytest
import torch

import anysize
from anysize.errors import InputError
from anysize.interop.mmseg.conversion import convert_mmseg
from anysize.io.checkpoint import read_checkpoint
from mmseg_outputs import agreement

CASES = Path(__file__).with_name("mmseg_cases")
REFERENCES = [
    "mask2former_swin",
    "unet_fcn",
    *(f"upernet_{name}" for name in ("beit", "convnext", "mae", "resnet", "swin")),
]


def assert_agrees(model, folder):
    results = agreement(model, folder)
    assert results
    for view, (difference, equal) in results.items():
        assert difference < 1e-3, view
        assert equal >= 0.999, view


def write_case(folder, case, changes="", edit=None):
    """Write a recorded case's config with `changes` appended, and its checkpoint after `edit(state_dict)`."""
    content = read_checkpoint(CASES / case / "checkpoint.pth")
    meta = content["meta"]
    (folder / "base.py").write_text(meta.get("cfg") or meta["config"])
    (folder / "config.py").write_text(f"_base_ = 'base.py'\n{changes}")
    state = content["state_dict"]
    torch.save({"state_dict": edit(state) if edit else state}, folder / "checkpoint.pth")
    return folder / "config.py", folder / "checkpoint.pth"


@pytest.mark.parametrize("case", ["mask2former_beit", "old_mae"])
def test_a_checkpoint_alone_predicts_as_mmsegmentation_did(tmp_path, case):
    anysize.convert(CASES / case / "checkpoint.pth", out=tmp_path / "model")
    model = anysize.load(tmp_path / "model")
    assert_agrees(model, CASES / case)
    assert [(entry.name, entry.value) for entry in model.plan.labels.classes] == [("soil", 0), ("crop", 1), ("weed", 2)]
    assert model.plan.labels.classes[1].colour == (0, 200, 0)


@pytest.mark.parametrize("case", REFERENCES)
def test_the_reference_cases(tmp_path, shared, case):
    folder = shared / "mmseg-reference" / case
    assert_agrees(anysize.convert(folder / "config.py", folder / "checkpoint.pth", out=tmp_path / "model"), folder)


def test_tensors_override_a_stale_class_count_and_image_size(tmp_path):
    changes = """model = dict(backbone=dict(img_size=64), decode_head=dict(num_classes=150, loss_decode=dict(
        type='CrossEntropyLoss', class_weight=[1.0] * 150)), test_cfg=dict(crop_size=(64, 64), stride=(42, 42)))"""
    model = anysize.convert(*write_case(tmp_path, "old_mae", changes), out=tmp_path / "model")
    assert_agrees(model, CASES / "old_mae")
    for words in ("150 classes", "img_size", "sliding window", "class_weight"):
        assert any(words in note for note in model.plan.notes), words


def test_the_layer_names_and_config_of_mmdetection_2(tmp_path):
    def to_mmdetection_2(state):
        def name(key):
            key = key.replace("self_attn", "attentions.0" if "encoder" in key else "attentions.1")
            key = key.replace("cross_attn", "attentions.0")
            return "module." + (key.replace(".ffn.", ".ffns.0.") if "decode_head" in key else key)

        return {name(key): value for key, value in state.items()}

    changes = """model = dict(decode_head=dict(
        num_classes=None, num_things_classes=1, num_stuff_classes=2,
        pixel_decoder=dict(encoder=dict(_delete_=True, num_layers=1, transformerlayers=dict(
            attn_cfgs=dict(type='MultiScaleDeformableAttention', num_heads=4, num_levels=3, num_points=2),
            ffn_cfgs=dict(type='FFN', feedforward_channels=24), operation_order=('self_attn', 'norm', 'ffn', 'norm')))),
        transformer_decoder=dict(_delete_=True, num_layers=3, transformerlayers=dict(
            attn_cfgs=dict(type='MultiheadAttention', embed_dims=16, num_heads=2), feedforward_channels=20))))"""
    model = anysize.convert(
        *write_case(tmp_path, "mask2former_beit", changes, to_mmdetection_2), out=tmp_path / "model"
    )
    assert_agrees(model, CASES / "mask2former_beit")


def test_a_bgr_network_is_converted_to_rgb(tmp_path):
    stem = "backbone.patch_embed.projection.weight"
    changes = "model = dict(data_preprocessor=dict(bgr_to_rgb=False, mean=[90, 110, 120], std=[70, 50, 60]))"
    files = write_case(tmp_path, "mask2former_beit", changes, lambda state: state | {stem: state[stem].flip(1)})
    assert_agrees(anysize.convert(*files, out=tmp_path / "model"), CASES / "mask2former_beit")


def test_one_sigmoid_output_becomes_two_classes(tmp_path):
    def binary(state):
        return {name: value[:1] if "conv_seg" in name else value for name, value in state.items()}

    changes = "model = dict(decode_head=dict(num_classes=2, out_channels=1, threshold=0.4))"
    plan, state = convert_mmseg(*write_case(tmp_path, "old_mae", changes, binary))
    original = read_checkpoint(tmp_path / "checkpoint.pth")["state_dict"]
    features = torch.randn(1, 8, 9, 9, generator=torch.Generator().manual_seed(0))
    logit = torch.conv2d(features, original["decode_head.conv_seg.weight"], original["decode_head.conv_seg.bias"])[:, 0]
    logits = torch.conv2d(features, state["head.classifier.weight"], state["head.classifier.bias"])
    assert len(plan.labels.classes) == 2
    assert torch.equal(logits.argmax(1).bool(), logit.sigmoid() > 0.4)
    assert 0 < logits.argmax(1).sum() < 81


def test_missing_auxiliary_weights_are_noted(tmp_path):
    files = write_case(tmp_path, "old_mae", edit=lambda state: {k: v for k, v in state.items() if "auxiliary" not in k})
    plan, _ = convert_mmseg(*files)
    assert plan.model.auxiliary == ()
    assert any("auxiliary" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("changes", "edit", "words"),
    [
        ("", lambda state: state | {"backbone.adapter.weight": torch.ones(1)}, "unexpected: backbone.adapter.weight"),
        ("", lambda state: state | {"backbone.cls_token": torch.full((1, 1, 16), torch.nan)}, "cls_token holds NaN"),
        ("", lambda state: {k: v for k, v in state.items() if "neck" not in k}, "missing: neck.upsample_4x"),
        ("", lambda state: {k: v for k, v in state.items() if "backbone" in k}, "model.pretrained=FILE"),
        ("model = dict(backbone=dict(num_layers=3))", None, "unexpected: backbone.layers.3"),
        ("model = dict(decode_head=dict(num_queries=9))", None, r"query_feat.weight \(7x16, not 9x16\)"),
        ("_base_.test_pipeline.insert(1, dict(type='Rerange'))", None, "Rerange"),
        ("model = dict(data_preprocessor=dict(pad_val=9, test_cfg=dict(size_divisor=32)))", None, "padding with 9"),
    ],
)
def test_nothing_that_changes_predictions_is_dropped(tmp_path, changes, edit, words):
    with pytest.raises(InputError, match=words):
        convert_mmseg(*write_case(tmp_path, "mask2former_beit", changes, edit))


def test_a_checkpoint_without_a_config_asks_for_one(tmp_path):
    with pytest.raises(InputError, match="contains no config"):
        convert_mmseg(None, write_case(tmp_path, "old_mae")[1])
