"""Scoring a model on labelled images, on one rank or several."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anysize.data.dataset import Dataset, Record
from anysize.data.lost_files import LostFiles
from anysize.distributed.world import World
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import share_tiles, split_by_cost
from anysize.metrics.base import Scorer, Scores, unused_name
from anysize.progress import bar, following
from anysize.structures.raster import Raster


def score_records(
    world: World,
    predictor: Predictor,
    dataset: Dataset,
    records: Sequence[Record],
    lost: LostFiles,
    *,
    calibrate: bool = False,
) -> Scores | None:
    """Score each of rank 0's `records` once, and return the scores on every rank.

    Records that cannot be read are added to `lost`. If none can be read, the result is None.
    """
    named: dict[str, Record] = {}
    for record in records:
        if record not in lost:
            named[unused_name(record, named)] = record
    whole, tiled = list(named), list[str]()
    if world.size > 1:
        # The class locations are large, and only training needs them.
        named = world.broadcast({name: replace(record, class_locations={}) for name, record in named.items()})
        costs = [predictor.count_pixels(record.size, record.region, record.rescaling) for record in named.values()]
        whole, tiled = split_by_cost(list(named), costs, world.size)
    scorer = predictor.plan.get_task().scorer(predictor.plan.labels, calibrate=calibrate)

    def score(done: int, name: str, predict: Callable[[Raster], Any]) -> None:
        def report(share: float) -> None:
            show((done + share) / len(named), f"{done}/{len(named)}")

        report(0)
        with following(report), lost.skip_if_unreadable(named[name]):
            score_one(predictor, predict, dataset, scorer, name, named[name])

    def open_image(name: str) -> Raster:
        return dataset.open(named[name])[0]

    with bar("Scoring") as show:
        for done, name in world.claim(list(enumerate(whole))):
            score(done, name, predictor.predict)
        world.barrier()
        for done, name in enumerate(tiled, len(whole)):
            share_tiles(world, predictor, partial(open_image, name), partial(score, done, name))
    for errors in world.all_gather(dict(lost.errors)):
        lost.errors.update(errors)
    parts = world.gather(scorer.partial_scores())
    scored = {name for part in parts for name in part.per_image}
    scores = None
    if scored:
        scorer.merge(parts[1:], [name for name in named if name in scored])
        scores = replace(scorer.result(), tracks=scorer.score_tracks())
    return world.broadcast(scores)


def score_one(
    predictor: Predictor, predict: Callable[[Raster], Any], dataset: Dataset, scorer: Scorer, name: str, record: Record
) -> None:
    """Add one record to `scorer`, within the predictor's memory limit."""
    with predictor.limit_memory():
        image, labels = dataset.open(record)
        predictor.call_with_retries(lambda: scorer.add(record, predict(image), labels, name))
