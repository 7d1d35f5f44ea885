import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anysize.geometry import Window
from anysize.geometry.tiles import Axis, TileGrid, fit_tiles
from anysize.ops.fields import ResizedField, StoredField
from anysize.tiling import sweep
from anysize.tiling.view import View


@given(st.integers(1, 300), st.integers(1, 60), st.floats(0.05, 1), st.none() | st.integers(0, 30))
def test_spans_are_where_the_weights_are(length, tile, share, halo):
    axis = Axis.cover(length, tile, max(int(tile * share), 1), halo)
    for start, weights, first, end in zip(axis.starts, axis.weights, *axis.spans, strict=True):
        assert (start + np.flatnonzero(weights)).tolist() == list(range(first, end))
    for start, end in axis.split_by_tiles(0, length):
        assert axis.contributing(start, start + 1) == axis.contributing(end - 1, end)


@given(st.integers(1, 400), st.integers(4, 40), st.sampled_from([1, 8, 32]), st.floats(0, 0.25))
def test_even_tiles_cover_with_the_overlap_and_waste_little(cells, tile_cells, multiple, share):
    length, largest = cells * multiple, tile_cells * multiple
    overlap = int(largest * share)
    axis = Axis.cover(length, *fit_tiles(length, largest, overlap, multiple), None)
    assert axis.tile <= largest and not any(start % multiple for start in axis.starts)
    assert all(axis.tile - step >= overlap for step in np.diff(axis.starts))
    count = len(axis.starts)
    assert count * axis.tile <= length + (count - 1) * overlap + 2 * count * multiple


def tile_of(window, stride=1):
    """Scores that differ from tile to tile, so that any slip in the blending shows."""
    generator = torch.Generator().manual_seed(window.top * 10_000 + window.left)
    planes = torch.randn(5, -(-window.height // stride), -(-window.width // stride), generator=generator)
    return ResizedField(StoredField(planes), window.size)


def view_of(size, tile, stride, runs, coarse=1, mirrored=False, **options):
    grid = TileGrid(*(Axis.cover(side, tile, stride, (tile - stride) // 4) for side in size))
    return View(size, mirrored, grid, lambda tiles: [runs.append(w) or tile_of(w, coarse) for w in tiles], **options)


def blended(view, size, coarse, align_corners):
    """The plain way: all tiles into one array, which is then resized."""
    total, grid = torch.zeros(5, *view.size), view.grid
    for row, column in grid.overlapping(Window.of(view.size)):
        window, weights = grid.window(row, column), np.outer(grid.rows.weights[row], grid.columns.weights[column])
        total[:, *window.slices] += tile_of(window, coarse).read(Window.of(window.size)) * torch.from_numpy(weights)
    total = total.flip(2) if view.mirrored else total
    return torch.nn.functional.interpolate(total[None], size, mode="bilinear", align_corners=align_corners)[0]


@given(
    st.tuples(st.integers(1, 70), st.integers(1, 150)),
    st.sampled_from([(16, 12), (24, 9), (20, 20)]),
    st.sampled_from([1, 1, 0.4, 2.5]),
    st.sampled_from([1, 4]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([1, 1, 6]),
)
@settings(max_examples=40)
def test_any_schedule_gives_the_plain_blend_and_runs_tiles_once(working, tiling, zoom, coarse, switches, batch):
    mirrored, align_corners, full_width = switches
    size, runs = tuple(max(round(side * zoom), 1) for side in working), []
    view = view_of(working, *tiling, runs, coarse, mirrored, batch=batch)
    expected, seen = blended(view, size, coarse, align_corners), torch.zeros(size)
    swept = sweep.Sweep([view], size, align_corners)
    for panel in swept.panels(Window.of(size), full_width=full_width):
        for block in panel.blocks:
            highest, best = swept.fields[0].best(block)
            scores = expected[:, *block.slices]
            torch.testing.assert_close(highest, scores.amax(0), rtol=0, atol=1e-3)
            torch.testing.assert_close(scores.gather(0, best[None].long())[0], highest, rtol=0, atol=1e-3)
            seen[block.slices] += 1
    assert (seen == 1).all()
    assert len(runs) == len(set(runs))


@pytest.mark.parametrize("full_width", [False, True])
@pytest.mark.parametrize(("zoom", "margin"), [(1, 0), (0.5, 0), (1, 5)])
def test_what_is_held_keeps_to_the_limit_however_wide_the_image(full_width, zoom, margin, monkeypatch):
    monkeypatch.setattr(sweep, "BLOCK_BYTES", 1)
    monkeypatch.setattr(sweep, "STRIPE_STEP", 16)
    monkeypatch.setattr(sweep, "_BLOCK_COPIES", 0)
    monkeypatch.setattr(sweep.SweepSchedule, "_block_height", lambda *_: 16)
    working, runs, peaks = (100, 1500), [], []
    size = tuple(int(side * zoom) for side in working)
    cost = sweep.TileCost.of(tile_of(Window(0, 0, 40, 40)))
    limit = 2 * sweep.SweepSchedule([view_of(working, 40, 32, [])], size, cost, margin, full_width).min_bytes()
    swept = sweep.Sweep([view_of(working, 40, 32, runs, max_bytes=limit)], size)
    for panel in swept.panels(Window.of(size), margin=margin, full_width=full_width):
        for top, left, height, width in panel.blocks:
            wider = Window(top - margin, left - margin, height + 2 * margin, width + 2 * margin)
            swept.fields[0].read(wider.intersect(Window.of(size)))
            peaks.append(swept.fields[0].memory_bytes)
    assert limit / 4 < max(peaks) <= limit
    assert len(set(runs)) < len(runs) < 1.6 * len(set(runs))
