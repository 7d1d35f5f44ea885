"""PNG, JPEG, BMP, WebP, GIF and PNM files. Large PNGs and JPEGs are streamed to disk; the rest are decoded whole."""

import io
import logging
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from anysize.geometry import Window
from anysize.io.animations import Animation, may_be_animated
from anysize.io.axes import Axes, Plane
from anysize.io.disk_copy import PixelLayout, RowChunks, stream_to_disk
from anysize.io.georeference import MapMetadata, add_world_file, open_dataset, read_metadata
from anysize.io.memory import ByteCache, whole_image_bytes
from anysize.io.sidecars import find_sidecars
from anysize.io.source import PlaneRaster, Source, StoredImage, check_fits, check_shape, lazy_property
from anysize.io.streams import CAN_STREAM_JPEG, PNG_CHANNELS, find_png_chunks, stream_jpeg, stream_png
from anysize.io.web_tiles import georeference_by_name
from anysize.structures.raster import ArrayRaster, split_into_blocks

# `Image.open` would apply Pillow's pixel limit, which can be lifted only for the whole process.
_PILLOW_PLUGINS: dict[bytes, Callable[[io.BufferedReader], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
_GDAL_DRIVERS = {b"\x89": "PNG", b"\xff": "JPEG", b"B": "BMP", b"G": "GIF", b"R": "WEBP", b"P": "PNM"}
"""By the first byte of the file."""
_MAX_COPIED_BYTES = 1 << 32
"""The disk space in which the decoded frames of animations are kept."""
_STILL_AXES = Axes("YX", (1, 1))
_ORIENTATION_KEYS = ("exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp")
_KEPT_MODES = {"L", "LA", "P", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N"}
_CONVERTED_MODES = {"1": "L", "La": "LA", "PA": "RGBA", "RGBa": "RGBA"}
_PNM_MAGIC = re.compile(rb"P[1-6]\s")
_PNG_DEPTH_OFFSET, _PNG_COLOUR_TYPE_OFFSET = 24, 25
_BMP_UNCOMPRESSED, _BMP_BIT_FIELDS = 0, 3
_WHOLE_DECODE_COPIES = 4
"""A progressive JPEG needs this many times its decoded size: its coefficients, Pillow's image and the array."""

# Without a handler, libpng would print its warnings about colour profiles between our messages.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())
# Photo editors write colour profiles and histories that exceed Pillow's default limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_animations: ByteCache[Animation] = ByteCache(_MAX_COPIED_BYTES, lambda animation: animation.nbytes)


class PictureSource(Source):
    """A file in a common picture format. Its frames are time points, and sidecar files may place it on a map."""

    suffixes = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".pnm"})
    format_names = ("PNG", "JPEG", "BMP", "WebP", "GIF", "PNM")

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        if head.startswith(b"RIFF"):
            return head[8:12] == b"WEBP"
        return head.startswith(tuple(_PILLOW_PLUGINS)) or _PNM_MAGIC.match(head) is not None

    def list_files(self) -> list[Path]:
        sidecars = find_sidecars(self.path)
        return [self.path, *(sidecars.list_files() if sidecars.world or sidecars.pam else [])]

    @lazy_property
    def _animation(self) -> Animation | None:
        if not may_be_animated(self.head):
            return None
        plugin, stat = _find_plugin(self.head), self.path.stat()
        key = os.getpid(), self.path.absolute(), stat.st_ino, stat.st_mtime_ns, stat.st_size
        with self.path.open("rb") as file:
            if not getattr(plugin(file), "is_animated", False):
                return None
        return _animations.get(key, partial(Animation, self.path, plugin, from_pillow))

    def _read_axes(self) -> list[Axes]:
        return [_STILL_AXES if self._animation is None else Axes("TYXS", self._animation.shape)]

    def _read(self, array: int, plane: Plane) -> StoredImage:
        if (animation := self._animation) is None:
            stored = self._read_still()
        else:
            axes = self.arrays[array]
            stored = StoredImage(PlaneRaster(animation, axes, axes.select(plane), self.path), animation.palette)
            stored.raster.has_alpha = animation.has_alpha and stored.raster.channels == animation.shape[3]
        if (metadata := self._read_sidecars()) is not None:
            metadata.apply_to(stored.raster)
        elif place := georeference_by_name(self.path, stored.raster.size):
            MapMetadata(place).apply_to(stored.raster)
        # A world file describes the pixels as they are stored.
        orientation = stored.orientation if stored.raster.georeference is None else 1
        is_colour = stored.raster.channels >= 3
        return StoredImage(stored.raster, stored.palette, orientation, stored.lossy, is_colour=is_colour)

    def _read_sidecars(self) -> MapMetadata | None:
        sidecars = find_sidecars(self.path)
        if sidecars.world is None and sidecars.pam is None:
            return None
        metadata = MapMetadata()
        if sidecars.pam is not None:
            with open_dataset(self.path, _GDAL_DRIVERS[self.head[:1]]) as dataset:
                metadata = read_metadata(dataset)
            # GDAL also takes a transparent colour for nodata, but in a mask that is the background.
            if b"NoDataValue" not in sidecars.pam.read_bytes():
                metadata = metadata._replace(nodata=None)
        return add_world_file(metadata, sidecars)

    def _read_still(self) -> StoredImage:
        with self.path.open("rb") as file:
            head = file.peek()
            if _PNM_MAGIC.match(head):
                # Pillow would rescale the values to 255, and truncate 16-bit colours to 8 bits.
                check_fits(self.path.stat().st_size, self.path)
                return StoredImage(ArrayRaster(np.ascontiguousarray(_decode_with_opencv(self.path)[:, :, ::-1])))
            if head.startswith(b"BM") and (unusual := _read_unusual_bmp(self.path)) is not None:
                return unusual
            picture = _PillowFile(self.path, file)
            return picture.stream() or picture.decode()


def _find_plugin(head: bytes) -> Callable[[io.BufferedReader], Image.Image]:
    return next(plugin for magic, plugin in _PILLOW_PLUGINS.items() if head.startswith(magic))


class _PillowFile:
    """An open picture whose header Pillow has read."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path, self.file, self.head = path, file, file.peek()[:32]
        self.image = _find_plugin(self.head)(file)
        self.is_png, self.is_jpeg = self.image.format == "PNG", self.image.format == "JPEG"
        size, channels, dtype = (self.image.height, self.image.width), len(self.image.getbands()), np.dtype("u1")
        check_shape(size, channels, path)
        if self.is_png:
            channels = PNG_CHANNELS[self.head[_PNG_COLOUR_TYPE_OFFSET]]
            dtype = np.dtype("u2" if self.head[_PNG_DEPTH_OFFSET] == 16 else "u1")
        self.layout = PixelLayout(size, 3 if self.image.mode == "CMYK" else channels, dtype)

    def decode(self) -> StoredImage:
        """Decode the whole image into memory."""
        check_fits(self.layout.nbytes, self.path)
        if (pixels := self._decode_with_imagecodecs()) is not None:
            return StoredImage(ArrayRaster(pixels), orientation=_read_orientation(self.image), lossy=self.is_jpeg)
        stored = from_pillow(self.image, lossy=self.is_jpeg or self.head[8:16] == b"WEBPVP8 ")
        channels = self.layout.channels
        if self.layout.dtype == np.uint8 or channels == 1:
            return stored
        # Pillow truncates 16-bit PNGs of several bands to 8 bits. OpenCV keeps them, as BGR or BGRA.
        order = {2: [0, 3], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]
        pixels = np.ascontiguousarray(_decode_with_opencv(self.path)[:, :, order])
        return StoredImage(ArrayRaster(pixels, has_alpha=channels != 3), orientation=stored.orientation)

    def stream(self) -> StoredImage | None:
        """Open a large PNG or JPEG to be decoded to disk. Return None for other files, or if the disk is too full."""
        path, image, layout = self.path, self.image, self.layout
        if not (self.is_png or self.is_jpeg) or layout.nbytes <= whole_image_bytes():
            return None
        is_sequential = not (image.info.get("interlace") or image.info.get("progressive"))
        if is_sequential and self.is_png:
            depth, colour_type = self.head[_PNG_DEPTH_OFFSET], self.head[_PNG_COLOUR_TYPE_OFFSET]
            raster = stream_to_disk(layout, path, partial(stream_png, path, layout.size, depth, colour_type))
        elif is_sequential and image.mode != "CMYK" and CAN_STREAM_JPEG:
            raster = stream_to_disk(layout, path, partial(stream_jpeg, path, layout.size, layout.channels))
        else:
            check_fits(layout.nbytes, path)
            raster = stream_to_disk(layout, path, partial(_decode_whole, path), _WHOLE_DECODE_COPIES * layout.nbytes)
        if raster is None:
            return None
        raster.has_alpha = layout.channels in (2, 4)
        if self.is_png:
            # The EXIF chunk may follow the pixels, and Pillow has read only the header.
            for _, length in find_png_chunks(self.file, b"eXIf"):
                image.info["exif"] = self.file.read(length)
        colours = image.palette.palette if image.mode == "P" and image.palette else None
        palette = np.frombuffer(bytes(colours), np.uint8).reshape(-1, 3) if colours else None
        return StoredImage(raster, palette, _read_orientation(image), lossy=self.is_jpeg)

    def _decode_with_imagecodecs(self) -> np.ndarray | None:
        """Decode a plain grey or RGB file in half the time and memory that Pillow needs. Return None for others."""
        if (
            self.image.mode not in ("L", "RGB")
            or "transparency" in self.image.info
            or not (self.is_png or self.is_jpeg)
        ):
            return None
        self.file.seek(0)
        data = self.file.read()
        with suppress(RuntimeError, ValueError):
            # libjpeg would fill a truncated file with grey, so one without the end marker is left to Pillow.
            if self.is_jpeg and data.endswith(b"\xff\xd9"):
                return imagecodecs.jpeg8_decode(data)
            # Pillow finds EXIF data that follows the pixels only by decoding them.
            if self.is_png and self.head[_PNG_DEPTH_OFFSET] == 8 and b"eXIf" not in data:
                return imagecodecs.png_decode(data)
        return None


def _decode_whole(path: Path) -> RowChunks:
    with path.open("rb") as file:
        pixels = _PillowFile(path, file).decode().raster.read()
    yield pixels


def _decode_with_opencv(path: Path) -> np.ndarray:
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("the pixels cannot be decoded")
    return np.atleast_3d(pixels)


def from_pillow(image: Image.Image, lossy: bool = False) -> StoredImage:
    """Copy a PIL image's pixels, palette and orientation. Colour spaces other than grey and RGB become RGB."""
    image.load()
    mode = image.mode if image.mode in _KEPT_MODES else _CONVERTED_MODES.get(image.mode, "RGB")
    raster = ArrayRaster(_copy_pixels(image, mode), has_alpha=mode in ("LA", "RGBA"))
    colours = image.getpalette() if mode == "P" else None
    palette = np.array(colours, np.uint8).reshape(-1, 3) if colours else None
    return StoredImage(raster, palette, _read_orientation(image), lossy)


def _copy_pixels(image: Image.Image, mode: str) -> np.ndarray:
    def to_array(part: Image.Image) -> np.ndarray:
        pixels = np.atleast_3d(np.asarray(part if part.mode == mode else part.convert(mode)))
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)

    windows = list(split_into_blocks(Window(0, 0, image.height, image.width)))
    if len(windows) == 1:
        return to_array(image)
    # A large image is copied in blocks, because Pillow makes two more copies when converting to NumPy.
    example = to_array(image.crop((0, 0, 1, 1)))
    pixels = np.empty((image.height, image.width, example.shape[2]), example.dtype)
    for window in windows:
        pixels[window.slices] = to_array(image.crop((window.left, window.top, window.right, window.bottom)))
    return pixels


