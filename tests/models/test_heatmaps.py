import numpy as np
import pytest
import torch

from anysize.geometry import Window
from anysize.methods.heatmaps import Heatmaps, HeatmapTargets, heatmap_loss
from anysize.methods.settings import KeypointSettings
from anysize.models.network import build_network
from anysize.models.registry import parse_model_name
from anysize.models.settings import LossSettings
from anysize.structures import Labels
from anysize.structures.keypoints import Keypoints, LabelledObject
from anysize.structures.objects import Objects
from dots import WHITE, blobs, schema_of

NAMES = schema_of("a", "b").keypoints


def targets(objects, size=(32, 48), sigma=3.0, valid=None):
    labels = Labels(objects=Objects.of_keypoints(Keypoints.of(objects, NAMES, (200, 200)))).crop(Window.of(size))
    return HeatmapTargets.of(labels.restrict_to(np.ones(size, bool) if valid is None else valid), sigma)


@pytest.mark.parametrize("stride", [1, 4])
def test_gaussians_lie_on_exact_places_even_beyond_the_crop(stride):
    places = np.array([[10.3, 7.9], [17.0, 12.2], [50.5, 20.0]])
    size = 32 // stride, 48 // stride
    heat, supervised = targets([LabelledObject([0], [place], [2]) for place in places]).draw(2, size, stride)
    expected = blobs(size, [[(*place / stride - 0.5, 1) for place in places], []], 3 / stride) / WHITE
    np.testing.assert_allclose(heat.permute(1, 2, 0), expected, atol=4e-4)
    assert heat[0, :, -1].max() > 0.2
    assert supervised.all()


def test_unlabelled_points_and_padding_are_not_taught():
    valid = np.ones((32, 48), bool)
    valid[:, 44:] = False
    objects = [LabelledObject([0, 1], [[9, 9], [0, 0]], [2, 0], (5, 5, 25, 25)), LabelledObject([1], [[24, 24]], [2])]
    logits = torch.zeros(1, 2, 32, 48, requires_grad=True)
    heatmap_loss(logits, [targets(objects, valid=valid)], 1, LossSettings()).backward()
    supervised = logits.grad[0] != 0
    assert supervised[0, :, :44].all()
    assert not supervised[1, 3:14, 3:14].any()
    assert supervised[1, 24, 24]
    assert supervised[1, :, 28:44].all()
    assert not supervised[:, :, 44:].any()


def test_an_image_without_points_is_all_background():
    heat, supervised = targets([]).draw(2, (8, 12), 4)
    assert supervised.all()
    assert not heat.any()


def test_a_perfect_fit_has_no_loss():
    image = targets([LabelledObject([0, 1], [[9.2, 9], [30, 4.6]], [2, 2])])
    logits = torch.logit(image.draw(2, (32, 48), 1)[0], 1e-7)[None]
    assert heatmap_loss(logits, [image], 1, LossSettings()).item() == pytest.approx(0, abs=1e-4)
    assert heatmap_loss(logits.roll(1, 3), [image], 1, LossSettings()) > 0.01
    assert heatmap_loss(logits.roll(1, 3), [image], 1, LossSettings(class_weights=(0, 0))) == 0


@pytest.mark.parametrize("head", ["unet", "fpn"])
@pytest.mark.parametrize(
    "backbone",
    [
        "plain",
        "dilated",
        "resnet18",
        "dinov2-s",
        "timm/test_convnext",
        "timm/mobilenetv3_small_050",
        "timm/maxvit_pico_rw_256",
    ],
)
def test_any_backbone_gives_heatmaps_that_start_empty(head, backbone):
    model = parse_model_name(f"{head}-{backbone}")
    shallow = {"depth": 4, "out_indices": (0, 1, 2, 3), "width": 48} if backbone == "dinov2-s" else {}
    model = model.model_copy(update={"head": model.head | {"bias": -5}, "backbone": model.backbone | shallow})
    network = build_network(model, 1, 2)
    size = network.input_size((37, 53))
    images = torch.randn(1, 1, *size)
    batch = [targets([LabelledObject([0], [[9, 9]], [2])], size)]
    Heatmaps(KeypointSettings()).losses(network, images, batch)["heatmaps"].backward()
    assert all(weight.grad.isfinite().all() for weight in network.head.parameters())
    with torch.no_grad():
        logits = network.head(network.features(images), images)
    assert logits.shape[2:] == tuple(side // network.head.stride for side in size)
    assert logits.sigmoid().mean() < 0.01
