"""The reader of semantic labels that are stored as one class mask per image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.data.history import cached_digests, short_digest
from anysize.data.labelled_region import LabelledRegion
from anysize.data.selection import LabelledImage
from anysize.data.statistics import read_through
from anysize.data.survey import (
    LabelReader,
    SurveyedImage,
    SurveyResults,
    choose_default_view,
    find_labelled_view,
    survey_images,
)
from anysize.errors import InputError
from anysize.findings import Finding, count, format_option, none_readable, some
from anysize.formats.annotations import Level
from anysize.formats.masks.alignment import align_with_image, is_on_map
from anysize.formats.masks.class_pixels import ClassCounts, count_pixels
from anysize.formats.masks.classes import MaskClasses
from anysize.formats.masks.names import Pair
from anysize.formats.masks.planes import ClassIndices, have_same_aspect_ratio, value_of
from anysize.formats.masks.semantic_classes import read_classes
from anysize.geometry import Window, describe
from anysize.io.digest import raster_digest
from anysize.io.open import open_stored
from anysize.io.overview import choose_step, subsample
from anysize.io.scan_cache import Dependency, ScanResult
from anysize.io.source import ImageRef, StoredImage
from anysize.io.views import RasterView, ResizedRaster, apply_orientation, load_if_small
from anysize.structures import IGNORE, RawValue
from anysize.structures.raster import ArrayRaster, Raster

_MOSTLY_LABELLED = 0.75
"""Below this labelled share of an image, crops and the holdout are placed on the labelled part."""
_LABELLED_LOCATIONS = 2048


class _AlignedMask(NamedTuple):
    indices: Raster
    """The class indices, upright and of the image's size."""
    fit: Literal["same", "resized", "georeferenced"]
    """How the mask was brought to the image's pixel grid."""
    view: str | None
    """As `find_labelled_view` gives it."""


class _ConstantRaster(ArrayRaster):
    """It wraps one broadcast value, which takes no memory."""

    @property
    def memory_bytes(self) -> int:
        return 0

    def read(self, window: Window | None = None) -> np.ndarray:
        return super().read(window).copy()


class _PartlyLabelled(RasterView):
    """Class indices that are IGNORE outside a region."""

    def __init__(self, indices: Raster, region: Raster) -> None:
        super().__init__(indices)
        self._region = region

    def read(self, window: Window | None = None) -> np.ndarray:
        return np.where(self._region.read(window), self.source.read(window), np.int16(IGNORE))


def _sample_labelled_pixels(indices: Raster, counts: ClassCounts) -> np.ndarray:
    """Return (N, 2) evenly drawn labelled pixels as (row, column), and the four that lie furthest out."""
    overview = subsample(indices)[:, :, 0]
    pixels = np.argwhere(overview != IGNORE) * choose_step(indices.size)
    if not len(pixels):
        return np.concatenate(list(counts.class_locations.values())).astype(np.int32)
    drawn = np.random.default_rng(0).integers(len(pixels), size=min(_LABELLED_LOCATIONS, len(pixels)))
    return pixels[[*drawn, *pixels.argmin(axis=0), *pixels.argmax(axis=0)]].astype(np.int32)


def _find_unmarked_value(found: MaskClasses) -> RawValue | None:
    """Return the value that masks of scribbles have between the strokes, unless it is ignored already."""
    keys, pixels, table = found.scan.histogram.keys, found.scan.histogram.pixels, found.table
    if 10 * pixels[np.isin(keys, table.keys[table.indices == IGNORE])].sum() > pixels.sum():
        return None
    # Beside many corrected masks, 0 need not be the commonest value.
    return 0 if 20 * pixels[keys == 0].sum() > pixels.sum() else value_of(int(keys[pixels.argmax()]))


