import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anysize import InputError
from anysize.ops.fields import best_class, require_finite


@given(st.integers(1, 160), st.integers(1, 40), st.integers(1, 40))
def test_the_best_class_is_the_first_of_the_highest(classes, height, width):
    generator = torch.Generator().manual_seed(classes)
    scores = torch.randint(-3, 3, (classes, height, width + 2), generator=generator).float()[:, :, 1:-1]
    highest, best = best_class(scores)
    assert (highest.numpy() == scores.numpy().max(axis=0)).all()
    assert (best.numpy() == scores.numpy().argmax(axis=0)).all()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("place", [(0, 0, 0), (1, 2, 17), (2, 1, 32)])
def test_one_bad_score_is_noticed(value, place):
    scores = torch.zeros(3, 3, 33)
    require_finite(best_class(scores)[0])
    scores[place] = value
    with pytest.raises(InputError, match="not finite"):
        require_finite(best_class(scores)[0])
