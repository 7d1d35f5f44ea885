"""Comparing a tiny training and prediction on a device with the CPU's, and falling back to what passes."""

import inspect
import pkgutil
import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.inference.predictor import Predictor
from anysize.io.atomic import write_text
from anysize.io.cache_folder import cache_folder
from anysize.io.digest import value_digest
from anysize.models.network import Network, build_network
from anysize.models.registry import HEADS, NECKS, PartEntry, get_family, parse_model_name
from anysize.ops.fields import Field
from anysize.ops.precision import use_precision
from anysize.ops.tuning import describe_error, plain
from anysize.plan.hardware import (
    explain_memory_errors,
    get_device_name,
    is_out_of_memory,
    pick_device,
    pick_precision,
)
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import VISIBLE, Keypoints, LabelledObject, PointCategory
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from anysize.structures.traits import TASK_TRAITS
from anysize.training.update import build_update

_SIZE, _BATCH, _CLASSES, _RATE = (96, 128), 2, 2, 1e-3
_TINY_OPTIONS = {"width": 32, "groups": 4, "dropout": 0.0, "context": 32}
_TINY_OPTIONS |= {"queries": 8, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn": 32, "decoder_ffn": 32}
_TINY_OPTIONS |= {"box_width": 32, "mask_width": 32, "mask_convs": 1, "regions": 32, "mask_regions": 4}
_TINY_OPTIONS |= {"train_proposals": 32, "proposals": 16, "max_objects": 4, "min_score": 0.0}
_TINY_BACKBONES: dict[bool, tuple[str, dict[str, Any]]] = {
    False: ("resnet18", {"width": 8, "stem_width": 8, "blocks": (1, 1, 1, 1)}),
    True: ("dinov2-s-detail", {"width": 32, "heads": 2, "depth": 2, "out_indices": (0, 1)}),
}
_TOLERANCES = {"fp32": 0.3, "fp16": 0.4, "bf16": 0.7}
"""The largest relative error of the gradients. A faulty kernel is wrong by its whole value or by far more.

Rounding flips some ReLUs, which alone gives a deep network up to half of this. CUDA rounds fp32 convolutions to TF32.
"""
_OUTPUT_TOLERANCE = 0.1
_ATTEMPTS = 3
"""Rounding may change which boxes or queries are matched, so a comparison that fails is repeated on other data."""
_MAX_SKIPPED_STEPS = 12
"""With fp16, the first steps are skipped until the loss scale has fallen far enough."""


class Case(NamedTuple):
    """A kind of model that is checked in miniature."""

    task: str
    head: str
    has_transformer: bool

    def __str__(self) -> str:
        return f"{self.task} with {self.head} on a {'transformer' if self.has_transformer else 'ResNet'}"


class _Results(NamedTuple):
    """Flat float32 vectors on the CPU. There is a vector of gradients for each matrix or kernel of weights."""

    outputs: list[Tensor]
    gradients: list[Tensor]
    wrong_updates: float
    """The share of the weights with a clear gradient that the optimiser did not move against it."""


class _DrawOnCpu(TorchFunctionMode):
    """Draws random numbers on the CPU, so that losses sample the same anchors and points on every device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.randn_like:
            return torch.randn(args[0].shape).to(args[0].device)
        if func in (torch.rand, torch.randint, torch.randperm) and (device := kwargs.pop("device", None)):
            return func(*args, **kwargs).to(device)
        return func(*args, **kwargs)


def _make_plan(case: Case, precision: str) -> Plan:
    def shrink(part: dict[str, Any], table: Mapping[str, PartEntry]) -> dict[str, Any]:
        known = inspect.signature(pkgutil.resolve_name(f"anysize.models.{table[part['kind']].class_path}")).parameters
        return part | {name: value for name, value in _TINY_OPTIONS.items() if name in known}

    preset, options = _TINY_BACKBONES[case.has_transformer]
    model = parse_model_name(f"{case.head}-{preset}").model_dump()
    model |= {"backbone": model["backbone"] | options, "head": shrink(model["head"], HEADS), "auxiliary": ()}
    model |= {"neck": model["neck"] and shrink(model["neck"], NECKS), "pretrained": None}
    schema = Schema.model_validate({"classes": [{"name": str(value), "value": value} for value in range(_CLASSES)]})
    if TASK_TRAITS[case.task].keypoints:
        schema = Schema.of_keypoints([PointCategory(id=1, name="object", keypoints=tuple(schema.names))])
    settings = {"train": {"precision": precision, "lr": _RATE, "weight_decay": 0}, "model": model, "labels": schema}
    settings |= {"input": {"dtype": "float32", "mean": [0] * 3, "std": [1] * 3}, "task": case.task}
    return Plan.model_validate(settings | {"inference": {"tile": _SIZE, "precision": precision}})


def _draw_sample(schema: Schema, rng: np.random.Generator) -> tuple[np.ndarray, Labels]:
    """Return an image (3, H, W) with two bright squares, and its labels for any task."""
    corners = [(int(rng.integers(8, 48)), 64 * column + int(rng.integers(4, 24))) for column in range(_CLASSES)]
    indices = np.zeros(_SIZE, np.int16)
    for top, left in corners:
        indices[top : top + 32, left : left + 32] = 1
    if schema.keypoints is None:
        objects = Objects.of([CroppedMask.tight(np.ones((32, 32), bool), *corner) for corner in corners], [0, 1])
    else:
        points = LabelledObject([0, 1], np.array(corners)[:, ::-1] + 16.0, [VISIBLE] * _CLASSES)
        objects = Objects.of_keypoints(Keypoints.of([points], schema.keypoints, _SIZE))
    image = rng.standard_normal((3, *_SIZE), np.float32) + 2 * indices
    return image, Labels(ArrayRaster(indices), objects, ArrayRaster(np.ones(_SIZE, bool)))


def _flatten(tensors: Any) -> Tensor:
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


def _predict(plan: Plan, network: Network, images: Tensor, device: torch.device) -> list[Tensor]:
    """Predict an image of two tiles, and return the outputs for `images`: scores, or else those of `Head.dry_run`."""
    predictor = Predictor(plan, network.eval(), device)
    predictor.predict(ArrayRaster(torch.cat(list(images), dim=2).permute(1, 2, 0).numpy())).to_labels()
    with use_precision(device, plan.inference.precision), torch.no_grad():
        images = images.to(device)
        tiles = predictor.method.decode(network, images)
        if isinstance(tiles[0], Field):
            return [_flatten([tile.read(Window.of(tile.size))]) for tile in tiles]
        outputs = network.head.dry_run(network.features(images), images, network.loss)
        return [_flatten([output]) for output in outputs]


def _run(case: Case, device: torch.device, precision: str, seed: int) -> _Results:
    plan, rng = _make_plan(case, precision), np.random.default_rng(seed)
    method = plan.get_task().method
    pixels, labels = zip(*(_draw_sample(plan.labels, rng) for _ in range(_BATCH)), strict=True)
    images = torch.from_numpy(np.stack(pixels))
    torch.manual_seed(seed)
    network = build_network(plan.model, 3, method.channels(plan.labels))
    update = build_update(network, plan, device)
    outputs = _predict(plan, network, images, device)
    before = {name: weight.detach().cpu().clone() for name, weight in network.named_parameters()}
    for _ in range(_MAX_SKIPPED_STEPS):
        torch.manual_seed(seed)
        with _DrawOnCpu():
            update([(images, method.targets(labels))], 1.0)
        # After Adam's first step, its first moment is proportional to the gradient.
        state = update.state_dict()
        moments = [state.get(f"optimiser/{name}/exp_avg", 0 * weight) for name, weight in before.items()]
        if (gradients := _flatten(moments)).any():
            break
    changes = _flatten(network.parameters()) - _flatten(before.values())
    is_clear = gradients.abs() > 1e-6
    is_wrong = ~((changes / _RATE + gradients.sign()).abs() < 0.1)
    by_layer = [_flatten([moment]) for moment in moments if moment.ndim > 1]
    return _Results(outputs, by_layer, float((is_wrong & is_clear).sum() / is_clear.sum().clamp(min=1)))


def _measure_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the root mean square of the vectors' relative errors, so that a few large ones cannot hide the others."""
    errors = torch.stack([(first - second).norm() for first, second in zip(actual, expected, strict=True)])
    norms = torch.stack([vector.norm() for vector in expected])
    return float((errors / norms.clamp(min=0.1 * float(norms.median()) + 1e-12)).square().mean().sqrt())


@cache
def _run_reference(case: Case, seed: int) -> _Results:
    with plain():
        return _run(case, torch.device("cpu"), "fp32", seed)


def compare_with_cpu(case: Case, device: torch.device, precision: str) -> tuple[bool, str]:
    """Return whether the device agrees with plain PyTorch on the CPU, and a sentence on what was measured."""
    with torch.random.fork_rng(devices=[]):
        for seed in range(_ATTEMPTS):
            expected = _run_reference(case, seed)
            try:
                actual = _run(case, device, precision, seed)
            except (RuntimeError, TypeError, InputError) as error:
                if is_out_of_memory(error) or is_out_of_memory(error.__cause__):
                    raise
                return False, f"It fails: {describe_error(error)}."
            outputs, gradients = map(_measure_error, actual[:2], expected[:2])
            message = f"Outputs differ from the CPU's by {outputs:.2%}, and gradients by {gradients:.2%}."
            if actual.wrong_updates > 0.01:
                message += f" The optimiser updates {actual.wrong_updates:.0%} of the weights wrongly."
            elif outputs <= _OUTPUT_TOLERANCE and gradients <= _TOLERANCES[precision]:
                return True, message
    return False, message


def _find_fault(case: Case, device: torch.device, precision: str) -> str | None:
    """Return what is wrong. A pass is remembered for this kind of device and these versions, and a fault is not."""
    key = value_digest(
        case, get_device_name(device), precision, torch.__version__, version("anysize"), platform.release()
    )
    folder = cache_folder()
    if folder is not None and (folder / "devices" / key).exists():
        return None
    with explain_memory_errors("even a tiny network", "Close other programs that use the GPU, or add --device cpu."):
        agrees, message = compare_with_cpu(case, device, precision)
    if agrees and folder is not None:
        with suppress(InputError):
            write_text(folder / "devices" / key, f"{get_device_name(device)}, {case}, {precision}: {message}\n")
    return None if agrees else message


def find_fallback(plan: Plan) -> dict[str, Any]:
    """Check the plan's device, and return the nested settings to use instead if it computes wrongly.

    A device or a precision that the user named is kept, with a warning.
    """
    train, device = plan.train, pick_device(plan.train.device)
    if device.type == "cpu":
        return {}
    head = plan.model.head["kind"]
    head = head if HEADS[head].default_backbone else "unet"
    case, precision = (
        Case(plan.task, head, get_family(plan.model.backbone) != "conv"),
        pick_precision(train.precision, device),
    )
    if (fault := _find_fault(case, device, precision)) is None:
        return {}
    problem = f"Warning: A tiny training on the {get_device_name(device)} in {precision} went wrong. {fault}"
    advice = "`anysize doctor` tells more."
    if precision != "fp32" and _find_fault(case, device, "fp32") is None:
        if train.precision == "auto":
            say(f"{problem} So fp32 is used, which is right. {advice}")
            return {"train": {"precision": "fp32"}, "inference": {"precision": "fp32"}}
    elif train.device == "auto" and train.processes == 1:
        say(f"{problem} So the CPU is used, which is much slower. {advice}")
        return {"train": {"device": "cpu", "precision": "fp32"}}
    say(f"{problem} This run uses it as you asked, but it may not learn. {advice}")
    return {}
