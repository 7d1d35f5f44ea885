"""Noticing mask values that are read as separate classes, though nobody could tell them apart by eye."""

import numpy as np

from anysize.findings import Finding, some
from anysize.structures import Schema

_MAX_COLOUR_STEP, _MAX_GREY_STEP = 8, 2
_MIN_GREY = 32
"""Lower values are class numbers, which differ by one as a rule."""


def find_similar_values(schema: Schema) -> list[Finding]:
    """Warn of unnamed classes whose grey levels or colours are nearly equal, with the names that would merge them."""
    from scipy.sparse.csgraph import connected_components

    unnamed = [index for index, entry in enumerate(schema.classes) if entry.name.startswith("class ")]
    names = [f"class{index}" if index in unnamed else name for index, name in enumerate(schema.names)]
    unnamed = [index for index in unnamed if np.any(schema.classes[index].value)]  # Black is like no other value.
    if len(unnamed) < 2 or len(schema.classes) > _MIN_GREY:
        return []
    values = np.array([np.atleast_1d(schema.classes[index].value) for index in unnamed], np.int64)
    steps = np.abs(values[:, None] - values).max(axis=2)
    if values.shape[1] == 1:
        is_similar = (steps <= _MAX_GREY_STEP) & (values >= _MIN_GREY) & (values.T >= _MIN_GREY) & (values <= 255)
    else:
        # Class numbers may be saved in one band, with zeros in the others.
        is_similar = (steps <= _MAX_COLOUR_STEP) & (values.any(axis=0).sum() > 1)
    groups = connected_components(is_similar)[1]
    sizes = np.bincount(groups)
    # A run of three or more grey levels is a numbering too.
    similar = np.flatnonzero(sizes[groups] == 2 if values.shape[1] == 1 else sizes[groups] > 1)
    if not len(similar):
        return []
    for position in similar:
        names[unnamed[position]] = names[unnamed[int(np.argmax(groups == groups[position]))]]
    listed = some(schema.classes[unnamed[position]].value for position in similar)
    message = (
        f"The mask values {listed} look alike, but are read as separate classes. If they are one class, add "
        f'--set "data.names=[{",".join(names)}]". If they differ, give each its own name in the same way.'
    )
    return [Finding("warning", message)]
