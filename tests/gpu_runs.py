"""Tiny runs that `emulated_gpu.call_on` starts on an emulated card. They use only the public API."""

import gc
import io
import traceback
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import anysize
from dots import write_dots
from drawn import write_discs
from emulated_gpu import state
from maskrcnn_kit import TINY as MASKRCNN
from maskrcnn_kit import write_boxes

PLAIN = {"model.backbone.widths": [8, 16, 16, 16]}
VIT = {"model.backbone.width": 32, "model.backbone.depth": 2, "model.backbone.heads": 2}
VIT |= {"model.backbone.out_indices": [0, 1]}
_QUERIES = {"width": 32, "groups": 4, "queries": 6, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn": 32}
QUERIES = PLAIN | {f"model.head.{name}": value for name, value in (_QUERIES | {"decoder_ffn": 32}).items()}
RUNS = {
    "unet": ("semantic", "unet-plain", PLAIN | {"model.head.width": 8, "model.loss.class_weights": [1, 2, 2]}),
    "mining": ("semantic", "fpn-plain", PLAIN | {"augment.region_centred": 0.3, "augment.hard_negatives": 0.3}),
    "upernet": ("semantic", "upernet-plain", PLAIN | {"model.head.width": 8}),
    "detail": ("semantic", "linear-dinov2-s-detail", VIT | {"model.loss.reduced": True}),
    "frozen": (
        "semantic",
        "linear-dinov2-s-detail",
        VIT | {"train.backbone_lr": 0, "train.cache": {"views": 2, "size": 64}},
    ),
    "queries": ("semantic", "mask2former-plain", QUERIES),
    "object queries": ("instance", "mask2former-plain", QUERIES),
    "maskrcnn": ("instance", "maskrcnn-plain", MASKRCNN),
    "flows": ("instance", "unet-plain", PLAIN | {"model.head.width": 8}),
    "heatmaps": ("keypoints", "unet-plain", PLAIN | {"model.head.width": 8}),
}


def write_data():
    write_discs(Path("semantic"), counts=(4, 1))
    write_boxes(Path("instance"))
    write_dots(Path("keypoints"), [(70, 80)] * 5)


def train(name, out, steps, settings=None, **options):
    task, model, tiny = RUNS[name]
    common = {"augment.crop": 64, "train.batch": 2, "train.accumulate": 1, "train.validate_every": 100, "data.scale": 1}
    settings = common | tiny | (settings or {})
    return anysize.train(task, model=model, out=out, steps=steps, pretrained=False, set=settings, **options)


def skip_device_check():
    """It has its own tests, and would double the time and add to the peak of memory."""
    patch("anysize.api.training.find_fallback", return_value={}).start()


def train_and_predict(names):
    """Return, for each run, its error or else the syncs of one step by source line."""
    write_data()
    skip_device_check()
    results, at_steps = {}, []
    register_optimizer_step_post_hook(lambda *_: at_steps.append(state.syncs.copy()))
    for name in names:
        try:
            model = train(name, name, 3)
            model.predict(next(path for path in Path(RUNS[name][0]).rglob("*") if path.suffix in (".bmp", ".png")))
            results[name] = dict(at_steps[-1] - at_steps[-2])
        except Exception:
            results[name] = traceback.format_exc(-12)
    return results


def train_in_little_memory():
    """Train batches of 8 with ample memory, with 60% of what that took, and as batches of 4. Return the weights."""
    write_data()
    skip_device_check()
    settings = {"train.batch": 8, "train.precision": "fp32", "inference.tile": 32, "augment.crop": 96}
    results = {}
    for name, changes in {"ample": {}, "little": {}, "by hand": {"train.batch": 4, "train.accumulate": 2}}.items():
        gc.collect()
        state.limit = 0.6 * state.peak if name == "little" else None
        with redirect_stderr(io.StringIO()) as printed:
            train("unet", name, 2, settings | changes)
        weights = load_file(Path(name, "last/weights.safetensors")).values()
        results[name] = printed.getvalue(), torch.cat([weight.flatten() for weight in weights]).tolist()
    return results


def train_with_faulty_kernel(dtype):
    """Train on a card whose BatchNorm gradients in `dtype`, or in any for None, are wrong. Return what was used."""

    def corrupt(name, results):
        is_hit = name == "native_batch_norm_backward" and dtype in (None, str(results[0].dtype))
        return (3 * results[0], *results[1:]) if is_hit else results

    write_data()
    state.corrupt = corrupt
    patch("anysize.training.device_check._ATTEMPTS", 1).start()  # This fault would fail every attempt.
    with redirect_stderr(io.StringIO()) as printed:
        plan = train("unet", "run", 1).plan
    return plan.train.device, plan.train.precision, printed.getvalue()


def train_as_planned():
    """Leave the batch to the planner, on a card that is too small for its usual one."""
    skip_device_check()
    write_discs(Path("data"), size=(192, 192), counts=(4, 1))
    settings = PLAIN | {"model.head.width": 16, "train.precision": "fp32", "inference.tile": 64}
    with redirect_stderr(io.StringIO()) as printed:
        plan = anysize.train("data", model="unet-plain", pretrained=False, steps=2, set=settings).plan
    return plan.train.batch, plan.train.accumulate, state.peak, printed.getvalue()
