"""What the scores of every task must satisfy for their confidence intervals."""

import numpy as np
import pytest


def assert_subsets_score_as_they_do_alone(score, images):
    """`score` takes a list of images, of which there are five."""
    scores, alone = score(images), score([images[0], images[2], images[3]]).as_json()
    for key, (value,) in scores.headline(np.array([[1.0, 0, 1, 1, 0]])).items():
        section, _, name = key.rpartition(".")
        expected = alone.get(section, alone)[name]
        assert np.isnan(value) if expected is None else value == pytest.approx(expected)
    low, high = next(iter(scores.as_json()["intervals"].values()))
    assert low < scores.primary_metric < high
    single = score(images[:1]).as_json()
    assert not any(single["intervals"].values()) and "too few images" in single["remarks"][-1]
