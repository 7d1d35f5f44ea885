"""`anysize evaluate`: finding the images of a split that a model may be scored on, and scoring them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from anysize.api.arguments import PathLike, as_path
from anysize.api.json_view import JsonView
from anysize.api.operating_point import count_calibration_images, save_operating_point
from anysize.data.applicable_settings import refuse_unused_settings
from anysize.data.coverage import find_coverage_doubt
from anysize.data.dataset import Dataset
from anysize.data.history import ImageHistory, count_packed
from anysize.data.lost_files import LostFiles
from anysize.data.open import open_for_evaluation
from anysize.data.splits import Selection, select_to_score
from anysize.data.unusable import require_most_usable
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.findings import Finding, LeftOut, count, left_out
from anysize.formats.annotations import UnusedSetting
from anysize.formats.masks.names import canonical_split
from anysize.formats.settings import DataSettings
from anysize.inference.evaluation import score_records
from anysize.inference.options import FILE_KEYS
from anysize.inference.predictor import Predictor
from anysize.metrics.base import Scores
from anysize.metrics.suspects import describe_suspects
from anysize.metrics.thresholds import ThresholdChoice
from anysize.plan.keys import Overrides, nest_keys, validate_settings
from anysize.plan.plan import Plan
from anysize.plan.shareable import make_data_paths_relative, remove_local_paths
from anysize.progress import say
from anysize.report.diagnosis import diagnose_evaluation, missed_class_findings
from anysize.report.html import write_evaluation_report
from anysize.report.page import require_html_name
from anysize.report.text import format_findings, format_scores
from anysize.training import format1

_LAYOUT_KEYS = frozenset(
    {"images", "masks", "splits", "format", "class_key", "class_file", "unlabelled", *FILE_KEYS}
    | {"numbered", "label_rules", "rle_order", "mask_offset", "coverage"}
)
"""The `data` keys that describe the files of one dataset, and so do not apply to another dataset."""


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(JsonView):
    """Scores from 0 to 100, such as `evaluation.miou` or `evaluation["per_class"]`. Print it for the table."""

    split: str
    scores: Scores
    findings: list[Finding]
    excluded: tuple[str, ...] = ()
    """The images that were not scored because the model was trained on them or on adjacent images."""
    unscored: tuple[LeftOut, ...] = ()
    """The images that could not be scored, which the JSON calls `left_out`."""

    def as_json(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "excluded": list(self.excluded),
            "left_out": [entry._asdict() for entry in self.unscored],
            "failure": diagnose_evaluation(self.scores),
            "missed_classes": self.scores.missed_classes(),
            **self.scores.as_json(),
        }

    def __repr__(self) -> str:
        remarks = format_findings(missed_class_findings(self.scores, self.split))
        if self.unscored:
            remarks.insert(0, f"Left out: {count(len(self.unscored), 'image')} that could not be scored.")
        if suspects := describe_suspects(self.scores.collected.get("suspects", [])):
            remarks.append(suspects)
        if failure := diagnose_evaluation(self.scores):
            remarks.append(failure)
        return "\n\n".join([f"Split: {self.split}", format_scores(self.scores, in_full=True), *remarks])


class SelectedImages(NamedTuple):
    """The images of a split that a model may be scored on."""

    settings: DataSettings
    opened_split: str | None
    """The split on disk that `dataset` was opened with."""
    dataset: Dataset
    history: ImageHistory | None
    selection: Selection
    unscored: list[LeftOut]
    findings: list[Finding]
    """Those of the data and of the selection."""


def select_images(
    predictor: Predictor, root: Path, split: str | None, overrides: Overrides, trained_on: DataSettings | None = None
) -> SelectedImages:
    """Open labelled data for a model, and choose the images of `split`.

    `trained_on` is the model's stored `data` section, whose axes, bands and pixel size serve only its training data.
    """
    plan = predictor.plan
    with predictor.limit_memory():
        given = nest_keys(overrides).get("data", {})
        given |= {key: value for key in FILE_KEYS if (value := getattr(plan.data, key)) is not None}
        stored = {key: getattr(trained_on or plan.data, key) for key in FILE_KEYS if key not in given}
        settings = _choose_data_settings(
            root, plan.model_copy(update={"data": plan.data.model_copy(update=stored)}), given
        )
        opened_split, dataset, history = _open_split(plan, settings, split)
        refuse_unused_settings(dataset.findings, given)
        unscored = _left_out_of_split(dataset, history, settings, split)
        selection = select_to_score(dataset, history, split)
        doubt = find_coverage_doubt(dataset, settings, may_change_task=False)
    # The remaining unused settings are the model's, which were meant for its training data.
    findings = [finding for finding in dataset.findings if not isinstance(finding, UnusedSetting)] + selection.findings
    findings += _describe_scored_part(dataset, history, selection, split)
    if doubt:
        findings.append(Finding("warning", f"The scores may be too low, because {doubt.cause}. {doubt.remedy}"))
    return SelectedImages(settings, opened_split, dataset, history, selection, unscored, findings)


def _describe_scored_part(
    dataset: Dataset, history: ImageHistory | None, selection: Selection, split: str | None
) -> list[Finding]:
    """Repeat training's warning of related images, and say if only one split of new data is scored."""
    findings, uses = [], (history or ImageHistory()).look_up(selection.records)
    if related := tuple(record.name for record, use in zip(selection.records, uses, strict=True) if use.related):
        message = (
            f"{len(related):,} of the {count(len(uses), 'scored image')} are near-duplicates of training images, or "
            "from the same source, so the scores may be higher than on new images."
        )
        findings.append(Finding("warning", message, related))
    others = sum(images for name, images in dataset.found.items() if name != selection.split)
    if split is None and selection.split in dataset.found and others and not any(use.is_known for use in uses):
        message = f"Only the {selection.split} split is scored. --split all adds the other {count(others, 'image')}."
        findings.append(Finding("note", message))
    return findings


