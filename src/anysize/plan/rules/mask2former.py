"""Mask2Former's queries, sizes and optimiser, for the objects and the device."""

import math

import numpy as np

from anysize.geometry import Size, round_up
from anysize.plan.rules.base import Choice, Context
from anysize.plan.rules.object_statistics import Census

_SPARE_QUERIES = 1.5
_CHEAP_SIZES = {
    "width": 64,
    "groups": 16,
    "encoder_layers": 2,
    "encoder_heads": 4,
    "encoder_ffn": 256,
    "decoder_layers": 3,
    "decoder_heads": 4,
    "decoder_ffn": 256,
}


def choose_settings(census: Census, context: Context, crop: Size) -> dict[str, Choice]:
    # Objects that reach into a crop count too, so the crop is taken to be an object wider.
    reach = np.minimum(np.add(crop, census.long_side(50)), census.images)
    most = math.ceil((census.counts * (reach / census.images).prod(axis=1)).max())
    queries = max(round_up(math.ceil(_SPARE_QUERIES * most), 8), 100 if context.on_gpu else 24)
    choices = {"model.head.queries": Choice(queries, f"a query finds one object, and a crop holds up to about {most}")}
    if not context.on_gpu and not any(f"model.head.{name}" in context.asked for name in _CHEAP_SIZES):
        for name, size in _CHEAP_SIZES.items():
            choices[f"model.head.{name}"] = Choice(size, "a narrow head gives a CPU many more steps")
        choices["train.lr"] = Choice(2e-3, "a narrow head bears a high rate")
        choices["train.clip"] = Choice(1.0, "it guards against early spikes")
        choices["train.batch"] = Choice(2, "many small steps learn fastest")
        if context.pretrained:
            choices["train.backbone_lr"] = Choice(0.05, "pretrained weights need smaller steps than the new head")
    return choices
