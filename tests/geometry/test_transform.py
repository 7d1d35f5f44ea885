import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anysize.geometry import Resize, Transform, Window, nearest_indices
from anysize.geometry.tiles import Axis
from anysize.structures import IGNORE, Labels

sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))
steps = st.one_of(
    sizes.map(lambda size: lambda frame: frame.resize(size)),
    st.tuples(st.integers(-9, 9), st.integers(-9, 9), sizes).map(
        lambda at: lambda frame: frame.crop(Window(at[0], at[1], *at[2]))
    ),
    st.booleans().map(lambda vertical: lambda frame: frame.flip(vertical=vertical)),
    st.just(Transform.transpose),
    st.floats(-180, 180).map(lambda degrees: lambda frame: frame.rotate(degrees, (5, 7))),
)


def chained(size, chain):
    frame = Transform.identity(size)
    for step in chain:
        frame = step(frame)
    return frame


@given(sizes, st.lists(steps, max_size=5))
def test_points_round_trip(size, chain):
    frame = chained(size, chain)
    points = np.random.default_rng(0).uniform(0, 60, (20, 2))
    np.testing.assert_allclose(frame.to_source(frame.to_canvas(points)), points, atol=1e-5)
    np.testing.assert_allclose(frame.inverse().to_canvas(frame.to_canvas(points)), points, atol=1e-5)
    np.testing.assert_allclose(frame.then(frame.inverse()).matrix, np.eye(3), atol=1e-5)


@given(sizes, st.lists(steps, max_size=4))
def test_a_pixel_is_valid_if_it_stayed_on_every_canvas(size, chain):
    frame = chained(size, chain)
    centres = frame.to_source(np.stack(np.indices(frame.canvas)[::-1], axis=-1) + 0.5)
    depth = np.full(frame.canvas, np.inf)
    for length in range(len(chain) + 1):
        stage = chained(size, chain[:length])
        points = stage.to_canvas(centres)
        depth = np.minimum(depth, np.minimum(points, np.array(stage.canvas[::-1]) - points).min(axis=-1))
    clear = np.abs(depth) > 1e-3
    np.testing.assert_array_equal(frame.valid_mask()[clear], (depth > 0)[clear])


@given(sizes, st.lists(steps, max_size=4))
def test_labels_warp_alike_from_a_window(size, chain):
    frame = chained(size, chain)
    labels = np.random.default_rng(0).integers(0, 9, size).astype(np.int16)
    window = frame.source_window(margin=1)
    if window.area:
        part = Labels.of_indices(labels[window.slices]).warp(frame.from_window(window))
        np.testing.assert_array_equal(part.class_indices(), Labels.of_indices(labels).warp(frame).class_indices())


def test_labels_follow_numpy():
    labels = np.arange(12, dtype=np.int16).reshape(3, 4)
    start = Transform.identity((3, 4))
    padded = np.pad(labels, ((0, 1), (2, 0)), constant_values=IGNORE)
    for frame, expected in [
        (start.flip(), labels[:, ::-1]),
        (start.flip(vertical=True).transpose(), labels[::-1].T),
        (start.resize((6, 12)), labels.repeat(2, 0).repeat(3, 1)),
        (start.crop(Window(0, -2, 4, 6)), padded),
        (start.crop(Window(0, 0, 3, 3)).rotate(90, (1.5, 1.5)), np.rot90(labels[:, :3])),
    ]:
        np.testing.assert_array_equal(Labels.of_indices(labels).warp(frame).class_indices(), expected)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, (300, 500)),
        ({"long_side": 2048, "short_side": 512}, (512, 853)),
        ({"long_side": 250}, (150, 250)),
        ({"size": "64x32"}, (64, 32)),
        ({"long_side": 100, "min_short_side": 90}, (90, 150)),
        ({"factor": 0.5, "multiple": 32}, (160, 256)),
    ],
)
def test_resize_rules(rule, expected):
    assert Resize(**rule).apply((300, 500)) == expected


@given(st.integers(1, 300), st.integers(1, 80), st.floats(0.05, 1), st.none() | st.integers(0, 50))
def test_tile_weights_sum_to_one_everywhere(length, tile, share, halo):
    axis = Axis.cover(length, tile, max(int(tile * share), 1), halo)
    total = np.zeros(length)
    for start, weights in zip(axis.starts, axis.weights, strict=True):
        total[start : start + axis.tile] += weights
    np.testing.assert_allclose(total, 1, atol=1e-5)


def test_the_last_tile_is_shifted_back():
    assert Axis.cover(3648, 1366, 1141, None).starts == (0, 1141, 2282)
    assert Axis.cover(5472, 2048, 1712, None).starts == (0, 1712, 3424)
    assert Axis.cover(100, 512, 341, None) == Axis(100, 100, (0,), None)


@given(st.integers(1, 300), st.integers(1, 300))
def test_nearest_indices_take_the_pixel_under_each_centre(length, new_length):
    indices = nearest_indices(length, new_length)
    centres = (np.arange(new_length) + 0.5) * length / new_length
    assert ((indices <= centres) & (centres < indices + 1)).all()
    np.testing.assert_array_equal(nearest_indices(length, new_length, slice(2, 9)), indices[2:9])
