import pytest
import torch
import torch.nn.functional as F

from anysize.models.losses import low_resolution_losses, pixel_losses
from anysize.models.network import build_network
from anysize.models.registry import parse_model_name
from anysize.models.settings import LossSettings
from anysize.structures import IGNORE


@pytest.mark.parametrize("head", ["linear", "unet", "upernet"])
@pytest.mark.parametrize(("bands", "size", "finest"), [(1, (1, 1), 4), (3, (37, 53), 2), (5, (2, 67), 4)])
def test_the_detail_neck_takes_any_size_and_all_of_it_learns(head, bands, size, finest):
    model = parse_model_name(f"{head}-dinov2-s-detail")
    backbone = model.backbone | {"width": 8, "heads": 1, "depth": 2, "out_indices": (0, 1)}
    neck = model.neck | {"width": 4, "context": 8, "finest": finest}
    network, images = (
        build_network(model.model_copy(update={"backbone": backbone, "neck": neck}), bands, 3),
        torch.randn(1, bands, *size),
    )
    sum(network.losses(images, torch.randint(3, (1, *size))).values()).backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []
    assert network.eval()(images).shape == (1, 3, *size)
    maps = network.features(torch.randn(1, bands, 32, 48))
    spec = network.spec
    assert [planes.shape[1:] for planes in maps] == [
        (c, 32 // s, 48 // s) for c, s in zip(spec.channels, spec.strides, strict=True)
    ]


@pytest.mark.parametrize("changes", [{}, {"class_weights": (1, 2, 5)}, {"average": "all"}])
@pytest.mark.parametrize("ignored", [0.2, 1])
def test_the_reduced_loss_is_the_full_loss_of_repeated_logits(changes, ignored):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 5, 7), torch.randint(3, (2, 20, 28))
    labels[torch.rand(labels.shape) < ignored] = IGNORE
    settings = LossSettings(dice=0.5, **changes)
    repeated = logits.repeat_interleave(4, 2).repeat_interleave(4, 3)
    torch.testing.assert_close(
        low_resolution_losses(logits, labels, settings), pixel_losses(repeated, labels, settings)
    )


def test_cross_entropy_agrees_with_torch_and_ignored_pixels_get_no_gradient():
    logits, labels = torch.randn(2, 3, 5, 6, requires_grad=True), torch.randint(IGNORE, 3, (2, 5, 6))
    losses = pixel_losses(logits, labels, LossSettings(dice=1, class_weights=(1, 2, 0.5)))
    expected = F.cross_entropy(logits, labels, torch.tensor([1, 2, 0.5]), ignore_index=IGNORE)
    torch.testing.assert_close(losses["cross_entropy"], expected)
    sum(losses.values()).backward()
    assert not logits.grad.permute(0, 2, 3, 1)[labels == IGNORE].any()
