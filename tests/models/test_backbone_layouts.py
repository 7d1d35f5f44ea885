"""Other libraries' weights, loaded from files, give those libraries' features."""

import re

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision.models as tv
import transformers as hf
from timm.layers import resample_patch_embed
from timm.models.beit import Beit
from timm.models.resnet import Bottleneck
from timm.models.twins import Twins
from torchvision.models.convnext import CNBlockConfig

from anysize.errors import InputError
from anysize.models.backbones.hrnet import HRNet
from anysize.models.backbones.mit import MiT
from anysize.models.backbones.resnet import ResNet
from backbone_kit import TINY, assert_same, loaded, noise, randomised

SWIN = {"embed_dim": 8, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 2, 4]}
TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 4, "num_heads": 2}
HF_VIT = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
HF_VIT |= {"intermediate_size": 64, "layer_norm_eps": 1e-6}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["saved", "in memory"])
def from_transformers(request, tmp_path):
    """transformers names weights in two ways: one in its folders, the other in `state_dict`."""

    def load(backbone, model):
        if request.param == "in memory":
            return loaded(backbone, model.state_dict(), tmp_path)
        model.save_pretrained(tmp_path)
        backbone.load_pretrained(str(tmp_path))
        return backbone.eval()

    return load


def as_map(tokens, height, width):
    return tokens[:, 1:].unflatten(1, (height // 8, width // 8)).permute(0, 3, 1, 2)


def test_swin_matches_torchvision_on_an_odd_size(tmp_path):
    model = randomised(tv.SwinTransformer(patch_size=[4, 4], window_size=[4, 4], **SWIN))
    images = noise(2, 3, 148, 172)
    expected = model.norm(model.features(images)).permute(0, 3, 1, 2)
    assert_same(loaded(TINY["swin"](3), model.state_dict(), tmp_path)(images)[-1], expected)


@pytest.mark.parametrize("authors_layout", [False, True])
def test_swin_matches_timm(authors_layout, tmp_path):
    model = randomised(timm.models.SwinTransformer(img_size=256, window_size=4, **SWIN))
    weights, images = model.state_dict(), noise(1, 3, 256, 256)
    if authors_layout:
        weights = {re.sub(r"\d(?=\.downsample)", lambda m: str(int(m[0]) - 1), k): v for k, v in weights.items()}
        weights = {"model": weights | {"layers.0.blocks.1.attn_mask": noise(4, 16, 16)}}
    expected = model.forward_features(images).permute(0, 3, 1, 2)
    assert_same(loaded(TINY["swin"](3), weights, tmp_path)(images)[-1], expected)


def test_swin_matches_transformers_even_on_maps_smaller_than_a_window(from_transformers):
    model = randomised(hf.SwinBackbone(hf.SwinConfig(window_size=4, out_indices=[1, 2, 3, 4], **SWIN)))
    backbone = from_transformers(TINY["swin"](3), model)
    for images in (noise(2, 3, 37, 75), noise(1, 3, 5, 9)):
        assert_same(backbone(images), list(model(images).feature_maps))


def test_swin_tables_are_resized_to_another_window(tmp_path):
    weights = randomised(TINY["swin"](3)).state_dict()
    name = "stages.1.blocks.0.attn.relative_position_bias_table"
    expected = F.interpolate(weights[name].T.reshape(1, 2, 7, 7), 11, mode="bicubic")[0].flatten(1).T
    assert_same(loaded(TINY["swin"](3, window=6), weights, tmp_path).state_dict()[name], expected)


@pytest.mark.parametrize("shared_table", [False, True])
def test_beit_matches_timm_on_a_grid_that_is_not_square(shared_table, tmp_path):
    tables = {"use_abs_pos_emb": False, "use_rel_pos_bias": not shared_table, "use_shared_rel_pos_bias": shared_table}
    model = randomised(Beit(**TIMM_VIT | {"img_size": (24, 40)}, init_values=0.1, **tables))
    images = noise(2, 3, 24, 40)
    backbone = loaded(TINY["beit"](3, grid=(3, 5)), model.state_dict(), tmp_path)
    assert_same(backbone(images), model.forward_intermediates(images, intermediates_only=True))


@pytest.mark.parametrize(("name", "scale"), [("mae", None), ("vit", None), ("dinov2", 1.0)])
def test_plain_transformers_match_timm(name, scale, tmp_path):
    model, images = randomised(timm.models.VisionTransformer(**TIMM_VIT, init_values=scale)), noise(2, 3, 32, 32)
    expected = model.forward_intermediates(images, norm=name != "mae", intermediates_only=True)
    decoder = {"decoder_embed.weight": noise(4, 16), "mask_token": noise(1, 1, 4)}
    actual = loaded(TINY[name](3), {"model": model.state_dict() | decoder}, tmp_path)(images)
    first = -1 if name == "vit" else 0
    assert_same(actual[first:], expected[first:])


def test_dinov2_matches_transformers_on_another_grid(from_transformers):
    model = randomised(hf.Dinov2Backbone(hf.Dinov2Config(**HF_VIT, out_indices=[1, 2, 3, 4])))
    images = noise(2, 3, 24, 56)
    assert_same(from_transformers(TINY["dinov2"](3), model)(images), list(model(images).feature_maps))


def test_vit_matches_transformers_even_without_a_key_bias(from_transformers):
    model, images = randomised(hf.ViTForImageClassification(hf.ViTConfig(**HF_VIT))), noise(1, 3, 40, 24)
    expected = as_map(model.vit(images, interpolate_pos_encoding=True).last_hidden_state, 40, 24)
    assert_same(from_transformers(TINY["vit"](3, qkv_bias="qv"), model)(images)[-1], expected)


def test_mae_matches_transformers(from_transformers):
    decoder = {"decoder_num_hidden_layers": 1, "decoder_hidden_size": 16, "decoder_intermediate_size": 16}
    model = randomised(hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**HF_VIT, **decoder, mask_ratio=0.0)))
    images = noise(1, 3, 32, 32)
    expected = model.vit(images, noise=torch.arange(16.0)[None]).last_hidden_state
    backbone = from_transformers(TINY["mae"](3, layer_scale=0.1, final_norm="last"), model)
    assert_same(backbone(images)[-1], as_map(expected, 32, 32))


