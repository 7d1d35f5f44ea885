"""The first pass over a dataset: which values its masks hold."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from anysize.data.masks.foreseen import Foreseen, foresee
from anysize.data.masks.pairing import File
from anysize.data.masks.planes import COLOUR, open_plane, pack
from anysize.data.masks.strays import Meant, check_recoverable, meant_values
from anysize.data.masks.tally import Tally, tally_of
from anysize.errors import InputError
from anysize.findings import Finding, count, none_readable
from anysize.io.scan_cache import Facts, visit_once

_KEYS_KEPT = 512


@dataclass
class Census:
    by_colour: bool
    """Whether palette masks were read by their colours."""
    tally: Tally = field(default_factory=lambda: Tally(np.zeros(0, np.int64), np.zeros((6, 0))))
    held: dict[File, np.ndarray] = field(default_factory=dict)
    """The keys of each readable mask; of a mask with very many, the commonest."""
    foreseen: dict[File, Foreseen] = field(default_factory=dict)
    palettes: dict[bytes, np.ndarray] = field(default_factory=dict)
    """Each palette met, as keys by index."""
    plain: int = 0
    """How many masks have no palette."""
    nodata: set[float] = field(default_factory=set)
    lossy: bool = False
    errors: list[InputError] = field(default_factory=list)

    def holders(self, keys: Collection[int]) -> list[File]:
        wanted = set(keys)
        return [file for file, own in self.held.items() if not wanted.isdisjoint(own.tolist())]

    def palette(self) -> np.ndarray | None:
        """The colour key of each index, where the masks were read as indices."""
        return max(self.palettes.values(), key=len, default=None)

    def meant(self, snap: bool) -> Meant:
        if not snap or not len(self.tally.keys):
            return Meant(self.tally.keys.tolist(), smeared=False)
        return meant_values(self.tally, self.lossy)

    def check_recoverable(self, meant: Meant) -> None:
        noisiest = max(self.held, key=lambda file: len(self.held[file]))
        check_recoverable(self.tally, meant.keys, self.lossy, noisiest.path)

    def stray_findings(self, kept: Collection[int]) -> list[Finding]:
        stray = ~np.isin(self.tally.keys, list(kept))
        if not stray.any():
            return []
        share = self.tally.pixels[stray].sum() / self.tally.pixels.sum()
        message = (
            f"{100 * share:.2g}% of mask pixels hold {count(int(stray.sum()), 'stray value')}, as smoothing and JPEG "
            "leave. They are snapped to the classes around them; data.classes keeps a value as a class."
        )
        return [Finding("warning", message, tuple(file.name for file in self.holders(self.tally.keys[stray].tolist())))]


def take_census(masks: Sequence[File], by_colour: bool = False) -> Census:
    """Read every mask: palette ones by index, unless `by_colour` or an index means different things in two files."""
    census = _read(masks, by_colour)
    if not census.held:
        raise none_readable(census.errors, "masks")
    return census if _indices_agree(census) else _read(masks, by_colour=True)


def _read(masks: Sequence[File], by_colour: bool) -> Census:
    def work(file: File) -> Facts:
        plane = open_plane(file.path, by_colour)
        tally = tally_of(plane.keys)
        stored = {"palette": plane.palette, "nodata": plane.nodata, "lossy": plane.lossy}
        return vars(tally) | stored | foresee(plane, tally.keys, file.path.name)

    census = Census(by_colour)
    waiting: list[Tally] = []
    for file, result in visit_once(masks, lambda file: [file.path], work, str(by_colour), "Reading masks"):
        if isinstance(result, InputError):
            census.errors.append(result)
            continue
        tally, palette, nodata = Tally(result["keys"], result["counts"]), result["palette"], result["nodata"]
        census.held[file] = tally.keys[np.argsort(-tally.pixels)[:_KEYS_KEPT]]
        if "size" in result:
            census.foreseen[file] = Foreseen.of(result, tally.keys)
        census.lossy |= result["lossy"]
        census.nodata |= set() if nodata is None else {nodata}
        if palette is None:
            census.plain += bool(tally.keys.any())
        elif palette.tobytes() not in census.palettes:
            census.palettes[palette.tobytes()] = pack(palette[None]).ravel().astype(np.int64)
        waiting.append(tally)
        if len(waiting) == 64:
            census.tally, waiting = Tally.sum([census.tally, *waiting]), []
    census.tally = Tally.sum([census.tally, *waiting])
    return census


def _indices_agree(census: Census) -> bool:
    longest, used = census.palette(), census.tally.keys
    if longest is None:
        return True
    if used.max(initial=0) >= COLOUR:
        return False
    used = used[(used >= 0) & (used < len(longest))]
    for palette in census.palettes.values():
        shared = used[used < len(palette)]
        if (palette[shared] != longest[shared]).any():
            return False
    # One colour under two indices comes from palettes that were cut short, unless all files say so.
    if len(census.palettes) > 1 and len(set(longest[used].tolist())) < len(used):
        return False
    # Beside grey masks, a grey palette holds the same values as they do.
    return not (census.plain and longest.max() < COLOUR and (longest != np.arange(len(longest))).any())
