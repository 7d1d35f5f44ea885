"""From all the annotation files of a folder to one set of labels for each image, for one task."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anysize.data.annotated.corrections import match_categories
from anysize.data.annotated.documents import IGNORED, Document, Mark, Sheet, Tally
from anysize.data.annotated.finder import closeness
from anysize.data.masks.naming import words
from anysize.errors import InputError


@dataclass(eq=False)
class Item:
    """An image that exists, in one split."""

    image: Path
    split: str
    document: Document
    sheet: Sheet


def serves(mark: Mark, task: str) -> bool:
    if task == "keypoints":
        return mark.points is not None and bool((mark.points[:, 2] > 0).any())
    return mark.shape is not None and mark.category is not IGNORED and not (mark.is_stuff and task == "instance")


def _marks(document: Document) -> list[Mark]:
    return [mark for sheet in document.sheets for mark in sheet.marks]


def choose_task(documents: Sequence[Document], asked: str | None, tally: Tally) -> str:
    marks = [mark for document in documents for mark in _marks(document)]
    of_masks = "semantic" if asked == "semantic" else "instance"
    pointed, masked = (sum(serves(mark, task) for mark in marks) for task in ("keypoints", of_masks))
    # Whoever adds points to outlines wants the points, so only outlines without any speak for instances.
    plain = sum(serves(mark, "instance") and mark.points is None for mark in marks)
    task = asked or ("keypoints" if pointed > plain or (pointed and not masked) else "instance")
    if not (pointed if task == "keypoints" else masked):
        path = next((document.path for document in documents if _marks(document)), documents[0].path)
        if pointed or masked:
            held, other = ("keypoints and no masks", "keypoints") if pointed else ("masks and no keypoints", "instance")
            raise InputError(f"the labels hold {held}", f"Give --task {other}.", path)
        if any(mark.box is not None and mark.points is None for mark in marks):
            cause = f"this is a boxes-only export: its {len(marks):,} objects have boxes, but no masks or keypoints"
            raise InputError(cause, "Export the labels as a segmentation, with polygons or masks.", path)
        raise InputError("the labels hold no usable mask or keypoint", "Check that the export is complete.", path)
    if asked is None and pointed and masked:
        other = "instance" if task == "keypoints" else "keypoints"
        counts = f"The labels hold {masked:,} masks and {pointed:,} objects with keypoints"
        tally.add(
            "note",
            f"{counts}. They are read for the task {task}; --task {other} or --task semantic settles it otherwise.",
        )
    elif asked is None and masked:
        tally.add(
            "note", "The labels outline objects, so the task is instance; --task semantic learns them as class masks."
        )
    return task


def gather(documents: Sequence[Document], task: str, tally: Tally) -> list[Item]:
    """Each image once a split. Raises InputError if no image is found."""
    claims: dict[Path, list[Item]] = defaultdict(list)
    documents = _for_task(documents, task, tally)
    missing = []
    for document in documents:
        for sheet in document.sheets:
            if sheet.image is None:
                missing.append((document.path, sheet.name))
            else:
                claims[sheet.image].append(Item(sheet.image, sheet.split or "train", document, sheet))
    if not claims:
        path, name = missing[0]
        cause = f"none of the images that it names is found, such as '{name}'"
        raise InputError(cause, "Put them in its folder, or name theirs with --set data.images=FOLDER.", path)
    claims = {image: _preferred(items, tally) for image, items in claims.items()}
    for item in (item for own in claims.values() for item in own if item.sheet.pending):
        tally.add("note", "Images on which no point is labelled are left out: <n>.", item.image)
    for _, name in missing:
        tally.add("warning", "Labelled images that are not found are left out: <n>.", name)
    items = []
    for image in sorted(claims):
        named = [item for item in claims[image] if item.sheet.split] or claims[image]
        for split in dict.fromkeys(item.split for item in named):
            items.append(_merged([item for item in named if item.split == split], task, tally))
    return items


def _for_task(documents: Sequence[Document], task: str, tally: Tally) -> list[Document]:
    """The files that hold labels for the task, or rightly hold none, in the format that labels the most images."""
    useful = {document for document in documents if any(serves(mark, task) for mark in _marks(document))}
    # Predictions come in the format that a model wrote, and add to the labels in any other.
    predicted = [
        document for document in documents if document.predicted and (document in useful or not _marks(document))
    ]
    is_predicted = set(predicted)
    useful -= is_predicted
    if not useful:
        return [document for document in documents if document in is_predicted or not _marks(document)]
    match_categories(predicted, list(useful))
    # COCO itself keeps stuff, people and things in files over the same images.
    if task != "keypoints" and any(words(document.path.stem)[:1] == ["instances"] for document in useful):
        useful = {own for own in useful if not {"stuff", "keypoints"} & set(words(own.path.stem))} or useful
    counts = Counter(own.format for own in documents if own in useful for sheet in own.sheets if sheet.image)
    format_name = max(counts, key=counts.__getitem__) if counts else next(iter(useful)).format
    kept = []
    for document in documents:
        if document in is_predicted:
            continue
        empty = len(document.sheets) == 1 and all(mark.category is IGNORED for mark in _marks(document))
        if document.format == format_name and (empty or document in useful):
            kept.append(document)
        elif document in useful:
            message = f"The {format_name} labels are read, and not those in {document.format} format"
            tally.add("note", f"{message}; --set data.format={document.format.lower()} reads those.", document.path)
        else:
            tally.add("note", f"Annotation files that are not used for the task {task}: <n>.", document.path)
    return kept + predicted


def _preferred(claims: list[Item], tally: Tally) -> list[Item]:
    """Of the labels of one image, corrected predictions win. Other labels with scores count only if they are alone."""
    labelled = [item for item in claims if not item.document.predicted]
    chosen = [item for item in claims if item.sheet.origin == "corrected"]
    if chosen:
        tally.add("note", "Predictions that a person has corrected are labels: <n> images.", chosen[0].document.path)
        for item in labelled:
            message = "Corrected predictions take the place of these files' labels for <n> images."
            tally.add("warning", message, item.document.path, bool(item.sheet.marks))
    else:
        chosen = [item for item in claims if item.document.predicted]
        if not chosen or any(item.sheet.marks for item in labelled):
            return labelled
        message = (
            "The only labels of <n> images have scores, as predictions do. They are taken to be corrected; "
            "if they are not, move these files out of the data."
        )
        tally.add("warning", message, chosen[0].document.path, chosen[0].sheet.origin == "labelled")
    if labelled:
        for item in chosen:
            item.split, item.sheet.split = labelled[0].split, labelled[0].sheet.split
    return chosen


def _merged(claims: list[Item], task: str, tally: Tally) -> Item:
    """Files that label other classes add up. Of those that label the same ones, the nearest and fullest wins."""
    if len(claims) == 1:
        return claims[0]

    def fit(item: Item) -> tuple[int, int]:
        return closeness(item.sheet.name, item.document.path, item.image.parent)

    best, *others = sorted(
        claims, key=lambda item: (fit(item), sum(serves(mark, task) for mark in item.sheet.marks)), reverse=True
    )
    for other in others:
        taken = {mark.category.name for mark in best.sheet.marks}
        added = [mark for mark in other.sheet.marks if other.document.partial or mark.category.name not in taken]
        if not other.document.partial and (fit(other) != fit(best) or other.sheet.relative != best.sheet.relative):
            added = []
        best.sheet.marks = [*best.sheet.marks, *added]
        if len(added) < len(other.sheet.marks):
            message = (
                "Images that are labelled twice: <n>. The nearest and fullest labels are used, and not these files'; "
            )
            tally.add("warning", message + "give one annotation file as DATA to choose.", other.document.path)
    return best
