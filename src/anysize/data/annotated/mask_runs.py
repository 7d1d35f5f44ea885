"""Reading mask files into run lengths, which are small enough to hold for a whole dataset and to cache."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from anysize.data.annotated.documents import Tally
from anysize.data.annotated.shapes import Runs
from anysize.data.annotated.spans import Spans
from anysize.errors import InputError
from anysize.geometry import Size
from anysize.io.scan_cache import Facts, visit_once

T = TypeVar("T")
Tag = tuple[int, int]
"""Two numbers that the caller knows a region by."""
Regions = Iterable[tuple[Tag, Spans, Size]]


def read_regions(
    items: Sequence[T], files: Callable[[T], Sequence[Path]], find: Callable[[T], Regions], context: str, tally: Tally
) -> dict[T, list[tuple[Tag, Runs]]]:
    """What `find` gives for each item that can be read. `context` is all that it depends on, the files apart."""

    def work(item: T) -> Facts:
        found = [(tag, Runs.of(spans, size)) for tag, spans, size in find(item)]
        rows = [(*tag, *runs.size, len(runs.counts)) for tag, runs in found]
        counts = np.concatenate([np.zeros(0, np.uint8), *(runs.counts for _, runs in found)])
        return {"rows": np.array(rows, np.int64).reshape(-1, 5), "counts": counts}

    results = {}
    for item, facts in visit_once(items, files, work, context, "Finding objects"):
        if isinstance(facts, InputError):
            tally.fail(facts)
            continue
        counts = np.split(facts["counts"], np.cumsum(facts["rows"][:, 4]))
        rows = zip(facts["rows"].tolist(), counts, strict=False)
        results[item] = [((row[0], row[1]), Runs(own, (row[2], row[3]))) for row, own in rows]
    if not results:
        raise tally.failures[0]
    return results