class MaskReader(LabelReader):
    def survey(self, images: Sequence[LabelledImage]) -> SurveyResults:
        pairs = {image: image.labels.class_mask for image in images if image.labels.class_mask}
        masks = {image: pair.mask for image, pair in pairs.items()}
        self._pairs = {(pair.image.ref, pair.mask.path): pair for pair in pairs.values()}
        self._outlines = {
            image.ref: [entry.shape for entry in image.labels.annotations if entry.shape]
            for image in images
            if image.labels.annotations
        }
        """For the images that are labelled only in part, the outlines of that part."""
        others = next(iter(pairs), images[0]).file.other_files
        found = read_classes(list(pairs.values()), self.settings, self.root, others, self.model)
        if self.settings.coverage == "scribbles" and (unmarked := _find_unmarked_value(found)) is not None:
            settings = self.settings.model_copy(update={"ignore": (*(self.settings.ignore or ()), unmarked)})
            found = read_classes(list(pairs.values()), settings, self.root, others, self.model)
        self.schema, self._table, scan, findings = found
        self.log.findings += findings
        classes = len(self.schema.classes)
        if len(pairs) < len(images) and self.schema.background is None:
            cause = "images without a mask are to be background, but none of the masks' classes is the background"
            names = ",".join(["background", *(f"class{index}" for index in range(1, classes))])
            remedy = (
                f"If {some([self.schema.classes[0].value])} is the background, add "
                f"{format_option('data.names', f'[{names}]')}. To leave them out, add --set data.unlabelled=skip."
            )
            raise InputError(cause, remedy, self.given)
        readable = [image for image in images if image not in masks or masks[image] in scan.masks]

        def measure_mask(image: LabelledImage, stored: StoredImage, raster: Raster) -> ScanResult:
            known = scan.raw_value_counts.get(masks[image]) if image in masks else None
            needs_no_alignment = known and known.size == raster.size and stored.orientation <= 1
            if needs_no_alignment and is_on_map(raster.georeference):
                needs_no_alignment = open_stored(masks[image].ref).raster.georeference == raster.georeference
            if known and needs_no_alignment and not raster.may_have_nodata and image.ref not in self._outlines:
                counts = known.by_class(self._table, classes)
                if counts is not None:
                    read_through(raster)
                    return counts.to_cache() | {"fit": "same", "view": None}
            mask = self._align(raster, stored, pairs.get(image))
            indices, whole = self._limit_to_outlines(mask.indices, image.ref), Window.of(raster.size)
            counts = count_pixels(raster, indices, whole, classes, image.labels.name)
            result = counts.to_cache() | {"fit": mask.fit, "view": mask.view}
            is_partial = mask.fit == "georeferenced" or image.ref in self._outlines
            if is_partial and 0 < counts.counts.sum() < _MOSTLY_LABELLED * whole.area:
                result["labelled_locations"] = _sample_labelled_pixels(indices, counts)
            return result

        def survey_subset(chosen: Sequence[LabelledImage]) -> tuple[SurveyResults, dict[LabelledImage, ScanResult]]:
            # The names seed the class locations, so the cache must know which folder they are relative to.
            depth = len(readable[0].path.absolute().parts) - readable[0].labels.name.count("/")
            context = f"{self._table.cache_key} {classes} {self.schema.background} {self._default_view} {depth}"
            return survey_images(chosen, self.root, len(readable), measure_mask, context)

        self._default_view = choose_default_view(self.settings.exif, ())
        results, self._measured = survey_subset(readable)
        views = {image: result["view"] for image, result in self._measured.items()}
        default_view = choose_default_view(self.settings.exif, views.values())
        if default_view != self._default_view and "either" in views.values():
            self._default_view = default_view
            repeated, measured = survey_subset([image for image, view in views.items() if view == "either"])
            results, self._measured = results | repeated, self._measured | measured
        if not self._measured:
            raise none_readable([error for error in results.values() if isinstance(error, InputError)], "images")
        errors = {str(error.path): error for error in scan.errors}
        unreadable: SurveyResults = {
            image: errors.get(str(image.file.path), scan.errors[0])
            for image, mask in masks.items()
            if mask not in scan.masks
        }
        return unreadable | results

    def count_classes(self, images: Mapping[LabelledImage, SurveyedImage]) -> list[SurveyedImage]:
        counted = []
        names: dict[tuple[Level, str], list[str]] = {}
        self._georeferenced = set[ImageRef]()
        for image, surveyed in images.items():
            result = self._measured.pop(image)
            if result["fit"] == "georeferenced":
                self._georeferenced.add(image.ref)
            counts = ClassCounts.from_cache(result)
            record = surveyed.record
            if (locations := result.get("labelled_locations")) is not None and self.settings.label_rules > 1:
                share = counts.counts.sum() / record.region.area
                record = replace(record, labelled_locations=locations, labelled_share=float(share))
                surveyed = replace(surveyed, record=record)
            counted.append(surveyed.with_counts(counts))
            for message in self._describe_mask(counts, result["fit"], result["view"]):
                names.setdefault(message, []).append(surveyed.record.name)
        for (level, text), files in names.items():
            self.log.findings.append(Finding(level, text.format(images=count(len(files), "image")), tuple(files)))
        return counted

    def _describe_mask(self, counts: ClassCounts, fit: str, view: str | None) -> list[tuple[Level, str]]:
        messages: list[tuple[Level, str]] = []
        if fit == "resized":
            messages.append(("warning", "For {images}, the mask has another size than the image, and is scaled to it."))
        elif fit == "georeferenced":
            text = "For {images}, the mask has another grid than the image, and is placed by its georeference."
            messages.append(("note", f"{text} Ground outside it is unlabelled."))
        if view == "upright":
            messages.append(("note", "EXIF rotates {images}, and the masks fit the upright view."))
        elif view == "stored":
            messages.append(("note", "EXIF rotates {images}. The masks fit the stored view, so they are turned too."))
        elif view == "either":
            other = "upright" if self._default_view == "stored" else "stored"
            choice = f"the {self._default_view} one is taken (--set data.exif={other} takes the other)"
            messages.append(("warning", f"EXIF rotates {{images}}, and the masks fit either view; {choice}."))
        if counts.nodata_pixels:
            messages.append(("note", "In {images}, NaN or nodata pixels are left out of training and scores."))
        if not counts.counts.any():
            messages.append(("note", "No pixel is labelled in {images}."))
        return messages

    def _find_pair(self, record: Record) -> Pair | None:
        """Return None for an image that has no mask, and is all background."""
        return self._pairs.get((record.ref, record.labels))

    def read_image(self, record: Record) -> tuple[Raster, Raster]:
        stored = open_stored(record.ref)
        image = load_if_small(stored.render())
        return image, self._limit_to_outlines(self._align(image, stored, self._find_pair(record)).indices, record.ref)

    def _limit_to_outlines(self, indices: Raster, image: ImageRef) -> Raster:
        region = LabelledRegion.of(self._outlines.get(image, ()), [], indices.size)
        return indices if region is None else load_if_small(_PartlyLabelled(indices, region))

    def annotations(self, record: Record) -> Raster:
        return self.open_class_indices(record)[1]

    def label_digests(self, records: Sequence[Record]) -> list[str]:
        table = self._table

        def digest(pair: Pair | None) -> str:
            if pair is None:
                return short_digest("background")
            keys = table.open_plane(pair.mask.ref).keys
            pixels = raster_digest(ClassIndices(keys, table))
            if keys.georeference is not None and pair.image.ref in self._georeferenced:
                return short_digest(pixels, keys.georeference.transform)
            return pixels

        def list_sources(pair: Pair | None) -> list[Dependency]:
            if pair is None:
                return []
            return [pair.mask.ref, pair.image.ref] if pair.image.ref in self._georeferenced else [pair.mask.ref]

        pairs = list(map(self._find_pair, records))
        digests = cached_digests(pairs, list_sources, digest, table.cache_key, "Identifying labels")
        for number, record in enumerate(records):
            if outlines := self._outlines.get(record.ref):
                runs = [np.array(shape.to_rle(record.size)).tolist() for shape in outlines]
                digests[number] = short_digest(digests[number], runs)
        return digests

    def _align(self, image: Raster, stored: StoredImage, pair: Pair | None) -> _AlignedMask:
        """Open the mask of an upright image, and warp it, or else rotate and resize it, to fit."""
        if pair is None:
            background = np.broadcast_to(np.int16(self.schema.background or 0), image.size)
            return _AlignedMask(_ConstantRaster(background), "same", None)
        plane = self._table.open_plane(pair.mask.ref)
        indices: Raster = ClassIndices(plane.keys, self._table)
        indices.georeference = plane.keys.georeference
        if (warped := align_with_image(indices, pair.mask, pair.image, IGNORE, image)) is not indices:
            return _AlignedMask(load_if_small(warped), "georeferenced", None)
        indices, view = load_if_small(indices), None
        if not plane.is_rotated:
            view = find_labelled_view(indices.size, image.size, stored.raster.size, stored.orientation)
        if (self._default_view if view == "either" else view) == "stored":
            indices = load_if_small(apply_orientation(indices, stored.orientation))
        if indices.size == image.size:
            return _AlignedMask(indices, "same", view)
        if not have_same_aspect_ratio(indices.size, image.size):
            cause = f"the mask is {describe(indices.size)}, but its image {pair.image.path} is {describe(image.size)}"
            remedy = "Export the mask at the image's size, or check that they belong together."
            raise InputError(cause, remedy, pair.mask.path)
        return _AlignedMask(load_if_small(ResizedRaster(indices, image.size)), "resized", view)
