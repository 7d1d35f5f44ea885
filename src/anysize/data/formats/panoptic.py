"""COCO's panoptic files: a JSON of segments, beside a folder of its name with a PNG of segment ids for each image."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from anysize.data.annotated.documents import Document, Mark, Tally, text_of
from anysize.data.annotated.finder import parts_of
from anysize.data.annotated.shapes import Segment
from anysize.data.formats import coco

NAME = "Panoptic"

_KEY = "segments_info"


def recognise(content: Any) -> bool:
    entries = content.get("annotations") if isinstance(content, dict) else None
    return isinstance(entries, list) and any(isinstance(entry, dict) and _KEY in entry for entry in entries[:1])


def id_folders(files: Sequence[Path]) -> list[Path]:
    """The folders whose pictures are segment ids, and so neither images nor masks of classes."""
    folders = []
    for path in (path for path in files if path.suffix.lower() == ".json" and path.with_suffix("").is_dir()):
        with (
            suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            folders += [path.with_suffix("")] * (data.find(_KEY.encode()) >= 0)
    return folders


def read(path: Path, content: dict[str, Any], tally: Tally) -> Document:
    categories = {text_of(entry["id"]): entry for entry in content["categories"]}
    named = {key: coco.category_of(entry) for key, entry in categories.items()}
    sheets = coco.sheets_by_id(path, content, tally)
    labelled = []
    for entry in content["annotations"]:
        with tally.entry(path):
            sheet, ids = sheets[text_of(entry["image_id"])], path.with_suffix("") / parts_of(entry["file_name"])[-1]
            changed = ids.stat().st_mtime_ns if ids.is_file() else 0
            for segment in entry[_KEY]:
                key = text_of(segment["category_id"])
                shape, is_stuff = Segment(ids, int(segment["id"]), changed), not categories[key].get("isthing", 1)
                sheet.marks.append(Mark(named[key], shape, bool(segment.get("iscrowd")), is_stuff=is_stuff))
            labelled.append(sheet)
    return Document(path, NAME, labelled)
