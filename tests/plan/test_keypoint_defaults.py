import json

import numpy as np
from PIL import Image

import anysize


def rotation_limit(folder, spread):
    """The largest automatic rotation for objects whose directions are spread evenly over +-`spread` degrees."""
    folder.mkdir()
    images, annotations = [], []
    for number, angle in enumerate(np.radians(np.linspace(-spread, spread, 21))):
        Image.fromarray(np.full((48, 48), number, np.uint8)).save(folder / f"{number}.png")
        points = [24, 24, 2, 24 + 20 * np.sin(angle), 24 + 20 * np.cos(angle), 2]
        images.append({"id": number, "file_name": f"{number}.png"})
        annotations.append({"id": number, "image_id": number, "category_id": 1, "keypoints": points})
    categories = [{"id": 1, "name": "mouse", "keypoints": ["nose", "tail"]}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))
    return anysize.check(folder, model="unet-plain", set={"train.steps": 1}).plan.augment.degrees[1]


def test_the_rotation_range_grows_gradually_with_the_spread_of_the_directions(tmp_path):
    limits = [rotation_limit(tmp_path / str(spread), spread) for spread in (20, *range(40, 100, 10))]
    assert (limits[0], limits[-1]) == (25, 180)
    assert np.diff(limits).min() >= 0 and np.diff(limits).max() <= 60
