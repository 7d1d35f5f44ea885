import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

from anysize.metrics.semantic import SemanticScores, confusion_matrix
from anysize.structures import IGNORE, Schema
from drawn import random_model, write_discs

ORACLES = {
    "iou": metrics.jaccard_score,
    "dice": metrics.f1_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
}


def schema(count, **more):
    return Schema(classes=[{"name": str(value), "value": value} for value in range(count)], **more)


@given(st.integers(2, 6), st.integers(5, 300), st.integers(0, 999))
def test_scores_agree_with_scikit_learn(count, pixels, seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.integers(IGNORE, count, pixels), rng.integers(0, count, pixels)
    truth[0] = 0
    scores = SemanticScores(schema(count + 1), confusion_matrix(truth, predicted, count + 1), per_image={}).as_json()
    truth, predicted = truth[truth != IGNORE], predicted[truth != IGNORE]
    defined = {"precision": np.unique(predicted), "recall": np.unique(truth)}
    for key, oracle in ORACLES.items():
        labels = defined.get(key, np.union1d(truth, predicted))
        expected = 100 * oracle(truth, predicted, labels=labels, average=None)
        assert [scores["per_class"][str(label)][key] for label in labels] == pytest.approx(expected)
        assert scores[f"m{key}"] == pytest.approx(expected.mean())
        assert scores["per_class"][str(count)][key] is None
    assert scores["pixel_accuracy"] == pytest.approx(100 * metrics.accuracy_score(truth, predicted))


def test_the_mean_is_also_given_without_the_background():
    scores = SemanticScores(
        schema(2, background=0), np.array([[3 << 33, 0], [1 << 33, 1 << 33]]), per_image={}
    ).as_json()
    assert (scores["miou"], scores["miou_without_background"]) == (62.5, 50)


def test_evaluate_scores_the_masks_that_predict_writes(tmp_path):
    data = write_discs(tmp_path / "data", counts=(2, 8))
    model = random_model(tmp_path, bands=1, data__scale=0.7)
    written = model.predict_files(data / "images/validation", tmp_path / "out", tile=20)
    predicted = np.ravel([Image.open(path) for path in written])
    truth = np.ravel([Image.open(data / "annotations/validation" / f"{path.stem}.bmp") for path in written])
    evaluation = model.evaluate(data, tile=20)
    assert evaluation.images == 8
    assert evaluation.miou == pytest.approx(100 * metrics.jaccard_score(truth, predicted, average="macro"))