def evaluate_data(
    world: World,
    predictor: Predictor,
    source: Path,
    data: PathLike,
    split: str | None,
    report: PathLike | None,
    overrides: Overrides,
    stored: Plan,
    target_recall: float | None = None,
    save: Path | None = None,
) -> Evaluation:
    """Score one split of `data` with the model that was loaded from `source`, with the plan `stored`, on rank 0."""
    plan, root = predictor.plan, as_path(data)
    if report is not None:
        require_html_name(as_path(report))
    selected = select_images(predictor, root, split, overrides, stored.data)
    settings, opened_split, dataset, history, (name, records, excluded, _), unscored, findings = selected
    uses = zip(records, history.look_up(records), strict=True) if history else ()
    trained_on = frozenset(record.name for record, use in uses if use.trained)
    options: dict[str, Any] = {"target_recall": target_recall, "report": report is not None}
    world.broadcast((settings, opened_split, options))
    for line in format_findings(findings):
        say(line)
    lost = LostFiles(root, {name: records})
    scores = score_records(world, predictor, dataset, records, lost, trained_on=trained_on, **options)
    if lost.errors:
        lost_images = lost.list_lost(records)
        unscored += lost_images
        require_most_usable(name, unscored, len(records) - len(lost_images), settings, root)
        lost_findings = left_out(list(lost.errors.values()))
        findings += lost_findings
        say("\n".join(format_findings(lost_findings)))
    assert scores is not None
    records = [record for record in records if record not in lost]
    if target_recall is not None and not any(image.is_positive for image in scores.outcomes.values()):
        cause = (
            f"no image of the {name} split has a labelled {scores.noun}, so --target-recall has nothing to choose by"
        )
        raise InputError(cause, f"Give images with {scores.noun}s too.", root)
    if target_recall is None and (earlier := count_calibration_images(plan, stored, history, records)):
        scores = replace(scores, choice=ThresholdChoice(earlier_images=earlier))
    if target_recall is not None and (before := plan.get_task().settings.effective_threshold) is not None:
        say(f"The target recall gives a threshold of {scores.threshold:g}. The model's was {before:g}.")
    if save is not None:
        save_operating_point(save, predictor, stored, None if target_recall is None else scores.threshold, records)
    elif target_recall is not None:
        say(f"Note: To predict with the threshold of {scores.threshold:g}, store it by adding --save MODEL.")
    if report is not None:
        shared_plan, shared_findings = remove_local_paths(plan, missed_class_findings(scores, name) + findings, root)
        title = f"{source.resolve().name} on {root.resolve().name}, {name}"
        failure = diagnose_evaluation(scores)
        write_evaluation_report(as_path(report), title, shared_plan, scores, shared_findings, unscored, failure)
    return world.broadcast(Evaluation(name, scores, findings, excluded, tuple(unscored)))


