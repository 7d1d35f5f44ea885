"""What is refused before it is decoded, and how a decoder's failure is told."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from anysize.errors import InputError
from anysize.geometry import Size, describe

MAX_BANDS = 1024
MAX_PIXELS = 1 << 40
MAX_DECODED_BYTES = 1 << 34
"""The most that is decoded in one piece: a picture that cannot be streamed, or one strip or tile of a TIFF."""

_ALWAYS_FITS = 1 << 27


def check_shape(size: Size, bands: int, name: str | Path) -> None:
    if min(*size, bands) < 1:
        raise InputError("the image has no pixels", "Give an image of at least 1x1.", name)
    if bands > MAX_BANDS:
        remedy = "If it is a stack of images, save each as a file of its own."
        raise InputError(f"the image has {bands} bands, and the limit is {MAX_BANDS}", remedy, name)
    if size[0] * size[1] > MAX_PIXELS:
        cause = f"the image is {describe(size)}, and the limit is {MAX_PIXELS:,} pixels"
        raise InputError(cause, "Cut it into parts.", name)


def check_fits(decoded_bytes: int, path: Path) -> None:
    """Refuse a piece that cannot be decoded in the memory that is free; decoding holds it about twice."""
    if decoded_bytes <= _ALWAYS_FITS:
        return
    limit = min(MAX_DECODED_BYTES, psutil.virtual_memory().available // 2)
    if decoded_bytes > limit:
        cause = f"it must be decoded in one piece of {decoded_bytes / 1e9:.1f} GB, and {limit / 1e9:.1f} GB is allowed"
        remedy = "Save it as a tiled TIFF, which is read by window: gdal_translate -co TILED=YES IN OUT.tif"
        raise InputError(cause, remedy, path)


@contextmanager
def decoding(path: str | Path) -> Iterator[None]:
    """Turn any failure into an InputError: on damaged files, decoders raise exceptions of every kind."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError("there is no such file", "Check the path.", path) from error
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot be opened ({error.strerror})", "Give a file that you can read.", path) from error
    except Exception as error:
        cause = f"the image is damaged, cut short or of a kind that is not read ({error or type(error).__name__})"
        raise InputError(cause, "Copy or export it again, or remove it.", path) from error
