"""`anysize compare`: scoring several models on the images that none of them was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from torch import nn

from anysize.api.arguments import PathLike, as_path
from anysize.api.evaluating import SelectedImages, select_images
from anysize.api.json_view import JsonView
from anysize.api.model import Model, load
from anysize.data.dataset import Record
from anysize.data.lost_files import LostFiles
from anysize.data.splits import AllTrainedError, select_to_score
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.findings import Finding, LeftOut, count, some
from anysize.inference.evaluation import score_records
from anysize.inference.options import InferenceOptions
from anysize.inference.predictor import Predictor
from anysize.metrics.base import Scores
from anysize.metrics.comparison import ComparedModel, ScoreComparison, match_model_classes
from anysize.metrics.outcomes import Collector
from anysize.plan.keys import Overrides, merge_settings, nest_keys
from anysize.plan.shareable import remove_local_paths
from anysize.progress import say
from anysize.report.comparison import comparison_as_json, format_comparison
from anysize.report.comparison_page import SceneCollector, choose_disagreements, write_comparison_report
from anysize.report.page import require_html_name
from anysize.report.text import format_findings

ModelLike = PathLike | Model | nn.Module

_MAX_MODELS = 12
_GIVE_NEW_IMAGES = "Give labelled images that none of the models has seen."
_SCORING_KEYS = ("distances", "match_radius")
"""The settings that define a score and change no prediction. All models are scored with those of the first."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(JsonView):
    """The models' scores and their differences, such as `comparison.best`. Print it for the tables."""

    split: str
    scores: ScoreComparison
    findings: list[Finding]
    excluded: tuple[str, ...] = ()
    """The images that were not scored because some model was trained on them or on adjacent images."""
    unscored: tuple[LeftOut, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return {
            "split": self.split,
            **comparison_as_json(self.scores),
            "excluded": list(self.excluded),
            "left_out": [entry._asdict() for entry in self.unscored],
            "findings": [finding.as_json() for finding in self.findings],
        }

    def __repr__(self) -> str:
        return f"Split: {self.split}\n\n{format_comparison(self.scores)}"


class _Entrant(NamedTuple):
    """A model, and the data as that model reads it."""

    name: str
    model: Model
    selected: SelectedImages
    records: list[Record]
    excluded: tuple[str, ...]


def compare(
    *models: ModelLike | Sequence[ModelLike],
    data: PathLike,
    split: str | None = None,
    report: PathLike | None = None,
    set: Overrides = None,
    **options: Unpack[InferenceOptions],
) -> Comparison:
    """Score models of one task on the same images, and test whether they differ by more than chance.

    Only the images that no model was trained on are scored, and only the classes that all models have.

    Args:
        models: Two or more model folders, ONNX files or loaded models, or one list of them.
        data: A folder of labelled images.
        split: By default, the validation split.
        report: An HTML page to write, with pictures of the images on which the models differ most.
        set: Any `data.*` and `inference.*` keys. They apply to all models, as the other options do.
    """
    given: list[Any] = [item for entry in models for item in (entry if isinstance(entry, list | tuple) else [entry])]
    if not 2 <= len(given) <= _MAX_MODELS:
        raise InputError(f"compare got {count(len(given), 'model')}", f"Give from 2 to {_MAX_MODELS}.")
    if report is not None:
        require_html_name(as_path(report))
    loaded, root = [load(model) for model in given], as_path(data)
    names = _name_models([model.folder for model in loaded])
    overrides = merge_settings(_choose_scoring_settings(loaded, names), nest_keys(set))

    def make_predictor(model: Model) -> Predictor:
        return model._make_predictor(options, overrides)

    entrants = []
    for name, model in zip(names, loaded, strict=True):
        try:
            selected = select_images(make_predictor(model), root, split, overrides, model.plan.data)
            # Unlike `evaluate`, leave out the training images even if the split asks for them.
            unseen = select_to_score(selected.dataset, selected.history, None)
        except AllTrainedError as error:
            cause = f"{name} was trained on all the images that could be scored"
            raise InputError(cause, _GIVE_NEW_IMAGES, root) from error
        except InputError as error:
            raise InputError(f"{error.cause} (for the model {name})", error.remedy, error.path) from None
        entrants.append(_Entrant(name, model, selected, unseen.records, unseen.excluded))
    entrants, excluded = _keep_shared_images(entrants, root)
    findings = _collect_findings(entrants, excluded)
    say("\n".join(format_findings(findings)))

    def score(entrant: _Entrant, records: list[Record], collectors: dict[str, Collector]) -> Scores:
        lost, predictor = LostFiles(root, {"compared": records}), make_predictor(entrant.model)
        scores = score_records(World(), predictor, entrant.selected.dataset, records, lost, collectors=collectors)
        if lost.errors:  # The other models may have been scored on that image already.
            raise next(iter(lost.errors.values()))
        assert scores is not None
        return scores

    compared = []
    for entrant in entrants:
        say(f"Scoring {entrant.name} on {count(len(entrant.records), 'image')}.")
        plan, scores = entrant.model.plan, score(entrant, entrant.records, {})
        labelled = [metrics[plan.get_task().unit] for metrics in scores.as_json()["per_class"].values()]
        compared.append(ComparedModel(entrant.name, plan.labels, scores, labelled))
    classes, class_findings = _match_classes(compared, loaded[0].plan.get_task().unit)
    say("\n".join(format_findings(class_findings)))
    unscored = tuple(dict.fromkeys(entry for entrant in entrants for entry in entrant.selected.unscored))
    splits = {entrant.selected.selection.split for entrant in entrants}
    split_name = splits.pop() if len(splits) == 1 else "unseen"
    result = Comparison(split_name, ScoreComparison(compared, classes), class_findings + findings, excluded, unscored)

    if report is not None:
        disagreements = choose_disagreements(result.scores, entrants[0].records)
        scenes, shared_findings = [], result.findings
        for entrant in entrants:
            # Which images differ most is known only now, so those few are predicted again for their pictures.
            records = [record for record in entrant.records if record.name in disagreements]
            collector = SceneCollector(entrant.model.plan.labels, disagreements)
            scenes.append(score(entrant, records, {"scenes": collector}).collected["scenes"] if records else {})
            shared_findings = remove_local_paths(entrant.model.plan, shared_findings, root)[1]
        title = f"{count(len(entrants), 'model')} on {root.resolve().name}, {split_name}"
        write_comparison_report(as_path(report), title, result.scores, disagreements, scenes, shared_findings)
    return result


def _name_models(paths: Sequence[Path]) -> list[str]:
    """Name each model by as few of the last parts of its path as tell it from the others."""
    parts = [path.resolve().parts for path in paths]
    names: list[str] = []
    for path in parts:
        others = [other for other in parts if other != path]
        length = next(n for n in range(1, len(path) + 1) if all(other[-n:] != path[-n:] for other in others))
        name = Path(*path[-length:]).as_posix()
        names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return names


def _choose_scoring_settings(models: Sequence[Model], names: Sequence[str]) -> dict[str, Any]:
    first = models[0].plan
    for model, name in zip(models, names, strict=True):
        if model.plan.task != first.task:
            cause = f"the task of {names[0]} is {first.task}, and that of {name} is {model.plan.task}"
            raise InputError(f"{cause}, so their scores cannot be compared", "Give models of one task.")
    settings = first.get_task().settings
    values = {key: getattr(settings, key) for key in _SCORING_KEYS if hasattr(settings, key)}
    return {first.task: values} if values else {}


def _keep_shared_images(entrants: Sequence[_Entrant], root: Path) -> tuple[list[_Entrant], tuple[str, ...]]:
    """Limit all models to the images, and the regions of images, that each may be scored on. Name the others too."""
    by_ref = [{record.ref: record for record in entrant.records} for entrant in entrants]
    shared: dict[Any, dict[str, Any]] = {}
    for ref, record in by_ref[0].items():
        if all(ref in records for records in by_ref):
            region = record.region
            for records in by_ref:
                region = region.intersect(records[ref].region)
            if region.area:
                shared[ref] = {"name": record.name, "region": region}
    if not shared:
        cause = "has no image that all models can be scored on, since one of them or another was trained on each"
        raise InputError(cause, _GIVE_NEW_IMAGES, root)
    excluded = [name for entrant in entrants for name in entrant.excluded]
    limited = [
        entrant._replace(records=[replace(records[ref], **changes) for ref, changes in shared.items()])
        for entrant, records in zip(entrants, by_ref, strict=True)
    ]
    return limited, tuple(dict.fromkeys(excluded))


def _collect_findings(entrants: Sequence[_Entrant], excluded: tuple[str, ...]) -> list[Finding]:
    """Return the findings about the data, once each, and those on how fair the images are to the models."""
    each = [
        [finding for finding in entrant.selected.findings if finding not in entrant.selected.selection.findings]
        for entrant in entrants
    ]
    findings = []
    for finding in dict.fromkeys(finding for found in each for finding in found):
        names = [entrant.name for entrant, found in zip(entrants, each, strict=True) if finding in found]
        prefix = "" if len(names) == len(entrants) else f"For {some(names)}: "
        findings.append(replace(finding, message=prefix + finding.message))
    if excluded:
        message = (
            f"Not scored: {count(len(excluded), 'image')} that a model was trained on, or that adjoin such images."
        )
        findings.append(Finding("note", message, excluded))
    if unknown := [entrant.name for entrant in entrants if entrant.selected.history is None]:
        message = f"There is no record of the training images of {some(unknown)}, so they cannot be left out."
        findings.append(Finding("warning", f"{message} A model that was trained on some of these looks too good."))
    validated = {
        entrant.name: sum(use.held_out or use.regions is not None for use in history.look_up(entrant.records))
        for entrant in entrants
        if (history := entrant.selected.history)
    }
    if any(validated.values()):
        counts = some(f"{name} on {count(images, 'image')}" for name, images in validated.items() if images)
        message = f"Some models chose their weights and thresholds on these images, which flatters them: {counts}."
        is_even = len(validated) == len(entrants) and len(set(validated.values())) == 1
        findings.append(Finding("note" if is_even else "warning", f"{message} A test split avoids that."))
    return findings


def _match_classes(models: Sequence[ComparedModel], unit: str) -> tuple[dict[str, list[int]], list[Finding]]:
    classes, findings = match_model_classes(models), []
    if all(row[0] == models[0].schema.background for row in classes.values()):
        listed = "; ".join(f"{model.name} has {some(model.schema.names)}" for model in models)
        raise InputError(f"the models have no class in common ({listed})", "Compare models of the same classes.")
    for position, model in enumerate(models):
        shared = {row[position] for row in classes.values()}
        if others := [name for index, name in enumerate(model.schema.names) if index not in shared]:
            message = f"Not all models have these classes of {model.name}, so the means leave them out: {some(others)}."
            findings.append(Finding("warning", message))
    counts = {
        name: {model.labelled[index] for model, index in zip(models, row, strict=True)} for name, row in classes.items()
    }
    if differing := [name for name, numbers in counts.items() if len(numbers) > 1]:
        message = (
            f"The models read different numbers of {unit} as the labels of {some(differing)}, so those scores may not "
            "be comparable. Read the data in one way for all, as with --set data.ignore=VALUE."
        )
        findings.append(Finding("warning", message))
    return classes, findings
