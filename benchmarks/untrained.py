"""Models with random weights and drawn images, for measuring speed and memory."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from anysize.api.model import Model
from anysize.models.network import fill_defaults
from anysize.models.registry import parse_model_name
from anysize.models.settings import ModelSettings
from anysize.plan.files import build_plan_network, write_model
from anysize.plan.plan import Plan


def photo(size: tuple[int, int], seed: int = 0) -> np.ndarray:
    """(H, W, 3) uint8 with as much contrast at each scale, as in a photograph."""
    rng, total = np.random.default_rng(seed), np.zeros((1, 1, 3), np.float32)
    for cell in (256, 64, 16, 4, 1):
        height, width = (-(-side // cell) for side in size)
        total = cv2.resize(total, (width, height), interpolation=cv2.INTER_CUBIC)
        total += rng.standard_normal((height, width, 3), np.float32) * (8 if cell == 1 else 28)
    return (total + 128).clip(0, 255).astype(np.uint8)


def write_untrained(folder: Path, model: str | ModelSettings, classes: int, **inference: Any) -> Model:
    """Every branch is live and every BatchNorm has the statistics of a `photo`, so that masks hold many classes."""
    settings = fill_defaults(parse_model_name(model) if isinstance(model, str) else model)
    plan = Plan.model_validate(
        {
            "task": "semantic",
            "labels": {"classes": [{"name": str(value), "value": value} for value in range(classes)]},
            "input": {"mean": [128] * 3, "std": [56] * 3},
            "model": settings,
            "inference": inference,
            "automatic": ["inference.tile"],
        }
    )
    torch.manual_seed(0)
    network = build_plan_network(plan).eval()
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.train().momentum = 1.0
            norm.weight.data.clamp_(min=0.25)
    with torch.no_grad():
        scores = network((torch.from_numpy(photo((384, 384), 1)).permute(2, 0, 1)[None] - 128.0) / 56)
        if hasattr(network.head, "classifier"):
            network.head.classifier.bias -= scores.mean(dim=(0, 2, 3))
    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder, plan, network.state_dict())
    return Model(plan, network, folder)
