"""Images that have a binary mask for each of their objects, or for each class."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from anysize.errors import InputError
from anysize.formats.annotations import LABELLED_REGION, UNNAMED, Annotation, Category, FindingLog
from anysize.formats.masks.alignment import align_with_image
from anysize.formats.masks.class_table import is_background
from anysize.formats.masks.comparing import sample_evenly
from anysize.formats.masks.names import Pair
from anysize.formats.masks.noise import JPEG_NOISE, ValueHistogram, count_values
from anysize.formats.masks.planes import foreground, open_plane
from anysize.formats.rle import RLE, connected_components, encode_values
from anysize.formats.settings import DataSettings
from anysize.formats.shapes import RunCounts
from anysize.geometry import Size
from anysize.io.views import MappedRaster
from anysize.structures.traits import TaskTraits


def repeats_a_class(pair: Pair) -> bool:
    """Whether an image has several binary masks of one class."""
    return len({name for _, name in pair.parts}) < len(pair.parts)


def have_ids(pairs: Sequence[Pair]) -> bool:
    """Whether the files of a few images give each object a value of its own."""
    for pair in sample_evenly(pairs, 4):
        for file, _ in pair.parts[:8]:
            with suppress(InputError):
                plane = open_plane(file.ref, by_colour=True)
                if _holds_ids(count_values(plane.keys), plane.lossy):
                    return True
    return False


def _holds_ids(histogram: ValueHistogram, lossy: bool) -> bool:
    """Whether the values below the highest are objects, and not the antialiased edges of a binary mask."""
    lower = (histogram.keys > 0) & (histogram.keys < histogram.keys[-1])
    if lossy or not lower.any():
        return False
    in_areas = histogram.pixels[lower & histogram.forms_areas].sum()
    return bool(histogram.keys[-1] < 128 or 2 * in_areas > histogram.pixels[lower].sum())


class BinaryParts:
    def __init__(self, pairs: Sequence[Pair], task: TaskTraits, settings: DataSettings) -> None:
        unused = {
            "data.ids=coded": settings.ids == "coded",
            "data.snap=false": not settings.snap,
            "data.class_file": (settings.class_file or "none").casefold() != "none",
        }
        if settings.label_rules > 1 and (key := next(filter(unused.get, unused), None)):
            cause = f"{key} has no meaning here, since each mask file marks one object or class"
            raise InputError(
                cause, "Leave it out. The classes are named by the files, or by data.names.", pairs[0].mask.path
            )
        self._pairs, self._task = pairs, task
        self._are_objects = any(map(repeats_a_class, pairs))
        self._by_component = task.object_masks and (
            settings.ids == "classes" if settings.ids else not self._are_objects
        )
        self._ignores_zero = settings.label_rules > 1 and (settings.reduce_zero_label or 0 in (settings.ignore or ()))
        self._reads_ids = settings.label_rules > 1
        self._separates_ids = task.object_masks and settings.ids != "classes"
        self.cache_key = f"parts {self._by_component} {self._ignores_zero} {self._reads_ids} {self._separates_ids}"

    def find_regions(self, pair: Pair) -> Iterator[tuple[int, int, RLE, Size]]:
        """Yield each region with the position of its file among the pair's parts, and that file's highest value."""
        for number, (file, name) in enumerate(pair.parts):
            if is_background(name) and not self._ignores_zero:
                continue
            plane = open_plane(file.ref, by_colour=True)
            histogram = count_values(plane.keys)
            highest = int(histogram.keys[-1])
            if highest <= (JPEG_NOISE if plane.lossy else 0):
                continue
            has_ids = self._reads_ids and _holds_ids(histogram, plane.lossy)
            are_separate = has_ids and self._separates_ids
            if has_ids:
                highest = 1
            mask = plane.keys if are_separate else MappedRaster(plane.keys, partial(foreground, top=highest))
            mask = align_with_image(mask, file, pair.image, 0)
            rles = (
                connected_components(mask, 0, file.path).get(1, [])
                if self._by_component and not are_separate
                else encode_values(mask, 0).values()
            )
            for rle in rles:
                yield number, highest, rle, mask.size

    def annotate(
        self, results: Mapping[Pair, list[tuple[int, int, RunCounts]]], log: FindingLog
    ) -> dict[Pair, list[Annotation]]:
        """Turn the regions of each pair into annotations."""
        names = {name for pair in self._pairs for _, name in pair.parts if not is_background(name)}
        category_id = None
        if len(names) == 1 and self._task.class_masks:
            # A single class keeps the value that the masks have, so that predictions look like them.
            values = Counter(value for regions in results.values() for _, value, _ in regions)
            category_id = next((value for value, _ in values.most_common(1) if value < 1 << 16), None)
        example = max(self._pairs, key=lambda pair: len(pair.parts))
        log.add(
            "note",
            f"Each mask file marks one {'object' if self._are_objects else 'class'}, as the {len(example.parts):,} of "
            f"{example.image.name} do, and they are read for the task {self._task.name}; --task chooses another, and "
            "--set data.masks=TEXT selects only those whose paths contain the text.",
        )
        annotations: dict[Pair, list[Annotation]] = {pair: [] for pair in results}
        for pair, regions in results.items():
            for number, _, shape in regions:
                name = pair.parts[number][1]
                if not is_background(name):
                    annotations[pair].append(Annotation(Category(name or UNNAMED.name, category_id), shape))
                if self._ignores_zero:
                    annotations[pair].append(Annotation(LABELLED_REGION, shape))
        return annotations
