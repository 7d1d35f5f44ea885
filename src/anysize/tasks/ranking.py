"""The columns of `summary.csv` that say which images are the most worth correcting."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from anysize.analysis.ranking import describe_image, estimate_object_errors, rank_images
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.writer import Lines, SpooledLines

RANKING_COLUMNS = "uncertainty", "rank"


def ranking_lines(image: Raster, uncertainty: float) -> Lines:
    description = describe_image(image)
    return {"ranking": [json.dumps([round(uncertainty, 4), description and description.hex()])]}


def ranking_lines_of_objects(image: Raster, candidates: Objects) -> Lines:
    assert candidates.scores is not None
    return ranking_lines(image, estimate_object_errors(candidates.scores))


def rank_summary_rows(planes: Sequence[SpooledLines]) -> list[tuple[float, int]]:
    """Return the `RANKING_COLUMNS` of each summary row. A volume is as uncertain as its slices are on average."""
    uncertainties, descriptions, slices = [], [], list[Any]()
    for part in planes:
        slices += part.read("ranking")
        for _ in part.read("summary"):
            description = slices[len(slices) // 2][1] if slices else None
            uncertainties.append(round(sum(value for value, _ in slices) / max(len(slices), 1), 4))
            descriptions.append(description and bytes.fromhex(description))
            slices = []
    return list(zip(uncertainties, rank_images(np.array(uncertainties), descriptions).tolist(), strict=True))
