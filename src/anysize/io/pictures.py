"""PNG, JPEG, BMP, WebP, GIF and PNM. They are decoded whole, but for large PNGs and JPEGs."""

import io
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from anysize.geometry import Window
from anysize.io.allowance import whole_image_bytes
from anysize.io.bmp import read_unusual_bmp
from anysize.io.disk_copy import Bands, Shape, decoded_bytes, streamed
from anysize.io.limits import check_fits, check_shape
from anysize.io.picture_rows import PNG_CHANNELS, jpeg_bands, png_bands, png_chunks
from anysize.io.source import ImageRef, Source, StoredImage
from anysize.structures.raster import ArrayRaster, blocks

# Image.open would apply Pillow's pixel limit, which can be lifted only for the whole process.
_DECODERS: dict[bytes, Callable[[io.BufferedReader], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
_KEPT_MODES = {"L", "LA", "P", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N"}
_CONVERTED_MODES = {"1": "L", "La": "LA", "PA": "RGBA", "RGBa": "RGBA"}
_PNM = re.compile(rb"P[1-6]\s")
_ORIENTATION_TAG = 0x0112
_COPIES_IN_ONE_PIECE = 4
"""What a progressive JPEG takes to decode, in sizes of the result: its coefficients, Pillow's image and ours."""

# Without a handler, libpng's remarks on colour profiles would be printed between our own messages.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())
# Photo editors write colour profiles and histories beyond Pillow's default of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def _decoder(head: bytes) -> Callable[[io.BufferedReader], Image.Image]:
    return next(decoder for magic, decoder in _DECODERS.items() if head.startswith(magic))


class PictureSource(Source):
    """A file in an everyday picture format. Such a file declares no georeference, pixel size or band names."""

    suffixes = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".pnm"})
    format_names = ("PNG", "JPEG", "BMP", "WebP", "GIF", "PNM")

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        return head.startswith(tuple(_DECODERS)) or _PNM.match(head) is not None

    def _read(self, ref: ImageRef) -> StoredImage:
        path = self.path
        with path.open("rb") as file:
            head = file.peek(32)[:32]
            if _PNM.match(head):
                return StoredImage(_pnm(path))
            if head.startswith(b"BM") and (unusual := read_unusual_bmp(path)) is not None:
                return unusual
            image = _decoder(head)(file)
            check_shape((image.height, image.width), len(image.getbands()), path)
            return _large(image, file, path, head) or _whole(image, file, path, head)


def _decoded_shape(image: Image.Image, head: bytes) -> Shape:
    deep = image.format == "PNG" and head[24] == 16
    bands = PNG_CHANNELS[head[25]] if image.format == "PNG" else len(image.getbands())
    return (image.height, image.width), 3 if image.mode == "CMYK" else bands, np.dtype(np.uint16 if deep else np.uint8)


def _whole(image: Image.Image, file: io.BufferedReader, path: Path, head: bytes) -> StoredImage:
    _, bands, dtype = shape = _decoded_shape(image, head)
    check_fits(decoded_bytes(shape), path)
    if (pixels := _directly(image, path, head)) is not None:
        return StoredImage(ArrayRaster(pixels), orientation=_orientation(image), lossy=image.format == "JPEG")
    stored = from_pillow(image, lossy=image.format == "JPEG" or head[8:16] == b"WEBPVP8 ")
    # Pillow cuts 16-bit PNGs of several bands to 8 bits.
    return (
        StoredImage(_deep_png(file, bands), orientation=stored.orientation)
        if dtype == np.uint16 and bands > 1
        else stored
    )


def _large(image: Image.Image, file: io.BufferedReader, path: Path, head: bytes) -> StoredImage | None:
    """A PNG or JPEG that is decoded to disk as it is read. None for a small one, or if the disk has no room."""
    size, bands, _ = shape = _decoded_shape(image, head)
    is_png = image.format == "PNG"
    if image.format not in ("PNG", "JPEG") or decoded_bytes(shape) <= whole_image_bytes():
        return None
    if image.info.get("interlace") or image.info.get("progressive") or image.mode == "CMYK":
        check_fits(decoded_bytes(shape), path)
        raster = streamed(shape, path, partial(_in_one_piece, path, head), _COPIES_IN_ONE_PIECE * decoded_bytes(shape))
    else:
        decode = partial(png_bands, path, size, *head[24:26]) if is_png else partial(jpeg_bands, path, size, bands)
        raster = streamed(shape, path, decode)
    if raster is None:
        return None
    raster.has_alpha = bands in (2, 4)
    # EXIF may follow the pixels.
    for kind, _, length in png_chunks(file) if is_png else ():
        if kind == b"eXIf":
            image.info["exif"] = file.read(length)
    colours = image.palette.palette if image.mode == "P" and image.palette else None
    palette = np.frombuffer(bytes(colours), np.uint8).reshape(-1, 3) if colours else None
    return StoredImage(raster, palette, _orientation(image), lossy=not is_png)


def _in_one_piece(path: Path, head: bytes) -> Bands:
    with path.open("rb") as file:
        pixels = _whole(_decoder(head)(file), file, path, head).raster.read()
    yield pixels


def _directly(image: Image.Image, path: Path, head: bytes) -> np.ndarray | None:
    """Decode a plain grey or RGB file straight into an array, which takes half the time and memory of Pillow.

    None for anything else. libjpeg would fill a file that is cut short with grey, so Pillow judges those too.
    """
    if image.mode not in ("L", "RGB") or image.format not in ("PNG", "JPEG") or "transparency" in image.info:
        return None
    import imagecodecs

    data = path.read_bytes()
    with suppress(RuntimeError, ValueError):
        if image.format == "JPEG" and data.endswith(b"\xff\xd9"):
            return imagecodecs.jpeg8_decode(data)
        # Pillow finds EXIF that follows the pixels only by decoding them.
        if image.format == "PNG" and head[24] == 8 and b"eXIf" not in data:
            return imagecodecs.png_decode(data)
    return None


def from_pillow(image: Image.Image, lossy: bool = False) -> StoredImage:
    image.load()
    mode = image.mode if image.mode in _KEPT_MODES else _CONVERTED_MODES.get(image.mode, "RGB")
    raster = ArrayRaster(_pixels(image, mode))
    raster.has_alpha = mode in ("LA", "RGBA")
    colours = image.getpalette() if mode == "P" else None
    palette = np.array(colours, np.uint8).reshape(-1, 3) if colours else None
    return StoredImage(raster, palette, _orientation(image), lossy)


def _pixels(image: Image.Image, mode: str) -> np.ndarray:
    def array(part: Image.Image) -> np.ndarray:
        pixels = np.atleast_3d(np.asarray(part if part.mode == mode else part.convert(mode)))
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)

    first, *others = blocks(Window(0, 0, image.height, image.width))
    if not others:
        return array(image)
    # By blocks, since Pillow makes two more copies of what it hands to NumPy.
    corner = array(image.crop((0, 0, 1, 1)))
    pixels = np.empty((image.height, image.width, corner.shape[2]), corner.dtype)
    for window in (first, *others):
        pixels[window.slices] = array(image.crop((window.left, window.top, window.right, window.bottom)))
    return pixels


def _orientation(image: Image.Image) -> int:
    try:
        return int(Image.Image.getexif(image).get(_ORIENTATION_TAG, 1))
    except Exception:  # Viewers show a picture with broken metadata as it is stored.
        return 1


def _deep_png(file: io.BufferedReader, bands: int) -> ArrayRaster:
    import cv2

    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("the 16-bit pixels cannot be decoded")
    raster = ArrayRaster(np.ascontiguousarray(pixels[:, :, {2: [0, 3], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[bands]]))
    raster.has_alpha = bands != 3
    return raster


def _pnm(path: Path) -> ArrayRaster:
    """Pillow would stretch the values to 255, and cut 16-bit colours to 8."""
    import cv2

    check_fits(path.stat().st_size, path)
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("the pixels cannot be decoded")
    return ArrayRaster(np.ascontiguousarray(np.atleast_3d(pixels)[:, :, ::-1]))
