"""Where the keypoints lie that are read from masks of dots."""

import numpy as np
import pytest

import anysize
from scenes import draw, photo


@pytest.mark.parametrize(("side", "scale"), [(1, 1), (2, 1), (3, 1), (1, 2)])
def test_a_keypoint_is_at_the_centre_of_its_dot(tmp_path, side, scale):
    def dot(number):
        pixels = np.zeros((48 // scale, 48 // scale), np.uint8)
        pixels[5 + number : 5 + number + side, 17 : 17 + side] = 255
        return pixels

    draw(tmp_path, {"images/{}.png": photo, "masks/{}.png": dot})
    dataset = anysize.check(tmp_path, task="keypoints", pretrained=False).dataset
    records = [record for split in dataset.splits.values() for record in split]
    assert len(records) == 8
    for record in records:
        # Inside the package, the first pixel spans 0 to 1.
        expected = scale * (np.array([17, 5 + int(record.ref.path.stem)]) + side / 2)
        np.testing.assert_allclose(dataset.open(record)[1].objects.keypoints.positions, [expected], atol=1e-4)
