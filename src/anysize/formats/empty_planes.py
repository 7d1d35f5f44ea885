"""Telling the planes of a label stack that show nothing from those that nobody has labelled.

Both are empty. But objects that really end get smaller from plane to plane, or vanish from the image too, while
labelling stops at objects of full size that the next plane of the image still shows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

import cv2
import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.formats.mask_layout import ImageWithoutMask, MaskLayout
from anysize.formats.masks.names import Pair
from anysize.formats.masks.planes import open_plane
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.io.open import open_raster
from anysize.io.overview import subsample
from anysize.io.scan_cache import Dependency, ScanResult, scan_with_cache
from anysize.structures.raster import Raster, split_into_blocks

Verdict = Literal["empty", "unlabelled", "unknown"]
"""Whether an empty plane shows nothing, shows objects that nobody has labelled, or could be either."""

_TAPERED_SHARE = 0.6
"""Objects end naturally if their last plane has at most this share of the area of their largest."""
_MIN_DICE = 0.5
"""If a threshold on the image agrees with the labels this well, it can find the objects in the next plane."""
_VISIBLE_SHARE, _ABSENT_SHARE = 0.5, 0.25
_MIN_BACKGROUND_SHARE = 0.001


def leave_out_unlabelled_planes(layout: MaskLayout, stacks: Sequence[Sequence[Pair]], settings: DataSettings) -> None:
    """Remove the planes that nobody has labelled from `layout`. `data.unlabelled` overrides the evidence.

    A plane that could be either becomes an image without a mask.
    """
    if not stacks or settings.unlabelled == "background":
        return
    verdicts = _judge_empty_planes(stacks)
    unknown: set[Pair] = set()
    if settings.unlabelled == "skip" or settings.reduce_zero_label or 0 in (settings.ignore or ()):
        left_out = dict.fromkeys(verdicts)
        message = f"The {len(left_out):,} empty planes of label stacks are left out as unlabelled."
        finding = Finding("note", message, images_left_out=len(left_out))
    else:
        left_out = dict.fromkeys(pair for pair, verdict in verdicts.items() if verdict == "unlabelled")
        unknown = {pair for pair, verdict in verdicts.items() if verdict == "unknown"}
        message = (
            f"Left out: {count(len(left_out), 'empty plane')} of label stacks that seem not to have been labelled, "
            "because the labels stop while the image still shows the objects. If they contain nothing, add "
            "--set data.unlabelled=background."
        )
        names = tuple(dict.fromkeys(pair.mask.name for pair in left_out))
        finding = Finding("warning", message, names, images_left_out=len(left_out))
    if left_out:
        layout.log.findings.append(finding)
    for name, pairs in layout.splits.items():
        layout.without_mask += [ImageWithoutMask(pair.image, name) for pair in pairs if pair in unknown]
        layout.splits[name] = [pair for pair in pairs if pair not in left_out and pair not in unknown]


def _judge_empty_planes(stacks: Sequence[Sequence[Pair]]) -> dict[Pair, Verdict]:
    """Return a verdict for each empty plane of the stacks that also have labelled planes."""

    def list_sources(planes: Sequence[Pair]) -> list[Dependency]:
        return [planes[0].image.ref, planes[0].mask.ref, *(file.ref for file, _ in planes[0].parts)]

    verdicts: dict[Pair, Verdict] = {}
    natural = abrupt = 0
    for planes, result in scan_with_cache(stacks, list_sources, _judge_stack, "", "Finding empty planes"):
        # A damaged file is reported when its labels are read.
        if not isinstance(result, InputError):
            verdicts |= {planes[number]: verdict for number, verdict in result["verdicts"]}
            natural, abrupt = natural + result["natural"], abrupt + result["abrupt"]
    if natural > abrupt:
        # Where objects are usually labelled to their ends, the few abrupt ends are those of thin objects.
        return {pair: "empty" if verdict == "unknown" else verdict for pair, verdict in verdicts.items()}
    return verdicts


def _judge_stack(planes: Sequence[Pair]) -> ScanResult:
    """Return (plane number, verdict) rows, and how many runs of empty planes begin naturally and abruptly."""
    result: ScanResult = {"verdicts": [], "natural": 0, "abrupt": 0}
    areas = np.array([_count_labelled(pair) for pair in planes])
    if areas.all() or not areas.any():
        return result
    height, width = _open_masks(planes[0])[0].size
    if not planes[0].parts and np.median(areas[areas > 0]) > (1 - _MIN_BACKGROUND_SHARE) * height * width:
        # The labelled planes do not use 0, so it is not their background.
        return result | {"verdicts": [(number, "unlabelled") for number in np.flatnonzero(areas == 0).tolist()]}
    for steps in _list_sequences(planes):
        sizes = [int(areas[step].sum()) for step in steps]
        runs = [list(run) for _, run in groupby(range(len(steps)), lambda step: sizes[step] > 0)]  # noqa: B023
        for number, run in enumerate(runs):
            if sizes[run[0]] or len(runs) == 1:
                continue
            borders = [(runs[number - 1], run[0] - 1, run[0])] if number else []
            if number + 1 < len(runs):
                borders.append((runs[number + 1], run[-1] + 1, run[-1]))
            found = set()
            for neighbours, labelled, empty in borders:
                if sizes[labelled] > _TAPERED_SHARE * max(sizes[step] for step in neighbours):
                    largest = int(areas[steps[labelled]].argmax())
                    found.add(_compare_images(planes[steps[labelled][largest]], planes[steps[empty][largest]]))
            verdict = next((verdict for verdict in ("unlabelled", "unknown") if verdict in found), "empty")
            result["natural" if verdict == "empty" else "abrupt"] += 1
            result["verdicts"] += [(plane, verdict) for step in run for plane in steps[step]]
    return result


def _list_sequences(planes: Sequence[Pair]) -> Iterator[list[list[int]]]:
    """Yield each position's time points, and then each time point's slices. Each step is a list of plane numbers."""
    positions: dict[int, dict[int | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, pair in enumerate(planes):
        positions[pair.image.ref.series][pair.image.ref.t].append(number)
    for times in positions.values():
        yield list(times.values())
        for slices in times.values():
            yield [[number] for number in slices]


def _open_masks(pair: Pair) -> list[Raster]:
    return [open_plane(file.ref, by_colour=False).keys for file in [file for file, _ in pair.parts] or [pair.mask]]


def _count_labelled(pair: Pair) -> int:
    masks = _open_masks(pair)
    blocks = ((mask, window) for mask in masks for window in split_into_blocks(Window.of(mask.size)))
    return sum(int(np.count_nonzero(mask.read(window))) for mask, window in blocks)


def _compare_images(labelled: Pair, empty: Pair) -> Verdict:
    """Find the threshold that best gives the labels of one plane, and see how much of the other plane passes it."""
    image, other = (subsample(open_raster(pair.image.ref)).astype(np.float32) for pair in (labelled, empty))
    masks = [subsample(mask)[:, :, 0] != 0 for mask in _open_masks(labelled)]
    if any(mask.shape != image.shape[:2] for mask in masks):
        return "unknown"
    is_object = np.any(masks, axis=0)
    if is_object.all() or not is_object.any():
        return "unknown"
    best_dice, share = _MIN_DICE, None
    for band in range(image.shape[2]):
        values, others = (cv2.blur(np.nan_to_num(pixels[:, :, band]), (3, 3)) for pixels in (image, other))
        inside, outside = np.median(values[is_object]), np.median(values[~is_object])
        middle, sign = (inside + outside) / 2, np.sign(inside - outside)
        passes = sign * (values - middle) > 0
        dice = 2 * np.count_nonzero(passes & is_object) / (np.count_nonzero(passes) + np.count_nonzero(is_object))
        if dice > best_dice:
            best_dice, share = dice, np.count_nonzero(sign * (others - middle) > 0) / np.count_nonzero(passes)
    if share is None or _ABSENT_SHARE < share < _VISIBLE_SHARE:
        return "unknown"
    return "unlabelled" if share >= _VISIBLE_SHARE else "empty"
