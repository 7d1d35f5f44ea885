"""Scoring during a run: the real prediction path, on as much of a split as the budget allows."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from anysize.cluster.group import Group
from anysize.data.dataset import Dataset, Record
from anysize.data.lost_files import LostFiles
from anysize.data.sampling import RESTORE_AND_RESUME
from anysize.geometry import Window
from anysize.geometry.resize import scaled
from anysize.inference.evaluation import score_records
from anysize.inference.predictor import Predictor
from anysize.models.network import Network
from anysize.plan.plan import Plan
from anysize.tasks.base import Scores
from anysize.training.team import Team

_FEWEST_IMAGES = 3


@dataclass(frozen=True)
class RunScores:
    """The scores of a run's best weights."""

    validation: Scores
    test: Scores | None = None
    test_is_partial: bool = False


def _middle(record: Record, share: float) -> Record:
    """The record, limited to the middle `share` of its region's area."""
    region = record.region
    height, width = scaled(region.size, math.sqrt(share))
    middle = Window(
        region.top + (region.height - height) // 2, region.left + (region.width - width) // 2, height, width
    )
    return replace(record, region=middle)


def validation_predictor(plan: Plan, network: Network, team: Team) -> Predictor:
    inference = plan.inference.model_copy(update={"precision": plan.train.precision})
    return Predictor(
        plan.model_copy(update={"inference": inference}), network, team.device, processes=team.group.seat.devices
    )


class Validator:
    """Scores the split `val`, on which it also chooses thresholds, or `test`, with the thresholds of the plan."""

    def __init__(
        self, predictor: Predictor, dataset: Dataset, group: Group, lost: LostFiles, split: str = "val"
    ) -> None:
        self._predictor, self._dataset, self._group, self._lost, self._split = predictor, dataset, group, lost, split
        self._whole_split = self.records = dataset.test if split == "test" else dataset.splits[split]
        self.seconds_per_pixel = self.last_seconds = 0.0
        self._work = self.work()

    def work(self, records: list[Record] | None = None) -> int:
        """Pixels that go through the network."""
        return sum(self._predictor.work(record.size, record.region) for record in records or self.records)

    @property
    def expected_seconds(self) -> float:
        return self.seconds_per_pixel * self._work

    def _timed(self, records: list[Record]) -> Scores | None:
        """Score the records, and drop from the split those that cannot be read. None if none of them can."""
        started, lost = time.monotonic(), self._lost
        scores = score_records(
            self._predictor, self._dataset, records, lost, calibrate=self._split == "val", group=self._group
        )
        lost.require_most_of(self._split, RESTORE_AND_RESUME)
        if scores is not None:
            self.last_seconds = time.monotonic() - started
            self.seconds_per_pixel = self.last_seconds / self.work([one for one in records if one not in lost])
        self._drop_lost()
        return scores

    def _drop_lost(self) -> None:
        """If all of the part that was being scored is lost, another part that takes as long replaces it."""
        seconds, readable = self.expected_seconds, [record for record in self.records if record not in self._lost]
        if len(readable) == len(self.records):
            return
        self.records = readable or [record for record in self._whole_split if record not in self._lost]
        self._work = self.work()
        if not readable and (part := self.part_that_fits(seconds)) is not None:
            self.limit(part)

    def rehearse(self) -> None:
        """Score about a tile of the largest image: whatever would fail hours in fails now, and the time is learnt."""
        scores = None
        while scores is None:
            scores = self._timed([self._corner_of_largest()] * self._group.size)

    def _corner_of_largest(self) -> Record:
        record = max(self.records, key=lambda record: record.region.area)
        plan = self._predictor.plan
        working = plan.data.working_size(record.size)
        height, width = (
            max(tile * side // worked, 1)
            for tile, side, worked in zip(plan.inference.tile, record.size, working, strict=True)
        )
        whole = record.region
        corner = whole._replace(height=height, width=width) if whole.area > 4 * height * width else whole
        return replace(record, region=corner.intersect(whole))

    def score(self) -> Scores:
        scores = None
        while scores is None:
            scores = self._timed(self.records)
        return scores

    def part_that_fits(self, seconds: float) -> dict[str, Window] | None:
        """Evenly spread images, or their middles, that can be scored in `seconds`; None if all of them can."""
        if self.expected_seconds <= seconds:
            return None
        records, share = self.records, 1.0
        for _ in range(40):
            share *= 0.85
            count = max(round(share * len(self.records)), min(_FEWEST_IMAGES, len(self.records)))
            if share * self._work < self.work([_middle(record, 1e-9) for record in records]):
                count = min(count, max(len(records) - 1, 1))  # even one tile of each is too much
            picks = ((np.arange(count) + 0.5) * len(self.records) / count).astype(int)
            records = [_middle(self.records[pick], min(share * len(self.records) / count, 1)) for pick in picks]
            if self.work(records) * self.seconds_per_pixel <= seconds:
                break
        if self.work(records) >= self._work:
            return None
        return {record.name: record.region for record in records}

    def limit(self, part: dict[str, Window]) -> None:
        kept = [replace(record, region=part[record.name]) for record in self.records if record.name in part]
        self.records = kept or self.records
        self._work = self.work()
