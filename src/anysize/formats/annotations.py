"""What every format is read into. Classes are decided across all files afterwards, by the dataset builder."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, SupportsIndex

import numpy as np

from anysize.errors import InputError, suggest
from anysize.findings import Finding, Topic, format_option, left_out, some
from anysize.formats.masks.names import Pair as MaskPair
from anysize.formats.shapes import Shape
from anysize.geometry import Size
from anysize.io.source import ImageRef
from anysize.structures.keypoints import Pair
from anysize.structures.traits import TaskTraits

MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError, StopIteration)
"""The exceptions that reading a value of the wrong type can raise."""

CLASS_ATTRIBUTES = (
    "class",
    "class_name",
    "classname",
    "classification",
    "label",
    "category",
    "class_id",
    "category_id",
)

_MALFORMED_ENTRIES = "Entries with a missing or malformed field are left out: <n>."

Level = Literal["note", "warning"]
UnlabelledAs = Literal["background", "skip"]
"""The choices of `data.unlabelled`."""


@dataclass(frozen=True)
class Category:
    name: str
    id: int | None = None
    keypoints: tuple[str, ...] = ()
    skeleton: tuple[Pair, ...] = ()
    flip_pairs: tuple[Pair, ...] | None = None
    """The flip pairs that the file gives, if it gives valid ones."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """The special categories are compared by identity, so they are pickled by name."""
        special = (name for name in ("UNNAMED", "IGNORED", "LABELLED_REGION") if globals()[name] is self)
        return next(special, None) or super().__reduce_ex__(protocol)


UNNAMED = Category("object")
IGNORED = Category("__ignore__")
"""The category of a region that is left out of losses and scores."""
LABELLED_REGION = Category("__labelled__")
"""The category of a region outside which nothing was labelled."""


@dataclass(slots=True, eq=False)
class Annotation:
    """One labelled object or region, in the coordinates of its file."""

    category: Category
    shape: Shape | None = None
    crowd: bool = False
    area: float | None = None
    box: np.ndarray | None = None
    """(2, 2): the top left and bottom right corners as (x, y)."""
    point_names: tuple[str, ...] = ()
    points: np.ndarray | None = None
    """(len(point_names), 3): x, y and COCO's visibility flag."""
    is_ungrouped: bool = False
    """It is a single point that its file does not tie to an object."""
    shape_number: int | None = None
    """Single points of an image that were drawn as one shape share this number."""
    is_stuff: bool = False
    """It is a region such as sky, which has a class but is not an object."""
    is_line: bool = False
    """Its shape is a stroke along a line. In keypoint data, that may be a bone of the skeleton."""
    absent_points: tuple[str, ...] = ()
    """The keypoints that the file marks as not visible. Any other point without a position is merely unlabelled."""
    layer: int = 0
    """In a mask of classes, a higher layer covers a lower one."""
    track: int | None = None
    """The number, from 0, that the same object has in the other frames or slices of its file."""


def list_track_ids(annotations: Sequence[Annotation]) -> np.ndarray | None:
    """Return `Objects.track_ids` for these annotations, with -1 for one without a track, or None if all lack it."""
    ids = np.array([-1 if annotation.track is None else annotation.track for annotation in annotations], np.int64)
    return ids if (ids >= 0).any() else None


