"""A flip or turn that makes one class look like another is off by default."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import anysize

SIDE, CELL = 96, 32


@pytest.fixture(autouse=True)
def _flips_confuse_no_class():
    """These tests compare patches as a user's run does."""


def stripes(degrees):
    def draw(side):
        y, x = np.indices((side, side))
        along = x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees))
        return np.sin(along + side) > 0, np.hypot(x - side / 2, y - side / 2) < side / 2

    return draw


def arrow(side):
    mask = np.zeros((side, side), np.uint8)
    outline = [(0, 0.4), (0.5, 0.4), (0.5, 0), (1, 0.5), (0.5, 1), (0.5, 0.6), (0, 0.6)]
    cv2.fillPoly(mask, [np.round(np.array(outline) * (side - 1)).astype(np.int32)], 1)
    return mask, mask > 0


def lit_from_above(side):
    return np.linspace(1, 0, side)[:, None].repeat(side, axis=1), np.ones((side, side), bool)


def square(side):
    return np.ones((side, side)), np.ones((side, side), bool)


def changed(draw, change):
    return lambda side: tuple(map(change, draw(side)))


def write(folder, task, kinds, labelled=2):
    """Noisy images with four objects each. The first `labelled` kinds are classes, and the rest are background."""
    rng, images, annotations = np.random.default_rng(0), [], []
    (folder / "images").mkdir()
    for number in range(12):
        pixels, classes = np.full((SIDE, SIDE), 40.0), np.zeros((SIDE, SIDE), np.uint8)
        for place in rng.permutation(9)[:4]:
            kind, side = int(rng.integers(2)), int(rng.integers(22, 29))
            top, left = (int(cell * CELL + rng.integers(CELL - side)) for cell in divmod(place, 3))
            shade, mask = kinds[kind](side)
            pixels[top : top + side, left : left + side][mask] = 90 + 130.0 * shade[mask]
            if kind < labelled:
                classes[top : top + side, left : left + side][mask] = kind + 1
                entry = {"id": len(annotations) + 1, "image_id": number, "category_id": kind + 1}
                if task == "keypoints":
                    annotations.append(entry | {"keypoints": [left + side / 2, top + side / 2, 2]})
                else:
                    (outline,), _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
                    polygon = np.add(outline, (left + 0.5, top + 0.5))
                    annotations.append(entry | {"segmentation": [polygon.ravel().tolist()]})
        noisy = (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / f"images/{number}.png")
        images.append({"id": number, "file_name": f"images/{number}.png", "height": SIDE, "width": SIDE})
        if task == "semantic":
            (folder / "masks").mkdir(exist_ok=True)
            Image.fromarray(classes).save(folder / f"masks/{number}.png")
    if task != "semantic":
        categories = [{"id": 1, "name": "one"}, {"id": 2, "name": "other"}][:labelled]
        if task == "keypoints":
            categories = [category | {"keypoints": [category["name"]]} for category in categories]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "labels.json").write_text(json.dumps(document))
    return folder


def plan_of(folder, **settings):
    return anysize.check(folder, pretrained=False, set=settings).as_json()["plan"]


def transforms(plan):
    return {name for name in ("flip", "vertical_flip", "transpose", "rotate") if plan["augment"][name]}


HATCHING = stripes(45), stripes(-45)
ARROWS = arrow, changed(arrow, np.fliplr)


@pytest.mark.parametrize(
    ("task", "kinds", "labelled", "expected"),
    [
        pytest.param("semantic", HATCHING, 2, {"transpose"}, id="hatching"),
        pytest.param("semantic", HATCHING, 1, {"transpose"}, id="hatching against the background"),
        pytest.param("semantic", (stripes(0), stripes(90)), 2, {"flip", "vertical_flip"}, id="crossed stripes"),
        pytest.param("semantic", (lit_from_above, changed(lit_from_above, np.flipud)), 2, {"flip"}, id="shading"),
        pytest.param("instance", ARROWS, 2, {"vertical_flip"}, id="arrows"),
        pytest.param("instance", ARROWS, 1, {"vertical_flip"}, id="arrows against the background"),
        pytest.param("instance", (stripes(0), stripes(45)), 2, {"flip", "vertical_flip", "transpose"}, id="angles"),
        pytest.param("keypoints", ARROWS, 2, {"rotate"}, id="points without partners"),
    ],
)
def test_only_transforms_that_keep_the_classes_apart_are_used(tmp_path, task, kinds, labelled, expected):
    plan = plan_of(write(tmp_path, task, kinds, labelled))
    assert (plan["task"], transforms(plan)) == (task, expected)
    assert plan["inference"]["tta_flip"] == ("flip" in expected)
    assert any("look like" in reason for reason in plan["reasons"].values())


def test_classes_that_have_a_direction_but_no_mirror_image_keep_every_transform(tmp_path):
    plan = plan_of(write(tmp_path, "instance", (stripes(45), square)))
    assert transforms(plan) == {"flip", "vertical_flip", "transpose", "rotate"}


def test_points_that_are_flip_partners_are_flipped(tmp_path):
    assert "flip" in transforms(plan_of(write(tmp_path, "keypoints", ARROWS), **{"data.flip_pairs": "one=other"}))


def test_an_explicit_flip_wins(tmp_path):
    plan = plan_of(write(tmp_path, "semantic", HATCHING), **{"augment.flip": 0.5})
    assert (plan["augment"]["flip"], plan["augment"]["vertical_flip"]) == (0.5, 0)
