"""COCO's run-length encoding of a mask, as a list of counts or as compressed text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from anysize.formats.annotations import parse_size
from anysize.formats.rle import RLE, expand_ranges
from anysize.formats.shapes import RunCounts
from anysize.geometry import Size
from anysize.io.source import MAX_PIXELS
from anysize.structures.masks import CroppedMask

_PIXELS_AT_ONCE, _PIXELS_PER_MASK = 1 << 18, 256


def decode_rle(entry: dict[str, Any], image_size: Size | None) -> RunCounts:
    """Read a listed or a compressed RLE. Raises ValueError unless it covers its stated size, or else the image's."""
    given = entry["counts"]
    counts = _decompress(given) if isinstance(given, str) else np.array(given, np.int64)
    if counts.ndim != 1 or not len(counts) or not 0 <= counts.min() <= counts.max() <= MAX_PIXELS:
        raise ValueError("run lengths must be a list of counts")
    sizes = [size for size in (parse_size(*entry.get("size", (0, 0))), image_size) if size]
    total = int(counts.sum())
    fitting = [size for size in sizes if size[0] * size[1] == total]
    if not fitting and isinstance(given, list) and len(counts) % 2 == 0:
        # Some writers leave out the last run, which is background.
        fitting = [size for size in sizes[:1] if size[0] * size[1] > total]
    if not fitting:
        raise ValueError("the runs do not add up to the size")
    return RunCounts(counts.astype(np.min_scalar_type(counts.max())), fitting[0])


def _decompress(text: str) -> np.ndarray:
    """Undo the compression that `_compress` describes."""
    if text.startswith("b'") and text.endswith("'"):
        # This is Python's str() of bytes. No compressed count contains a quote.
        text = text[2:-1].replace("\\\\", "\\")
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("these are not packed run lengths")
    lasts = np.flatnonzero(codes < 32)
    lengths = np.diff(lasts, prepend=-1)
    if lengths.max() > 10:
        raise ValueError("a run is too long")
    firsts = lasts - lengths + 1
    digits = np.arange(len(codes)) - np.repeat(firsts, lengths)
    counts = np.add.reduceat((codes & 31) << 5 * digits, firsts) - ((codes[lasts] >> 4) << 5 * lengths)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def encode_rles(masks: Iterable[CroppedMask], size: Size) -> Iterator[tuple[CroppedMask, dict[str, Any]]]:
    """Yield each mask with its compressed RLE in an image of `size`. Small masks are encoded many at a time."""
    remaining = iter(masks)
    while True:
        batch, pixels = [], 0
        while pixels < _PIXELS_AT_ONCE and (mask := next(remaining, None)) is not None:
            batch.append(mask)
            pixels += mask.mask.size + _PIXELS_PER_MASK
        if not batch:
            return
        for mask, text in zip(batch, _compress(*_count_runs(batch, size)), strict=True):
            yield mask, {"size": list(size), "counts": text}


def encode_runs(rle: RLE, size: Size) -> dict[str, Any]:
    """Return the compressed RLE of a mask that may be too large to decode."""
    counts = rle.to_counts(size[0])
    if rest := size[0] * size[1] - counts.sum():
        counts = np.append(counts, rest)
    return {"size": list(size), "counts": _compress(counts, np.zeros_like(counts))[0]}


def _count_runs(masks: Sequence[CroppedMask], size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Return COCO's counts of all masks in turn, and the index of the mask that each belongs to."""
    tops, lefts, heights, widths = np.array([mask.window for mask in masks], np.int64).T
    # With a blank pixel after each column, every run has a start and an end within its column.
    bounds = np.cumsum([1, *(heights + 1) * widths])
    pixels = np.zeros(bounds[-1], bool)
    for mask, (start, stop) in zip(masks, pairwise(bounds.tolist()), strict=True):
        pixels[start:stop].reshape(mask.window.width, -1)[:, :-1] = mask.mask.T
    changes = np.flatnonzero(pixels[1:] != pixels[:-1]) + 1
    owners = np.searchsorted(bounds, changes, side="right") - 1
    columns, rows = np.divmod(changes - bounds[owners], heights[owners] + 1)
    edges = (lefts[owners] + columns) * size[0] + tops[owners] + rows
    # A run that ends one column and a run that begins the next are a single run.
    is_joined = (np.diff(edges) == 0) & (np.diff(owners) == 0)
    kept = ~(np.append(is_joined, False) | np.append(False, is_joined)) & (edges < size[0] * size[1])
    ends = np.searchsorted(owners[kept], np.arange(len(masks)), side="right")
    edges, owners = np.insert(edges[kept], ends, size[0] * size[1]), np.insert(owners[kept], ends, range(len(masks)))
    return np.where(np.diff(owners, prepend=-1), edges, np.diff(edges, prepend=0)), owners


def _compress(counts: np.ndarray, owners: np.ndarray) -> list[str]:
    """Return the text of each mask.

    From the fourth count on, the count two before is subtracted. Each is written as signed groups of five bits,
    lowest first. A group becomes the character 48 + its value, plus 32 if another group follows.
    """
    values = counts.copy()
    values[3:] -= counts[1:-2] * (owners[3:] == owners[:-3])
    lengths = 1 + np.searchsorted(1 << np.arange(4, 60, 5), np.where(values < 0, ~values, values), side="right")
    which, groups = expand_ranges(np.zeros_like(lengths), lengths)
    letters = ((values[which] >> 5 * groups) & 31) + 32 * (groups + 1 < lengths[which]) + 48
    text, ends = letters.astype(np.uint8).tobytes().decode(), np.bincount(owners[which]).cumsum().tolist()
    return [text[start:stop] for start, stop in pairwise([0, *ends])]
