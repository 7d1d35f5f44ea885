from dataclasses import replace

import numpy as np
import pytest

from anysize.models.parts import ObjectLimit
from objects import box, from_masks, prediction, view

SIZE = 144, 144


def grid_of_boxes(step, side, score=0.9):
    masks = [box(SIZE, top, left, side, side) for top in range(1, 144, step) for left in range(1, 144, step)]
    return from_masks(masks, scores=[score] * len(masks))


def limited(detect, most, *, can_rise=False, tile=None, stride=None):
    """A view whose network gives the first `most` objects of a window; and the reruns that it is asked for."""
    reruns = []

    def rerun(window, factor):
        reruns.append((window, factor))
        return detect(window)[: factor * most]

    plain = view(SIZE, lambda window: detect(window)[:most], tile, stride)
    return replace(plain, object_limit=lambda _: ObjectLimit(most, most // 2, can_rise), rerun=rerun), reruns


@pytest.mark.parametrize(("most", "tile", "stride"), [(100, None, None), (24, None, None), (24, (96, 80), (72, 64))])
def test_a_fixed_limit_is_overcome_in_smaller_tiles(most, tile, stride, capsys):
    truth = grid_of_boxes(12, 8)
    found = prediction(SIZE, limited(truth.crop, most, tile=tile, stride=stride)[0]).objects()
    assert sorted(found.windows.tolist()) == sorted(truth.windows.tolist())
    assert not capsys.readouterr().err


def test_splitting_ends_and_tells_if_the_limit_still_binds(capsys):
    truth = grid_of_boxes(6, 4)
    assert 8 < len(prediction(SIZE, limited(truth.crop, 8)[0]).objects()) < len(truth)
    assert "limit of 8" in capsys.readouterr().err


@pytest.mark.parametrize("can_rise", [False, True])
def test_weak_candidates_that_fill_the_limit_cost_nothing(can_rise):
    tiles, reruns = limited(grid_of_boxes(12, 8, score=0.3).crop, 24, can_rise=can_rise)
    assert (len(prediction(SIZE, tiles).objects()), reruns) == (24, [])


def test_confident_copies_of_one_mask_are_not_a_crowd():
    copies = from_masks([np.ones(SIZE, bool)] * 24, scores=[0.6] * 24)
    tiles, reruns = limited(copies.crop, 24)
    assert (len(prediction(SIZE, tiles).objects()), reruns) == (1, [])