@pytest.mark.parametrize("tables", ["use_relative_position_bias", "use_shared_relative_position_bias"])
def test_beit_matches_transformers(tables, from_transformers):
    model = randomised(hf.BeitForImageClassification(hf.BeitConfig(**HF_VIT, **{tables: True})))
    images = noise(1, 3, 32, 32)
    expected = as_map(model.beit(images).last_hidden_state, 32, 32)
    assert_same(from_transformers(TINY["beit"](3), model)(images)[-1], expected)


@pytest.mark.parametrize("name", ["mae", "beit"])
def test_tables_resampled_on_loading_equal_those_resampled_at_run_time(name, tmp_path):
    source, images = randomised(TINY[name](3)), noise(1, 3, 56, 24)
    assert_same(loaded(TINY[name](3, grid=(7, 3)), source.state_dict(), tmp_path)(images), source(images))


def test_a_patch_kernel_is_resampled_as_timm_does(tmp_path):
    source = randomised(TINY["dinov2"](3, patch=14))
    backbone = loaded(TINY["dinov2"](3, patch=16), source.state_dict(), tmp_path)
    expected = resample_patch_embed(source.patch_embed.projection.weight, [16, 16])
    assert_same(backbone.patch_embed.projection.weight, expected)


def test_mit_matches_transformers_on_an_odd_size(from_transformers):
    sizes = {"hidden_sizes": [4, 8, 12, 16], "depths": [2, 1, 1, 1], "num_attention_heads": [1, 2, 3, 4]}
    model, images = randomised(hf.SegformerForImageClassification(hf.SegformerConfig(**sizes))), noise(2, 3, 45, 70)
    backbone = MiT(3, widths=(4, 8, 12, 16), depths=(2, 1, 1, 1), heads=(1, 2, 3, 4), eps=1e-5)
    expected = model.segformer(images, output_hidden_states=True).hidden_states[:3]  # The last is flattened.
    assert_same(from_transformers(backbone, model)(images)[:3], list(expected))


