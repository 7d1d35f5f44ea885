"""Any dataset reads back equal from every annotation format, and no damage to a file ends in a traceback."""

import json
import re
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageOps

from annotating import (
    SIZE,
    block,
    coco_content,
    labels_of,
    listed_runs,
    named_points,
    opened,
    packed_runs,
    records_of,
    reference_mask,
    square,
    whole_masks,
    write_coco,
    write_image,
    write_json,
    write_rows,
)
from anysize.errors import InputError
from anysize.io import text

CLASSES = ["Nuß", "no", "<fig & 'date'>"]
PARTS = ["snout", "left ear", "Ohr, rechts"]
IMAGES = ["a b.png", "ü.1.png", "C.PNG", "d.png"]


def numbered(names):
    return [{"id": 3 * index, "name": name} for index, name in enumerate(names)]


def coco(folder, images, shape=lambda ring: [ring.ravel().tolist()]):
    own = {
        name: [
            {"category_id": 3 * kind, "segmentation": shape(ring), "bbox": [1, 2, 3, 4], "area": 5}
            for kind, ring in objects
        ]
        for name, objects in images.items()
    }
    write_json(folder / "labels.json", coco_content(own, numbered(CLASSES)))


def coco_packed(folder, images):
    coco(folder, images, lambda ring: packed_runs(reference_mask([ring.ravel().tolist()])))


def coco_listed(folder, images):
    coco(folder, images, lambda ring: listed_runs(reference_mask([ring.ravel().tolist()])))


def yolo(folder, images):
    (folder / "data.yaml").write_text("train: .\nnames:\n" + "".join(f"- {name}\n" for name in CLASSES), "utf-8")
    for name, objects in images.items():
        rows = [[kind, *(ring / SIZE[::-1]).ravel()] for kind, ring in objects]
        write_rows((folder / name).with_suffix(".txt"), rows, delimiter=" ")


def labelme(folder, images):
    for name, objects in images.items():
        shapes = [
            {"label": CLASSES[kind], "points": ring.tolist(), "shape_type": "polygon", "group_id": None}
            for kind, ring in objects
        ]
        write_json(
            (folder / name).with_suffix(".json"),
            {"shapes": shapes, "imagePath": name, "imageHeight": 40, "imageWidth": 60},
        )


def via_region(kind, ring):
    x, y = ring.T.tolist()
    return {
        "shape_attributes": {"name": "polygon", "all_points_x": x, "all_points_y": y},
        "region_attributes": {"kind": CLASSES[kind]},
    }


def via(folder, images):
    write_json(
        folder / "via.json",
        {
            name: {"filename": name, "regions": [via_region(*own) for own in objects]}
            for name, objects in images.items()
        },
    )


def via_table(folder, images):
    rows = [[name, *map(json.dumps, via_region(*own).values())] for name, objects in images.items() for own in objects]
    write_rows(folder / "via.csv", [["filename", "region_shape_attributes", "region_attributes"], *rows])


def geojson(folder, images):
    for name, objects in images.items():
        features = [
            {
                "type": "Feature",
                "properties": {"classification": {"name": CLASSES[kind]}},
                "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]},
            }
            for kind, ring in objects
        ]
        write_json((folder / name).with_suffix(".geojson"), {"type": "FeatureCollection", "features": features})


def coco_points(folder, images):
    own = {name: [{"keypoints": rows.ravel().tolist()} for rows in objects] for name, objects in images.items()}
    write_json(
        folder / "labels.json",
        coco_content(own, [{"id": 1, "name": "mouse", "keypoints": PARTS, "skeleton": [[1, 2]]}]),
    )


def yolo_points(folder, images):
    description = f"names: [mouse]\nkpt_shape: [3, 3]\nflip_idx: [0, 2, 1]\nkpt_names:\n  0: {PARTS}"
    (folder / "data.yaml").write_text(description, "utf-8")
    for name, objects in images.items():
        rows = [[0, 0.5, 0.5, 1, 1, *(own / (60, 40, 1)).ravel()] for own in objects]
        write_rows((folder / name).with_suffix(".txt"), rows, delimiter=" ")


def labelme_points(folder, images):
    for name, objects in images.items():
        shapes = [
            {"label": part, "points": [[x, y]], "shape_type": "point", "group_id": group}
            for group, rows in enumerate(objects)
            for part, (x, y, seen) in zip(PARTS, rows.tolist(), strict=True)
            if seen
        ]
        write_json((folder / name).with_suffix(".json"), {"shapes": shapes, "imagePath": name})


def deeplabcut(folder, images):
    columns = [("me", owner, part, axis) for owner in "ab" for part in PARTS for axis in "xy"]
    header = list(zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True))
    rows = [
        [name, *(value if row[2] else "" for own in objects for row in own for value in row[:2])]
        for name, objects in images.items()
    ]
    write_rows(folder / "CollectedData_me.csv", header + rows)


OBJECT_FORMATS = [coco, coco_packed, coco_listed, yolo, labelme, via, via_table, geojson]
POINT_FORMATS = [coco_points, yolo_points, labelme_points, deeplabcut]


def random_object(rng, write):
    if write in POINT_FORMATS:
        return np.column_stack([rng.uniform(0, (59, 39), (3, 2)).round(2), [2, *rng.choice([0, 2], 2)]])
    # Rectangles on pixel edges are the same by every rule of filling.
    left, top, *sides = rng.integers(1, 20, 4)
    return int(rng.integers(3)), np.reshape([left, top] * 4, (4, 2)) + np.reshape(square(0, 0, 1), (4, 2)) * sides


