"""What every head must do for each task that it serves. A new entry in the registry is tested here automatically."""

import inspect
import pkgutil
from functools import cache
from itertools import cycle

import numpy as np
import pytest
import torch

import anysize
from anysize.geometry import Window
from anysize.methods.flows import Flows
from anysize.methods.heatmaps import Heatmaps
from anysize.methods.objects import ObjectDetection
from anysize.methods.pixels import PixelClasses
from anysize.methods.settings import InstanceSettings, KeypointSettings
from anysize.models.custom import Wrapped, attach_module, make_model_section, use_module
from anysize.models.network import build_network, fill_defaults
from anysize.models.registry import BACKBONES, HEADS, NECKS, list_heads
from anysize.models.settings import ModelSettings
from anysize.structures import Labels
from anysize.structures.keypoints import VISIBLE, Keypoints, LabelledObject
from anysize.structures.objects import Objects
from dots import schema_of
from maskrcnn_kit import HEAD as SMALL_MASKRCNN
from objects import from_masks, full_masks

CLASSES = 3
METHODS = {
    "semantic": PixelClasses(),
    "instance": ObjectDetection(InstanceSettings()),
    "keypoints": Heatmaps(KeypointSettings()),
    "flows": Flows(InstanceSettings()),
}
SMALL_HEAD = SMALL_MASKRCNN | {
    "min_score": 0,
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
    "base": {"kind": "fcn", "width": 8, "num_convs": 1, "concat_input": False, "dropout": 0},
    "heads": 2,
    "stages": 1,
    "depth": 1,
}
SMALL_BACKBONE = {
    "name": "test_resnet",
    "width": 4,
    "stem_width": 4,
    "widths": (8, 8, 16, 16),
    "depths": (1, 1, 1, 1),
    "blocks": (1, 1, 1, 1),
    "units": (1, 1, 1),
    "pool_width": 4,
    "stem_widths": (4, 4),
    "stage_widths": (8, 8, 8),
    "context_width": 4,
}
SMALL_BY_KIND = {
    "swin": {"heads": (1, 1, 1, 1)},
    "mit": {"heads": (1, 1, 1, 1)},
    "vit": {"heads": 1, "depth": 4, "out_indices": (0, 1, 2, 3)},
}

every_head = pytest.mark.parametrize(
    ("task", "head"),
    [
        ("flows" if task == "instance" and not HEADS[head].detects_objects else task, head)
        for task in METHODS
        for head in list_heads(task)
    ],
)


def make_part(table, kind, small):
    """Return a part's settings with those of the `small` options that its class takes."""
    options = inspect.signature(pkgutil.resolve_name(f"anysize.models.{table[kind].class_path}")).parameters
    return {"kind": kind} | {name: value for name, value in small.items() if name in options}


