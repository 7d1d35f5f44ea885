"""Each family of models against what mmsegmentation 1.2.2 predicted with the same random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import anysize
from anysize.errors import InputError
from anysize.interop.mmseg.config import read_config
from anysize.interop.mmseg.conversion import convert_mmseg
from anysize.interop.mmseg.model import choose_pretrained, read_model_settings
from anysize.models.network import build_network
from mmseg_random import SCORE_STEP, draw_image, draw_weight

CASES = Path(__file__).with_name("mmseg_cases")


def write_case(folder, name, changes="", edit=None):
    """Write a case's config with `changes` appended, and its checkpoint after `edit(state_dict)`."""
    case = np.load(CASES / f"{name}.npz")
    description = json.loads(case["text"].item())
    state = {
        key: torch.from_numpy(case[key] if key in case.files else draw_weight(key, shape))
        for key, shape in description["shapes"].items()
    }
    (folder / "config.py").write_text(f"{description['config']}\n{changes}")
    torch.save({"state_dict": edit(state) if edit else state}, folder / "checkpoint.pth")
    return folder / "config.py", folder / "checkpoint.pth"


def read_case(folder, name, changes=""):
    config = read_config(write_case(folder, name, changes)[0])
    return config, read_model_settings(config)


def assert_agrees(files, name):
    case, model = np.load(CASES / f"{name}.npz"), anysize.convert(*files, out=files[0].with_name("model"))
    result = model.predict(draw_image(case["mask"].shape), scores=True, device="cpu")
    assert np.bincount(case["mask"].ravel()).max() < 0.7 * case["mask"].size
    assert (result.labels == case["mask"]).mean() >= 0.999
    # A sigmoid head's one logit is the second of the two here.
    scores = result.scores[-len(case["scores"]) :, ::SCORE_STEP, ::SCORE_STEP]
    assert np.abs(scores - case["scores"]).max() < 1e-3 * case["scores"].std()
    return model


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.glob("*.npz")))
def test_predictions_are_those_of_mmsegmentation(tmp_path, name):
    assert_agrees(write_case(tmp_path, name), name)


def test_a_plain_transformer_takes_its_grid_from_the_checkpoint(tmp_path):
    name = "upernet_vit_no_class_token"
    model = assert_agrees(write_case(tmp_path, name, "model['backbone']['img_size'] = 64"), name)
    assert any("img_size" in note for note in model.plan.notes)


def test_an_imported_segmenter_standardises_even_two_classes(tmp_path):
    def binary(state):
        return (
            state
            | {key: state[key][:2] for key in state if "mask_norm" in key}
            | {key: state[key][:, :2] for key in state if "cls_emb" in key}
        )

    plan, _ = convert_mmseg(*write_case(tmp_path, "segmenter_vit", edit=binary))
    assert build_network(plan.model, 3, 2).head.standardise


def test_a_random_start_of_the_factorisation_becomes_a_fixed_one(tmp_path):
    files = write_case(tmp_path, "segnext_mscan", edit=lambda state: {k: state[k] for k in state if "bases" not in k})
    (plan, first), (_, second) = convert_mmseg(*files), convert_mmseg(*files)
    assert torch.equal(first["head.bases"], second["head.bases"]) and first["head.bases"].min() >= 0
    assert any("random numbers" in note for note in plan.notes)