@dataclass(slots=True, eq=False)
class ImageAnnotations:
    """The labels that one file gives one image."""

    name: str
    """The image's path, as the file spells it."""
    annotations: list[Annotation] = field(default_factory=list)
    size: Size | None = None
    """The image's size, as the file states it."""
    path: Path | None = None
    """Where the image was found."""
    series: int = 0
    t: int | None = None
    z: int | None = None
    axes: str | None = None
    band_files: tuple[Path, ...] = ()
    """These five say which plane is labelled and how it is opened, as in `ImageRef`."""
    split: str | None = None
    origin: Literal["labelled", "predicted", "corrected"] = "labelled"
    """`predicted` is an unedited output of `predict`, and `corrected` is one that a person has edited."""
    is_normalised: bool = False
    """Coordinates run from 0 to 1."""
    is_y_up: bool = False
    """The y of keypoints counts from the bottom row."""
    is_embedded: bool = False
    """The image was stored inside the file, and `path` is a temporary copy."""
    is_unlabelled: bool = False
    """The image is listed, but nobody has labelled it yet."""
    missing_as: UnlabelledAs | None = None
    """Set if the image has no label, not even an empty one: what the format's convention makes of such an image."""
    class_mask: MaskPair | None = None
    """The image with its mask of classes. Such a mask is read by window, and gives no annotations."""

    @property
    def is_complete(self) -> bool:
        """Whether all of the image is labelled, whatever `data.coverage` says: it is empty, or it was predicted."""
        return self.missing_as is not None or self.origin != "labelled"

    @property
    def ref(self) -> ImageRef:
        """The labelled plane. The image must have been found."""
        assert self.path is not None
        return ImageRef(self.path, self.series, self.t, self.z, self.axes, self.band_files)

    def at(self, ref: ImageRef) -> Self:
        """Move the labels to this plane, and return them."""
        self.path, self.series, self.t, self.z, self.axes, self.band_files = ref
        return self


@dataclass(eq=False)
class AnnotationFile:
    path: Path
    format: str
    """The title of its format."""
    images: list[ImageAnnotations]
    categories: tuple[Category, ...] = ()
    """The categories that the file declares, used or not."""
    is_partial: bool = False
    """Other files may contain more objects of the same classes on its images."""
    is_predicted: bool = False
    """It comes from a model, perhaps with corrections: `predict` wrote it, or every object has a score."""
    task: TaskTraits | None = None
    """The task that the file was read for, if its format had to choose one."""
    other_files: Sequence[Path] = ()
    """For a mask of classes, the files of the dataset that may name the classes."""

    @property
    def annotations(self) -> list[Annotation]:
        return [annotation for image in self.images for annotation in image.annotations]


class BoxesOnlyError(InputError):
    """A label file has only boxes, so it is meant for object detection."""


class SplitFileError(InputError):
    """An error in a file whose split does not follow from its path."""

    def __init__(self, cause: str, remedy: str, path: Any, split: str = "train") -> None:
        super().__init__(cause, remedy, path)
        self.split = split


@dataclass(frozen=True)
class UnusedSetting(Finding):
    """The finding that a `data` setting has no effect on the labels that were read."""

    key: str = ""

    @classmethod
    def of(cls, key: str, reason: str) -> "UnusedSetting":
        return cls("warning", f"data.{key} is not used, because {reason}.", key=key)


