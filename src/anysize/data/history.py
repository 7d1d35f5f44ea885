"""Which images a model was trained on and which were held out, by their content."""

import base64
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from anysize.data.dataset import Record
from anysize.data.digests import DIGEST_BYTES, format1_checksum, image_digests, short_digest
from anysize.geometry import Window
from anysize.settings import Settings


def pack(digests: Iterable[str]) -> str:
    """Digests as one string, of under 11 characters for each."""
    return base64.b64encode(bytes.fromhex("".join(sorted(set(digests))))).decode()


def _unpack(text: str) -> set[str]:
    data = base64.b64decode(text, validate=True)
    return {data[start : start + DIGEST_BYTES].hex() for start in range(0, len(data), DIGEST_BYTES)}


def count_packed(text: str) -> int:
    return len(_unpack(text))


def _check_packed(text: str) -> str:
    base64.b64decode(text, validate=True)
    return text


_Packed = Annotated[str, AfterValidator(_check_packed), Field(repr=False)]


class ImageUse(NamedTuple):
    """What a model has done with one image."""

    trained: bool = False
    held_out: bool = False
    """Both hold for an image that was in both splits."""
    regions: tuple[Window, Window] | None = None
    """The training and validation regions of an image that was split by region."""
    buffer: bool = False
    """The image was in neither split, because it adjoins or overlaps images of both."""

    @property
    def is_known(self) -> bool:
        return self.trained or self.held_out or self.buffer or self.regions is not None


class ImageHistory(Settings):
    """The images that a model and its ancestors have used. It holds digests, and no name or path."""

    trained: _Packed = ""
    held_out: _Packed = ""
    buffer: _Packed = ""
    regions: dict[str, tuple[Window, Window]] = Field(default_factory=dict)
    has_checksums: bool = False
    """Some of the digests come from a checkpoint of format 1, and are of a file's checksum instead of its pixels."""

    def look_up(self, records: Sequence[Record]) -> list[ImageUse]:
        trained, held_out, buffer = map(_unpack, (self.trained, self.held_out, self.buffer))
        if not (trained or held_out or self.regions):
            return [ImageUse()] * len(records)
        uses = []
        for record, digest in zip(records, image_digests(records), strict=True):
            keys = {digest, short_digest(*format1_checksum(record.image))} if self.has_checksums else {digest}
            uses.append(
                ImageUse(bool(keys & trained), bool(keys & held_out), self.regions.get(digest), digest in buffer)
            )
        return uses

    def add(self, images: Iterable[tuple[str, str, Window | None]]) -> "ImageHistory":
        """The history after a run on `images`: each one's split (or `buffer`), digest and region (None if whole)."""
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
            held_out=pack(_unpack(self.held_out) - whole["train"] - regions.keys() | whole["val"]),
            regions=regions,
            has_checksums=self.has_checksums,
        )

    def for_fine_tuning(self) -> "ImageHistory":
        """The history that a new run inherits: an image that was ever trained on is no longer held out."""
        trained = _unpack(self.trained)
        regions = {digest: pair for digest, pair in self.regions.items() if digest not in trained}
        return self.model_copy(update={"held_out": pack(_unpack(self.held_out) - trained), "regions": regions})
