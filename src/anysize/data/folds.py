"""The sources of a dataset's images, by which scores are resampled and cross-validation's folds are made."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from anysize.data.dataset import Fold, Record, hide_outside_paths
from anysize.data.groups.grouping import Grouping, group_images
from anysize.data.groups.holdout import assign_folds
from anysize.data.splits import make_holdout
from anysize.data.survey import LabelReader, SurveyedImage
from anysize.errors import InputError
from anysize.findings import Finding, count, some
from anysize.io.source import ImageRef

_USUAL_SHARE_OF_SPLIT = 0.2
"""About this share of the data is in a validation or a test split."""


class SurveyedGroups:
    """Implements `ImageGroups` for the images of the splits on disk. A split is grouped when it is first asked for."""

    def __init__(self, splits: Mapping[str, Sequence[SurveyedImage]], reader: LabelReader) -> None:
        self._splits, self._reader = dict(splits), reader
        self._sources: dict[ImageRef, tuple[int, int]] = {}

    def _group(self, images: Iterable[SurveyedImage], share: float = 1.0) -> tuple[list[SurveyedImage], Grouping]:
        by_name = sorted(images, key=lambda image: image.record.name)
        background = {0} if self._reader.counts_pixels else set()
        return by_name, group_images(by_name, self._reader.settings.group, background, share)

    def find_sources(self, records: Sequence[Record]) -> list[tuple[int, int]]:
        missing = {record.ref for record in records} - self._sources.keys()
        needed = [name for name, part in self._splits.items() if any(image.record.ref in missing for image in part)]
        if needed:
            share = 1.0 if {"train", "all"}.intersection(needed) else _USUAL_SHARE_OF_SPLIT
            self._store_sources(*self._group((image for name in needed for image in self._splits[name]), share))
        return [self._sources[record.ref] for record in records]

    def _store_sources(self, images: Sequence[SurveyedImage], grouping: Grouping) -> None:
        first = 1 + max((source for source, _ in self._sources.values()), default=-1)
        for source, group in enumerate(grouping.groups, first):
            for step, members in enumerate(group):
                self._sources |= {images[index].record.ref: (source, step) for index in members}

    def make_folds(self, number: int, trained: Collection[ImageRef]) -> tuple[list[Fold], list[Finding]]:
        """From now on `find_sources` gives the sources that the folds were made from, which span train and val."""
        reader = self._reader
        pool = {image.record.ref: image for image in [*self._splits["train"], *self._splits.get("val", ())]}
        images, grouping = self._group(pool.values())
        records = hide_outside_paths([image.record for image in images])
        names = {record.ref: record.name for record in records}

        def list_records(part: Iterable[SurveyedImage]) -> list[Record]:
            return [replace(image.record, name=names[image.record.ref]) for image in part]

        self._store_sources(images, grouping)
        kept = {index for index, image in enumerate(images) if image.record.ref in trained}
        holdouts = assign_folds(grouping, [image.record.class_locations.keys() for image in images], number, kept)
        holdouts = [holdout for holdout in holdouts if holdout.val]
        if len(holdouts) < number:
            raise _explain_too_few_sources(number, len(holdouts), grouping, bool(kept))
        folds = []
        for holdout in holdouts:
            rest = [
                image for index, image in enumerate(images) if not (index in holdout.val or index in holdout.left_out)
            ]
            if not rest:
                cause = f"all images overlap or nearly repeat those of one of the {number} folds"
                raise InputError(cause, "Use more folds, or label images of another area or sequence.")
            known = {image.record.name: "train" for image in rest if image.record.ref in trained}
            train, val, _ = make_holdout(rest, reader, reader.settings, known, reader.counts_pixels)
            if not val:  # The starting weights were trained on all the rest, which flatters only the inner validation.
                train, val, _ = make_holdout(rest, reader, reader.settings, {}, reader.counts_pixels)
            test = [images[index] for index in sorted(holdout.val)]
            used = {image.record.ref for image in (*train, *val, *test)}
            buffer = [image for image in images if image.record.ref not in used]
            folds.append(Fold(*map(list_records, (train, val, test, buffer))))
        return folds, self._describe_folds(folds, records)

    def _describe_folds(self, folds: Sequence[Fold], records: Sequence[Record]) -> list[Finding]:
        sources = [{source for source, _ in self.find_sources(fold.test)} for fold in folds]
        scored = {record.ref for fold in folds for record in fold.test}
        sizes = some((f"{len(fold.test):,}" for fold in folds), len(folds))
        message = f"The {len(folds)} folds have {sizes} images, from {count(len(set().union(*sources)), 'source')}."
        if sum(map(len, sources)) > len(set().union(*sources)):
            message += (
                " Nearly all images are from one source, so each fold takes consecutive images of it."
                " Scores on a new video, scene or patient may be lower."
            )
            findings = [Finding("warning", message)]
        else:
            findings = [Finding("note", f"{message} No source is in two folds.")]
        if unscored := tuple(record.name for record in records if record.ref not in scored):
            message = f"In no fold: {count(len(unscored), 'image')} from sources that the starting weights have seen."
            findings.append(Finding("warning", message, unscored))
        learnt = [{label for record in fold.train for label in record.class_locations} for fold in folds]
        shown = [{label for record in fold.test for label in record.class_locations} for fold in folds]
        if unlearnt := sorted(set().union(*map(set.difference, shown, learnt))):
            names = some(self._reader.schema.names[label] for label in unlearnt)
            message = f"These classes are in a fold, but not in the images that its model is trained on: {names}."
            findings.append(Finding("warning", f"{message} They lower the cross-validated scores."))
        return findings


def _explain_too_few_sources(number: int, found: int, grouping: Grouping, has_trained: bool) -> InputError:
    unseen = " that the starting weights have not seen" if has_trained else ""
    if all(len(group) == 1 for group in grouping.groups):
        cause = f"{number} folds need {number} different images{unseen}, and the data has {found}"
        remedy = "Label more images."
    else:
        cause = f"{number} folds need {number} sources (videos, scenes or patients){unseen}, and the data has {found}"
        remedy = "If the images are in fact unrelated, add --set data.group=none."
    return InputError(cause, f"Use --folds {found}. {remedy}" if found > 1 else f"Leave out --folds. {remedy}")
