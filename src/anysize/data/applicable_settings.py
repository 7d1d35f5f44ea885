"""Which `data` settings apply to which labels. One that does not apply is refused, and never silently unused."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.annotations import UnusedSetting
from anysize.formats.index import FileIndex
from anysize.formats.settings import DataSettings
from anysize.structures.traits import TaskTraits


class _Scope(NamedTuple):
    keys: tuple[str, ...]
    description: str
    applies: Callable[[str, TaskTraits], bool]
    """It is given the title of the format, and the task."""


_PLAIN_FORMATS = ("masks", "COCO", "Panoptic", "YOLO", "LabelStudio", "Aperio", "ASAP", "Cityscapes")
"""The formats that have neither lines nor attributes."""
_NAMED_FORMATS = ("Darwin", "RSML", "TPS", "PTS", "dlib", "CellCounter", "Points", "SLEAP")
"""More formats in which each shape or point has just one name."""
_SCOPES = (
    _Scope(("keypoints", "flip_pairs", "visible_only"), "keypoints", lambda _, task: task.keypoints),
    _Scope(
        ("classes", "names", "numbered", "line_width", "coverage"),
        "masks and objects",
        lambda _, task: not task.keypoints,
    ),
    _Scope(
        ("mask_offset", "ids", "snap", "class_file", "reduce_zero_label"),
        "mask files",
        lambda format, _: format == "masks",
    ),
    _Scope(("numbered",), "annotation files", lambda format, _: format != "masks"),
    _Scope(
        ("class_key",),
        "formats whose shapes have attributes",
        lambda format, _: format not in (*_PLAIN_FORMATS, "LabelMe", "DeepLabCut", "Supervisely", *_NAMED_FORMATS),
    ),
    _Scope(
        ("line_width",),
        "formats that have lines",
        lambda format, _: format not in (*_PLAIN_FORMATS, "RLE"),
    ),
    _Scope(("point_axes",), "point tables and TPS files", lambda format, _: format in ("Points", "TPS")),
    _Scope(("rle_order",), "run-length CSV files", lambda format, _: format == "RLE"),
    _Scope(("cell_outline",), "QuPath's cells", lambda format, _: format == "QuPath"),
)


def report_unused_settings(index: FileIndex, format: str, task: TaskTraits) -> None:
    """Log each setting that has been changed from its default, and does not apply to the format or the task."""
    reasons: dict[str, str] = {}
    labels = "masks" if format == "masks" else f"{format} labels"
    for scope in _SCOPES:
        for key in scope.keys:
            is_set = getattr(index.settings, key) != DataSettings.model_fields[key].default
            if is_set and not scope.applies(format, task):
                reason = f"it applies only to {scope.description}, and {labels} are read for the task {task.name}"
                reasons.setdefault(key, reason)
    index.log.findings += [UnusedSetting.of(key, reason) for key, reason in reasons.items()]


def refuse_unused_settings(findings: Iterable[Finding], given: Collection[str]) -> None:
    """Raise if one of the `data` keys that the user gave in this command is unused.

    The other keys come from a plan or a config, which may have been written for other data.
    """
    for finding in findings:
        if isinstance(finding, UnusedSetting) and finding.key in given:
            raise InputError(finding.message, "Leave that option out.")