def test_pcpvt_matches_timm(tmp_path):
    sizes = {"depths": (2, 1, 1, 2), "mlp_ratios": (4, 3, 2, 1)}
    model = randomised(Twins(embed_dims=(4, 8, 12, 16), num_heads=(1, 2, 3, 4), norm_layer=torch.nn.LayerNorm, **sizes))
    options = {"patches": (4, 2, 2, 2), "twins": True, "stage_norms": False, "eps": 1e-5}
    backbone, images = MiT(3, widths=(4, 8, 12, 16), heads=(1, 2, 3, 4), **options, **sizes), noise(2, 3, 64, 96)
    expected = model.forward_intermediates(images, intermediates_only=True)
    assert_same(loaded(backbone, model.state_dict(), tmp_path)(images), expected)


def test_hrnet_matches_timm_but_for_its_nearest_upsampling(tmp_path):
    model, images = randomised(timm.create_model("hrnet_w18_small", head="")), noise(1, 3, 64, 96)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Upsample):
            layer.mode = "bilinear"
    backbone = HRNet(3, widths=(16, 32, 64, 128), blocks=(1, 2, 2, 2), units=(1, 1, 1), width=32)
    stem = model.act2(model.bn2(model.conv2(model.act1(model.bn1(model.conv1(images))))))
    assert_same(loaded(backbone, model.state_dict(), tmp_path)(images), model.stages(stem))


def assert_same_before_norm(actual, expected):
    """For a classifier's maps, which lack the output norms that our ConvNeXt starts afresh."""
    normed = F.layer_norm(expected.permute(0, 2, 3, 1), expected.shape[1:2], eps=1e-6)
    assert_same(actual, normed.permute(0, 3, 1, 2))


def test_convnext_matches_torchvision(tmp_path):
    stages = [CNBlockConfig(*stage) for stage in [(8, 16, 1), (16, 24, 2), (24, 32, 1), (32, None, 1)]]
    model, images = randomised(tv.ConvNeXt(stages)), noise(2, 3, 75, 45)
    backbone = loaded(TINY["convnext"](3), model.state_dict(), tmp_path)
    assert_same_before_norm(backbone(images)[-1], model.features(images))


@pytest.mark.parametrize("conv_mlp", [False, True])
def test_convnext_matches_timm(conv_mlp, tmp_path):
    model = randomised(timm.models.ConvNeXt(dims=(8, 16, 24, 32), depths=(1, 2, 1, 1), conv_mlp=conv_mlp))
    images = noise(2, 3, 75, 45)
    backbone = loaded(TINY["convnext"](3), model.state_dict(), tmp_path)
    assert_same_before_norm(backbone(images)[-1], model.forward_features(images))


def test_convnext_matches_transformers(from_transformers):
    config = hf.ConvNextConfig(hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 1, 1])
    model, images = randomised(hf.ConvNextForImageClassification(config)), noise(1, 3, 45, 75)
    backbone = from_transformers(TINY["convnext"](3), model)
    assert_same_before_norm(backbone(images)[-1], model.convnext(images).last_hidden_state)


def test_dilated_resnet_matches_torchvision(tmp_path):
    model, images = randomised(tv.resnet50(replace_stride_with_dilation=[False, True, True])), noise(1, 3, 37, 45)
    backbone = ResNet(3, strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4), contract_dilation=True)
    expected = torch.nn.Sequential(*list(model.children())[:-2])(images)
    assert_same(loaded(backbone, model.state_dict(), tmp_path)(images)[-1], expected)


