"""An image that is denser than the training data is counted in full."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import anysize

STORED = Path(__file__).parents[1] / "stored"


def boxes(count, grid=8):
    """Bright boxes like those that the stored model was trained on, in `count` cells of a square grid."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(20, 40, (32 * grid, 32 * grid, 3), dtype=np.uint8)
    for place in rng.permutation(grid**2)[:count]:
        top, left = (32 * cell + 6 for cell in divmod(place, grid))
        pixels[top : top + rng.integers(14, 20), left : left + rng.integers(14, 20)] += 100
    return pixels


def model_with(folder, **head):
    folder = shutil.copytree(STORED / "format1/instance", folder / "model")
    plan = yaml.safe_load((folder / "plan.yaml").read_text())
    plan["model"]["head"] |= head
    (folder / "plan.yaml").write_text(yaml.safe_dump(plan))
    return anysize.load(folder)


def cells(result):
    """The cell of the grid that each object lies in."""
    return sorted(map(tuple, (result.centres // 32).tolist()))


@pytest.mark.parametrize("options", [{"whole": True}, {"tile": 192}])
@pytest.mark.parametrize(
    "head", [{"proposals": 30}, {"proposals": 200, "max_objects": 20}], ids=["proposals", "objects"]
)
def test_every_object_is_found_once(tmp_path, capsys, head, options):
    found = cells(model_with(tmp_path, **head).predict(boxes(64), **options))
    assert found == [(column, row) for column in range(8) for row in range(8)]
    assert "limit" not in capsys.readouterr().err


def test_an_exported_graph_counts_as_its_model_does():
    found, expected = (
        anysize.load(path).predict(boxes(64), whole=True, device="cpu")
        for path in (STORED / "format1-release/instance/model.onnx", STORED / "format1-release/instance")
    )
    assert len(found) == pytest.approx(64, abs=3)
    assert cells(found) == cells(expected)


def test_a_tile_that_loses_nothing_is_unchanged(tmp_path):
    model, image = model_with(tmp_path), boxes(10)
    redone, once = (model.predict(image, whole=True, set={"instance.redo_crowded": redo}) for redo in (True, False))
    assert len(redone) == 10
    assert redone.candidates.scores.tolist() == once.candidates.scores.tolist()


def test_a_limit_that_binds_is_reported_with_a_remedy_that_works(tmp_path, capsys):
    """Imported models keep their duplicates, as this one does here, and so give what their own library gives."""
    model, settings = model_with(tmp_path, proposals=200, max_objects=20), {"instance.duplicate_iou": 1}
    assert len(model.predict(boxes(64), whole=True, set=settings)) == 20
    message = capsys.readouterr().err
    assert "limit of 20" in message and "--set instance.redo_crowded=true" in message
    assert len(model.predict(boxes(64), whole=True, set=settings | {"instance.redo_crowded": True})) == 64
