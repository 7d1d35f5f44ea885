"""Which of a folder's files are its data. Run folders and unedited predictions are not."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from anysize.findings import Finding, count
from anysize.io.earlier_outputs import EditedOutput, find_earlier_outputs, is_edited_table
from anysize.io.open import is_image, list_files
from anysize.io.output_record import OVERLAY_ENDING, SCORES_ENDING, input_digest

USE_PREDICTIONS = "--set data.predictions=true"
_TABLES = ("objects.csv", "keypoints.csv")


class Correction(NamedTuple):
    """A predicted mask or id raster that a person has edited, and the image that it was predicted from."""

    output: EditedOutput
    image: Path


class DataFiles:
    """Lists the folders of one dataset, each once, and remembers which outputs of `predict` lay in them."""

    def __init__(self, *, use_predictions: bool = False) -> None:
        self.use_predictions = use_predictions
        self.unedited: dict[Path, None] = {}
        """The unedited predictions that were left out, as an ordered set."""
        self.edited: dict[Path, EditedOutput] = {}
        self._used: set[Path] = set()
        self._listings: dict[Path, tuple[list[Path], dict[Path, EditedOutput | None]]] = {}

    def below(self, folder: Path, *, chosen: Sequence[Path] = ()) -> list[Path]:
        """The data files below a folder, sorted. If all of `chosen` are unedited predictions, they were asked for."""
        files, outputs = self._listing(folder)
        unedited = {path for path, edited in outputs.items() if edited is None}
        if self.use_predictions:
            unedited.clear()
        elif unedited.issuperset(chosen):
            unedited.difference_update(chosen)
        self._used |= {path for path, edited in outputs.items() if edited is None and path not in unedited}
        self.unedited |= {path: None for path in files if path in unedited}
        self.edited |= {path: edited for path, edited in outputs.items() if edited is not None}
        # Overlays and scores are neither images nor labels, edited or not.
        views = {path for path in outputs if path.name.endswith((OVERLAY_ENDING, SCORES_ENDING))}
        return [path for path in files if path not in unedited and path not in views]

    def everything_below(self, folder: Path) -> list[Path]:
        """The files below a folder, predictions included."""
        return self._listing(folder)[0]

    def _listing(self, folder: Path) -> tuple[list[Path], dict[Path, EditedOutput | None]]:
        if folder not in self._listings:
            files = sorted(list_files(folder), key=lambda path: path.parts)
            runs = [path.parent for path in files if path.name == "weights.safetensors" and path.parent != folder]
            files = [path for path in files if not any(map(path.is_relative_to, runs))]
            self._listings[folder] = files, find_earlier_outputs(files)
        return self._listings[folder]

    def corrections(self, folder: Path) -> list[Correction]:
        """The edited masks and id rasters below a folder whose images lie below it too."""
        files = self.below(folder)
        edited = [self.edited[path] for path in files if path in self.edited]
        edited = [output for output in edited if output.file.role in ("mask", "ids")]
        if not edited:
            return []
        by_name: dict[str, list[Path]] = {}
        for path in files:
            if is_image(path) and path not in self.edited:
                by_name.setdefault(path.name, []).append(path)
        found = ((output, _find_image(output, by_name.get(Path(output.entry.name).name, []))) for output in edited)
        return [Correction(output, image) for output, image in found if image is not None]

    def findings(self, root: Path) -> list[Finding]:
        findings = []
        if self.unedited:
            message = (
                f"Predictions that anysize wrote and nobody has edited are neither labels nor images: "
                f"{count(len(self.unedited), 'file')}. {USE_PREDICTIONS} uses them as labels."
            )
            findings.append(Finding("note", message, tuple(relative_name(path, root) for path in self.unedited)))
        if self._used:
            message = (
                "Unedited predictions are read as labels, as you asked. A score on them shows how well two models "
                "agree, and not how right either is."
            )
            findings.append(
                Finding("warning", message, tuple(sorted(relative_name(path, root) for path in self._used)))
            )
        tables = {path for files, _ in self._listings.values() for path in files if path.name in _TABLES}
        if edited := sorted(relative_name(path, root) for path in tables if is_edited_table(path)):
            message = "Edits to these tables are not read as labels. Make corrections in predictions.json."
            findings.append(Finding("warning", message, tuple(edited)))
        return findings


def relative_name(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _find_image(output: EditedOutput, namesakes: Sequence[Path]) -> Path | None:
    """The image where the record says that it lay, or else one with its name and its content."""
    place = (output.folder.resolve() / output.entry.location).resolve()
    for image in namesakes:
        if image.resolve() == place:
            return image
    return next((image for image in namesakes if input_digest(image) == output.entry.digest), None)
