"""Mask values as settings give them and as messages name them."""

from collections.abc import Sequence

from anysize.data.masks.census import Census
from anysize.data.masks.planes import COLOUR, key_of, value_of
from anysize.errors import InputError
from anysize.findings import count, some
from anysize.structures import RawValue


def given_keys(values: Sequence[RawValue] | None, census: Census, is_ignore: bool) -> list[int] | None:
    """The keys of values from the settings. A colour given for palette masks stands for its index."""
    if values is None:
        return None
    in_colour = census.tally.keys.max(initial=0) >= COLOUR
    is_triple = len(values) == 3 and all(isinstance(value, int) and 0 <= value <= 255 for value in values)
    if is_ignore and is_triple and (in_colour or (census.palettes and len(set(values)) < 3)):
        values = [tuple(values)]  # type: ignore[list-item]
    palette = census.palette()
    colours = [] if palette is None else palette.tolist()
    keys = []
    for value in values:
        key = key_of(value)
        indices = [index for index, colour in enumerate(colours) if colour == key and isinstance(value, tuple)]
        keys.append(next((index for index in indices if index in census.tally.keys), indices[0] if indices else key))
    if not is_ignore and len(set(keys)) < len(keys):
        raise InputError(f"data.classes lists a value twice: {some(values)}", "List each value once.")
    return list(dict.fromkeys(keys))


def unknown_values(census: Census, keys: Sequence[int], which: str, remedy: str) -> InputError:
    holders = census.holders(keys) or list(census.held)
    own = [key for key in keys if key in census.held[holders[0]]] or keys
    cause = f"the mask holds the value {some(map(value_of, own))}, which {which}"
    others = f"; {count(len(holders), 'mask')} in all hold {some(map(value_of, keys))}" if len(holders) > 1 else ""
    return InputError(cause + others, remedy, holders[0].path)
