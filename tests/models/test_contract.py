"""What every head for semantic masks must do. A new one is tested here without more ado."""

import inspect
import pkgutil

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from anysize import InputError
from anysize.models.backbones.timm_features import TimmBackbone
from anysize.models.heads.dense import pixel_losses
from anysize.models.network import build_network, fill_defaults
from anysize.models.registry import HEADS
from anysize.models.settings import LossSettings, ModelSettings
from anysize.plan.rules.tasks import TASK_RULES
from anysize.structures import IGNORE

SMALL = {
    "width": 16,
    "queries": 8,
    "groups": 4,
    "encoder_layers": 1,
    "encoder_heads": 2,
    "encoder_ffn": 32,
    "decoder_layers": 2,
    "decoder_heads": 2,
    "decoder_ffn": 32,
    "loss_points": 256,
    "dropout": 0,
}
every_head = pytest.mark.parametrize("head", [head for head in TASK_RULES["semantic"].heads if head != "own"])


def small(head):
    options = inspect.signature(pkgutil.resolve_name(f"anysize.models.{HEADS[head].class_path}")).parameters
    part = {"kind": head} | {name: value for name, value in SMALL.items() if name in options}
    return ModelSettings(name=head, backbone={"kind": "plain", "widths": (8, 8, 16, 16)}, head=part)


def network(head, bands=3):
    torch.manual_seed(0)
    return build_network(small(head), bands, 3)


@every_head
@pytest.mark.parametrize(("bands", "size"), [(1, (1, 1)), (3, (37, 53)), (5, (2, 67))])
def test_any_size_and_band_count_runs_and_trains_in_a_batch_of_one(head, bands, size):
    net, images = network(head, bands), torch.randn(1, bands, *size)
    loss = sum(net.losses(images, torch.randint(3, (1, *size))).values())
    loss.backward()
    assert loss.isfinite()
    assert net.eval()(images).shape == (1, 3, *size)


@every_head
def test_a_batch_with_no_labels_has_finite_gradients(head):
    net = network(head)
    sum(net.losses(torch.randn(2, 3, 32, 32), torch.full((2, 32, 32), IGNORE)).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters() if weight.grad is not None)


@every_head
def test_one_sample_is_learnt_and_survives_reloading(head):
    labels = torch.zeros(2, 64, 64, dtype=torch.long)
    labels[0, :32, 32:], labels[1, 32:] = 1, 2
    images = F.one_hot(labels).permute(0, 3, 1, 2).float()
    net = network(head)
    optimiser = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(15):
        for _ in range(10):
            optimiser.zero_grad()
            sum(net.train().losses(images, labels).values()).backward()
            optimiser.step()
        scores = net.eval()(images)
        if (scores.argmax(1) == labels).float().mean() > 0.9:
            break
    assert (scores.argmax(1) == labels).float().mean() > 0.9
    stored = ModelSettings.model_validate_json(fill_defaults(small(head)).model_dump_json())
    again = build_network(stored, 3, 3).eval()
    again.load_state_dict(net.state_dict())
    torch.testing.assert_close(again(images), scores)


def test_cross_entropy_agrees_with_torch_and_ignored_pixels_get_no_gradient():
    logits, labels = torch.randn(2, 3, 5, 6, requires_grad=True), torch.randint(IGNORE, 3, (2, 5, 6))
    losses = pixel_losses(logits, labels, LossSettings(dice=1, class_weights=(1, 2, 0.5)))
    expected = F.cross_entropy(logits, labels, torch.tensor([1, 2, 0.5]), ignore_index=IGNORE)
    torch.testing.assert_close(losses["cross_entropy"], expected)
    sum(losses.values()).backward()
    assert not logits.grad.permute(0, 2, 3, 1)[labels == IGNORE].any()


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
    with pytest.raises(InputError, match="--no-pretrained"):
        TimmBackbone(3, name="test_convnext").load_pretrained(str(tmp_path / "weights.safetensors"))
