"""COCO's run-length encoding of a mask, as a list of counts or as compressed text."""

from typing import Any

import numpy as np

from anysize.formats.annotations import parse_size
from anysize.formats.rle import RLE
from anysize.formats.shapes import RunCounts
from anysize.geometry import Size
from anysize.io.source import MAX_PIXELS
from anysize.structures.masks import CroppedMask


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
    """Undo the compression that `encode_rle` describes."""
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


def encode_rle(mask: CroppedMask, size: Size) -> dict[str, Any]:
    """Return COCO's compressed RLE of a mask in an image of `size`.

    From the fourth count on, the count two before is subtracted. Each is written as signed groups of five bits,
    lowest first. A group becomes the character 48 + its value, plus 32 if another group follows.
    """
    counts = RLE.from_mask(mask.mask, mask.window.top, mask.window.left).to_counts(size[0])
    if rest := size[0] * size[1] - counts.sum():
        counts = np.append(counts, rest)
    values = np.concatenate([counts[:3], counts[3:] - counts[1:-2]])[:, None]
    shifts = np.arange(0, 60, 5)
    last = (np.where(values < 0, ~values, values) >> (shifts + 4) != 0).sum(axis=1, keepdims=True) * 5
    letters = ((values >> shifts) & 31) + 32 * (shifts < last) + 48
    return {"size": list(size), "counts": letters[shifts <= last].astype(np.uint8).tobytes().decode()}
