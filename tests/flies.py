"""Drawn animals with known points, and a grouping model that makes no mistakes on them."""

import numpy as np
import torch
import torch.nn.functional as F

from anysize.methods.heatmaps import INITIAL_LOGIT
from anysize.structures import Schema
from anysize.structures.keypoints import PointCategory
from dots import WHITE, blobs, echo_model

NAMES = ("head", "left_wing", "right_wing", "tail")
FLY = PointCategory(id=1, name="fly", keypoints=NAMES, skeleton=((0, 3), (0, 1), (0, 2)))
FLIES = Schema.of_keypoints([FLY])
_SHAPE = np.array([0.5, -0.2 - 0.3j, -0.2 + 0.3j, -0.5])
_LONGEST_OFFSET = 128


def fly(x, y, degrees=0.0, length=30.0):
    """(4, 2) points as (x, y)."""
    points = complex(x, y) + length * _SHAPE * np.exp(1j * np.radians(degrees))
    return np.column_stack([points.real, points.imag])


def draw(size, poses, sigma=2.0):
    """An image for `pose_model`: K bands of heatmaps, 2K of offsets, and a ramp. A pose is (K, 2), NaN where hidden."""
    poses = np.array(poses, float)
    heatmaps, offsets = [], np.zeros((*size, 2, poses.shape[1]))
    pixels = np.stack(np.indices(size)[::-1], axis=-1)
    for name in range(poses.shape[1]):
        shown = poses[np.isfinite(poses[:, name, 0])]
        heatmaps.append(shown[:, name])
        if len(shown):
            nearest = np.linalg.norm(pixels[:, :, None] - shown[:, name], axis=-1).argmin(axis=2)
            offsets[..., name] = (np.nanmean(shown, axis=1) - shown[:, name])[nearest]
    others = np.dstack([0.5 + offsets.reshape(*size, -1) / (2 * _LONGEST_OFFSET), pixels[..., 0] / size[1]])
    return np.dstack([blobs(size, heatmaps, sigma), (WHITE * others.clip(0, 1)).astype(np.uint16)])


def pose_model(folder, schema=FLIES, stride=1, size=30.0, **overrides):
    """It echoes the bands of `draw`. Where the ramp falls, it answers as a trained network does for a mirror image."""
    count, scale = len(schema.classes), overrides.get("data__scale", 1)
    bands = {"input__mean": [0] * (3 * count + 1), "input__std": [WHITE] * (3 * count + 1)}
    grouping = {"keypoints__grouped": True, "keypoints__object_size": size * scale}
    model = echo_model(folder, schema, stride, **bands, **grouping, **overrides)

    def forward(_, images):
        heatmaps, x, y, _ = F.avg_pool2d(images, stride).split(count, dim=1)
        x, y = ((axis - 0.5) * 2 * _LONGEST_OFFSET * 4 / size for axis in (x, y))
        if images[0, -1, 0, 1] < images[0, -1, 0, 0]:
            order = schema.keypoints.mirrored_channels()
            heatmaps, x, y = heatmaps[:, order], -x[:, order], y[:, order]
        return torch.cat([torch.logit(heatmaps), x + INITIAL_LOGIT, y + INITIAL_LOGIT], dim=1)

    model.network.head.forward = forward
    return model


def list_poses(result):
    """(objects, K, 2), with NaN for a missing point."""
    poses = np.full((result.object_ids.max(initial=0), len(result.schema.names), 2), np.nan)
    poses[result.object_ids - 1, [result.schema.names.index(name) for name in result.names]] = result.points
    assert np.isfinite(poses[..., 0]).sum() == len(result), "an object has a name twice"
    return poses


def assert_same_poses(found, truth, tolerance):
    assert len(found) == len(truth)
    for pose in truth:
        assert any(np.allclose(pose, other, rtol=0, atol=tolerance, equal_nan=True) for other in found), pose