def score_on_other_rank(world: World, predictor: Predictor) -> Evaluation:
    """Take part in `evaluate_data` on a rank other than 0, and return the same result."""
    settings, split, options = world.broadcast()
    with predictor.limit_memory():
        dataset = _open_data(predictor.plan, settings, split)
    score_records(world, predictor, dataset, [], LostFiles(dataset.root, {}), **options)
    return world.broadcast()


def _open_data(plan: Plan, settings: DataSettings, split: str | None) -> Dataset:
    return open_for_evaluation(settings, plan.labels, plan.input, split, task=plan.task)


def _left_out_of_split(
    dataset: Dataset, history: ImageHistory | None, settings: DataSettings, split: str | None
) -> list[LeftOut]:
    """Return the split's unusable images. Raise if they are most of the images that training held out.

    An unreadable image cannot be recognised by its content, so its split is inferred by counting the readable ones.
    """
    unusable = list(dataset.left_out)
    is_held_out = "val" not in dataset.found and canonical_split(split or "val") == "val"
    if not unusable or history is None or not is_held_out:
        return unusable
    (records,) = dataset.splits.values()
    uses = history.look_up(records)
    trained, held_out = sum(use.trained for use in uses), sum(use.held_out for use in uses)
    if not trained:
        return unusable
    missing_trained = count_packed(history.trained) - trained
    missing_held_out = max(count_packed(history.held_out) - held_out, 0)
    if not missing_held_out and len(unusable) <= missing_trained:
        return []
    scorable = sum(not (use.trained or use.buffer) for use in uses)
    require_most_usable("val", unusable[:missing_held_out], scorable, settings, dataset.root)
    return unusable


def _open_split(
    plan: Plan, settings: DataSettings, split: str | None
) -> tuple[str | None, Dataset, ImageHistory | None]:
    """Open the split on disk that contains the images of `split`. Return its name, its dataset and the history."""
    dataset = _open_data(plan, settings, split)
    # The history of an imported model may list only the images that chose its threshold.
    history = plan.history if plan.history and (plan.history.trained or plan.history.regions) else None
    if {"train", "val"} <= dataset.found.keys():
        return split, dataset, history
    history = history or format1.history_from_data(plan, settings)
    if history is not None and split is not None and canonical_split(split) == "val" and "val" not in dataset.found:
        # The run held its validation images out of the first split on disk, and only its history records which.
        first_split = next(iter(dataset.found))
        candidates = _open_data(plan, settings, first_split)
        if _has_known_image(candidates, history):
            return first_split, candidates, history
    return split, dataset, history


def _has_known_image(dataset: Dataset, history: ImageHistory) -> bool:
    return any(use.is_known for records in dataset.splits.values() for use in history.look_up(records))


def _choose_data_settings(root: Path, plan: Plan, given: dict[str, Any]) -> DataSettings:
    """Return the settings with which to read the data at `root`. `given` contains the `data` keys that the user set.

    The plan's keys that locate the training files are kept only if `root` is the training data or a copy of it.
    """
    data = plan.data
    settings: dict[str, Any] = data.model_dump() | {"path": str(root)}
    if data.path is not None and Path(data.path) == root.resolve():
        return validate_settings(DataSettings, settings, "data")
    relative = make_data_paths_relative(data.model_dump())
    layout = {key: relative[key] or settings[key] for key in _LAYOUT_KEYS - given.keys()}
    for_copy = validate_settings(DataSettings, settings | layout, "data")
    other = {key: value for key, value in settings.items() if key not in layout}
    other["skip_unusable"] = given.get("skip_unusable", False)
    if "splits" not in given:
        other["splits"] = {
            name: paths for name, paths in layout["splits"].items() if _is_folder_inside(root, paths["images"])
        }
    for_other_data = validate_settings(DataSettings, other, "data")
    return for_copy if for_copy != for_other_data and _is_training_data(plan, for_copy) else for_other_data


def _is_training_data(plan: Plan, settings: DataSettings) -> bool:
    """Return whether the folder contains images that the model has used, when it is read with `settings`."""
    folders = [settings.images or "", *(paths.images for paths in settings.splits.values())]
    if any(path.is_absolute() and path.is_dir() for path in map(as_path, folders)):
        return False  # These would find the training images, whichever folder was given.
    if plan.history is None:
        return format1.history_from_data(plan, settings) is not None
    with suppress(InputError):
        return _has_known_image(_open_data(plan, settings, "val"), plan.history)
    return False


def _is_folder_inside(root: Path, folder: str) -> bool:
    path = (root / as_path(folder)).resolve()
    return path.is_dir() and path.is_relative_to(root.resolve())
