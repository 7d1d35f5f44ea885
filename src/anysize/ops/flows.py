"""Flows: a vector at each pixel of an object that leads to its centre, so that touching objects flow apart.

The idea is Cellpose's (Stringer et al., 2021). Here the vectors follow the quickest path to the centre, at a speed that
is the distance from the outline. So they stay inside an object of any shape, and cross its outline at right angles.
"""

import cv2
import numpy as np
import torch
from torch import Tensor

from anysize.ops.tuning import Kernels

_MIN_AREA = 8
"""A smaller basin that touches another is a saddle between flows, and no object."""
_REACH = 2
"""The divergence across a boundary is measured between pixels this far from it, since a network blurs the flows."""


def make_flows(ids: np.ndarray) -> np.ndarray:
    """Return the flows (2, H, W) float32 as (y, x) for `ids` (H, W), where 0 is the background and has no flow.

    Each connected part of an object flows to its own centre.
    """
    from scipy import ndimage
    from skimage.measure import label

    from anysize.ops.cpu.flows import draw_flows

    parts = np.pad(label(ids, connectivity=1).astype(np.int32), 1)
    is_inner = np.zeros(parts.shape, np.uint8)
    centre = parts[1:-1, 1:-1]
    neighbours = parts[:-2, 1:-1], parts[2:, 1:-1], parts[1:-1, :-2], parts[1:-1, 2:]
    is_inner[1:-1, 1:-1] = np.logical_and.reduce([centre > 0, *(centre == other for other in neighbours)])
    depths = cv2.distanceTransform(is_inner, cv2.DIST_L2, cv2.DIST_MASK_5) + np.float32(1)
    boxes = [(rows.start, columns.start, rows.stop, columns.stop) for rows, columns in ndimage.find_objects(parts)]
    return draw_flows(parts, depths, np.array(boxes, np.int64).reshape(-1, 4))[:, 1:-1, 1:-1]


def find_sinks_by_doubling(successors: Tensor) -> Tensor:
    """Follow `successors` (N,) int64 from each node until a cycle is reached, and return that cycle's lowest node."""
    lowest = torch.arange(len(successors))
    for _ in range(len(successors).bit_length()):
        lowest, successors = lowest.minimum(lowest[successors]), successors[successors]
    return lowest[successors]


SINK_KERNELS = Kernels(
    "following flows",
    find_sinks_by_doubling,
    lambda generator: (torch.randint(500, (500,), generator=generator),),
    cpu="anysize.ops.cpu.flows:find_sinks",
)


def _find_sinks(successors: np.ndarray) -> np.ndarray:
    tensor = torch.from_numpy(successors)
    return (SINK_KERNELS.choose(tensor) or find_sinks_by_doubling)(tensor).numpy()


def label_objects(foreground: np.ndarray, flows: np.ndarray, min_divergence: float) -> np.ndarray:
    """Return ids (H, W) int32, from 1 in the order of the objects' first pixels, for a bool mask and its flows.

    Each pixel steps to the neighbour that its flow points at, and those that reach the same sink form a basin.
    Adjacent basins are one object unless the flows across their boundary diverge by `min_divergence`, of at most 2.
    """
    ids = np.zeros(foreground.shape, np.int32)
    rows, columns = np.nonzero(foreground)
    if not len(rows):
        return ids
    nodes = np.full((foreground.shape[0] + 2, foreground.shape[1] + 2), -1, np.int64)
    itself = nodes[rows + 1, columns + 1] = np.arange(len(rows))
    vectors = flows[:, rows, columns]
    steps = np.rint(1.3 * vectors / np.maximum(np.hypot(*vectors), 1e-12)).astype(np.int64)  # 1.3 sin 22.5° is 0.5.
    successors = nodes[rows + 1 + steps[0], columns + 1 + steps[1]]
    sinks = _find_sinks(np.where(successors < 0, itself, successors))
    ids[rows, columns] = basins = np.cumsum(sinks == itself)[sinks]

    areas = np.bincount(basins, np.hypot(*vectors))  # Pixels on a saddle have no flow, and do not count.
    merged = _merge_basins(areas, *_measure_boundaries(ids, flows), min_divergence)[basins]
    _, firsts, inverse = np.unique(merged, return_index=True, return_inverse=True)
    ids[rows, columns] = np.argsort(np.argsort(firsts))[inverse] + 1
    return ids


def _measure_boundaries(ids: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids (2, P) of each pair of adjacent pixels in different basins, and the divergence (P,) there."""
    pairs, divergences = [], []
    for plane, flow in ((ids, flows[0]), (ids.T, flows[1].T)):
        before, across = np.nonzero((plane[:-1] != plane[1:]) & (plane[:-1] > 0) & (plane[1:] > 0))
        pair = plane[before, across], plane[before + 1, across]
        divergence = np.full(len(before), -np.inf, np.float32)
        for reach in range(_REACH):
            first, second = np.maximum(before - reach, 0), np.minimum(before + 1 + reach, len(plane) - 1)
            divergence = np.maximum(divergence, flow[second, across] - flow[first, across])
        pairs.append(pair)
        divergences.append(divergence)
    return np.concatenate(pairs, axis=1).astype(np.int64), np.concatenate(divergences)


def _merge_basins(areas: np.ndarray, pairs: np.ndarray, divergences: np.ndarray, min_divergence: float) -> np.ndarray:
    """Return the object of each basin. In each round, a region joins the larger neighbour that it diverges from least.

    Only the smaller one chooses, so that a speck between two objects cannot join them.
    """
    objects = np.arange(len(areas))
    while len(divergences):
        sizes = np.bincount(objects, areas, len(areas))
        low, high = np.sort(pairs, axis=0)
        keys = np.where(sizes[low] <= sizes[high], low * len(areas) + high, high * len(areas) + low)
        keys, edges = np.unique(keys, return_inverse=True)
        means = np.bincount(edges, divergences) / np.bincount(edges)
        weak = np.flatnonzero((means < min_divergence) | (sizes[keys // len(areas)] < _MIN_AREA))
        if not len(weak):
            break
        smaller, larger = np.divmod(keys[weak[np.argsort(means[weak], kind="stable")]], len(areas))
        smaller, best = np.unique(smaller, return_index=True)
        parents = np.arange(len(areas))
        parents[smaller] = larger[best]
        while not np.array_equal(parents, ancestors := parents[parents]):
            parents = ancestors
        objects, pairs = parents[objects], parents[pairs]
        is_between = pairs[0] != pairs[1]
        pairs, divergences = pairs[:, is_between], divergences[is_between]
    return objects
