"""Scoring a model on labelled records."""

from collections.abc import Sequence
from dataclasses import replace

from anysize.cluster.group import Group
from anysize.data.dataset import Dataset, Record
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import SharedPredictor, divided
from anysize.progress import bar, following
from anysize.tasks.base import Scorer, Scores
from anysize.tasks.scoring import unused_name


def score_records(
    predictor: Predictor,
    dataset: Dataset,
    records: Sequence[Record],
    *,
    calibrate: bool = False,
    group: Group | None = None,
) -> Scores:
    """The followers of `group` are `Assistant`s with the same weights and data. Each record is scored once."""
    group, named = group or Group(), dict[str, Record]()
    for record in records:
        named[unused_name(record, named)] = record if group.size == 1 else replace(record, anchors={})
    items = list(named.items())
    whole, tiled = items, []
    if group.size > 1:
        costs = [predictor.work(record.size, record.region) for record in records]
        whole, tiled = ([items[index] for index in part] for part in divided(costs, group.size))
    scorer = predictor.task.scorer(predictor.plan.labels, calibrate=calibrate)
    group.order("score", whole, calibrate)

    def score(done: int, name: str, record: Record, by: Predictor) -> None:
        def report(share: float) -> None:
            show((done + share) / len(items), f"{done}/{len(items)}")

        report(0)
        with following(report):
            score_one(by, dataset, scorer, name, record)

    with bar("Scoring") as show:
        for index in group.claims(len(whole)):
            score(index, *whole[index], predictor)
        parts = group.gather(None)
        for index, (name, record) in enumerate(tiled, len(whole)):
            score(index, name, record, SharedPredictor(predictor, group, record))
    scorer.join(parts, list(named))
    return scorer.result()


def score_one(predictor: Predictor, dataset: Dataset, scorer: Scorer, name: str, record: Record) -> None:
    with predictor.limits():
        image, labels = dataset.open(record)
        predictor.retrying(lambda: scorer.add(record, predictor.predict(image), labels, name))
