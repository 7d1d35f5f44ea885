"""The files of a dataset. Each folder is walked once; run folders and unedited predictions are left out."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.annotations import FindingLog, ImageAnnotations
from anysize.formats.image_finder import ImageFinder, find_project_folders, find_split
from anysize.formats.settings import DataSettings
from anysize.io.band_groups import group_band_files
from anysize.io.earlier_outputs import EditedOutput, find_earlier_outputs, is_edited_table
from anysize.io.memory import ByteCache
from anysize.io.open import is_image, list_files
from anysize.io.output_record import OVERLAY_ENDING, SCORES_ENDING, STACK_OVERLAY_ENDING, input_digest, location_of
from anysize.io.text import MAX_JSON_BYTES, MAX_TEXT_BYTES, parse_json, parse_rows, read_text
from anysize.progress import track
from anysize.structures.traits import TaskTraits

T = TypeVar("T")

USE_PREDICTIONS = "--set data.predictions=true"
JSON_SUFFIXES, TABLE_SUFFIXES, YAML_SUFFIXES = (".json", ".geojson"), (".csv", ".tsv"), (".yaml", ".yml")
ANNOTATION_SUFFIXES: tuple[str, ...] = (
    *JSON_SUFFIXES,
    *TABLE_SUFFIXES,
    *YAML_SUFFIXES,
    ".xml",
    ".roi",
    ".zip",
    ".shp",
    ".gpkg",
)
ANNOTATION_SUFFIXES += (".tps", ".pts", ".rsml", ".slp")
PANOPTIC_KEY = "segments_info"
_PREDICTED_TABLES = ("objects.csv", "keypoints.csv")
_HEADER_CHARACTERS = 1 << 20
_TEXT_CACHE_BYTES = 1 << 25


class Correction(NamedTuple):
    """A predicted mask or id raster that a person has edited, and the image that it was predicted from."""

    output: EditedOutput
    image: Path


class FolderListings:
    """Lists folders, each once, and remembers which outputs of `predict` they contain."""

    def __init__(self, use_predictions: bool) -> None:
        self._use_predictions = use_predictions
        self.unedited: dict[Path, None] = {}
        """The unedited predictions that were left out, as an ordered set."""
        self.edited: dict[Path, EditedOutput] = {}
        self._used_predictions: set[Path] = set()
        self._listings: dict[Path, tuple[list[Path], dict[Path, EditedOutput | None]]] = {}

    def all_files(self, folder: Path) -> list[Path]:
        """Return the files below a folder, sorted, with predictions but without run folders."""
        if folder not in self._listings:
            files = sorted(list_files(folder), key=lambda path: path.parts)
            if runs := {path.parent for path in files if path.name == "weights.safetensors"} - {folder}:
                files = [path for path in files if runs.isdisjoint(path.parents)]
            self._listings[folder] = files, find_earlier_outputs(files)
        return self._listings[folder][0]

    def data_files(self, folder: Path, chosen: Sequence[Path] = ()) -> list[Path]:
        """Return the files below a folder that are data. If all of `chosen` are unedited predictions, they are too."""
        files, outputs = self.all_files(folder), self._listings[folder][1]
        unedited = {path for path, edited in outputs.items() if edited is None}
        if self._use_predictions:
            unedited.clear()
        elif unedited.issuperset(chosen):
            unedited.difference_update(chosen)
        self._used_predictions |= {path for path, edited in outputs.items() if edited is None and path not in unedited}
        self.unedited |= {path: None for path in files if path in unedited}
        self.edited |= {path: edited for path, edited in outputs.items() if edited is not None}
        # Overlays and scores are neither images nor labels, edited or not.
        endings = (OVERLAY_ENDING, STACK_OVERLAY_ENDING, SCORES_ENDING)
        visualisations = {path for path in outputs if path.name.endswith(endings)}
        return [path for path in files if path not in unedited and path not in visualisations]

    def corrections(self, folder: Path) -> list[Correction]:
        """Return the edited masks and id rasters below a folder whose images are below it too."""
        files = self.data_files(folder)
        edited = [self.edited[path] for path in files if path in self.edited]
        edited = [output for output in edited if output.file.role in ("mask", "ids")]
        if not edited:
            return []
        by_name: dict[str, list[Path]] = {}
        for path in files:
            if is_image(path) and path not in self.edited:
                by_name.setdefault(path.name, []).append(path)
        # The output for an image of band files is named without the mark of a band.
        for group in group_band_files(path for paths in list(by_name.values()) for path in paths):
            by_name.setdefault(group.path.name, []).append(group.files[0])
        found = ((output, _find_input(output, by_name.get(Path(output.entry.name).name, []))) for output in edited)
        return [Correction(output, image) for output, image in found if image is not None]

    def report(self, root: Path) -> list[Finding]:
        """Return the findings on the predictions that were found among the data."""

        def name(paths: Iterable[Path]) -> tuple[str, ...]:
            return tuple(relative_name(path, root) for path in paths)

        findings = []
        if self.unedited:
            message = (
                f"Predictions that anysize wrote and nobody has edited are neither labels nor images: "
                f"{count(len(self.unedited), 'file')}. {USE_PREDICTIONS} uses them as labels."
            )
            findings.append(Finding("note", message, name(self.unedited)))
        if self._used_predictions:
            message = (
                "Unedited predictions are read as labels, as you asked. A score on them shows how well two models "
                "agree, and not how right either is."
            )
            findings.append(Finding("warning", message, name(sorted(self._used_predictions))))
        tables = {path for files, _ in self._listings.values() for path in files if path.name in _PREDICTED_TABLES}
        if edited := sorted(filter(is_edited_table, tables)):
            message = "Edits to these tables are not read as labels. Make corrections in predictions.json."
            findings.append(Finding("warning", message, name(edited)))
        return findings


@dataclass(eq=False)
class FileIndex:
    """The files in which formats look for labels, the images that those may name, and what the user asked for."""

    given: Path
    """A folder, or one annotation file."""
    settings: DataSettings
    task: TaskTraits | None
    """The task that was asked for. If it is None, the labels decide."""
    folders: FolderListings
    log: FindingLog = field(default_factory=FindingLog)
    image_folder: Path | None = None
    """The folder of the images, if `data.splits` names one."""

    def __post_init__(self) -> None:
        self.root = self.given if self.given.is_dir() else self.given.parent
        # A YAML file describes the whole folder: it is YOLO's, or DeepLabCut's.
        self.is_whole_folder = self.given.is_dir() or self.given.suffix.lower() in YAML_SUFFIXES
        self.may_use_masks = self.given.is_dir() and (self.task is None or self.task.wants_masks)
        """Whether mask files can serve as labels."""
        self.claimed: set[Path] = set()
        """The files that a format has recognised, which later formats skip."""
        self._texts = ByteCache[str](_TEXT_CACHE_BYTES, len)
        self._results: dict[Callable, Any] = {}

    def for_split(self, labels: str, images: str) -> "FileIndex | None":
        """Return the index of an entry of `data.splits`, or None if its paths do not exist."""
        given, image_folder = self.resolve(labels), self.resolve(images)
        exists = given.exists() and image_folder.is_dir()
        return replace(self, given=given, image_folder=image_folder) if exists else None

    def resolve(self, setting: str) -> Path:
        """Return the path that a setting gives relative to the data folder."""
        path = self.root / Path(setting).expanduser()
        return path if path.exists() else self.root / Path(setting.replace("\\", "/")).expanduser()

    def compute_once(self, function: "Callable[[FileIndex], T]") -> T:
        """Return `function(self)`, for work that several formats need."""
        if function not in self._results:
            self._results[function] = function(self)
        return self._results[function]

    @cached_property
    def all_files(self) -> list[Path]:
        """The data files below the root, also if one annotation file was given."""
        files = self.folders.data_files(self.root, chosen=[self.given])
        return without_segment_ids([path for path in files if not (path in self.folders.edited and is_image(path))])

    @cached_property
    def _by_suffix(self) -> dict[str, list[Path]]:
        groups = defaultdict(list)
        for path in self.all_files if self.is_whole_folder else [self.given]:
            groups[path.suffix.lower()].append(path)
        return groups

    def files(self, suffixes: Sequence[str]) -> list[Path]:
        """Return the possible label files that have one of these suffixes, sorted."""
        found = (path for suffix in set(suffixes) for path in self._by_suffix.get(suffix, ()))
        return sorted(found, key=lambda path: path.parts)

    def _claim(self, suffixes: Sequence[str], recognise: Callable[[Path, str], Any]) -> Iterator[tuple[Path, Any]]:
        """Yield each text file for which `recognise(path, text)` gives content, and hide it from other formats.

        Files are read one at a time. One that cannot be read is logged as a failure.
        """
        for path in track([path for path in self.files(suffixes) if path not in self.claimed], "Reading labels"):
            try:
                content = recognise(path, self._read_text(path))
            except InputError as error:
                self.claimed.add(path)
                self.log.failures.append(error)
                continue
            if content is not None:
                self.claimed.add(path)
                self._texts.drop(path)
                yield path, content
                content.clear()  # A parsed file can take gigabytes, so it is freed before the next one is parsed.

    def claim_json(self, key: str | tuple[str, ...], recognise: Callable[[Any], bool]) -> Iterator[tuple[Path, Any]]:
        """Yield the JSON files whose content is recognised. To save time, files without any `key` are not parsed."""
        keys = [key] if isinstance(key, str) else key

        def parse(path: Path, text: str) -> Any:
            is_truncated = not text.rstrip().endswith(("}", "]"))
            if not is_truncated and not any(f'"{name}' in text for name in keys):
                return None
            content = parse_json(text, path)
            return content if recognise(content) else None

        return self._claim(JSON_SUFFIXES, parse)

    def claim_tables(self, recognise: Callable[[str], object]) -> Iterator[tuple[Path, list[list[str]]]]:
        """Yield the rows of each CSV or TSV file that is recognised from the start of its text."""

        def parse(path: Path, text: str) -> list[list[str]] | None:
            return parse_rows(text, path) if recognise(text[:_HEADER_CHARACTERS]) else None

        return self._claim(TABLE_SUFFIXES, parse)

    def _read_text(self, path: Path) -> str:
        limit = MAX_JSON_BYTES if path.suffix.lower() in JSON_SUFFIXES else MAX_TEXT_BYTES
        return self._texts.get(path, lambda: read_text(path, limit))

    @cached_property
    def finder(self) -> ImageFinder:
        """The images that annotation files may name. `data.images` is their folder, or a substring of their paths."""
        group_bands = self.settings.label_rules > 1
        folder, text = self.image_folder, self.settings.images or ""
        if folder is None and text and (self.root / Path(text).expanduser()).is_dir():
            folder = Path(os.path.normpath(self.root / Path(text).expanduser()))
        if folder is not None:
            files = self.folders.data_files(folder)
            return ImageFinder(
                folder, (path for path in files if path not in self.folders.edited), group_bands=group_bands
            )
        files, text = self.all_files, text.replace("\\", "/").casefold()
        if text:
            files = [path for path in files if text in path.relative_to(self.root).as_posix().casefold()] or files
        return ImageFinder(self.root, files, group_bands=group_bands, is_data_folder=True)

    @cached_property
    def project_folders(self) -> set[tuple[str, ...]]:
        """The folders, as their parts below the root, whose names hold the word of a split only by chance."""
        if self.settings.label_rules == 1:
            return set()
        return find_project_folders(self.folders.all_files(self.root), self.root)

    def split_of(self, path: Path, *, by_name: bool = False) -> str | None:
        """Return the split that a file's folders name, or with `by_name` also its own name.

        The root's own name never counts, nor does that of a project folder such as `pump_validation`.
        """
        root = self.root.parts
        # Images may lie beside the folder of their annotation file.
        base = root if path.parts[: len(root)] == root else root[:-1]
        folders = path.parts[len(base) : -1] if path.parts[: len(base)] == base else ()
        if any(find_split([name]) for name in folders) and base == root:
            folders = tuple(name for end, name in enumerate(folders, 1) if folders[:end] not in self.project_folders)
        return find_split([*folders, path.stem] if by_name else folders)

    def locate(self, images: Sequence[ImageAnnotations], file: Path, *, split_in_name: bool = True) -> None:
        """Set the path and the split of the images of an annotation file.

        The split is the one that the file states, else that of its name (if `split_in_name`), else that of its
        folders, else that of the image's folders.
        """
        named = self.split_of(file, by_name=split_in_name)
        for image in images:
            image.split = image.split or named
        self.finder.locate(images, file)
        for image in images:
            if image.split is None and image.path:
                image.split = self.split_of_image(image.path)

    def split_of_image(self, path: Path) -> str | None:
        """Return the split that an image's folders name. The folder that `data.images` gives does not count."""
        folder = self.finder.root
        if folder != self.root and path.is_relative_to(folder):
            return find_split(path.parts[len(folder.parts) : -1])
        return self.split_of(path)

    @cached_property
    def corrections(self) -> list[Correction]:
        """The edited masks and id rasters that can serve as labels."""
        if not self.may_use_masks or self.settings.splits:
            return []
        return self.folders.corrections(self.given)


def relative_name(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def without_segment_ids(files: list[Path]) -> list[Path]:
    """Leave out the folders that belong to panoptic files. Their PNGs are neither images nor masks of classes."""
    folders = set()
    for path in files:
        if path.suffix.lower() == ".json" and path.with_suffix("").is_dir():
            with (
                suppress(OSError, ValueError),
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                if data.find(PANOPTIC_KEY.encode()) >= 0:
                    folders.add(path.with_suffix(""))
    return [path for path in files if path.parent not in folders] if folders else files


def _find_input(output: EditedOutput, candidates: Sequence[Path]) -> Path | None:
    """Return the candidate at the path in the output folder's record, or else one with the recorded content."""
    for image in candidates:
        if location_of(image, output.folder) == output.entry.location:
            return image
    return next((image for image in candidates if input_digest(image) == output.entry.digest), None)
