"""Which of a folder's files are its data."""

from collections.abc import Iterable
from pathlib import Path


def without_runs(files: Iterable[Path], root: Path) -> list[Path]:
    """The files, sorted. A run folder inside the data holds reports and settings, and no labels."""
    paths = sorted(files, key=lambda path: path.parts)
    runs = [path.parent for path in paths if path.name == "weights.safetensors" and path.parent != root]
    return [path for path in paths if not any(map(path.is_relative_to, runs))]
