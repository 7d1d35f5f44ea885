"""Scoring during a run, through the real prediction path, on as much of a split as the budget allows."""

import math
import time
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from anysize.data.dataset import Dataset, Record
from anysize.data.lost_files import LostFiles
from anysize.data.sampling import RESTORE_AND_RESUME
from anysize.distributed.world import World
from anysize.geometry import Window, nearest_indices
from anysize.geometry.sizes import scale_size
from anysize.inference.evaluation import score_records
from anysize.inference.predictor import Predictor
from anysize.metrics.base import Scores
from anysize.metrics.examples import make_collectors
from anysize.models.network import Network
from anysize.plan.plan import Plan

_MIN_IMAGES = 3
_GALLERY_SHARE = 0.5
"""A run's report has fewer pictures than an evaluation's, since their time comes out of the budget."""
_SHRINK_FACTOR, _MAX_SHRINK_STEPS = 0.85, 40
_ONE_PIXEL_SHARE = 1e-9
"""A share of an image's area that rounds to one pixel, whose prediction still costs a whole tile."""


@dataclass(frozen=True)
class RunScores:
    """The scores of a run's best weights."""

    validation: Scores
    test: Scores | None = None
    test_is_partial: bool = False


class Validator:
    """Scores the split `val`, on which it also chooses thresholds, or `test`, with the thresholds of the plan.

    Every rank has one, and they all have the same records and the same timings.
    """

    def __init__(
        self,
        split: str,
        plan: Plan,
        network: Network,
        dataset: Dataset,
        lost: LostFiles,
        device: torch.device,
        world: World,
    ) -> None:
        if split == "val" or not plan.is_automatic("inference.precision"):
            inference = plan.inference.model_copy(update={"precision": plan.train.precision})
            plan = plan.model_copy(update={"inference": inference})
        self._predictor = Predictor(plan, network, device, processes=world.info.devices)
        self._split, self._network, self._dataset, self._lost, self._world = split, network, dataset, lost, world
        self._whole_split = dataset.test if split == "test" else dataset.splits[split]
        self.seconds_per_pixel = self.last_seconds = 0.0
        self._set_records(self._whole_split)

    @property
    def expected_seconds(self) -> float:
        return self.seconds_per_pixel * self.pixels

    def score(self) -> Scores:
        """Score the split. If no record can be read, they are replaced and scoring is repeated."""
        scores = None
        while scores is None:
            scores = self._score_and_time(self.records)
        return scores

    def run_sanity_check(self) -> None:
        """Score about one tile of the largest image on each rank, to find errors early and to measure the speed."""
        scores = None
        while scores is None:
            scores = self._score_and_time([self._corner_of_largest()] * self._world.size)

    def part_that_fits(self, seconds: float) -> dict[str, Window] | None:
        """Choose evenly spread images, or their centres, that can be scored in `seconds`. None means that all can."""
        if self.expected_seconds <= seconds:
            return None
        # The slices of a stack stay together, since its objects are scored in 3D.
        stacks = [list(slices) for _, slices in groupby(self.records, _identify_stack)]
        chosen, share, total = self.records, 1.0, len(stacks)
        count = total
        for _ in range(_MAX_SHRINK_STEPS):
            share *= _SHRINK_FACTOR
            last_count, count = count, max(round(share * total), min(_MIN_IMAGES, total))
            min_pixels = self._count_pixels([_crop_centre(record, _ONE_PIXEL_SHARE) for record in chosen])
            if share * self.pixels < min_pixels:
                count = min(count, max(last_count - 1, 1))  # Even one tile of each image is too much.
            kept = [stacks[index] for index in nearest_indices(total, count)]
            if last_count == 1 and share * self.pixels < min_pixels:
                depth = max(math.floor(len(chosen) * _SHRINK_FACTOR), 1)
                kept = [kept[0][(len(kept[0]) - depth) // 2 :][:depth]]
            chosen = [_crop_centre(record, min(share * total / count, 1)) for slices in kept for record in slices]
            if self._count_pixels(chosen) * self.seconds_per_pixel <= seconds:
                break
        if self._count_pixels(chosen) >= self.pixels:
            return None
        return {record.name: record.region for record in chosen}

    def limit(self, part: dict[str, Window]) -> None:
        """From now on, score only these regions, which are given by image name."""
        kept = [replace(record, region=part[record.name]) for record in self.records if record.name in part]
        self._set_records(kept or self.records)

    def _set_records(self, records: list[Record]) -> None:
        self.records = records
        self.pixels = self._count_pixels(records)
        """How many pixels go through the network to score `records`."""

    def _count_pixels(self, records: list[Record]) -> int:
        return sum(self._predictor.count_pixels(record.size, record.region, record.rescaling) for record in records)

    def _score_and_time(self, records: list[Record]) -> Scores | None:
        """Score the records, and drop those that cannot be read from the split. Return None if none can be read."""
        world, started = self._world, time.monotonic()
        self._network.eval()
        if world.size > 1:
            # Where BatchNorm is not synchronised, each rank has other statistics. Rank 0's are the ones that are saved.
            buffers = list(self._network.buffers())
            for buffer, value in zip(buffers, world.broadcast([buffer.cpu() for buffer in buffers]), strict=True):
                buffer.copy_(value)
        # With sparse labels, all false objects count but only a few true ones, which would give too high a threshold.
        calibrate = self._split == "val" and not self._dataset.is_sparse
        collectors = make_collectors(self._dataset.schema, _GALLERY_SHARE)
        scores = score_records(
            world, self._predictor, self._dataset, records, self._lost, calibrate=calibrate, collectors=collectors
        )
        self._lost.require_most_of(self._split, RESTORE_AND_RESUME)
        # All ranks must score the same records, so they use rank 0's list of lost files.
        lost_images = world.broadcast(set(self._lost.errors))

        def readable(records: list[Record]) -> list[Record]:
            return [record for record in records if record.ref not in lost_images]

        if scores is not None:
            self.last_seconds = world.seconds_since(started)
            self.seconds_per_pixel = self.last_seconds / self._count_pixels(readable(records) or records)
        remaining, seconds = readable(self.records), self.expected_seconds
        if len(remaining) < len(self.records):
            self._set_records(remaining or readable(self._whole_split))
            # If all of the part that was being scored is lost, another part that takes as long replaces it.
            if not remaining and (part := self.part_that_fits(seconds)) is not None:
                self.limit(part)
        return scores

    def _corner_of_largest(self) -> Record:
        record = max(self.records, key=lambda record: record.region.area)
        plan, region = self._predictor.plan, record.region
        sides = zip(plan.inference.tile, record.size, plan.data.working_size(record.rescaled_size), strict=True)
        height, width = (max(tile * side // working_side, 1) for tile, side, working_side in sides)
        if region.area <= 4 * height * width:  # An image of up to four tiles is scored whole.
            return record
        return replace(record, region=region._replace(height=height, width=width).intersect(region))


def _identify_stack(record: Record) -> object:
    return record.name if record.ref.z is None else record.ref._replace(z=None), record.region


def _crop_centre(record: Record, share: float) -> Record:
    """Return the record, limited to the central `share` of its region's area."""
    region = record.region
    height, width = scale_size(region.size, math.sqrt(share))
    top, left = region.top + (region.height - height) // 2, region.left + (region.width - width) // 2
    return replace(record, region=Window(top, left, height, width))
