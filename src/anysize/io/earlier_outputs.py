"""Finding which files were written by `predict`, and whether they have been edited since."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anysize.errors import InputError
from anysize.io.open import is_image
from anysize.io.output_record import (
    Entry,
    OutputFile,
    PredictedPlane,
    digest_of,
    has_record,
    list_mask_planes,
    open_record,
    plane_digest,
)
from anysize.io.signature import predicted_from
from anysize.io.source import ImageRef

_SIGNED_SUFFIXES = (".json", ".geojson", ".gpkg", ".mp4", ".xml", ".zip")


@dataclass(frozen=True)
class EditedOutput:
    """An output whose content has changed since it was written."""

    folder: Path
    """The output folder, whose record has the entry."""
    entry: Entry
    file: OutputFile

    @property
    def path(self) -> Path:
        return self.folder / self.file.path

    def find_edited_planes(self) -> list[tuple[ImageRef, PredictedPlane]]:
        """Return each plane of a mask whose pixels changed, with the plane of the input that it belongs to.

        The other planes of a stack are still mere predictions. If the planes were too large to compare, all count.
        """
        planes = [plane for plane in self.entry.planes if (plane.series or 0) == self.file.series]
        if len(planes) == 1:
            return [(ImageRef(self.path), planes[0])]
        refs = list_mask_planes(self.path)
        if len(refs) != len(planes):
            cause = f"the corrected stack has {len(refs)} planes, but {len(planes)} were predicted"
            raise InputError(cause, "Save it with all its planes, in their order.", self.path)
        pairs = list(zip(refs, planes, strict=True))
        if self.file.pixel_digest is None:
            return pairs
        digests = zip(pairs, self.file.pixel_digest.split(), strict=True)
        return [(ref, plane) for (ref, plane), digest in digests if plane_digest(ref) != digest]


def find_earlier_outputs(files: Sequence[Path]) -> dict[Path, EditedOutput | None]:
    """Return the prediction outputs among `files`. An unedited one maps to None.

    Unedited outputs are recognised anywhere, by their signature. Edited ones are known only from the record of the
    folder that they were written to; elsewhere they are ordinary files.
    """
    candidates = {path.absolute(): path for path in files}
    signable = (path for path in files if is_image(path) or path.suffix in _SIGNED_SUFFIXES)
    found: dict[Path, EditedOutput | None] = {path: None for path in signable if predicted_from(path)}
    parents = {path.parent for path in candidates}
    ancestors = parents.union(*(parent.parents for parent in parents))
    # An outer folder comes first, so that the record nearest to a file takes precedence.
    for folder in filter(has_record, sorted(ancestors)):
        with open_record(folder) as record:
            entries = record.entries()
        for entry in entries:
            for file in entry.files:
                path = candidates.get(folder / file.path)
                is_known_unedited = path in found and found[path] is None
                if path is not None and not is_known_unedited and file.role != "sidecar":
                    found[path] = None if file.has_same_content(folder) else EditedOutput(folder, entry, file)
    return found


def is_edited_table(path: Path) -> bool:
    """Return whether this table was written by `predict` and has changed since."""
    with open_record(path.parent) as record:
        digests = record.get("tables", {}).get(path.name)
    return digests is not None and digest_of(path) not in digests
