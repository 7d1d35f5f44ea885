"""Scoring a model on labelled images, on one rank or several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anysize.data.dataset import Dataset, Record
from anysize.data.lost_files import LostFiles
from anysize.distributed.world import World
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import share_tiles, split_by_cost
from anysize.metrics.base import PartialScores, Scores
from anysize.metrics.examples import make_collectors
from anysize.metrics.intervals import Resampling
from anysize.metrics.outcomes import Collector
from anysize.metrics.scorer import Scorer, unused_name
from anysize.plan.plan import Plan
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
    target_recall: float | None = None,
    report: bool = False,
    collectors: Mapping[str, Collector] | None = None,
    trained_on: frozenset[str] = frozenset(),
) -> Scores | None:
    """Score each of rank 0's `records` once, and return the scores on every rank.

    Records that cannot be read are added to `lost`. If none can be read, the result is None. `report` also collects
    the pictures for one, and `collectors` replace the usual ones. See `Scorer` for `calibrate` and `target_recall`.
    """
    named = _name_records([record for record in records if record not in lost])
    sources = world.broadcast(_find_sources(dataset, named) if world.is_main else None)
    whole, tiled = list(named), list[str]()
    if world.size > 1:
        # The class locations are large, and only training needs them.
        named = world.broadcast({name: replace(record, class_locations={}) for name, record in named.items()})
        costs = [predictor.count_pixels(record.size, record.region, record.rescaling) for record in named.values()]
        whole, tiled = split_by_cost(list(named), costs, world.size)
    task, schema = predictor.plan.get_task(), predictor.plan.labels
    collectors = make_collectors(schema, float(report)) if collectors is None else collectors
    scorer = task.scorer(schema, calibrate=calibrate, target_recall=target_recall, collectors=collectors)

    def score(done: int, name: str, predict: Callable[[Raster], Any]) -> None:
        def follow(share: float) -> None:
            show((done + share) / len(named), f"{done}/{len(named)}")

        follow(0)
        with following(follow), lost.skip_if_unreadable(named[name]):
            score_one(predictor, predict, dataset, scorer, name, named[name])

    def open_image(name: str) -> Raster:
        return dataset.open(named[name])[0]

    with bar("Scoring") as show:
        for done, name in world.claim(list(enumerate(whole))):
            score(done, name, predictor.predict)
        world.barrier()
        for done, name in enumerate(tiled, len(whole)):
            share_tiles(world, predictor, partial(open_image, name), partial(score, done, name))
        for name, restore in scorer.choose_for_deferred(world.all_gather, sources).items():
            with lost.skip_if_unreadable(named[name]):
                score_one(predictor, restore, dataset, scorer, name, named[name])
    for errors in world.all_gather(dict(lost.errors)):
        lost.errors.update(errors)
    parts = world.gather(scorer.partial_scores())
    return world.broadcast(_finish(scorer, parts[1:], sources, trained_on) if parts else None)


def pool_scores(plan: Plan, dataset: Dataset, records: Sequence[Record], parts: Sequence[PartialScores]) -> Scores:
    """Score `records` together, from the `Scores.partial` of some of them each. The parts' collectors are used up."""
    scorer = plan.get_task().scorer(plan.labels, calibrate=False)
    scores = _finish(scorer, parts, _find_sources(dataset, _name_records(records)), frozenset())
    assert scores is not None
    return scores


def _name_records(records: Sequence[Record]) -> dict[str, Record]:
    named: dict[str, Record] = {}
    for record in records:
        named[unused_name(record, named)] = record
    return named


def _find_sources(dataset: Dataset, named: Mapping[str, Record]) -> dict[str, tuple[int, int]]:
    # One image needs no search, which would spoil the timing of a run's sanity check.
    if len({record.ref for record in named.values()}) < 2:
        return dict.fromkeys(named, (0, 0))
    return dict(zip(named, dataset.find_sources(list(named.values())), strict=True))


def _finish(
    scorer: Scorer, others: Sequence[PartialScores], sources: Mapping[str, tuple[int, int]], trained_on: frozenset[str]
) -> Scores | None:
    scored = {name for part in (scorer.partial_scores(), *others) for name in part.per_image}
    if not (names := [name for name in sources if name in scored]):
        return None
    scorer.merge(others, names)
    scores, part = scorer.result(Resampling([sources[name] for name in names])), scorer.partial_scores()
    scores = replace(scores, partial=part, trained_on=trained_on)
    return replace(scores, collected={key: collector.finish(scores) for key, collector in part.collectors.items()})


def score_one(
    predictor: Predictor, predict: Callable[[Raster], Any], dataset: Dataset, scorer: Scorer, name: str, record: Record
) -> None:
    """Add one record to `scorer`, within the predictor's memory limit."""
    with predictor.limit_memory():
        image, labels = dataset.open(record)
        predictor.call_with_retries(lambda: scorer.add(record, predict(image), labels, name))
