"""What every process of a run does in one step: draw its batches, and update."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import torch

from anysize.data.augment_settings import AugmentSettings
from anysize.data.dataset import Dataset
from anysize.data.lost_files import LostFiles
from anysize.data.sampling import RESTORE_AND_RESUME, Sampler
from anysize.data.views import ViewSampler
from anysize.geometry import Size, describe
from anysize.models.network import Network
from anysize.ops.tuning import emulate_half_precision
from anysize.plan.hardware import DTYPES, memory_errors, pick_precision
from anysize.plan.plan import Plan
from anysize.training.batches import batch_source
from anysize.training.features import FOLDER, FeatureCache
from anysize.training.quick import as_winograd, plain_convolutions
from anysize.training.team import Team
from anysize.training.update import build_update


class Stepper:
    """Steps are taken inside a `with` block, which holds the threads that draw batches."""

    def __init__(self, plan: Plan, dataset: Dataset, network: Network, team: Team, folder: Path | None = None) -> None:
        self._plan, self._team, self._task = plan, team, plan.bound_task()
        self.lost = LostFiles(dataset.root, dataset.splits | {"test": dataset.test})
        """In the first process, this includes what the other processes could not read."""
        self._lost_sent = 0
        self.is_half_updated = False
        """Whether a step failed after it had begun to change the weights. Such a state must not be saved."""
        canvas = network.input_size(plan.augment.crop)
        crops = self._sampler_of(dataset, plan.augment, canvas)
        self.epoch_length = crops.epoch_length
        self._sampler: Sampler | ViewSampler = crops
        self._cache: FeatureCache | None = None
        if (cache := plan.train.cache) is not None:
            assert folder is not None
            size = network.input_size((max(cache.size[0], canvas[0]), max(cache.size[1], canvas[1])))
            views = self._sampler_of(dataset, plan.augment.model_copy(update={"crop": size}), size)
            # A mirrored feature still says "left", where the mirrored point is called "right".
            mirrors = plan.labels.keypoints is None
            self._sampler = ViewSampler(
                views, cache.views, plan.augment, canvas, network.spec.multiple, plan.train.seed, mirrors=mirrors
            )
            self._cache = FeatureCache(network.backbone, self._sampler, folder / FOLDER, team)
        self.update = build_update(network, plan, team)
        self._stack = ExitStack()
        self._convolutions = plain_convolutions(network) if team.device.type == "cpu" else []
        norms = (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d))
        self._momenta = {} if plan.train.start_from else {norm: norm.momentum for norm in norms if norm.momentum}

    def _sampler_of(self, dataset: Dataset, augment: AugmentSettings, canvas: Size) -> Sampler:
        plan = self._plan
        return Sampler(dataset, plan.data, augment, plan.input, plan.train.seed, canvas, self.lost)

    def __enter__(self) -> Self:
        source = batch_source(self._sampler, self._task, self._plan.train, self._team, self._cache)
        self._batches = self._stack.enter_context(source)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def prepare(self, seconds: float | None) -> None:
        """Do, within `seconds`, the work that would otherwise slow the first steps."""
        if self._cache is not None:
            self._cache.fill(seconds)

    def clear(self) -> None:
        """Delete what only further steps would need."""
        if self._cache is not None:
            self._cache.clear()

    def step(self, number: int, rate_factor: float, done: float = 0.0) -> dict[str, float] | None:
        """The step's losses, or None if it was skipped because they were not finite. `done` is as `RunState`'s."""
        train = self._plan.train
        self.update.settle_norms(train.settle_norms is not None and done >= train.settle_norms)
        # Seeding each step leaves no random state to save.
        torch.manual_seed(int(np.random.default_rng([train.seed, 2, number, self._team.rank]).integers(1 << 62)))
        for norm, momentum in self._momenta.items():
            # At first a plain mean, or else the starting statistics would spoil the validation of a short run.
            norm.momentum = max(momentum, 1 / (number + 1))
        doing = f"a batch of {train.batch} crops of {describe(self._plan.augment.crop)}"
        remedy = "Lower train.batch (and raise train.accumulate), or set train.checkpointing=true."
        device = self._team.device
        dtype = DTYPES[pick_precision(train.precision, device)]
        with memory_errors(doing, remedy), emulate_half_precision(device, dtype), as_winograd(self._convolutions):
            batches = self._batches(number)
            self._gather_lost_files()
            try:
                return self.update(batches, rate_factor)
            except Exception:
                self.is_half_updated = self.update.has_updated
                raise

    def _gather_lost_files(self) -> None:
        """Tell the first process which images were newly left out here. It stops the run if they are most of all."""
        new = list(self.lost.errors.items())[self._lost_sent :]
        self._lost_sent += len(new)
        for errors in self._team.group.gather(new):
            self.lost.errors.update(errors)
        self.lost.require_most_of("train", RESTORE_AND_RESUME)
