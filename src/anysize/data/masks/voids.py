"""Which mask values mean "unlabelled"."""

from collections.abc import Sequence

from anysize.data.masks.census import Census
from anysize.data.masks.given import given_keys
from anysize.data.masks.legend import Legend
from anysize.data.masks.planes import COLOUR, value_of
from anysize.findings import Finding, some
from anysize.formats.settings import DataSettings


def _usual_voids(found: Sequence[int], census: Census) -> list[int]:
    """The values that mean "unlabelled" by custom: 255 beside class numbers, negative numbers, declared nodata."""
    odd = [key for key in found if key < 0 or key in (255, 65535) or (key and key in census.nodata)]
    ids = [key for key in found if key not in odd]
    if len(ids) < 2 or ids[-1] >= COLOUR:
        return [key for key in odd if key < 0 and len(found) > 2]
    numbered = ids[-1] < 255 and (ids[-1] <= 40 or len(ids) >= ids[-1] / 4 or bool(census.palettes and len(ids) > 2))
    return [key for key in odd if key != 255 or numbered or key in census.nodata]


def decide_voids(
    census: Census, found: list[int], listed: list[int] | None, legend: Legend, settings: DataSettings
) -> tuple[list[int], list[Finding]]:
    by_custom = listed is None and not legend.labels
    usual = _usual_voids(found, census) if by_custom else [key for key in found if key == 255 or key < 0]
    if listed is None and max(found, default=0) >= COLOUR:
        usual = []
    usual = [*legend.voids(), *(key for key in usual if key not in legend.labels)]
    usual = [key for key in usual if key not in (listed or ())]
    given = given_keys(settings.ignore, census, is_ignore=True)
    ignore = usual if given is None else given
    if settings.reduce_zero_label:
        ignore = list(dict.fromkeys([0, *ignore, *(key for key in found if key == 255 and given is None)]))
    findings = []
    pixels = dict(zip(census.tally.keys.tolist(), census.tally.pixels / max(census.tally.pixels.sum(), 1), strict=True))
    if held := [key for key in ignore if key in pixels]:
        share = sum(pixels[key] for key in held)
        message = f"Unlabelled, so ignored in loss and scores: {some(map(value_of, held))} ({share:.1%} of pixels)."
        findings.append(Finding("note", message + " data.ignore=[] ignores nothing." * bool(given is None and usual)))
    if absent := [key for key in given or () if key not in pixels and key not in (0, 255)]:
        findings.append(Finding("warning", f"data.ignore lists {some(map(value_of, absent))}, which no mask holds."))
    if given and (kept := [key for key in usual if key not in ignore]):
        findings.append(
            Finding("warning", f"{some(map(value_of, kept))} is read as a class, since data.ignore does not list it.")
        )
    if given is None and by_custom and 255 in found and 255 not in ignore and len(found) > 2 and found[-1] < COLOUR:
        findings.append(Finding("note", "255 is read as a class. If it means unlabelled, use --set data.ignore=255."))
    return ignore, findings
