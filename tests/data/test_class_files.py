import json

import numpy as np
import pytest

from anysize.data.open import open_for_evaluation
from anysize.errors import InputError
from anysize.formats.masks.declared import read_declared_classes
from anysize.formats.settings import DataSettings
from fixtures_data import finding, indexed, labels_of, opened, picture, save, truth, truths, values_of, write_set

NAMES = ["background", "Bär 2", "traffic light"]
COLOURS = [(0, 0, 0), (0, 128, 0), (200, 30, 30)]
IDS = [0, 1, 2]


def spelled(root, values, **options):
    return write_set(root, lambda number: np.array(values, np.uint8)[truth(number, len(values))], **options)


def rows(pattern, head=""):
    named = zip(NAMES, COLOURS, strict=True)
    return head + "".join(pattern.format(*colour, name=name, id=id) + "\n" for id, (name, colour) in enumerate(named))


FILES = [
    ("labelmap.txt", rows("{name}:{0},{1},{2}::", "# label:color_rgb:parts:actions\n"), COLOURS),
    ("_classes.csv", rows("{id}, {name}", "Pixel Value, Class\n"), IDS),
    ("class_dict.csv", rows("{name},{0},{1},{2}", "name,r,g,b\n"), COLOURS),
    ("Class_Dict.CSV", rows('{2};{1};{0};"{name}"', "My classes;;;\n\nB;G;R;Name\n"), COLOURS),
    ("label_colors.txt", rows("{0} {1} {2}\t{name}"), COLOURS),
    ("colors.txt", rows("{name}: #{0:02x}{1:02x}{2:02x}"), COLOURS),
    ("labels.txt", rows("{id}: {name}"), IDS),
    ("classes.tsv", rows("{id:.3e}\t{name}", "id\tname\n") + "Total\t3", IDS),
    ("labelmap.txt", rows("{name}:{0},{1},{2}::", "My classes\n"), COLOURS),
    ("labels.txt", rows("{name}={id}"), IDS),
    ("classes.txt", rows("{name}"), IDS),
    ("classes.txt", rows("{name}"), [0, 100, 200]),
    ("classes.txt", "\n".join(NAMES[1:]), IDS),
    ("labels.txt", rows("{name}", "__ignore__\n"), IDS),
    ("data.yaml", f"train: images\nnc: 2\nnames: {NAMES[1:]}", IDS),
    ("data.yaml", rows("  {id}: {name}", "names:\n"), IDS),
    ("classes.json", json.dumps(dict(zip(NAMES, COLOURS, strict=True))), COLOURS),
    ("classes.json", json.dumps(dict(zip(NAMES, [0, 5, 9], strict=True))), [0, 5, 9]),
    ("id2label.json", json.dumps(dict(enumerate(NAMES))), IDS),
    (
        "meta.json",
        json.dumps(
            {"classes": [{"title": n, "color": f"#{bytes(c).hex()}"} for n, c in zip(NAMES, COLOURS, strict=True)]}
        ),
        COLOURS,
    ),
]


@pytest.mark.parametrize("name, text, values", FILES)
def test_names_come_from_a_file_however_it_was_saved(tmp_path, name, text, values):
    spelled(tmp_path, values, count=2)
    for encoding, end in (("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r"), ("cp1252", " \n")):
        (tmp_path / name).write_bytes(text.replace("\n", end).encode(encoding))
        dataset = opened(tmp_path)
        assert (dataset.schema.names, values_of(dataset), dataset.schema.background) == (NAMES, values, 0)


def test_a_void_class_is_ignored_and_an_absent_one_named(tmp_path):
    spelled(tmp_path, COLOURS)
    (tmp_path / "class_dict.csv").write_text("name,r,g,b\nCar,200,30,30\nSky,9,9,200\nTree,0,128,0\nVoid,0,0,0\n")
    with pytest.raises(InputError, match="as a background would"):
        opened(tmp_path)
    dataset = opened(tmp_path, ignore=[0])
    assert (dataset.schema.names, dataset.schema.ignore) == (["Car", "Sky", "Tree"], ((0, 0, 0),))
    np.testing.assert_array_equal(labels_of(dataset), np.array([-1, 2, 0])[truths()])
    assert "Sky" in finding(dataset, "occur in no split").message
    assert opened(tmp_path, ignore=[]).schema.names == ["Car", "Sky", "Tree", "Void"]
    assert opened(tmp_path, names="a,b").schema.names == ["a", "b"]
    assert values_of(opened(tmp_path, class_file="none")) == COLOURS


def test_a_colour_table_names_palette_masks_and_mends_jpeg_ones(tmp_path):
    write_set(tmp_path / "a", lambda number: indexed(truth(number), COLOURS[::-1]))
    spelled(tmp_path / "b", COLOURS, suffix="jpg")
    (tmp_path / "mine.txt").write_text(FILES[0][1], encoding="utf-8")
    assert opened(tmp_path / "a", class_file="../mine.txt").schema.names == NAMES[::-1]
    assert values_of(opened(tmp_path / "b", class_file="../mine.txt")) == COLOURS


