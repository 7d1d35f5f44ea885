"""A follower's part in evaluation and prediction, and the sharing out of files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from anysize.cluster.group import Group, Worker
from anysize.data.dataset import Dataset, Record
from anysize.geometry import Window
from anysize.inference.evaluation import score_one
from anysize.inference.files import Job, Outcome, open_input, predict_one
from anysize.inference.journal import stamp
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import SharedPredictor, divided, own_tiles
from anysize.tasks.base import Outputs, View, Writer


def shared_files(
    group: Group, predictor: Predictor, writer: Writer, folder: Path, outputs: Outputs, jobs: list[Job]
) -> Iterator[Outcome]:
    """The outcomes of `jobs` as they are done by `group`, whose followers are `Assistant`s."""
    costs = [1 + sum(stamp(job.source)[:1]) for job in jobs]
    whole, tiled = ([jobs[index] for index in part] for part in divided(costs, group.size))
    group.order("predict", whole, folder, outputs)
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
        self._views: list[View] = []
        if dataset is not None:
            self.dataset = dataset

    def score(self, items: Sequence[tuple[str, Record]], calibrate: bool) -> None:
        predictor = self._predictor
        scorer = predictor.task.scorer(predictor.plan.labels, calibrate=calibrate)
        for index in self.group.claims(len(items)):
            score_one(predictor, self.dataset, scorer, *items[index])
        self.group.gather(scorer.part())

    def predict(self, jobs: Sequence[Job], folder: Path, outputs: Outputs) -> None:
        predictor = self._predictor
        writer = predictor.task.writer(folder, predictor.plan.labels, outputs)
        list(self.group.results(len(jobs), lambda index: predict_one(predictor, writer, jobs[index])))

    def look_at(self, source: Record | Path) -> None:
        """The image is opened only if tiles of it are asked for."""
        self._source, self._views = source, []

    def run_tiles(self, view: int, windows: Sequence[Window]) -> None:
        def run(own: Sequence[Window]) -> list[object]:
            predictor, source = self._predictor, self._source
            if not self._views:
                image = open_input(predictor, source) if isinstance(source, Path) else self.dataset.open(source)[0]
                self._views = predictor.views(image)
            return self._views[view].run(own)

        self.group.gather(own_tiles(self.group, run, windows))
