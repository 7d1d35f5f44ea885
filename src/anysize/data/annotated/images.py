"""Opening each labelled image once to fit its labels to it, and keeping it for training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anysize.data.annotated.documents import Mark, Tally
from anysize.data.annotated.fitting import fitted, label_size, turned_marks
from anysize.data.annotated.gather import Item
from anysize.data.annotated.objects import Solid, extents_of, shapes_of, solids_of
from anysize.data.dataset import Record
from anysize.data.masks.reader import same_shape
from anysize.data.statistics import Look, read_through, sample_size
from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.open import open_stored
from anysize.io.scan_cache import Facts, content_of, visit_once
from anysize.io.views import held
from anysize.progress import track


@dataclass(eq=False)
class Seen:
    """An image that can be read, with its labels in its upright continuous coordinates."""

    record: Record
    look: Look
    marks: list[Mark]
    solids: list[Solid]


@dataclass(frozen=True)
class _Picture:
    record: Record
    look: Look
    orientation: int
    view: str | None
    """As in `masks.reader.Opened`."""


def see(items: Sequence[Item], root: Path, task: str, exif: str, tally: Tally) -> dict[Item, Seen | InputError]:
    pictures = _pictures(items, root)
    votes = Counter(own.view for own in pictures.values() if isinstance(own, _Picture))
    assumed = exif if exif != "auto" else "stored" if votes["stored"] > votes["upright"] else "upright"
    results: dict[Item, Seen | InputError] = {}
    # Not in threads: this is many small steps, and they all add to one tally.
    for item in track(items, "Fitting labels"):
        try:
            picture = pictures[item]
            results[item] = picture if isinstance(picture, InputError) else _fit(item, picture, assumed, tally)
        except InputError as error:
            results[item] = error
    return results if task == "keypoints" else _with_solids(results, task, tally)


def _pictures(items: Sequence[Item], root: Path) -> dict[Item, _Picture | InputError]:
    def work(item: Item) -> Facts:
        stored = open_stored(item.image)
        image = held(stored.shown())
        read_through(image)
        return {"file": (image.size, stored.raster.size, stored.orientation)} | Look.at(image, len(items)).facts()

    def picture(item: Item, facts: Facts) -> _Picture:
        (height, width), stored_size, orientation = facts["file"]
        size, view = (height, width), None
        if 1 < orientation <= 8:
            stated = label_size(item.sheet)
            upright, as_stored = (stated and same_shape(stated, own) for own in (size, tuple(stored_size)))
            view = "either" if upright == as_stored else "upright" if upright else "stored"
        record = Record(_name(item, root), item.image, item.document.path, size, Window.of(size))
        return _Picture(record, Look.of(facts), orientation, view)

    results = visit_once(items, lambda item: [item.image], work, str(sample_size(len(items))), "Reading images")
    return {item: facts if isinstance(facts, InputError) else picture(item, facts) for item, facts in results}


def _fit(item: Item, picture: _Picture, assumed: str, tally: Tally) -> Seen:
    name, size = picture.record.name, picture.record.size
    view = assumed if picture.view == "either" else picture.view
    if picture.view == "either":
        cause = f"Images rotated by EXIF whose labels fit either view: <n>. The {view} one is taken"
        tally.add("warning", f"{cause}; --set data.exif=upright or stored chooses.", name)
    elif view:
        tally.add("note", f"Images rotated by EXIF whose labels were drawn on the {view} view: <n>.", name)
    if view != "stored":
        return Seen(picture.record, picture.look, fitted(item, size, name, tally), [])
    drawn = size[::-1] if picture.orientation > 4 else size
    marks = turned_marks(fitted(item, drawn, name, tally), drawn, picture.orientation)
    return Seen(picture.record, picture.look, marks, [])


def _with_solids(results: dict[Item, Seen | InputError], task: str, tally: Tally) -> dict[Item, Seen | InputError]:
    images = {item: seen for item, seen in results.items() if isinstance(seen, Seen)}
    for seen in images.values():
        seen.marks = [mark for mark in seen.marks if task == "semantic" or not mark.is_stuff]

    def content(item: Item) -> list[bytes]:
        return [content_of((shapes_of(images[item].marks), images[item].record.size))]

    def work(item: Item) -> Facts:
        return {"extents": extents_of(shapes_of(images[item].marks), images[item].record.size)}

    for item, facts in visit_once(list(images), content, work, "", "Measuring labels"):
        if isinstance(facts, InputError):
            results[item] = facts
        else:
            seen, record = images[item], images[item].record
            seen.marks, seen.solids = [], solids_of(seen.marks, record.size, record.name, tally, facts["extents"])
    return results


def _name(item: Item, root: Path) -> str:
    if item.sheet.embedded:
        return item.sheet.name
    base = next((folder for folder in (root, root.parent) if item.image.is_relative_to(folder)), None)
    return (item.image.relative_to(base) if base else item.image).as_posix()
