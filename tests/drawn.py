"""Small drawn datasets and models with random weights."""

import numpy as np
import torch
from PIL import Image

from anysize.api.model import Model
from anysize.models.network import fill_defaults
from anysize.models.settings import ModelSettings
from anysize.plan.files import build_plan_network
from anysize.plan.keys import merge_settings, nest_keys
from anysize.plan.plan import Plan
from drawn_discs import TINY, discs  # noqa: F401 (many tests import TINY from here)


def write_discs(folder, size=(45, 58), counts=(8, 3), values=(0, 100, 200), ending=".bmp"):
    """Images and masks under images/{training,validation} and annotations/{training,validation}."""
    for split, count, first in zip(("training", "validation"), counts, (0, 1000), strict=True):
        for seed in range(first, first + count):
            image, indices = discs(size, seed)
            for kind, pixels in (("images", image), ("annotations", np.array(values, np.uint8)[indices])):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / split / f"{seed}{ending}")
    return folder


def random_model(folder, values=(0, 100, 200), bands=3, head="unet", **overrides):
    """A local network whose classes all appear. Overrides are dotted keys with __ for the dots."""
    model = ModelSettings(name="tiny", backbone={"kind": "plain", "widths": (4, 8)}, head={"kind": head, "width": 4})
    settings = {
        "task": "semantic",
        "labels": {"classes": [{"name": f"class {value}", "value": value} for value in values]},
        "input": {"mean": [128] * bands, "std": [64] * bands},
        "model": fill_defaults(model).model_dump(),
    }
    plan = Plan.model_validate(
        merge_settings(settings, nest_keys({key.replace("__", "."): v for key, v in overrides.items()}))
    )
    torch.manual_seed(0)
    network = build_plan_network(plan)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    example = torch.randn(1, plan.input.network_channels, 32, 32)
    with torch.no_grad():
        network.head.classifier.bias -= network.eval()(example).mean(dim=(0, 2, 3))
    return Model(plan, network, folder)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)
