"""Holes in the outlines of slide viewers, and the place of a malformed polygon."""

import numpy as np
import pytest

from annotating import block, coco_content, opened, square, write_image, write_json
from anysize.structures import IGNORE

STEMS = "abc"


def read_classes(root):
    for stem in STEMS:
        write_image(root / f"{stem}.png")
    dataset = opened(root, "semantic")
    return dataset.open(dataset.splits["train"][0])[1].class_indices()


def test_a_negative_region_is_a_hole_that_may_have_an_island(tmp_path):
    regions = ""
    for start, side in ((2, 30), (8, 18), (14, 6)):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in np.reshape(square(start, start, side), (4, 2)))
        regions += f'<Region NegativeROA="{int(side == 18)}"><Vertices>{vertices}</Vertices></Region>'
    for stem in STEMS:
        text = f"<Annotations><Annotation><Regions>{regions}</Regions></Annotation></Annotations>"
        (tmp_path / f"{stem}.xml").write_text(text)
    assert read_classes(tmp_path)[17, [0, 4, 10, 17]].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("form", ["coco", "labelme", "via"])
def test_a_malformed_polygon_is_not_background(tmp_path, form):
    good, broken = (np.reshape(square(*corner), (4, 2)).tolist() for corner in ((2, 2), (30, 20)))
    rings = [good, [*broken, ["?", 25]]]
    if form == "coco":
        entries = [{"category_id": 1, "segmentation": [[v for point in ring for v in point]]} for ring in rings]
        write_json(tmp_path / "a.json", coco_content({f"{stem}.png": entries for stem in STEMS}, [{"id": 1}]))
    elif form == "labelme":
        shapes = [{"label": "cat", "points": ring} for ring in rings]
        for stem in STEMS:
            write_json(tmp_path / f"{stem}.json", {"imagePath": f"{stem}.png", "shapes": shapes})
    else:
        axes = (dict(zip(("all_points_x", "all_points_y"), zip(*ring, strict=True), strict=True)) for ring in rings)
        regions = [{"shape_attributes": {"name": "polygon", **points}} for points in axes]
        write_json(tmp_path / "a.json", [{"filename": f"{stem}.png", "regions": regions} for stem in STEMS])
    np.testing.assert_array_equal(read_classes(tmp_path) == IGNORE, block(30, 20))
