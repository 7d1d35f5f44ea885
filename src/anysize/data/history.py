"""Identifying images by their content, and recording which of them a model was trained on and which were held out.

The digests are of decoded pixels, so they survive copying, renaming and lossless saving. Models store them, so the way
in which they are computed must never change.
"""

import base64
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import AfterValidator, Field

from anysize.data.dataset import Record
from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.digest import raster_digest, value_digest
from anysize.io.open import open_raster
from anysize.io.scan_cache import Dependency, scan_with_cache
from anysize.settings import Settings
from anysize.structures.raster import Raster

T = TypeVar("T")

_DIGEST_BYTES = 8
_MAX_IMAGE_BLOCKS = 64
_CHECKSUM_CHUNK_BYTES = 1 << 12
_CHECKSUM_IMAGE_CHUNKS, _CHECKSUM_LABEL_CHUNKS = 4, 1 << 14
_are_postponed = ContextVar("are_postponed", default=False)


def short_digest(*values: object) -> str:
    return value_digest(*values)[: 2 * _DIGEST_BYTES]


def image_digest(image: Raster) -> str:
    return raster_digest(image, _MAX_IMAGE_BLOCKS)


@contextmanager
def postpone_digests() -> Iterator[None]:
    """Within the block, the survey does not identify still pictures. `image_digests` reads them again if need be."""
    token = _are_postponed.set(True)
    try:
        yield
    finally:
        _are_postponed.reset(token)


def are_digests_postponed() -> bool:
    return _are_postponed.get()


def image_digests(records: Sequence[Record]) -> list[str]:
    """Return the digest of each record's whole image. Only the images whose records have no digest are read."""
    refs = [record.ref for record in records if record.digest is None]
    digests = cached_digests(
        refs, lambda ref: [ref], lambda ref: image_digest(open_raster(ref)), "", "Identifying images"
    )
    by_ref = dict(zip(refs, digests, strict=True))
    return [record.digest or by_ref[record.ref] for record in records]


def cached_digests(
    items: Sequence[T],
    sources: Callable[[T], Sequence[Dependency]],
    digest: Callable[[T], str],
    context: str,
    title: str,
) -> list[str]:
    """Return the digest of each item. It is computed again only when the item's `sources` or the `context` change."""
    if not items:
        return []
    digests = []
    for _, result in scan_with_cache(items, sources, lambda item: {"digest": digest(item)}, context, title):
        if isinstance(result, InputError):
            raise result
        digests.append(result["digest"])
    return digests