def _read_orientation(image: Image.Image) -> int:
    if image.format in ("PNG", "JPEG") and image.info.keys().isdisjoint(_ORIENTATION_KEYS):
        return 1
    try:
        # The PNG plugin overrides `getexif` with a version that decodes all the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with broken metadata as it is stored.
        return 1


def _read_unusual_bmp(path: Path) -> StoredImage | None:
    """Read an uncompressed BMP that Pillow rejects or misreads, and return None for any other.

    Pillow supports only common bit fields, and assumes one bit per pixel whenever the palette is black and white.
    """
    with path.open("rb") as file:
        head = file.read(160).ljust(160, b"\0")
        offset, header_bytes, width, height, bits, compression, colours = struct.unpack_from("<IIii2xHI12xI", head, 10)
        fields = struct.unpack_from("<III", head, 54)
        has_two_colours = compression == _BMP_UNCOMPRESSED and bits in (4, 8) and colours == 2
        has_rare_fields = compression == _BMP_BIT_FIELDS and bits in (16, 32) and fields != (0xFF0000, 0xFF00, 0xFF)
        has_known_header = 40 <= header_bytes <= 124  # From BITMAPINFOHEADER to BITMAPV5HEADER.
        if not (has_known_header and (has_two_colours or has_rare_fields)):
            return None
        check_shape((abs(height), width), 3, path)
        check_fits(abs(height) * width * 8, path)
        stride = (width * bits + 31) // 32 * 4  # Rows are padded to a multiple of 4 bytes.
        file.seek(offset)
        rows = np.frombuffer(file.read(stride * abs(height)), np.uint8).reshape(abs(height), stride)
    # Rows are stored from the bottom up, unless the height is negative.
    rows = np.ascontiguousarray(rows[:: -1 if height > 0 else 1])
    if has_two_colours:
        indices = rows if bits == 8 else np.stack([rows >> 4, rows & 15], axis=2).reshape(len(rows), -1)
        palette = np.frombuffer(head, np.uint8, 8, 14 + header_bytes).reshape(2, 4)[:, 2::-1]
        return StoredImage(ArrayRaster(indices[:, :width].copy()), palette.copy())
    packed = rows.view(f"<u{bits // 8}")[:, :width]
    bands = [np.rint((packed & field) * np.float32(255 / field)).astype(np.uint8) for field in fields]
    return StoredImage(ArrayRaster(np.stack(bands, axis=2)))