class FindingLog:
    """Collects findings while labels are read. One that many files share is reported once, with a count."""

    def __init__(self) -> None:
        self._counted: dict[tuple[Level, str], tuple[int, dict[str, None]]] = {}
        self._topics: dict[str, Topic] = {}
        self._leaving_out: set[str] = set()
        self.findings: list[Finding] = []
        """The findings that are reported as they are."""
        self.failures: list[InputError] = []
        """Why whole label files could not be read."""
        self.masks_without_image: list[Path] = []
        self.lost_test_split: InputError | None = None
        """Why the list or the folder of the test split could not be read."""

    def extend(self, other: "FindingLog") -> None:
        """Copy the contents of another log, apart from counted findings and failures."""
        self.findings += other.findings
        self.masks_without_image += other.masks_without_image
        self.lost_test_split = other.lost_test_split

    def add(self, level: Level, message: str, file: Path | str | None = None, count: int = 1) -> None:
        """Count a finding, unless `count` is 0. `<n>` in the message stands for the total count."""
        if count:
            total, files = self._counted.get((level, message), (0, {}))
            if file is not None:
                files[str(file)] = None
            self._counted[level, message] = total + count, files

    def add_routine(self, topic: Topic, message: str, file: Path | str | None = None) -> None:
        """Count a note that belongs among the opening lines of `check`."""
        self._topics[message] = topic
        self.add("note", message, file)

    def add_left_out(self, level: Level, message: str, file: Path | str, images: int = 1) -> None:
        """Count a finding about images that are not used."""
        self._leaving_out.add(message)
        self.add(level, message, file, images)

    @contextmanager
    def skip_malformed(self, path: Path) -> Iterator[None]:
        """End the block, and count a finding, if the entry of the file that it reads is malformed."""
        try:
            yield
        except MALFORMED:
            self.add("warning", _MALFORMED_ENTRIES, path)

    @property
    def has_malformed(self) -> bool:
        return ("warning", _MALFORMED_ENTRIES) in self._counted

    def report(self, root: Path) -> list[Finding]:
        def shorten(file: str) -> str:
            return Path(file).relative_to(root).as_posix() if Path(file).is_relative_to(root) else file

        counted = [
            Finding(
                level,
                message.replace("<n>", f"{count:,}"),
                tuple(map(shorten, files)),
                topic=self._topics.get(message),
                images_left_out=count if message in self._leaving_out else 0,
            )
            for (level, message), (count, files) in self._counted.items()
        ]
        return [*left_out(self.failures), *self.findings, *counted]


@contextmanager
def parsing(path: Path, format_title: str) -> Iterator[None]:
    """Turn the errors of reading a malformed file into an InputError."""
    try:
        yield
    except MALFORMED as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"this is not a valid {format_title} file ({detail})", "Export it again.", path) from error


def parse_name(value: Any) -> str:
    """Return a name or an id as text, so that 1, 1.0 and "1" are equal. Raises TypeError for anything else."""
    if not isinstance(value, str | int | float):
        raise TypeError(f"a {type(value).__name__} was found where a name or a number is expected")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = text.encode(errors="replace").decode().replace("\0", "").replace("\u00a0", " ")
    return unicodedata.normalize("NFC", text).strip()


def parse_integer(text: str) -> int | None:
    digits = text.removeprefix("-")
    return int(text) if digits.isascii() and digits.isdecimal() and len(digits) < 16 else None


def parse_size(height: Any, width: Any) -> Size | None:
    try:
        size = int(float(height)), int(float(width))
    except MALFORMED:
        return None
    return size if 0 < min(size) <= max(size) < 1 << 31 else None


def parse_category(value: Any) -> Category:
    """Read an attribute's value: a name, a number, QuPath's {"name": ...}, or VIA's ticked boxes."""
    if isinstance(value, dict):
        value = value.get("name") if isinstance(value.get("name"), str) else "+".join(filter(value.get, value))
    name = "" if value is None else parse_name(value)
    return Category(name, parse_integer(name)) if name else UNNAMED


def choose_class_attribute(
    shapes: Sequence[dict[str, Any]], usual: Sequence[str], asked: str | None, path: Path, log: FindingLog
) -> str | None:
    """Return which attribute of the shapes contains the class: the one asked for, or else the first of `usual`."""
    keys = {key.strip().lower(): key for shape in shapes for key, value in shape.items() if value not in (None, "", {})}
    if asked and shapes and asked.lower() not in keys:
        raise InputError(f"data.class_key: no shape has the attribute '{asked}'", suggest(asked, keys.values()), path)
    key = next((keys[name.lower()] for name in ([asked] if asked else usual) if name.lower() in keys), None)
    if keys and not asked:
        reading = f"Classes are read from the attribute '{key}'" if key else "No attribute seems to give the classes"
        if others := sorted(name for name in keys.values() if name != key):
            options = some(format_option("data.class_key", name) for name in others)
            log.add("note", f"{reading}. To take them from another attribute, add one of: {options}.", path)
        else:
            log.add_routine("Class names", f"{reading}.", path)
    return key