def make_users_module(bands):
    layers = torch.nn.Conv2d(bands, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(8, CLASSES, 1)
    return torch.nn.Sequential(*layers)


@cache
def probe_users_module(bands):
    return anysize.wrap(make_users_module(bands), channels=bands).contract


def make_network(head, bands=3, backbone="plain", neck=None, seed=0):
    """Build a small network from settings that have been through JSON, as those of a stored model have."""
    module = Wrapped(make_users_module(bands), probe_users_module(bands)) if head == "own" else None
    if module is not None:
        model = ModelSettings(**make_model_section(module))
    else:
        model = ModelSettings(
            name=head,
            backbone=make_part(BACKBONES, backbone, SMALL_BACKBONE) | SMALL_BY_KIND.get(backbone, {}),
            neck=None if neck is None else make_part(NECKS, neck, {"width": 4, "context": 8}),
            head=make_part(HEADS, head, SMALL_HEAD),
        )
    stored = ModelSettings.model_validate_json(fill_defaults(model).model_dump_json())
    torch.manual_seed(seed)
    with use_module(module):
        return attach_module(build_network(stored, bands, CLASSES))


def make_labels(task, indices, labelled=True):
    """Return the labels of a sample with one region, object or point for each class above 0 in `indices` (H, W)."""
    classes = np.unique(indices[indices > 0])
    masks = [indices == index for index in classes]
    if task == "semantic":
        labels = Labels.of_indices(indices)
    elif task in ("instance", "flows"):
        labels = Labels(objects=from_masks(masks, classes))
    else:
        centres = [np.argwhere(mask).mean(axis=0)[::-1] + 0.5 for mask in masks]
        points = [LabelledObject([name], [centre], [VISIBLE]) for name, centre in zip(classes, centres, strict=True)]
        keypoints = Keypoints.of(points, schema_of("a", "b", "c").keypoints, indices.shape)
        labels = Labels(objects=Objects.of_keypoints(keypoints))
    return labels.restrict_to(np.full(indices.shape, labelled))


def draw_corner(size):
    """Return class indices with class 1 in the top left quarter."""
    indices = np.zeros(size, np.int16)
    indices[: (size[0] + 1) // 2, : (size[1] + 1) // 2] = 1
    return indices


def backpropagate(task, network, images, labels):
    """Return a batch's losses, after checking them and their gradients."""
    network.train().zero_grad()
    losses = METHODS[task].losses(network, images, METHODS[task].targets(labels))
    assert all(loss.dtype == torch.float32 and loss.ndim == 0 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters() if weight.grad is not None)
    assert list_unused(network.head) == []
    return losses


def list_unused(module):
    return [name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None]


@torch.no_grad()
def predict(task, network, images):
    """Return each image's scores (K, H, W), or its objects' masks (objects, H, W)."""
    size, outputs = images.shape[2:], METHODS[task].decode(network.eval(), images)
    if task == "instance":
        assert all((found.boxes >= 0).all() and (found.boxes[:, 2:] <= size[::-1]).all() for found in outputs)
        return [torch.from_numpy(full_masks(found, size)) for found in outputs]
    assert [field.size for field in outputs] == [size] * len(images)
    return [field.read(Window.of(size)) for field in outputs]


def has_gradient(module):
    return any(weight.grad is not None and weight.grad.any() for weight in module.parameters())


def test_every_head_serves_a_task_that_is_tested_here():
    assert all(head.tasks and set(head.tasks) <= METHODS.keys() for head in HEADS.values())


@every_head
@pytest.mark.parametrize(("bands", "size"), [(1, (1, 1)), (3, (37, 53)), (5, (2, 67))])
def test_any_size_and_band_count_runs_and_trains_in_a_batch_of_one(task, head, bands, size):
    network, images = make_network(head, bands), torch.randn(1, bands, *size)
    backpropagate(task, network, images, [make_labels(task, draw_corner(size))])
    (output,) = predict(task, network, images)
    assert output.shape[1:] == size and output.isfinite().all()
    assert task == "instance" or len(output) == CLASSES


@every_head
def test_empty_and_unlabelled_batches_give_the_same_losses_and_reach_the_same_weights(task, head):
    """Distributed training relies on this, since the ranks' batches differ."""
    network, images, indices = make_network(head), torch.randn(2, 3, 32, 40), draw_corner((32, 40))
    full, empty = make_labels(task, indices), make_labels(task, 0 * indices)
    unlabelled = make_labels(task, indices, labelled=False)
    names = list(backpropagate(task, network, images, [full, full]))
    assert has_gradient(network.backbone)
    unused = list_unused(network)  # A head need not read every map of the backbone.
    for labels in ([full, empty], [empty, empty], [full, unlabelled], [unlabelled, unlabelled]):
        losses = backpropagate(task, network, images, labels)
        assert (list(losses), list_unused(network)) == (names, unused)
    assert sum(losses.values()) == 0 and not has_gradient(network)


@pytest.mark.parametrize("head", [head for head in list_heads("semantic") if not HEADS[head].detects_objects])
def test_a_per_pixel_head_runs_in_half_precision(head):
    network, images = make_network(head), torch.randn(2, 3, 32, 40)
    labels = [make_labels("semantic", draw_corner((32, 40)))] * 2
    with torch.autocast("cpu", torch.bfloat16):
        backpropagate("semantic", network, images, labels)
        assert all(output.isfinite().all() for output in predict("semantic", network, images))


@pytest.mark.slow
@every_head
def test_one_batch_is_learnt_and_survives_reloading(task, head):
    indices = np.zeros((2, 64, 64), np.int16)
    indices[0, :32, 32:], indices[1, 32:] = 1, 2
    truth, labels = torch.from_numpy(indices).long(), [make_labels(task, plane) for plane in indices]
    images = torch.nn.functional.one_hot(truth).permute(0, 3, 1, 2).float()
    network = make_network(head)
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    targets, losses = METHODS[task].targets(labels), []
    for _ in range(15):
        for _ in range(10):
            optimiser.zero_grad()
            losses.append(sum(METHODS[task].losses(network.train(), images, targets).values()))
            losses[-1].backward()
            optimiser.step()
        outputs = predict(task, network, images)
        if task == "semantic":
            is_learnt = (torch.stack(outputs).argmax(1) == truth).float().mean() > 0.9
        else:
            is_learnt = losses[-1] < losses[0] / 2 and all(len(output) for output in outputs)
        if is_learnt:
            break
    assert is_learnt
    reloaded = make_network(head, seed=1)
    reloaded.load_state_dict(network.state_dict())
    torch.testing.assert_close(predict(task, reloaded, images), outputs)


# The three methods of a per-pixel head differ only after the head, so they take the backbones in turn.
ENCODERS = [(kind, None) for kind in BACKBONES if kind not in ("own", "vit")] + [("vit", kind) for kind in NECKS]
DENSE_TASKS = cycle(["semantic", "keypoints", "flows"])


@pytest.mark.parametrize(
    ("task", "backbone", "neck"), [(task, *parts) for parts in ENCODERS for task in ("instance", next(DENSE_TASKS))]
)
def test_every_backbone_and_neck_trains_at_an_odd_size(task, backbone, neck):
    network = make_network("maskrcnn" if task == "instance" else "unet", 5, backbone, neck)
    size = network.input_size((37, 53), aligned=False)
    images = torch.randn(1, 5, *size)
    backpropagate(task, network, images, [make_labels(task, draw_corner(size))])
    assert has_gradient(network.backbone)
    assert network.backbone.layer_depths().keys() == dict(network.backbone.named_parameters()).keys()
    assert predict(task, network, images)[0].shape[1:] == size
