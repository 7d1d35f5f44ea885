"""Building a `Dataset` from the label files that the formats have read, for training or for evaluation."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from anysize.data.annotation_readers import AnnotationReader, ObjectReader, PaintedMaskReader
from anysize.data.applicable_settings import report_unused_settings
from anysize.data.categories import mark_regions
from anysize.data.dataset import Dataset, Survey, hide_outside_paths
from anysize.data.folds import SurveyedGroups
from anysize.data.groups.leaks import find_leaks
from anysize.data.history import ImageHistory
from anysize.data.inputs import check_convertible, choose_input, describe_conversions, fit_normalisation, pick_examples
from anysize.data.keypoint_reader import KeypointReader
from anysize.data.labelled_region import focus_on_marks
from anysize.data.mask_reader import MaskReader
from anysize.data.mismatch import find_mismatched_labels
from anysize.data.partial import infer_background, list_object_locations
from anysize.data.planes import describe_stacks, locate_planes
from anysize.data.selection import LabelledImage, choose_task, is_useful, list_masked_images, select_labels
from anysize.data.spellings import unify_spellings
from anysize.data.splits import choose_validation, split_to_score, with_training_split
from anysize.data.survey import LabelReader, SurveyedImage, identify_blank_planes, total_counts
from anysize.data.unlabelled import apply_unlabelled_rule
from anysize.data.unusable import UnusableFiles
from anysize.errors import InputError
from anysize.findings import Finding, count, format_option, left_out, relative_error, some
from anysize.formats.annotations import AnnotationFile
from anysize.formats.index import FileIndex
from anysize.formats.masks.names import canonical_split
from anysize.structures import InputSpec, Schema
from anysize.structures.traits import INSTANCE, KEYPOINTS, SEMANTIC, TaskTraits

_READERS: dict[TaskTraits, type[LabelReader]] = {
    SEMANTIC: PaintedMaskReader,
    INSTANCE: ObjectReader,
    KEYPOINTS: KeypointReader,
}
"""The annotation reader of each task."""

_SURROUNDINGS_SHARE = 0.25
"""Where only some objects are outlined, this share of the crops need not show one, so that all background is seen."""

_Splits = dict[str, list[SurveyedImage]]


class DatasetBuilder:
    """Builds one dataset. If `model` is given, labels are mapped to that trained model's classes."""

    def __init__(self, index: FileIndex, files: Sequence[AnnotationFile], model: Schema | None) -> None:
        self._index, self._files, self._findings = index, files, list[Finding]()
        if any(image.class_mask for image in files[0].images):
            self._task = SEMANTIC
            self._on_disk = list_masked_images([file for file in files if file.images[0].class_mask])
            missing = [file for file in files if not file.images[0].class_mask]
            self._reader: LabelReader = MaskReader(index, model)
        else:
            missing = locate_planes(files, index)
            unify_spellings(files, index, model)
            mark_regions(files, index, model)
            self._task = choose_task(files, files[0].task or index.task, index.log)
            self._on_disk = select_labels(files, self._task, index)
            self._reader = _READERS[self._task](index, model)
            stacks = {image.path for images in self._on_disk.values() for image in images}
            missing = [file for file in missing if file.path in stacks]
        used = [image.file for images in self._on_disk.values() for image in images]
        report_unused_settings(
            index, next((file for file in used if not file.is_predicted), used[0]).format, self._task
        )
        for file in missing:
            image = LabelledImage(file.path, file, file.images[0])
            self._on_disk.setdefault(image.split, []).append(image)

    def _choose_images(self, needed: Collection[str]) -> None:
        """Settle the images without labels. The user is asked only about those of the `needed` splits."""
        self._on_disk = apply_unlabelled_rule(self._on_disk, self._files, self._index, needed)
        self._images = [image for images in self._on_disk.values() for image in images]
        found = {name: [(image.ref, image.file.path) for image in images] for name, images in self._on_disk.items()}
        self._unusable = UnusableFiles(self._index, found)
        if not isinstance(self._reader, MaskReader):
            self._note_unusual_images(self._files)

    def _note_unusual_images(self, files: Sequence[AnnotationFile]) -> None:
        """Note the annotated images that are outside the data folder, or are missing."""
        index = self._index
        for image in self._images:
            has_stated_folder = index.settings.images or index.settings.splits
            if not (has_stated_folder or image.labels.is_embedded or image.path.is_relative_to(index.root)):
                index.log.add("note", "Images that are taken from outside the folder: <n>.", image.path)
        used, chosen_format = {image.file for image in self._images}, self._images[0].file.format
        for file in files:
            has_chosen_format = file.format == chosen_format and not file.is_predicted
            if file in used or (has_chosen_format and any(is_useful(entry, self._task) for entry in file.annotations)):
                for labels in file.images:
                    if labels.path is None and not labels.is_unlabelled:
                        self._unusable.add_missing_image(labels.split, labels.name, file.path)

    def build_for_training(self, history: ImageHistory | None, split_by_name: Mapping[str, str] | None) -> Dataset:
        """The classes and the normalisation come from the data, and `val` is held out if there is none."""
        self._choose_images(("train", "val"))
        self._unusable.require_training_splits()
        images, self._findings = with_training_split(self._on_disk)
        splits, spec = self._survey(images, None, self._unusable.require_training_splits)
        self._drop_withheld_test(splits)
        self._findings += find_leaks(splits, self._index.settings.group)
        pool, groups = splits["train"], SurveyedGroups(splits, self._reader)
        splits["train"], splits["val"], findings = choose_validation(
            pool, splits.get("val"), self._reader, history, split_by_name
        )
        self._findings += findings
        self._check_classes(splits)
        spec = fit_normalisation([image.statistics for image in splits["train"]], spec, self._reader.options)
        test, findings = self._unusable.choose_test_records([image.record for image in splits.get("test", ())])
        self._findings += findings
        used = {image.record.ref for image in splits["train"] + splits["val"]}
        buffer = [image.record for image in pool if image.record.ref not in used]
        dataset = self._make_dataset({"train": splits["train"], "val": splits["val"]}, spec)
        return self._add_background(replace(dataset, buffer=buffer, test=test, groups=groups))

    def build_for_evaluation(self, spec: InputSpec, split: str | None) -> Dataset:
        """The dataset has one split, and its images are converted to the channels and dtype of `spec`."""
        scored = canonical_split(split or ("val" if "val" in self._on_disk else "test"))
        self._choose_images([scored] if scored in self._on_disk else list(self._on_disk))
        self._unusable.require_split_to_score(split)
        name, images, needs_holdout = split_to_score(self._on_disk, split, self._index.given)
        name_on_disk = next(iter(self._on_disk)) if needs_holdout else name
        splits, _ = self._survey({name: images}, spec, partial(self._unusable.require_most_of, name_on_disk))
        groups = SurveyedGroups(splits, self._reader)
        if needs_holdout:
            _, splits[name], findings = choose_validation(splits[name], None, self._reader)
            self._findings += findings
        dataset = replace(self._make_dataset(splits, spec), left_out=self._unusable.left_out(name_on_disk))
        return self._add_background(replace(dataset, groups=groups))

    @property
    def _infers_background(self) -> bool:
        """Strokes in objects are grown to outlines, so they need a background as outlines do."""
        coverage = self._index.settings.coverage
        return self._task.wants_masks and (
            coverage == "partial" or (coverage == "scribbles" and self._task.object_masks)
        )

    def _is_complete(self, image: LabelledImage) -> bool:
        return image.labels.is_complete or image.file.path in self._index.folders.edited

    def _add_background(self, dataset: Dataset) -> Dataset:
        if not self._infers_background:
            return dataset
        complete = {image.ref for image in self._images if self._is_complete(image)}
        if isinstance(self._reader, AnnotationReader):
            return infer_background(dataset, complete, self._reader.find_drawn_background)
        return infer_background(dataset, complete, lambda _: None)

    def _focus_on_marks(self, images: Mapping[LabelledImage, SurveyedImage]) -> dict[LabelledImage, SurveyedImage]:
        """Leave out the images in which nothing is marked, and make the crops of the others follow their marks."""
        kept = {}
        background = self._reader.schema.background if self._infers_background else None
        for image, found in images.items():
            if self._is_complete(image):
                kept[image] = found
            elif len(marks := list_object_locations(found.record, background)):
                share = _SURROUNDINGS_SHARE if self._infers_background else 0
                kept[image] = replace(found, record=focus_on_marks(found.record, marks, share))
            elif isinstance(self._reader, AnnotationReader) and self._reader.find_drawn_background(found.record):
                kept[image] = found
            else:
                self._index.log.add_left_out("note", "Images in which nothing is marked are left out: <n>.", image.path)
        return kept

    def _survey(
        self, splits: Mapping[str, list[LabelledImage]], spec: InputSpec | None, require_enough: Callable[[], object]
    ) -> tuple[_Splits, InputSpec]:
        """Decode the images, leave out the unusable ones, and count the classes in the rest."""
        images = dict.fromkeys(image for part in splits.values() for image in part if not image.labels.is_unlabelled)
        results = self._reader.survey(list(images))
        if statistics := {
            found.record.name: found.statistics for found in results.values() if isinstance(found, SurveyedImage)
        }:
            spec = spec or choose_input(statistics, self._index.settings.channels, self._reader.options)
            results = {image: check_convertible(found, spec, self._reader.options) for image, found in results.items()}
        usable = {image: found for image, found in results.items() if isinstance(found, SurveyedImage)}
        errors = list(dict.fromkeys(found for found in results.values() if isinstance(found, InputError)))
        for name, part in self._on_disk.items():
            for image in part:
                if isinstance(error := results.get(image), InputError):
                    self._unusable.add_pair(name, image.ref, error)
        require_enough()
        if spec is None or usable.keys().isdisjoint(next(iter(splits.values()))):
            unlabelled = InputError("no image of the split is labelled", "Label some.", self._index.given)
            raise errors[0] if errors else unlabelled
        self._findings += left_out([relative_error(error, self._index.given) for error in errors])
        self._findings += describe_conversions(
            {found.record.name: found.statistics for found in usable.values()}, spec, self._reader.options
        )
        counted = dict(zip(usable, identify_blank_planes(self._reader.count_classes(usable)), strict=True))
        if self._index.settings.is_sparse and self._task.wants_masks:
            counted = self._focus_on_marks(counted)
            if counted.keys().isdisjoint(next(iter(splits.values()))):
                raise InputError("nothing is marked in any image of the split", "Label some.", self._index.given)
        kept = {name: [counted[image] for image in part if image in counted] for name, part in splits.items()}
        self._findings += find_mismatched_labels([image for part in kept.values() for image in part], self._reader)
        return {name: part for name, part in kept.items() if part}, spec

    def _drop_withheld_test(self, splits: _Splits) -> None:
        """Leave out a test split whose labels are only placeholders, as those of Cityscapes are."""
        if "test" in splits and not total_counts(splits["test"]).any():
            names = tuple(image.record.name for image in splits.pop("test"))
            self._on_disk.pop("test", None)
            message = f"Left out: {count(len(names), 'image')} of the test split, whose labels mark no class."
            self._findings.append(Finding("note", message, names, images_left_out=len(names)))

    def _check_classes(self, splits: _Splits) -> None:
        """Raise if there is nothing to learn or to score, and warn of each class that a split lacks."""
        present = {name: total_counts(images) > 0 for name, images in splits.items()}
        if self._reader.counts_pixels:
            for name in ("train", "val"):
                if not present[name].any():
                    cause = f"no pixel of the {name} split is labelled"
                    raise InputError(cause, "Check data.ignore and nodata.", self._index.given)
        elif not present["train"].any():
            cause = "no label of the train split lies on its image"
            raise InputError(cause, "Check the coordinates.", self._index.given)
        names = self._reader.schema.names
        if self._reader.counts_pixels:
            for number, entry in enumerate(self._reader.schema.classes):
                if not entry.name.startswith("class "):
                    names[number] = f"{entry.name} ({some([entry.value])})"
        is_unrelated = present["val"].any() and not (present["train"] & present["val"]).any()
        if is_unrelated and "val" in self._on_disk and self._index.settings.label_rules > 1:
            raise self._explain_unrelated_splits(present)
        anywhere = np.any(list(present.values()), axis=0)
        for text, is_absent in (
            ("These classes occur in no split", ~anywhere),
            ("These classes are in no training image, so they cannot be learned", anywhere & ~present["train"]),
            ("These classes are in no validation image, so they are not scored", present["train"] & ~present["val"]),
        ):
            if absent := some((names[number] for number in np.flatnonzero(is_absent)), 20):
                self._findings.append(Finding("warning", f"{text}: {absent}."))

    def _explain_unrelated_splits(self, present: Mapping[str, np.ndarray]) -> InputError:
        train, val = (some(compress(self._reader.schema.names, present[name])) for name in ("train", "val"))
        cause = f"the train split has {train}, and the val split has only {val}, so no score could be measured"
        names = ",".join(["object"] * len(self._reader.schema.classes))
        remedy = "Label the same classes in both, or move the validation data out of the folder to have some held out."
        if not self._reader.counts_pixels and not self._task.keypoints:
            remedy += f" If they are all one class, add {format_option('data.names', f'[{names}]')}."
        return InputError(cause, remedy, self._index.given)

    def _make_dataset(self, splits: _Splits, spec: InputSpec) -> Dataset:
        reader = self._reader
        counts = {name: total_counts(images) for name, images in splits.items()}
        widths = reader.measure_widths([image for images in splits.values() for image in images])
        if reader.counts_pixels and self._index.settings.coverage == "scribbles":
            widths = np.full_like(widths, np.inf)  # A stroke's width says nothing about its region's.
        return Dataset(
            root=self._index.given,
            task=self._task.name,
            layout=self._describe_layout() + describe_stacks([image.ref for image in self._images]),
            found={name: len(images) for name, images in self._on_disk.items()},
            splits={name: hide_outside_paths([image.record for image in images]) for name, images in splits.items()},
            schema=reader.schema,
            survey=Survey(spec, counts, widths, pick_examples([image.statistics for image in splits.get("train", ())])),
            findings=self._index.log.report(self._index.root) + self._findings,
            open=partial(reader.open, spec=spec),
            label_digests=reader.label_digests,
            annotations=reader.annotations,
            objects=reader.object_count,
            is_sparse=self._index.settings.is_sparse and self._task.wants_masks,
        )

    def _describe_layout(self) -> str:
        labelled = [image for image in self._images if not image.labels.missing_as]
        if pair := labelled[0].labels.class_mask:
            return f"images with masks, such as {pair.image.name} with {pair.mask.name}"
        file, root = min(labelled, key=lambda image: image.path).file, self._index.root
        example = (file.path.relative_to(root) if file.path.is_relative_to(root) else Path(file.path.name)).as_posix()
        has_several = any(image.file.path != file.path for image in labelled)
        return f"{file.format}, such as {example}" if has_several else f"{file.format}, {example}"