def test_resnet18_matches_timm_from_the_stem_up(tmp_path):
    model, images = randomised(timm.create_model("resnet18", features_only=True)), noise(1, 3, 37, 45)
    assert_same(loaded(ResNet(3, depth=18, stem_output=True), model.state_dict(), tmp_path)(images), model(images))


def test_deep_stem_and_pooled_shortcuts_match_timm(tmp_path):
    options = {"stem_type": "deep", "stem_width": 4, "avg_down": True, "channels": (2, 4, 8, 16)}
    model, images = randomised(timm.models.ResNet(Bottleneck, (3, 4, 6, 3), **options)), noise(1, 3, 37, 45)
    backbone = TINY["resnetv1d"](3)
    weights = model.state_dict()
    assert_same(loaded(backbone, weights, tmp_path)(images)[-1], model.forward_features(images))


def test_resnet_matches_transformers(from_transformers):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 16, 32], depths=[1, 3, 2, 1], layer_type="basic")
    model, images = randomised(hf.ResNetForImageClassification(config)), noise(1, 3, 37, 45)
    backbone = from_transformers(TINY["resnet"](3, blocks=(1, 3, 2, 1)), model)
    assert_same(backbone(images)[-1], model.resnet(images).last_hidden_state)


@pytest.mark.parametrize("name", ["swin", "beit", "convnext", "resnet"])
def test_stages_above_the_last_output_may_be_left_over(name, tmp_path):
    source, images = randomised(TINY[name](3)), noise(1, 3, 32, 40)
    features = loaded(TINY[name](3, out_indices=(0, 1)), source.state_dict(), tmp_path)(images)
    assert_same(features, source(images)[:-2])


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("swin", lambda: TINY["swin"](3, depths=(2, 2, 3, 2)), "unexpected: stages.2.blocks.2"),
        ("swin", lambda: TINY["swin"](3, depths=(2, 2, 1, 2)), "missing: stages.2.blocks.1"),
        ("swin", lambda: TINY["swin"](3, width=16), r"patch_embed.projection.weight \(16x3x4x4, not 8x3x4x4\)"),
        ("swin", lambda: TINY["convnext"](3), "missing: patch_embed"),
        ("mae", lambda: TINY["beit"](3), "missing: pos_embed"),
        ("beit", lambda: TINY["vit"](3), "unexpected: pos_embed"),
        ("vit", lambda: TINY["dinov2"](3), "unexpected: layers.0.gamma_1"),
        ("vit", lambda: TINY["vit"](3, depth=5, out_indices=(4,)), "unexpected: layers.4"),
        ("mae", lambda: TINY["mae"](3, grid=(2, 3)), "wrong shape: pos_embed"),
        ("dinov2", lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**HF_VIT)), "register_tokens"),
        ("resnet", lambda: TINY["resnet"](3, depth=34), "unexpected: layer1.2"),
        ("resnet", lambda: TINY["resnet"](3, deep_stem=True), "unexpected: stem.3"),
    ],
)
def test_weights_of_another_model_are_refused_whole(name, other, message, tmp_path):
    backbone = TINY[name](3)
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    with pytest.raises(InputError, match=rf"weights\.pth: .*{message}.*--no-pretrained"):
        loaded(backbone, randomised(other()).state_dict(), tmp_path)
    assert_same(backbone.state_dict(), before, 0)


def test_weights_of_a_diverged_run_are_refused(tmp_path):
    weights = TINY["unet"](3).state_dict()
    weights["decoder.0.upsample.bn.bias"][0] = torch.nan
    with pytest.raises(InputError, match=r"decoder\.0.* holds NaN"):
        loaded(TINY["unet"](3), weights, tmp_path)
