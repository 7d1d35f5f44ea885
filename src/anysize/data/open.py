"""Opening a dataset, whatever its layout, its format and its task."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from anysize.data.annotated.documents import Tally
from anysize.data.annotated.id_evidence import hint_of_objects
from anysize.data.annotated.id_masks import read_id_masks
from anysize.data.annotated.open import Annotated
from anysize.data.annotated.part_masks import task_of_parts
from anysize.data.annotated.reading import SUFFIXES, read_documents
from anysize.data.charsets import legacy_encoding
from anysize.data.dataset import Dataset, Finding
from anysize.data.masks.class_files import find_class_files
from anysize.data.masks.layout import Layout, NoMasksError, find_layout
from anysize.data.masks.open import open_masks, open_masks_for_evaluation
from anysize.data.settings import DataSettings
from anysize.errors import InputError
from anysize.structures import InputSpec, Schema

_FORMATS = "COCO, YOLO, LabelMe, VIA, DeepLabCut or GeoJSON"


def open_dataset(settings: DataSettings, *, task: str | None = None) -> Dataset:
    """Open data for checking and training. Its `splits` are `train` and `val`."""
    return _open(settings, task, lambda layout: open_masks(layout, settings), Annotated.for_training)


def open_for_evaluation(
    settings: DataSettings,
    schema: Schema,
    input: InputSpec,
    split: str | None,
    *,
    trained_on: str | None = None,
    task: str = "semantic",
) -> Dataset:
    """Open one split as a model sees it. `trained_on` is the path of the model's training data."""
    is_training_data = trained_on is not None and Path(trained_on).expanduser().resolve() == _given(settings).resolve()
    return _open(
        settings,
        "keypoints" if schema.keypoints else task,
        lambda layout: open_masks_for_evaluation(layout, settings, schema, input, split, is_training_data),
        lambda annotated: annotated.for_evaluation(schema, input, split, is_training_data),
    )


def _open(
    settings: DataSettings,
    task: str | None,
    of_masks: Callable[[Layout], Dataset],
    of_annotations: Callable[[Annotated], Dataset],
) -> Dataset:
    """Annotation files come before masks, unless the task is semantic. What is unusable gives way to the other."""
    given = _given(settings)

    def masks() -> Dataset | None:
        if task == "keypoints" or not given.is_dir() or settings.format not in (None, "masks"):
            return None
        layout = find_layout(given, settings)
        own = task or _task_of(layout, settings)
        if own != "instance" and not layout.has_parts:
            return of_masks(layout)
        tally = Tally()
        return of_annotations(Annotated(given, read_id_masks(layout, settings, tally, own), own, settings, tally))

    def annotations() -> Dataset | None:
        if settings.format == "masks" or (settings.masks and not settings.format):
            return None
        tally = Tally()
        documents = [
            own for own in read_documents(given, settings, tally) if settings.format in (None, own.format.lower())
        ]
        if not documents and tally.failures:
            raise tally.failures[0]
        return of_annotations(Annotated(given, documents, task, settings, tally)) if documents else None

    errors: list[InputError] = []
    for attempt in (masks, annotations) if task == "semantic" else (annotations, masks):
        try:
            with legacy_encoding(settings.encoding) as guessed:
                dataset = attempt()
        except InputError as error:
            errors.append(error)
            continue
        if dataset is not None:
            passed = [Finding("warning", f"Not used: {own}") for own in errors if not isinstance(own, NoMasksError)]
            return replace(dataset, findings=passed + _on_guesses(guessed) + dataset.findings)
    if telling := [own for own in errors if not isinstance(own, NoMasksError)]:
        raise telling[0]
    if errors:
        raise InputError(errors[0].cause, f"{errors[0].remedy} No {_FORMATS} file was found either.", errors[0].path)
    cause = f"it holds no {'keypoints' if task == 'keypoints' else 'labels'} in {settings.format or _FORMATS} format"
    raise InputError(cause, "Give the folder that holds the images and their labels, or an annotation file.", given)


def _on_guesses(guessed: dict[Path, str]) -> list[Finding]:
    remedy = "If names look wrong, save it as UTF-8, or use --set data.encoding=NAME."
    return [
        Finding(
            "warning",
            f"Text that is not Unicode is read as {name}. {remedy}",
            tuple(str(path) for path, own in guessed.items() if own == name),
        )
        for name in dict.fromkeys(guessed.values())
    ]


def _task_of(layout: Layout, settings: DataSettings) -> str:
    """Masks hold classes, unless they look as masks of objects do and nothing names their classes."""
    if layout.has_parts:
        return task_of_parts(layout.pairs)
    if settings.ids:
        return "instance"
    named = settings.classes or settings.names or settings.class_file or find_class_files(layout.others)
    hint = None if named else hint_of_objects([pair.mask for pair in layout.pairs])
    if hint is None:
        return "semantic"
    is_likely, reason = hint
    if is_likely:
        message = f"The masks' values are read as objects, because {reason}; --task semantic reads them as classes."
    else:
        message = f"The masks' values are read as classes, but {reason}; --task instance reads them as objects."
    layout.findings.append(Finding("warning", message))
    return "instance" if is_likely else "semantic"


def _given(settings: DataSettings) -> Path:
    if settings.path is None and not settings.splits:
        raise InputError("no data is named", "Give a folder, with --data or data.path.")
    given = Path(settings.path or ".").expanduser().absolute()
    if not given.is_dir() and not (given.is_file() and given.suffix.lower() in SUFFIXES):
        cause = "this is not an annotation file" if given.exists() else "there is no such folder or file"
        raise InputError(cause, "Give the folder that holds the images and their labels.", given)
    return given
