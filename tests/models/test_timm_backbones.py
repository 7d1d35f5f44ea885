import pytest
import timm
import torch
from safetensors.torch import save_file

from anysize import InputError
from anysize.models.backbones.timm_features import TimmBackbone
from anysize.models.network import build_network
from anysize.models.settings import ModelSettings


@pytest.mark.parametrize("head", ["unet", "fpn"])
@pytest.mark.parametrize(
    "name", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit", "maxvit_pico_rw_256"]
)
def test_timm_backbones_take_any_size(head, name):
    net = build_network(ModelSettings(name=name, backbone={"kind": "timm", "name": name}, head={"kind": head}), 5, 2)
    assert sum(net.losses(torch.randn(1, 5, 7, 9), torch.zeros(1, 7, 9, dtype=torch.long)).values()).isfinite()
    assert net.eval()(torch.randn(1, 5, 45, 270)).shape == (1, 2, 45, 270)
    assert net.backbone.layer_depths().keys() == dict(net.backbone.named_parameters()).keys()


def test_timm_weights_load_from_a_file_with_the_stem_adapted(tmp_path):
    original = timm.create_model("test_resnet").eval()
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    backbone = TimmBackbone(1, name="test_resnet").eval()
    backbone.load_pretrained(str(tmp_path / "weights.safetensors"))
    grey = torch.randn(1, 1, 64, 64)
    expected = original.forward_features(grey.expand(1, 3, 64, 64))
    torch.testing.assert_close(backbone(grey)[-1], expected, atol=1e-4, rtol=1e-4)
    for other in ("test_convnext", "test_efficientnet"):  # timm itself would let the second keep random weights.
        with pytest.raises(InputError, match="--no-pretrained"):
            TimmBackbone(3, name=other).load_pretrained(str(tmp_path / "weights.safetensors"))


def test_a_file_that_lacks_one_layer_is_refused(tmp_path):
    weights = timm.create_model("test_efficientnet").state_dict()
    save_file(weights, tmp_path / "whole.safetensors")
    save_file({name: weights[name] for name in weights if name != "conv_stem.weight"}, tmp_path / "part.safetensors")
    backbone = TimmBackbone(3, name="test_efficientnet")
    backbone.load_pretrained(str(tmp_path / "whole.safetensors"))
    assert torch.equal(backbone.body.conv_stem.weight, weights["conv_stem.weight"])
    with pytest.raises(InputError, match=r"conv_stem\.weight"):
        backbone.load_pretrained(str(tmp_path / "part.safetensors"))
