"""`check` asks where labels look partial or scribbled, and only there."""

import numpy as np
import pytest
from PIL import Image

from fixtures_data import save
from labelling import check, list_remedies
from tissue import (
    RINGS,
    STROKES,
    outlines,
    write_labels,
)


@pytest.mark.parametrize(
    ("form", "task", "shapes", "kind", "answer"),
    [
        ("ids", "instance", outlines(), "polygon", "data.coverage=partial"),
        ("classes", "semantic", outlines(), "polygon", "data.coverage=partial"),
        ("classes", "semantic", STROKES, "linestrip", "data.coverage=scribbles"),
        ("ids", "instance", STROKES, "linestrip", "data.coverage=scribbles"),
        ("qupath", "semantic", STROKES, "linestrip", "data.coverage=scribbles"),
    ],
)
def test_check_asks_and_each_answer_works(tmp_path, form, task, shapes, kind, answer):
    write_labels(tmp_path, form, shapes, kind)
    remedies = list_remedies(check, tmp_path, task=task)
    assert remedies == [answer, "data.coverage=complete"]
    for remedy in remedies:
        assert check(tmp_path, remedy, task=task)["task"] == task


def test_complete_outlines_and_thin_structures_are_not_asked_about(tmp_path):
    write_labels(tmp_path / "discs", "ids", outlines(range(len(RINGS))))
    assert check(tmp_path / "discs", task="instance")["objects"] == 2 * len(RINGS)
    write_labels(tmp_path / "cracks", "classes", STROKES, "linestrip")
    for path in (tmp_path / "cracks/images").iterdir():
        mask = np.asarray(Image.open(tmp_path / "cracks/masks" / path.name))
        save(path, np.asarray(Image.open(path)) // (1 + mask[:, :, None]))
    assert len(check(tmp_path / "cracks", task="semantic")["classes"]) == 3