def write_random(folder, write, rng):
    images = {name: [random_object(rng, write) for _ in range(rng.integers(1, 3))] for name in IMAGES}
    for name in images:
        write_image(folder / name)
    write(folder, images)
    return images, [path for path in sorted(folder.iterdir()) if path.name not in images]


@pytest.mark.parametrize("write", OBJECT_FORMATS + POINT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_random_dataset_reads_back(tmp_path, write, encoding):
    rng = np.random.default_rng(list(f"{write.__name__} {encoding}".encode()))
    images, files = write_random(tmp_path, write, rng)
    for path in files:
        path.write_text(path.read_text("utf-8") + "\n\n", encoding, newline=rng.choice(["\n", "\r\n", "\r"]))
    dataset = opened(tmp_path)
    assert dataset.objects == sum(map(len, images.values()))
    for name, objects in images.items():
        if write in POINT_FORMATS:
            expected = [
                (part, x, y)
                for rows in objects
                for part, (x, y, seen) in zip(PARTS, rows.tolist(), strict=True)
                if seen
            ]
            assert named_points(dataset, name) == expected
        else:
            labels = labels_of(dataset, name)
            assert [dataset.schema.names[own] for own in labels.classes] == [CLASSES[kind] for kind, _ in objects]
            assert np.array_equal(whole_masks(labels), [reference_mask([ring.ravel().tolist()]) for _, ring in objects])


STRANGE = [
    "null",
    "true",
    "[]",
    "{}",
    "[[]]",
    '""',
    '"x"',
    "-1",
    "0",
    "1e308",
    "NaN",
    "-Infinity",
    "9" * 30,
    '"\\u0000"',
    '"\\ud800"',
    "[1]",
    '{"a": 1}',
]


def damaged(content, rng):
    tokens = list(re.finditer(r'"[^"]*"|-?[\d.]+|\w+' if rng.random() < 0.7 else r"\[[^][]*]|\{[^{}]*}|\n.*", content))
    start, end = tokens[rng.integers(len(tokens))].span() if tokens else (0, 1)
    kind = rng.random()
    if kind < 0.8:
        return content[:start] + rng.choice(STRANGE) + content[end:]
    return content[:start] + (content[end:] if kind < 0.9 else "")


def check_damage(folder, write, seed, rounds):
    rng = np.random.default_rng(seed)
    _, files = write_random(folder, write, rng)
    refused = 0
    for _ in range(rounds):
        path = files[rng.integers(len(files))]
        sound = path.read_text("utf-8")
        path.write_text(damaged(sound, rng), "utf-8")
        refused += 1
        with suppress(InputError):
            dataset = opened(folder)
            for record in records_of(dataset).values():
                dataset.open(record)[1].crop(record.region)
            json.dumps([finding.message for finding in dataset.findings] + dataset.schema.names)
            refused -= 1
        path.write_text(sound, "utf-8")
    return refused


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("write", OBJECT_FORMATS + POINT_FORMATS)
def test_damage_is_refused_or_left_out(tmp_path, write):
    assert check_damage(tmp_path, write, 0, 15) < 15


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"annotations": ' + "[" * 200_000, "nested too deeply"),
        ("a.json", '{"images": [], "annotations": [{"id"', "cut short"),
        ("a.json", "", "cut short"),
        ("data.yaml", "names: " + "[" * 600, "nested too deeply|damaged"),
        ("data.yaml", "names: [a]\n" + "#" * (1 << 20), "larger than the limit"),
        ("data.yaml", "names: [a]\nkpt_shape: [999999999999, 3]", "kpt_shape"),
    ],
    ids=range(6),
)
def test_files_past_the_limits_are_named(tmp_path, name, content, cause):
    write_image(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0 0 1 0 1 1")
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause) as caught:
        opened(tmp_path / name)
    assert caught.value.path == tmp_path / name


def test_a_small_file_that_claims_a_huge_mask_is_refused(tmp_path):
    runs = {"size": [1, 1 << 30], "counts": [0, 1 << 30]}
    with pytest.raises(InputError, match="a mask is 1x1073741824"):
        opened(write_coco(tmp_path, [{"segmentation": runs}]))


def test_the_limit_on_size_is_checked_before_reading(tmp_path):
    with pytest.raises(InputError, match="larger than the limit"):
        text.read_text(write_json(tmp_path / "a.json", [0] * 10), limit=8)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_labels_on_the_stored_view_turn_with_the_image(tmp_path, orientation):
    mask = block(3, 5, 12, 4) | block(3, 5, 2, 9)
    entry = {"segmentation": packed_runs(mask), "keypoints": [14, 6, 2]}
    path = write_coco(tmp_path, [entry], [{"id": 1, "name": "nut", "keypoints": ["tip"]}])
    exif, pixels = Image.Exif(), mask.astype(np.uint8)
    exif[0x0112], pixels[6, 14] = orientation, 2
    for image in tmp_path.glob("*.png"):
        Image.fromarray(pixels).save(image, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "0.png")))
    assert np.array_equal(
        whole_masks(labels_of(opened(path, "instance", exif="stored")), upright.shape)[0], upright > 0
    )
    assert named_points(opened(path, exif="stored")) == [("tip", *np.argwhere(upright == 2)[0, ::-1])]
