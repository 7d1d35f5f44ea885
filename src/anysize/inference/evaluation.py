"""Scoring a model on labelled records."""

from collections.abc import Sequence
from dataclasses import replace

from anysize.cluster.group import Group
from anysize.data.dataset import Dataset, Record
from anysize.data.lost_files import LostFiles, is_about
from anysize.errors import InputError
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import SharedPredictor, divided
from anysize.progress import bar, following
from anysize.tasks.base import Scorer, Scores
from anysize.tasks.scoring import unused_name


def score_records(
    predictor: Predictor,
    dataset: Dataset,
    records: Sequence[Record],
    lost: LostFiles,
    *,
    calibrate: bool = False,
    group: Group | None = None,
) -> Scores | None:
    """Score each record once. Those that cannot be read are added to `lost`; if all are, the result is None.

    The followers of `group` are `Assistant`s with the same weights and data.
    """
    group, named = group or Group(), dict[str, Record]()
    records = [record for record in records if record not in lost]
    for record in records:
        named[unused_name(record, named)] = record if group.size == 1 else replace(record, class_locations={})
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
        with following(report), lost.skipping(record):
            if error := score_one(by, dataset, scorer, name, record):
                raise error

    def scored_names() -> set[str]:
        return {name for part in (scorer.part(), *parts) for name in part.per_image}

    with bar("Scoring") as show:
        for index in group.claims(len(whole)):
            score(index, *whole[index], predictor)
        parts = group.gather(None)
        # A follower passes over an image that it cannot read. Trying it here gives either its score or the reason.
        scored = scored_names()
        for name, record in whole:
            if name not in scored and record not in lost:
                score(len(whole) - 1, name, record, predictor)
        for index, (name, record) in enumerate(tiled, len(whole)):
            score(index, name, record, SharedPredictor(predictor, group, record))
    scored = scored_names()
    if not scored:
        return None
    scorer.join(parts, [name for name in named if name in scored])
    return scorer.result()


def score_one(predictor: Predictor, dataset: Dataset, scorer: Scorer, name: str, record: Record) -> InputError | None:
    """Add a record to `scorer`, or return the reason why its files cannot be read."""
    try:
        with predictor.limits():
            image, labels = dataset.open(record)
            predictor.retrying(
                lambda: scorer.add(record, predictor.predict(image), predictor.task.select(labels), name)
            )
    except InputError as error:
        if not is_about(record, error):
            raise
        return error
    return None
