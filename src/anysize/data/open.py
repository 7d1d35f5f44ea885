"""Opening a dataset, whatever its layout, its format and its task."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from anysize.data.annotated.corrections import read_corrections
from anysize.data.annotated.documents import Document, Tally
from anysize.data.annotated.id_evidence import hint_of_objects
from anysize.data.annotated.id_masks import read_id_masks
from anysize.data.annotated.open import Annotated
from anysize.data.annotated.part_masks import task_of_parts
from anysize.data.annotated.reading import SUFFIXES, read_documents
from anysize.data.dataset import Dataset
from anysize.data.folders import USE_PREDICTIONS, Correction, DataFiles, relative_name
from anysize.data.history import ImageHistory
from anysize.data.masks.class_files import find_class_files
from anysize.data.masks.layout import Layout, NoMasksError, find_layout
from anysize.data.masks.open import open_masks, open_masks_for_evaluation
from anysize.data.validation_split import keeping_sides
from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.settings import DataSettings
from anysize.io.charsets import legacy_encoding
from anysize.structures import InputSpec, Schema

_FORMATS = "COCO, YOLO, LabelMe, VIA, DeepLabCut or GeoJSON"


def open_dataset(
    settings: DataSettings,
    *,
    task: str | None = None,
    history: ImageHistory | None = None,
    sides: Mapping[str, str] | None = None,
) -> Dataset:
    """Open data for checking and training. Its `splits` are `train` and `val`."""
    if history is not None:
        with keeping_sides(history, sides):
            return open_dataset(settings, task=task)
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
    """Try each kind of labels in turn: annotation files and then masks, or masks first if the task is semantic.

    Corrected predictions add to whichever kind is found. They are the only labels if neither is.
    """
    search = _LabelSearch(settings, task, of_masks, of_annotations)
    kinds = [search.masks, search.annotations] if task == "semantic" else [search.annotations, search.masks]
    errors: list[InputError] = []
    with legacy_encoding(settings.encoding) as guessed:
        for attempt in (*kinds, search.only_predictions):
            try:
                dataset = attempt()
            except InputError as error:
                errors.append(error)
                continue
            if dataset is not None:
                passed = [error for error in errors if not isinstance(error, NoMasksError)]
                findings = [Finding("warning", f"Not used: {error}") for error in passed]
                findings += _on_guesses(guessed) + search.files.findings(search.root)
                return replace(dataset, findings=findings + dataset.findings)
    if telling := [error for error in errors if not isinstance(error, NoMasksError)]:
        raise telling[0]
    if search.files.unedited:
        example = relative_name(next(iter(search.files.unedited)), search.root)
        cause = f"its only labels are predictions that nobody has edited, such as {example}"
        raise InputError(
            cause, f"Correct some of them, or add {USE_PREDICTIONS} to use them as they are.", search.given
        )
    if errors:
        raise InputError(errors[0].cause, f"{errors[0].remedy} No {_FORMATS} file was found either.", errors[0].path)
    cause = f"it holds no {'keypoints' if task == 'keypoints' else 'labels'} in {settings.format or _FORMATS} format"
    raise InputError(
        cause, "Give the folder that holds the images and their labels, or an annotation file.", search.given
    )


@dataclass
class _LabelSearch:
    """The ways to read a dataset's labels. Each gives None if the data has no labels of its kind."""

    settings: DataSettings
    task: str | None
    of_masks: Callable[[Layout], Dataset]
    of_annotations: Callable[[Annotated], Dataset]

    def __post_init__(self) -> None:
        self.given = _given(self.settings)
        self.root = self.given if self.given.is_dir() else self.given.parent
        self.files = DataFiles(use_predictions=self.settings.predictions)
        self._tally = Tally()
        self._predicted: list[Document] = []
        """The annotation files that come from a model, once `annotations` has read them."""

    def annotations(self) -> Dataset | None:
        settings = self.settings
        if settings.format == "masks" or (settings.masks and not settings.format):
            return None
        documents: list[Document] = []
        for document in read_documents(self.given, settings, self.files, self._tally):
            is_corrected = any(sheet.origin == "corrected" for sheet in document.sheets)
            if is_corrected or settings.format in (None, document.format.lower()):
                (self._predicted if document.predicted else documents).append(document)
        if not documents and self._tally.failures:
            raise self._tally.failures[0]
        return self._annotated(documents, self.task, self._tally) if documents else None

    def masks(self) -> Dataset | None:
        layout = self._layout()
        if layout is None or all(pair.mask.path in self.files.edited for pair in layout.pairs):
            return None
        return self._from_layout(layout)

    def only_predictions(self) -> Dataset | None:
        with suppress(NoMasksError):
            if self.files.edited and (layout := self._layout()) is not None:
                return self._from_layout(layout)
        if self._corrections() or self._predicted:
            return self._annotated([], self.task, self._tally)
        return None

    def _corrections(self) -> list[Correction]:
        if self.task == "keypoints" or not self.given.is_dir() or self.settings.splits:
            return []
        return self.files.corrections(self.given)

    def _layout(self) -> Layout | None:
        if self.task == "keypoints" or not self.given.is_dir() or self.settings.format not in (None, "masks"):
            return None
        return find_layout(self.given, self.settings, self.files)

    def _from_layout(self, layout: Layout) -> Dataset:
        id_rasters = [found.output.path for found in self._corrections() if found.output.file.role == "ids"]
        task = self.task or ("instance" if id_rasters else _task_of(layout, self.settings))
        if task == "instance" or layout.has_parts:
            tally = Tally()
            return self._annotated(read_id_masks(layout, self.settings, tally, task), task, tally)
        unused = id_rasters + [document.path for document in self._predicted]
        if unused:
            message = "Predicted objects are not used beside masks of classes; --task instance uses them."
            layout.findings.append(
                Finding("warning", message, tuple(relative_name(path, self.root) for path in unused))
            )
        return self.of_masks(layout)

    def _annotated(self, documents: list[Document], task: str | None, tally: Tally) -> Dataset:
        """The documents, with the predictions that add to them."""
        read = {document.path for document in documents}
        corrections = [found for found in self._corrections() if found.output.path not in read]
        documents = documents + self._predicted + read_corrections(corrections, self.root, tally)
        return self.of_annotations(Annotated(self.given, documents, task, self.settings, tally))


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