@pytest.mark.parametrize("name", ["ocr_hrnet", "knet_upernet"])
def test_one_sigmoid_output_is_refused_where_a_second_class_would_change_it(tmp_path, name):
    def binary(state):
        return {key: value[:1] if "conv_seg" in key else value for key, value in state.items()}

    with pytest.raises(InputError, match="one sigmoid output"):
        convert_mmseg(*write_case(tmp_path, name, edit=binary))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("segformer_mit", "['decode_head']['interpolate_mode'] = 'nearest'", "interpolate_mode"),
        ("segformer_mit", "['backbone']['patch_sizes'] = [4, 2, 2, 2]", "patch_sizes"),
        ("segmenter_vit", "['backbone']['pre_norm'] = True", "pre_norm"),
        ("semanticfpn_pcpvt", "['neck']['num_outs'] = 5", "num_outs"),
        ("semanticfpn_pcpvt", "['neck']['act_cfg'] = dict(type='ReLU')", "act_cfg"),
        ("ocr_hrnet", "['decode_head'][1]['scale'] = 2", "scale"),
        ("ocr_hrnet", "['decode_head'].pop(0)", "cascade"),
        ("ocr_hrnet", "['backbone']['extra']['stage3']['block'] = 'BOTTLENECK'", "BOTTLENECK"),
        ("pidnet_light", "['decode_head']['type'] = 'FCNHead'", "PIDHead or PIDNet"),
        ("fcn_stdc", "['backbone']['upsample_mode'] = 'bilinear'", "upsample_mode"),
        ("knet_upernet", "['decode_head']['kernel_update_head'][0]['feat_transform_cfg'] = {}", "feat_transform_cfg"),
        ("knet_upernet", "['decode_head']['kernel_generate_head']['type'] = 'NLHead'", "NLHead"),
        ("nonlocal", "['decode_head']['mode'] = 'dot_product'", "dot_product"),
        ("gcnet", "['decode_head']['pooling_type'] = 'avg'", "pooling_type"),
        ("psp_timm_dilated", "['backbone']['act_layer'] = 'gelu'", "act_layer"),
    ],
)
def test_options_that_change_predictions_are_refused(tmp_path, name, change, words):
    with pytest.raises(InputError, match=words):
        read_case(tmp_path, name, f"model{change}")


def test_each_of_the_losses_of_pidnet_goes_to_its_output(tmp_path):
    changes = """
hard = dict(type='OhemCrossEntropy', thres=0.9, min_kept=500)
model['decode_head']['loss_decode'] = [dict(type='CrossEntropyLoss', loss_weight=0.6), dict(hard, loss_weight=2.0),
                                       dict(type='BoundaryLoss', loss_weight=7.0), dict(hard, loss_weight=1.0)]
train_dataloader = dict(dataset=dict(pipeline=[dict(type='GenerateEdge', edge_width=5)]))"""
    config, model = read_case(tmp_path, "pidnet_light", changes)
    assert (model.loss.cross_entropy, model.loss.hard_pixels, config.notes) == (2.0, 500, [])
    weights = [model.head[f"{name}_weight"] for name in ("detail", "boundary", "near_boundary")]
    assert (weights, model.head["boundary_width"]) == ([0.3, 7.0, 0.5], 5)


@pytest.mark.parametrize(
    "name", ["segformer_mit", "semanticfpn_pcpvt", "ocr_hrnet", "pidnet_light", "ddrnet", "fcn_stdc", "segnext_mscan"]
)
def test_a_checkpoint_of_mmsegmentation_serves_as_pretrained_weights(tmp_path, name):
    files = write_case(tmp_path, name, "model['data_preprocessor']['bgr_to_rgb'] = True")
    plan, state = convert_mmseg(*files)
    backbone = build_network(plan.model, 3, 3).backbone
    backbone.load_pretrained(str(files[1]))
    assert all(torch.equal(tensor, state[f"backbone.{key}"]) for key, tensor in backbone.state_dict().items())


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("psp_timm_dilated", "", None),
        ("psp_timm_dilated", "model['backbone'].pop('pretrained')", "timm/test_resnet"),
        ("upernet_timm_convnext", "", None),
        ("fcn_stdc", "model['backbone']['backbone_cfg']['pretrained'] = 'https://a.example/b'", "https://a.example/b"),
        (
            "segformer_mit",
            "model['backbone'].update(embed_dims=64, num_layers=[3, 4, 6, 3], num_heads=[1, 2, 5, 8], pretrained='b2')",
            "nvidia/mit-b2",
        ),
        (
            "segmenter_vit",
            "model['backbone'] = dict(type='VisionTransformer', pretrained='b16')",
            "timm/vit_base_patch16_384.augreg_in21k_ft_in1k",
        ),
    ],
)
def test_the_pretrained_weights_that_a_config_gets(tmp_path, name, changes, expected):
    assert choose_pretrained(*read_case(tmp_path, name, changes)) == expected
