"""Choosing an image's bands by name or by number, and matching them to those of a model."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from anysize.errors import InputError
from anysize.findings import count, some
from anysize.structures import InputSpec
from anysize.structures.raster import Raster

BandNames = tuple[str | None, ...]

RGB = ("red", "green", "blue")
_GENERIC_NAME = re.compile(
    r"(band|channel|chan|ch|c|layer|lyr|sample|plane|page|image)\d*|\d{0,2}|gr[ae]y|alpha|undefined|unknown|unnamed|none"
)
_ALIASES = {"r": "red", "g": "green", "b": "blue", "nearinfrared": "nir"}


@lru_cache(maxsize=4096)
def make_band_key(name: str | None) -> str | None:
    """Return the form in which names are compared, without case, separators and leading zeros: `B02` equals `b2`."""
    if name is None:
        return None
    key = re.sub(r"[\s_:#()\[\]-]+|(?<![\d.])0+(?=\d)", "", name.casefold())
    return _ALIASES.get(key, key)


@lru_cache(maxsize=256)
def drop_generic_names(names: BandNames) -> BandNames:
    """Replace the names that only number a band, or that several bands share, by None. Return () if none is left."""
    if names == tuple(f"b{number + 1}" for number in range(len(names))):
        return ()  # GIS programs number bands like this, while satellites' bands have a capital B.
    keys = [make_band_key(name) for name in names]
    repeats = Counter(keys)
    kept = tuple(
        None if key is None or repeats[key] > 1 or _GENERIC_NAME.fullmatch(key) else name
        for name, key in zip(names, keys, strict=True)
    )
    return kept if any(kept) else ()


def find_requested_bands(image: Raster, requested: Sequence[str], name: str | Path) -> list[int]:
    """Return the index of each band that `--bands` gives by its name or its number."""
    meaningful = [make_band_key(band) for band in drop_generic_names(image.band_names)]
    keys = [make_band_key(band) for band in image.band_names]
    indices = []
    for band in requested:
        key = make_band_key(band)
        if band.isdecimal() and 1 <= int(band) <= image.channels:
            indices.append(int(band) - 1)
        elif key in meaningful or (not band.isdecimal() and keys.count(key) == 1):
            indices.append(keys.index(key))
        else:
            remedy = f"Give --bands {'names, or ' if any(keys) else ''}numbers from 1 to {image.channels}."
            raise InputError(f"the image has no band '{band}'; it has {_describe_bands(image)}", remedy, name)
    return indices


def match_bands(image: Raster, spec: InputSpec, requested: Sequence[str] | None, name: str | Path) -> list[int]:
    """Return the indices of the image's bands that become the model's bands, in the model's order.

    If the image's bands are to be taken as they are, or converted between grey and RGB, these are all its indices.
    """
    names = drop_generic_names(image.band_names)
    if requested:
        indices = find_requested_bands(image, requested, name)
        if len(indices) != spec.channels and not {len(indices), spec.channels} <= {1, 3}:
            cause = f"--bands gives {count(len(indices), 'band')}, and the model takes {_describe_model(spec)}"
            raise InputError(cause, "Give one band for each of the model's.", name)
        if names and not any(band.isdecimal() for band in requested):
            order = _match_names(tuple(names[index] for index in indices), spec.band_names)
            return [indices[position] for position in order] if order else indices
        return indices

    everything = list(range(image.channels))
    if names and spec.band_names:
        if order := _match_names(names, spec.band_names):
            is_only_alpha_dropped = image.has_alpha and order == everything[:-1] and len(order) in (1, 3)
            return everything if is_only_alpha_dropped else order
        keys = set(map(make_band_key, names))
        missing = [band for band in spec.band_names if band and make_band_key(band) not in keys]
        cause = f"the model needs {_describe_model(spec)}, and the image has {_describe_bands(image)}"
        if missing:
            cause = f"the image has no band named {some(missing)}: {cause}"
        raise InputError(cause, _suggest_numbers(image, spec), name)
    if spec.selection and spec.file_bands in (image.channels, image.channels - image.has_alpha):
        return [number - 1 for number in spec.selection]
    if image.channels != spec.channels and not _is_convertible(image, names, spec):
        verb = "is" if spec.channels == 1 else "are"
        cause = f"the image has {_describe_bands(image)}, where {_describe_model(spec)} {verb} expected"
        raise InputError(cause, _suggest_numbers(image, spec), name)
    return everything


def _is_convertible(image: Raster, names: BandNames, spec: InputSpec) -> bool:
    """Return whether the image and the model differ only by alpha, or as grey differs from RGB."""
    colour_bands = image.channels - image.has_alpha
    if not {colour_bands, spec.channels} <= {1, 3}:
        return False
    if colour_bands == spec.channels or not spec.levels:
        return True
    # Three stains have no grey version, and one stain cannot stand for three.
    three_names = names[:3] if colour_bands == 3 else spec.band_names
    return not spec.selection and tuple(map(make_band_key, three_names)) in ((), RGB)


def _match_names(names: BandNames, wanted: BandNames) -> list[int] | None:
    """Return the position of each wanted band, or None if one is missing. Unnamed bands are matched in order."""
    keys = [make_band_key(name) for name in names]
    unnamed = [position for position, key in enumerate(keys) if key is None]
    order = []
    for key in map(make_band_key, wanted):
        if key is None and unnamed:
            order.append(unnamed.pop(0))
        elif key is not None and key in keys:
            order.append(keys.index(key))
        else:
            return None
    return order


def _list_names(names: BandNames) -> str:
    return f" ({some((name or 'unnamed' for name in names), 16)})" if any(names) else ""


def _describe_bands(image: Raster) -> str:
    return count(image.channels, "band") + _list_names(image.band_names)


def _describe_model(spec: InputSpec) -> str:
    return count(spec.channels, "band") + _list_names(spec.band_names)


def _suggest_numbers(image: Raster, spec: InputSpec) -> str:
    if image.channels < spec.channels:
        return "Give an image with the bands of the training images. Only grey, RGB and alpha are converted."
    # The example keeps the bands that do match by name in their places.
    keys = [make_band_key(band) for band in drop_generic_names(image.band_names)]
    wanted = [make_band_key(band) for band in spec.band_names or (None,) * spec.channels]
    matched = [keys.index(key) if key and key in keys else None for key in wanted]
    spare = (index for index in range(image.channels) if index not in matched)
    numbers = ",".join(str((next(spare) if index is None else index) + 1) for index in matched)
    return f"If the right bands are there, give their numbers in the model's order, such as --bands {numbers}."
