"""The rule for images that have no label at all: they are background, they are skipped, or the user is asked."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from anysize.data.dataset import describe_plane
from anysize.data.selection import LabelledImage, order_images
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.annotations import AnnotationFile, FindingLog, ImageAnnotations, Level, UnlabelledAs
from anysize.formats.index import FileIndex, relative_name
from anysize.formats.split_files import SplitExample
from anysize.formats.splits import assign_splits
from anysize.formats.unnamed_images import find_unnamed_images, folders_of, says_background, says_unlabelled

_AS_BACKGROUND, _SKIP = "--set data.unlabelled=background", "--set data.unlabelled=skip"
_FEW_IMAGES = 4
"""So few images without labels do not make one small split doubtful, if the data as a whole is labelled."""
_FORMATS_THAT_REPORT_MISSING = ("masks", "YOLO")

_Splits = dict[str, list[LabelledImage]]


def apply_unlabelled_rule(
    splits: Mapping[str, list[LabelledImage]],
    files: Sequence[AnnotationFile],
    index: FileIndex,
    needed: Collection[str],
) -> _Splits:
    """Return the splits with the unlabelled images that are background, and without those that are skipped.

    Such an image has `missing_as` set, or is named by none of `files`. Raises if most images of the `needed` splits
    are such, and nothing tells what they mean.
    """
    labelled = {name: [image for image in images if not image.labels.missing_as] for name, images in splits.items()}
    if not (labelled := {name: images for name, images in labelled.items() if images}):
        raise InputError("none of its images has a label", "Label some.", index.given)
    missing = {name: [image for image in images if image.labels.missing_as] for name, images in splits.items()}
    rule = _Rule(index, [image for images in labelled.values() for image in images])
    for image in rule.find_unnamed(files):
        missing.setdefault(image.split, []).append(image)

    decisions: dict[LabelledImage, UnlabelledAs | None] = {}
    for name, images in missing.items():
        decisions |= {image: rule.decide(image, is_split_labelled=name in labelled) for image in images}
    undecided = {name: [image for image in missing.get(name, ()) if not decisions[image]] for name in labelled}
    # Data without a training split trains on its first one.
    asked = [name for name in labelled if name in needed] or list(labelled)[:1]
    rule.require_most_labelled(undecided, labelled, asked)
    for name, images in undecided.items():
        is_doubtful = name not in asked and len(images) > len(labelled[name])
        decisions |= {image: rule.follow_convention(image, is_doubtful) for image in images}
    rule.report()

    kept = {}
    for name, images in labelled.items():
        background = [image for image in missing.get(name, ()) if decisions[image] == "background"]
        kept[name] = order_images(images + background) if background else images
    return kept


def _may_have_objects(image: LabelledImage) -> bool:
    return bool(image.labels.annotations or image.labels.class_mask)


def _get_prefix(path: Path) -> str:
    """Return the first word of a file's name, which is where a class's folder ends up when folders are merged."""
    return re.split(r"[\W\d_]", path.stem)[0].casefold()


class _Rule:
    """Decides image by image, and collects the reasons for the findings."""

    def __init__(self, index: FileIndex, labelled: Sequence[LabelledImage]) -> None:
        self._index, self._settings, self._labelled = index, index.settings, labelled
        self._format = next((image.file for image in labelled if not image.file.is_predicted), labelled[0].file).format
        self._noun = "mask" if self._format == "masks" else "label"
        with_objects = {image.path.parent for image in labelled if _may_have_objects(image)}
        self._folders_with_objects = {parent for folder in with_objects for parent in (folder, *folder.parents)}
        self._object_prefixes = {_get_prefix(image.path) for image in labelled if _may_have_objects(image)}
        self._has_keypoints = any(
            entry.points is not None for image in labelled[:20] for entry in image.labels.annotations
        )
        self._not_in_list: set[LabelledImage] = set()
        """The images that a file which lists its images does not list. That says that they are no part of its data."""
        self._findings: dict[tuple[Level, UnlabelledAs, str], list[str]] = defaultdict(list)

    def find_unnamed(self, files: Sequence[AnnotationFile]) -> list[LabelledImage]:
        """Return the images that no annotation file names, and that lie where labelled or good images do."""
        index = self._index
        if self._format in _FORMATS_THAT_REPORT_MISSING or self._settings.label_rules == 1:
            return []
        if not index.is_whole_folder or self._settings.splits:
            return []  # Files that were not read may label the other images.
        used = {image.file for image in self._labelled}
        has_list = any(len(file.images) > 1 and not file.is_partial for file in used)
        if has_list and index.log.failures:
            return []
        named = [image for file in files for image in file.images]
        found = []
        unnamed = find_unnamed_images([image.labels for image in self._labelled], named, index)
        for path, split in self._apply_split_files(unnamed):
            labels = ImageAnnotations(relative_name(path, index.root), path=path, split=split, missing_as="skip")
            index.finder.add_bands(labels)
            found.append(LabelledImage(path, AnnotationFile(path, self._format, [labels]), labels))
        if has_list:
            self._not_in_list = set(found)
        return found

    def _apply_split_files(self, unnamed: dict[Path, str | None]) -> list[tuple[Path, str | None]]:
        """Give each image the split that a list or its name states. One that belongs to none is left out."""
        if not unnamed:
            return []
        index = self._index
        examples = [SplitExample(path, None, index.split_of_image(path)) for path in unnamed]
        examples += [
            SplitExample(image.path, image.file.path, index.split_of_image(image.path)) for image in self._labelled
        ]
        stated = zip(unnamed.items(), assign_splits(index, examples, FindingLog()), strict=False)
        return [(path, split or shared) for (path, shared), splits in stated for split in splits]

    def decide(self, image: LabelledImage, *, is_split_labelled: bool) -> UnlabelledAs | None:
        """Return what the settings or the names say that an image is, if they do."""
        folders = folders_of(image.path, self._index.root)
        if not is_split_labelled:
            return self._record(image, "skip", "note", f"Nothing in the {image.split} split is labelled.")
        if self._settings.label_rules == 1 and not self._settings.unlabelled:
            return self.follow_convention(image, False)
        if any(says_unlabelled(folder.name) for folder in self._without_objects(folders)):
            return self._record(image, "skip", "note", "The name of their folder says that they are unlabelled.")
        if self._settings.unlabelled:
            return self._record(image, self._settings.unlabelled, "note", "data.unlabelled says so.")
        if image in self._not_in_list and self._has_keypoints:
            return self._record(image, "skip", "note", "The file of keypoints does not list them.")
        if any(says_background(folder.name) for folder in self._without_objects(folders)):
            reason = f"The name of their folder says that they contain nothing; {_SKIP} leaves them out."
            return self._record(image, "background", "note", reason)
        if (prefix := _get_prefix(image.path)) not in self._object_prefixes and says_background(prefix):
            reason = (
                f"Their names begin with '{prefix}', which says that they contain nothing; {_SKIP} leaves them out."
            )
            return self._record(image, "background", "note", reason)
        if self._settings.is_sparse:
            return self._record(image, "skip", "note", "data.coverage says that only some things are labelled.")
        # A user who corrects predictions has not labelled the other images yet.
        is_being_labelled = self._index.folders.unedited or self._index.folders.edited
        if image in self._not_in_list or (is_being_labelled and image.labels.missing_as == "skip"):
            return self.follow_convention(image, False)
        return None

    def _without_objects(self, folders: Sequence[Path]) -> list[Path]:
        return [folder for folder in folders if folder not in self._folders_with_objects]

    def follow_convention(self, image: LabelledImage, is_doubtful: bool) -> UnlabelledAs:
        if image.labels.missing_as == "skip" or (is_doubtful and self._settings.label_rules > 1):
            return self._record(image, "skip", "warning", f"If they contain nothing, add {_AS_BACKGROUND}.")
        reason = f"That is what this means in {self._format}; if they are not labelled yet, add {_SKIP}."
        return self._record(image, "background", "note", reason)

    def require_most_labelled(self, undecided: _Splits, labelled: _Splits, asked: Sequence[str]) -> None:
        for names in [asked, *([name] for name in asked if len(undecided[name]) > _FEW_IMAGES)]:
            images = [image for name in names for image in undecided[name]]
            total = len(images) + sum(len(labelled[name]) for name in names)
            if 2 * len(images) > total:
                where = f" of the {names[0]} split" if len(names) == 1 < len(labelled) else ""
                cause = (
                    f"{len(images):,} of the {count(total, 'image')}{where} have no {self._noun}, such as "
                    f"{self._name(images[0])}, and nothing says whether they contain "
                    "nothing or are not labelled yet"
                )
                remedy = f"If they contain nothing, add {_AS_BACKGROUND}. To leave them out, add {_SKIP}."
                raise InputError(cause, remedy, self._index.given)

    def _name(self, image: LabelledImage) -> str:
        return relative_name(image.path, self._index.root) + describe_plane(image.ref)

    def _record(self, image: LabelledImage, decision: UnlabelledAs, level: Level, reason: str) -> UnlabelledAs:
        self._findings[level, decision, reason].append(self._name(image))
        return decision

    def report(self) -> None:
        for (level, decision, reason), names in self._findings.items():
            start = "Left out" if decision == "skip" else "Used as background"
            message = f"{start}: {count(len(names), 'image')} with no {self._noun}. {reason}"
            files = tuple(dict.fromkeys(names))
            left_out = len(files) if decision == "skip" else 0
            self._index.log.findings.append(Finding(level, message, files, images_left_out=left_out))
