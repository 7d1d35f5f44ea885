import numpy as np
import pytest
import torch
from pycocotools.coco import COCO

import anysize
from annotating import opened
from anysize.errors import InputError
from anysize.plan.rules.instance import choose_duplicate_cover
from maskrcnn_kit import TINY, write_boxes

UNTAUGHT = {"train.lr": 1e-9, "instance.min_score": 0}
"""Random weights find objects. After a step or two of learning, they find none."""
HEADS = {
    "maskrcnn-plain": TINY | UNTAUGHT | {"model.head.min_score": 0},
    "mask2former-plain": UNTAUGHT | {"model.backbone.widths": [8, 8, 8, 8, 8]},
}


@pytest.mark.parametrize("name", HEADS)
def test_from_labels_to_tiled_predictions(tmp_path, name):
    data = write_boxes(tmp_path / "data", empty=(1,))
    model = anysize.train(data, model=name, pretrained=False, steps=2, out=tmp_path / "run", set=HEADS[name])
    assert "Prediction" in (tmp_path / "run/report.html").read_text("utf-8")
    scores = model.evaluate(data, tile=40, tta=True)
    assert (scores["images"], scores["objects"], list(scores["per_class"])) == (1, 2, ["part"])
    assert scores["score_threshold"] == anysize.load(tmp_path / "run").plan.instance.score_threshold

    model.predict_files(data / "val", tmp_path / "out", tile=40, overlay=True, ids=True)
    written = COCO(str(tmp_path / "out/predictions.json")).dataset["annotations"]
    result = model.predict(data / "val/4.bmp", tile=40)
    assert [entry["score"] for entry in written] == result.candidates.scores.tolist()
    assert len(written) > 0
    assert model.predict(np.zeros((1, 1, 3), np.uint8)).overlay().shape == (1, 1, 3)

    with torch.no_grad():
        next(model.network.backbone.parameters()).fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        model.predict(data / "val/4.bmp")


@pytest.mark.parametrize(("count", "chosen"), [(1, []), (12, [1])])
def test_labels_that_nest_let_predictions_nest(tmp_path, count, chosen):
    dataset = opened(write_boxes(tmp_path, count=count))
    assert [choice.value for choice in choose_duplicate_cover(dataset).values()] == chosen
