"""Findings, which tell users about their data, and helpers for wording them."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from anysize.errors import InputError

ERRORS_IN_FULL = 20
"""This many unusable files are reported one by one, and the rest together."""
_MAX_ALIKE = 3
_PARTICULARS = re.compile(r"\S*[/\\].*?\.\w{2,4}(?![\w/\\])|\S+\.\w{2,4}\b|\d+(, \d+)*")
"""Paths, file names and numbers, which differ between errors of the same cause."""
_LEVELS = ("error", "warning", "note")

Topic = Literal["Task", "Splits", "Class names", "Ignored"]


@dataclass(frozen=True)
class Finding:
    """Something that the user should know about their data.

    An error names a file that cannot be used. A warning means that something is probably wrong. A note records a guess
    or something that is left out.
    """

    level: Literal["note", "warning", "error"]
    message: str
    files: tuple[str, ...] = ()
    topic: Topic | None = field(default=None, kw_only=True)
    """Set if the finding is routine. `check` then shows it among its opening lines, under this label."""
    images_left_out: int = field(default=0, kw_only=True)
    """How many readable images are not used for this reason."""

    def as_json(self) -> dict[str, Any]:
        return {"level": self.level, "message": self.message, "files": list(self.files)}


def sort_findings(findings: Iterable[Finding], notes: Iterable[str] = ()) -> list[Finding]:
    """Return errors, warnings, notes and routine findings, in that order, and those of more files first.

    `notes` are those of a plan.
    """
    return sorted(
        [*findings, *(Finding("note", note) for note in notes)],
        key=lambda finding: (_LEVELS.index(finding.level), finding.topic is not None, -len(finding.files)),
    )


class LeftOut(NamedTuple):
    """A labelled image that cannot be used. If the image is not known, `file` is its label file."""

    file: str
    reason: str


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 image" or "1,200 images"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    texts = [str(list(item) if isinstance(item, tuple) else item) for item in items]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")


def format_option(key: str, value: str) -> str:
    """Return `--set KEY=VALUE` as it can be pasted. Windows' cmd knows only double quotes."""
    text = f"{key}={value}"
    if re.fullmatch(r"[\w.,:=/+-]+", text):
        return f"--set {text}"
    # A POSIX shell gives these characters a meaning even between double quotes.
    return f"--set {shlex.quote(text)}" if re.search(r'["$`!\\]', text) else f'--set "{text}"'


def relative_error(error: InputError, root: Path) -> InputError:
    """Return the error with its paths relative to the data folder. `root` is that folder, or a file in it."""
    folder = root.parent if root.is_file() else root
    path = None if error.path is None else Path(error.path)
    if path is not None and path.is_relative_to(folder):
        path = path.relative_to(folder)
    cause = error.cause.replace(f"{folder}{os.sep}", "")
    return InputError(cause, error.remedy, None if path is None else path.as_posix())


def none_readable(errors: Sequence[InputError], noun: str) -> InputError:
    """Make one error out of those of all files, when no file can be used. It names the first file."""
    first = errors[0]
    if len(errors) == 1:
        return first
    return InputError(f"{first.cause}; none of the {len(errors):,} {noun} can be used", first.remedy, first.path)


def explain(name: str, error: InputError) -> LeftOut:
    """Say why the image called `name` is left out. The reason names the file at fault, if that is another one."""
    return LeftOut(name, error.cause if error.path in (None, name) else f"{error.path}: {error.cause}")


def left_out(errors: Sequence[InputError]) -> list[Finding]:
    """Make a finding for each of the first unusable files, and one more for all the rest.

    Many files that are unusable for the same cause share one finding.
    """
    by_cause: dict[tuple[str, str], list[InputError]] = defaultdict(list)
    for error in {str(error): error for error in errors}.values():  # The planes of a stack share their error.
        by_cause[_PARTICULARS.sub("", error.cause), _PARTICULARS.sub("", error.remedy)].append(error)
    groups: list[list[InputError]] = []
    for group in by_cause.values():
        groups += [group] if len(group) > _MAX_ALIKE else [[error] for error in group]
    findings = []
    for group in groups[:ERRORS_IN_FULL]:
        number = f"{len(group):,} files for the same cause, such as " if len(group) > 1 else ""
        findings.append(Finding("error", f"Left out: {number}{group[0]}", tuple(str(error.path) for error in group)))
    if rest := [error for group in groups[ERRORS_IN_FULL:] for error in group]:
        message = f"Left out: {count(len(rest), 'more unusable file')}."
        findings.append(Finding("error", message, tuple(str(error.path) for error in rest)))
    return findings
