"""A follower's part in evaluation and prediction, and the sharing out of files."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from anysize.cluster.group import Group, Worker
from anysize.data.dataset import Dataset, Record
from anysize.errors import InputError
from anysize.geometry import Size, Window, describe
from anysize.inference.evaluation import score_one
from anysize.inference.files import Job, Outcome, open_input, predict_one
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import SharedPredictor, divided, own_tiles
from anysize.structures.raster import Raster
from anysize.tasks.writing import Outputs, Writer
from anysize.tiling.view import View

_SECONDS_TO_APPEAR = 60
"""A network file system may take this long to show a new file."""


def shared_files(group: Group, predictor: Predictor, writer: Writer, jobs: list[Job]) -> Iterator[Outcome]:
    """The outcomes of `jobs` as they are done by `group`, whose followers are `Assistant`s."""
    whole, tiled = ([jobs[index] for index in part] for part in divided([job.work() for job in jobs], group.size))
    if group.seat.nodes > 1 and jobs:
        group.order("require_sight_of", jobs[0].stem.parent)
        group.gather(None)
    group.order("predict", whole, writer.outputs)
    yield from group.results(len(whole), lambda index: predict_one(predictor, writer, whole[index]))
    for job in tiled:
        yield predict_one(SharedPredictor(predictor, group, job.source), writer, job)


class Assistant(Worker):
    """`predictor` has the leader's plan and weights. `dataset` is needed only to score."""

    dataset: Dataset

    def __init__(self, group: Group, predictor: Predictor, dataset: Dataset | None = None) -> None:
        super().__init__(group)
        self._predictor = predictor
        self._source: Record | Path = Path()
        self._image: Raster | None = None
        self._views: list[View] = []
        if dataset is not None:
            self.dataset = dataset

    def score(self, items: Sequence[tuple[str, Record]], calibrate: bool) -> None:
        predictor = self._predictor
        scorer = predictor.task.scorer(predictor.plan.labels, calibrate=calibrate)
        for index in self.group.claims(len(items)):
            score_one(predictor, self.dataset, scorer, *items[index])
        self.group.gather(scorer.part())

    def require_sight_of(self, mark: Path) -> None:
        """Else this process's outputs would lie on another machine's disk, and nobody would be told."""
        for _ in range(_SECONDS_TO_APPEAR):
            if mark.exists():
                self.group.gather(None)
                return
            time.sleep(1)
        cause = f"is not the same folder for process {self.group.rank} as for the first"
        raise InputError(cause, "Give an --out on a file system that all the machines share.", mark.parents[1])

    def predict(self, jobs: Sequence[Job], outputs: Outputs) -> None:
        predictor = self._predictor
        writer = predictor.task.writer(predictor.plan.labels, outputs)
        list(self.group.results(len(jobs), lambda index: predict_one(predictor, writer, jobs[index])))

    def look_at(self, source: Record | Path) -> None:
        """The image is opened only if tiles of it are asked for."""
        self._source, self._image, self._views = source, None, []

    def run_tiles(self, view: int, windows: Sequence[Window]) -> None:
        with self._predictor.limits():
            self.group.gather(own_tiles(self.group, lambda own: self._view(view, own[0].size).run(own), windows))

    def _view(self, index: int, tile: Size) -> View:
        """The leader's view, though this process may have other memory free and so choose another tile by itself."""
        predictor, source = self._predictor, self._source
        if self._image is None:
            self._image = open_input(predictor, source) if isinstance(source, Path) else self.dataset.open(source)[0]
            self._views = predictor.views(self._image)
        if self._views[index].grid.tile != tile:
            fixed = {"tile": tile, "stride": tile, "overlap": None, "whole": False}
            plan = predictor.plan.model_copy(update={"inference": predictor.plan.inference.model_copy(update=fixed)})
            self._views[index] = Predictor(plan, predictor.network, predictor.device).views(self._image)[index]
        if self._views[index].grid.tile != tile:
            cause = f"process {self.group.rank} has too little memory for a tile of {describe(tile)}"
            raise InputError(cause, "Give a smaller --tile.")
        return self._views[index]
