"""Settings for a foundation model under the detail neck: frozen and cached, unless there is time to tune it."""

import math
from collections.abc import Sequence
from typing import Any

from anysize.data.dataset import Dataset
from anysize.geometry import Size, round_up
from anysize.models.settings import ModelSettings
from anysize.plan.rules.base import Choice, ComputeBudget
from anysize.plan.train_settings import TrainSettings

_PATCH = 16
_USUAL_VIEW = 512
_LARGEST_VIEW = 672
_ENLARGEMENTS = (1.333, 1.5, 2.0)
_TIME_SHARE = 0.3
"""Of the budget, for computing features."""
_EFFICIENCY = 0.8
"""Of a transformer, against bare matrix products."""
_USES = 6
"""How often a view's pixels are trained on, when that takes the same share of a budget in steps."""
_MOST_BYTES = 4e9
_FEWEST_VIEWS = 4


def is_foundation(model: ModelSettings) -> bool:
    return model.neck is not None and model.neck["kind"] == "detail" and model.backbone["kind"] == "vit"


def stays_frozen(means: ComputeBudget, asked: dict[str, Any]) -> bool:
    """`asked` is by dotted key."""
    if "train.backbone_lr" in asked:
        return bool(asked["train.backbone_lr"] == 0)
    return not means.ample or "train.cache.views" in asked


def choose_optimiser(*, frozen: bool) -> dict[str, Choice]:
    if not frozen:
        return {
            "train.lr": Choice(2e-3, "the neck and the head are new"),
            "train.backbone_lr": Choice(0.02, "there is time to tune the backbone, gently; the rate is unmeasured"),
        }
    return {
        "train.lr": Choice(4e-3, "only a small, normalised neck and head learn"),
        "train.betas": Choice((0.9, 0.99), "a short run needs a short memory of its gradients"),
        "train.backbone_lr": Choice(0.0, "a step on frozen features costs a twentieth of one through the backbone"),
        "model.backbone.drop_path": Choice(0.0, "the backbone does not learn"),
    }


def _is_seen_whole(size: Sequence[float]) -> bool:
    return max(size) <= _LARGEST_VIEW and math.prod(size) <= _USUAL_VIEW * _LARGEST_VIEW


def choose_enlargement(dataset: Dataset) -> Choice | None:
    """A `data.scale` that gives narrow classes more patches, as far as the images then still fit one view."""
    widths = dataset.survey.class_widths
    narrowest = widths[widths > 0].min(initial=math.inf)
    largest = [max(record.size[axis] for record in dataset.splits["train"]) for axis in (0, 1)]
    scales = [
        scale
        for scale in _ENLARGEMENTS
        if narrowest * scale <= 2 * _PATCH and _is_seen_whole([side * scale for side in largest])
    ]
    if narrowest >= _PATCH or not scales:
        return None
    return Choice(
        scales[-1], f"the narrowest class is {narrowest:.0f} pixels wide, under the backbone's patch of {_PATCH}"
    )


def choose_view(sizes: list[Size], crop: Size, tile: Size | None) -> Choice:
    """What the backbone sees at once, for images of the working `sizes`: the tile, if that is settled already."""
    largest = [max(size[axis] for size in sizes) for axis in (0, 1)]
    if tile is not None:
        limit, reason = tile, "as much as it sees in prediction"
    elif _is_seen_whole(largest):
        limit, reason = (_LARGEST_VIEW, _LARGEST_VIEW), "the backbone sees an image whole"
    else:
        limit, reason = (_USUAL_VIEW, _USUAL_VIEW), "attention costs too much on a larger tile"
    sides = (max(min(side, most), least) for side, most, least in zip(largest, limit, crop, strict=True))
    return Choice(tuple(round_up(side, _PATCH) for side in sides), reason)


def choose_view_count(
    model: ModelSettings, train: TrainSettings, crop: Size, sizes: list[Size], means: ComputeBudget
) -> Choice:
    """`sizes` are the working sizes of the training images."""
    assert train.cache is not None
    view = train.cache.size
    width, layers = model.backbone["width"], model.backbone["out_indices"]
    tokens = math.prod(view) / _PATCH**2
    if means.speed and means.minutes:
        operations = (layers[-1] + 1) * tokens * width * (24 * width + 4 * tokens)
        count = _TIME_SHARE * 60 * means.minutes * _EFFICIENCY * means.speed * 1e9 / operations
        reason = f"at the {means.speed:g} GFLOP/s measured, their features take {_TIME_SHARE:.0%} of the budget"
    elif train.steps:
        pixels = train.steps * train.batch * train.accumulate * train.processes * math.prod(crop)
        count, reason = pixels / _USES / math.prod(view), f"each is then trained on about {_USES} times"
    else:
        cover = sum(math.ceil(math.prod(size) / math.prod(view)) for size in sizes)
        count = cover * max(min(train.epochs, 1), train.epochs / _USES) if train.epochs else math.inf
        reason = f"{cover} views cover the images once"
    if count > (most := _MOST_BYTES / (2 * tokens * width * len(layers))):
        count, reason = most, f"their features fill {_MOST_BYTES / 1e9:g} GB of disk"
    return Choice(max(int(count), _FEWEST_VIEWS), reason)