def format1_checksum(path: Path, *, is_label: bool = False) -> tuple[int, int]:
    """Return a file's size and CRC, as format 1 checkpoints store them. A large file is only sampled."""
    size, chunks = path.stat().st_size, _CHECKSUM_LABEL_CHUNKS if is_label else _CHECKSUM_IMAGE_CHUNKS
    with path.open("rb") as file:
        if size <= chunks * _CHECKSUM_CHUNK_BYTES:
            return size, zlib.crc32(file.read())
        checksum = 0
        for chunk in range(chunks):
            file.seek((size - _CHECKSUM_CHUNK_BYTES) * chunk // (chunks - 1))
            checksum = zlib.crc32(file.read(_CHECKSUM_CHUNK_BYTES), checksum)
        return size, checksum


def pack(digests: Iterable[str]) -> str:
    """Encode a set of digests as one string, with under 11 characters for each."""
    return base64.b64encode(bytes.fromhex("".join(sorted(set(digests))))).decode()


def _unpack(text: str) -> set[str]:
    data = base64.b64decode(text, validate=True)
    return {data[start : start + _DIGEST_BYTES].hex() for start in range(0, len(data), _DIGEST_BYTES)}


def count_packed(text: str) -> int:
    return len(_unpack(text))


def _check_packed(text: str) -> str:
    base64.b64decode(text, validate=True)
    return text


_PackedDigests = Annotated[str, AfterValidator(_check_packed), Field(repr=False)]


class ImageUse(NamedTuple):
    """How a model has used one image."""

    trained: bool = False
    held_out: bool = False
    """An image that was in both splits is both trained on and held out."""
    regions: tuple[Window, Window] | None = None
    """The training and validation regions of an image that was split by region."""
    buffer: bool = False
    """Whether the image was in neither split, because it adjoins or overlaps images of both."""
    related: bool = False
    """Whether it is a near-duplicate of a training image, or from the same source."""

    @property
    def is_known(self) -> bool:
        return self.trained or self.held_out or self.buffer or self.regions is not None


class ImageHistory(Settings):
    """The images that a model, and the models that it was fine-tuned from, have used. It stores no names or paths."""

    trained: _PackedDigests = ""
    held_out: _PackedDigests = ""
    buffer: _PackedDigests = ""
    related: _PackedDigests = ""
    calibrated: _PackedDigests = ""
    """The images on which `evaluate --save` chose the threshold, in place of those that were held out."""
    regions: dict[str, tuple[Window, Window]] = Field(default_factory=dict)
    has_checksums: bool = False
    """Whether some digests come from a checkpoint of format 1, and are of a file's checksum instead of its pixels."""

    def look_up(self, records: Sequence[Record]) -> list[ImageUse]:
        trained, held_out, buffer, related = map(_unpack, (self.trained, self.held_out, self.buffer, self.related))
        if not (trained or held_out or self.regions):
            return [ImageUse()] * len(records)
        uses = []
        for record, digest in zip(records, image_digests(records), strict=True):
            keys = {digest}
            if self.has_checksums and record.image.is_file():
                keys.add(short_digest(*format1_checksum(record.image)))
            regions = self.regions.get(digest)
            uses.append(
                ImageUse(bool(keys & trained), bool(keys & held_out), regions, digest in buffer, digest in related)
            )
        return uses

    def with_calibration_images(self, records: Sequence[Record], *, keep_earlier: bool) -> "ImageHistory":
        earlier = _unpack(self.calibrated or self.held_out) if keep_earlier else set()
        return self.model_copy(update={"calibrated": pack([*earlier, *image_digests(records)])})

    def count_calibration_images(self, records: Sequence[Record]) -> int:
        """Return how many of the records are among the images that the stored threshold was chosen on."""
        if self.calibrated:
            calibrated = _unpack(self.calibrated)
            return sum(digest in calibrated for digest in image_digests(records))
        return sum(use.held_out or use.regions is not None for use in self.look_up(records))

    def add(self, images: Iterable[tuple[str, str, Window | None]], related: Sequence[Record] = ()) -> "ImageHistory":
        """Return the history after a run. Each image is its split or `buffer`, its digest, and its region or None.

        `related` are the scored images that are related to its training images.
        """
        whole: dict[str, set[str]] = {"train": set(), "val": set(), "buffer": set()}
        parts: dict[str, dict[str, Window]] = {"train": {}, "val": {}}
        for split, digest, region in images:
            if region is None:
                whole[split].add(digest)
            else:
                parts[split][digest] = region
        regions = {digest: pair for digest, pair in self.regions.items() if digest not in whole["train"]}
        regions |= {digest: (region, parts["val"][digest]) for digest, region in parts["train"].items()}
        trained = _unpack(self.trained) | whole["train"]
        return ImageHistory(
            trained=pack(trained),
            buffer=pack((_unpack(self.buffer) | whole["buffer"]) - trained - whole["val"]),
            held_out=pack((_unpack(self.held_out) - whole["train"] - regions.keys()) | whole["val"]),
            related=pack(_unpack(self.related).union(image_digests(related)) - trained),
            regions=regions,
            has_checksums=self.has_checksums,
        )

    def for_fine_tuning(self) -> "ImageHistory":
        """Return the history that a new run inherits, in which an image that was ever trained on is not held out."""
        trained = _unpack(self.trained)
        regions = {digest: pair for digest, pair in self.regions.items() if digest not in trained}
        return self.model_copy(update={"held_out": pack(_unpack(self.held_out) - trained), "regions": regions})
