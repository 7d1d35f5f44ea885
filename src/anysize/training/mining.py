"""Hard-negative mining: the background that the model most takes for foreground is shown to it again.

False alarms are read off the logits of the training steps, so mining needs no pass of its own over the images. Training
goes in rounds of a few steps. The worst places of one round are the hard negatives of the next.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.data.crop_schedule import CropSchedule, Place
from anysize.data.dataset import Dataset
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.models.heads.dense import DenseHead
from anysize.models.layers import resize_like
from anysize.models.network import Network
from anysize.ops.devices import upload
from anysize.plan.plan import Plan
from anysize.structures import IGNORE
from anysize.structures.traits import TASK_TRAITS
from anysize.training.batches import StepData
from anysize.training.state import FalseAlarm, RunState

_CROPS_PER_ROUND, _MIN_STEPS_PER_ROUND = 256, 8
_CELL = 4
_MARGIN_CELLS = 2
"""An error this close to a labelled region is an inexact outline, and not a false alarm."""
_DECAY = 0.5
"""A place keeps this share of its score in the next round, since another augmentation may fool the model again."""


def find_false_alarms(logits: Tensor, labels: Tensor, background: int) -> Tensor:
    """Return (N, 3): the highest foreground probability on each crop's background, and its canvas point (x, y).

    `logits` (N, K, h, w) may be coarser than `labels` (N, H, W). Probabilities are averaged over cells of a few pixels.
    """
    foreground = resize_like(1 - logits.float().softmax(1)[:, background, None], labels)
    scores = F.avg_pool2d(foreground * (labels == background)[:, None], _CELL, ceil_mode=True)
    is_object = ((labels != background) & (labels != IGNORE))[:, None].float()
    is_near = F.max_pool2d(F.max_pool2d(is_object, _CELL, ceil_mode=True), 2 * _MARGIN_CELLS + 1, 1, _MARGIN_CELLS)
    worst, cells = (scores * (1 - is_near)).flatten(1).max(1)
    width = scores.shape[3]
    return torch.stack([worst, (cells % width + 0.5) * _CELL, (cells // width + 0.5) * _CELL], dim=1)


class HardNegativeMiner:
    """Keeps the false alarms of all ranks in `state`, and gives `schedule` the hard negatives of the current round."""

    def __init__(
        self, plan: Plan, dataset: Dataset, network: Network, schedule: CropSchedule, state: RunState, world: World
    ) -> None:
        background = plan.labels.background
        if not TASK_TRAITS[plan.task].class_masks or not isinstance(network.head, DenseHead) or background is None:
            cause = "augment.hard_negatives needs semantic masks with a background class, and a head that scores pixels"
            raise InputError(cause, "Set it to 0.")
        self._classifier, self._background = network.head.classifier, background
        self._schedule, self._state, self._world = schedule, state, world
        self._records = {record.name: record for record in dataset.splits["train"]}
        crops_per_step = plan.train.batch * plan.train.accumulate * world.size
        self.steps_per_round = max(math.ceil(_CROPS_PER_ROUND / crops_per_step), _MIN_STEPS_PER_ROUND)
        self._count = math.ceil(plan.augment.hard_negatives * self.steps_per_round * crops_per_step)
        self._spacing = min(plan.augment.crop) / 2 / plan.data.scale
        self._logits: list[Tensor] = []
        self._update_schedule()

    @contextmanager
    def watch_logits(self) -> Iterator[None]:
        """Keep the head's logits of each batch of one step."""
        self._logits = []
        with self._classifier.register_forward_hook(lambda layer, _, logits: self._logits.append(logits.detach())):
            yield

    def record_step(self, step: int, data: StepData) -> None:
        """Add the false alarms in the samples whose logits were just watched. Every rank must call this."""
        labels = torch.cat([batch[1] for batch in data.batches])
        logits, self._logits = torch.cat(self._logits), []
        rows = find_false_alarms(logits, upload(labels, logits.device), self._background).tolist()
        found = [
            FalseAlarm(score, name, *transform.to_source(np.array([point]))[0].tolist())
            for (name, transform), (score, *point) in zip(data.crops, rows, strict=True)
            if score > 0  # This also drops the NaN of a step that overflowed.
        ]
        for alarms in self._world.all_gather(found, in_step=True):
            self._state.false_alarms += alarms
        if (step + 1) % self.steps_per_round == 0:
            self._start_round()

    def _start_round(self) -> None:
        """Choose the worst places. Each counts once, so that one wrong label cannot take over the crops."""
        state = self._state
        earlier = [alarm._replace(score=_DECAY * alarm.score) for alarm in state.hard_negatives]
        by_place: dict[tuple[str, float, float], FalseAlarm] = {}
        for alarm in sorted(earlier + state.false_alarms, reverse=True):
            by_place.setdefault((alarm.image, alarm.x // self._spacing, alarm.y // self._spacing), alarm)
        state.hard_negatives, state.false_alarms = list(by_place.values())[: self._count], []
        self._update_schedule()

    def _update_schedule(self) -> None:
        self._schedule.hard_negatives = [
            Place(self._records[alarm.image], np.array([[alarm.x, alarm.y]]))
            for alarm in self._state.hard_negatives
            if alarm.image in self._records  # The data may have changed before the run was resumed.
        ]