@pytest.mark.parametrize("name, text", [("classes.txt", "only"), ("classes.json", "{"), ("labels.txt", "7 a\n8 b")])
def test_a_file_that_does_not_fit_is_passed_over_aloud(tmp_path, name, text):
    (spelled(tmp_path, IDS) / name).write_text(text)
    dataset = opened(tmp_path)
    assert (
        dataset.schema.names == ["background", "class 1", "class 2"] and name in finding(dataset, "Class names").message
    )
    with pytest.raises(InputError, match=name):
        opened(tmp_path, class_file=name)


def test_another_export_is_matched_with_the_model_by_name(tmp_path):
    (spelled(tmp_path / "a", IDS) / "classes.txt").write_text("background\ncat\ndog")
    (spelled(tmp_path / "b", [0, 2, 1]) / "classes.txt").write_text("background\ndog\ncat")
    model = opened(tmp_path / "a")
    dataset = open_for_evaluation(DataSettings(path=str(tmp_path / "b")), model.schema, model.survey.input, None)
    np.testing.assert_array_equal(labels_of(dataset), truths())


@pytest.mark.parametrize(
    "image, mask, values, names, classes",
    [
        (
            "leftImg8bit/{s}/ulm/ulm_{n:06}_000019_leftImg8bit.png",
            "gtFine/{s}/ulm/ulm_{n:06}_000019_gtFine_labelIds.png",
            [7, 26, 4],
            ["road", "car"],
            19,
        ),
        (
            "images/{s}/ulm_{n:06}_000019_leftImg8bit.png",
            "gt/{s}/ulm_{n:06}_000019_gtFine_labelTrainIds.png",
            [0, 13, 255],
            ["road", "car"],
            19,
        ),
        ("JPEGImages/2007_{n:06}.jpg", "SegmentationClass/2007_{n:06}.png", [0, 15, 255], ["background", "person"], 21),
        ("images/{s}/ADE_{s}_{n:08}.jpg", "annotations/{s}/ADE_{s}_{n:08}.png", [1, 2, 0], ["wall", "building"], 2),
    ],
)
def test_well_known_datasets(tmp_path, image, mask, values, names, classes):
    for number, split in enumerate(["train"] * 3 + ["val"] * 2):
        save(tmp_path / image.format(s=split, n=number), picture(number))
        save(tmp_path / mask.format(s=split, n=number), np.array(values, np.uint8)[truth(number)])
    if "ADE" in image:
        table = "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11\t1\twall\n2\t0.10\t6\t1\tbuilding, edifice\n"
        (tmp_path / "objectInfo150.txt").write_text(table)
    dataset = opened(tmp_path)
    assert len(dataset.schema.classes) == classes
    np.testing.assert_array_equal(labels_of(dataset), np.array([*map(dataset.schema.names.index, names), -1])[truths()])


def test_roboflows_mask_export(tmp_path):
    for number, split in enumerate(["train"] * 3 + ["valid", "test"]):
        save(tmp_path / split / f"{number}_jpg.rf.{number}ab.jpg", picture(number))
        save(tmp_path / split / f"{number}_jpg.rf.{number}ab_mask.png", truth(number))
        (tmp_path / split / "_classes.csv").write_text(FILES[1][1], encoding="utf-8")
    dataset = opened(tmp_path)
    assert (dataset.found, dataset.schema.names) == ({"train": 3, "val": 1, "test": 1}, NAMES)


def test_cvats_mask_export(tmp_path):
    for number in range(5):
        save(tmp_path / "JPEGImages" / f"{number}.jpg", picture(number))
        save(tmp_path / "SegmentationClass" / f"{number}.png", np.array(COLOURS, np.uint8)[truth(number)])
        save(tmp_path / "SegmentationObject" / f"{number}.png", truth(number, 5))
    (tmp_path / "labelmap.txt").write_text(FILES[0][1], encoding="utf-8")
    dataset = opened(tmp_path)
    assert dataset.schema.names == NAMES
    np.testing.assert_array_equal(labels_of(dataset), truths())


def test_yaml_that_is_indented_with_tabs_and_a_file_without_classes(tmp_path):
    write_set(tmp_path)
    (tmp_path / "classes.csv").write_text("0\n1\n2\n")
    assert "names no classes" in finding(opened(tmp_path), "classes.csv").message
    (tmp_path / "data.yaml").write_text("names:\n\t0: soil\n\t1:\u00a0ba\u0308r\n\t2: weed\n", "utf-8")
    assert opened(tmp_path).schema.names == ["soil", "bär", "weed"]


def test_the_properties_of_a_zarr_label_image_name_its_values(tmp_path):
    properties = [{"label-value": 1, "class": "nucleus"}, {"label-value": 2, "omero:roiId": 7}, "damaged"]
    declared = {"properties": properties, "colors": [{"label-value": 1, "rgba": [9, 8, 7, 255]}]}
    (tmp_path / ".zattrs").write_text(json.dumps({"image-label": declared}))
    assert read_declared_classes(tmp_path) == [("nucleus", 1, (9, 8, 7))]
