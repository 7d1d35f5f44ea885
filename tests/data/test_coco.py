"""COCO instances, with the quirks that exports have."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from annotating import (
    SIZE,
    block,
    coco_content,
    labels_of,
    listed_runs,
    opened,
    packed_runs,
    records_of,
    reference_mask,
    said,
    square,
    whole_masks,
    write_coco,
    write_image,
    write_json,
)
from anysize.data.open import open_for_evaluation
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Window
from anysize.structures import IGNORE

NUT = {"segmentation": [square(5, 5)]}
NUT_AND_FIG = [{"id": 1, "name": "nut"}, {"id": 2, "name": "fig"}]


def classes_of(dataset):
    return [(entry.name, entry.value) for entry in dataset.schema.classes]


def evaluated(path, trained, split=None, **settings):
    return open_for_evaluation(
        DataSettings(path=str(path), **settings), trained.schema, trained.survey.input, split, task=trained.task
    )


def test_polygons_parts_holes_and_both_kinds_of_runs(tmp_path):
    ring, parts = block(20, 10, 20) & ~block(25, 15, 6), [[1.2, 1.7, 18.4, 3.1, 9.9, 22.6], square(40, 25)]
    shapes = [parts, listed_runs(ring), packed_runs(ring), square(5, 5), np.reshape(square(5, 5), (4, 2)).tolist()]
    dataset = opened(write_coco(tmp_path, [{"segmentation": shape} for shape in shapes]).parent)
    expected = [reference_mask(parts), ring, ring, block(5, 5), block(5, 5)]
    assert (dataset.task, dataset.objects, dataset.found) == ("instance", 15, {"train": 3})
    assert np.array_equal(whole_masks(labels_of(dataset)), expected)
    assert labels_of(dataset).windows[1].tolist() == [10, 20, 20, 20]


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 2), (7, 300), ("3", "11")])
def test_category_ids_are_kept(tmp_path, first, second):
    categories = [{"id": second, "name": "fig"}, {"id": first, "name": "nut"}]
    write_coco(tmp_path, [NUT | {"category_id": int(second)}, NUT | {"category_id": first}], categories)
    dataset = opened(tmp_path)
    assert classes_of(dataset) == [("nut", int(first)), ("fig", int(second))]
    assert labels_of(dataset).classes.tolist() == [1, 0]


def test_ids_that_are_words(tmp_path):
    content = json.loads(write_coco(tmp_path, [NUT | {"category_id": "n"}], [{"id": "n", "name": "nut"}]).read_text())
    for image, annotation in zip(content["images"], content["annotations"], strict=True):
        image["id"] = annotation["image_id"] = annotation["id"] = f"id-{image['id']}"
    dataset = opened(write_json(tmp_path / "labels.json", content))
    assert (classes_of(dataset), dataset.objects) == ([("nut", 1)], 3)


@pytest.mark.parametrize("dummy", ["nuts", "nut"])
def test_roboflows_dummy_category_is_no_class(tmp_path, dummy):
    for split in ("train", "valid", "test"):
        write_coco(
            tmp_path / split, [NUT], [{"id": 0, "name": dummy}, {"id": 1, "name": "nut"}], "_annotations.coco.json"
        )
    dataset = opened(tmp_path)
    assert classes_of(dataset) == [("nut", 1)]
    assert dataset.found == {"train": 3, "val": 3, "test": 3}
    assert [record.name for record in dataset.splits["val"]] == ["valid/0.png", "valid/1.png", "valid/2.png"]


def test_splits_with_other_ids_are_matched_by_name(tmp_path):
    both = [NUT, NUT | {"category_id": 2}]
    write_coco(tmp_path / "train", both, NUT_AND_FIG)
    write_coco(tmp_path / "val", both, [{"id": 1, "name": "fig"}, {"id": 2, "name": "nut"}])
    dataset = opened(tmp_path)
    assert classes_of(dataset) == [("nut", 1), ("fig", 2)]
    assert labels_of(dataset, "val/0.png").classes.tolist() == [1, 0]
    assert said(dataset, "matched by name")


def test_a_class_that_training_lacks_is_named(tmp_path):
    write_coco(tmp_path / "train", [NUT], NUT_AND_FIG)
    write_coco(tmp_path / "val", [NUT, NUT | {"category_id": 2}], NUT_AND_FIG)
    assert said(opened(tmp_path), "fig").level == "warning"


def test_evaluation_uses_the_models_classes(tmp_path):
    trained = opened(write_coco(tmp_path / "a", [NUT, NUT | {"category_id": 2}], NUT_AND_FIG))
    other = [{"id": 1, "name": "Fig"}, {"id": 5, "name": "date"}]
    dataset = evaluated(write_coco(tmp_path / "b", [NUT | {"category_id": 5}, NUT], other), trained)
    assert dataset.schema == trained.schema
    assert len(records_of(dataset)) == 3
    assert labels_of(dataset).classes.tolist() == [1]
    assert "date" in said(dataset, "no class for").message
    with pytest.raises(InputError, match=r"none of its categories \(date\)"):
        evaluated(write_coco(tmp_path / "c", [NUT], [{"id": 1, "name": "date"}]), trained)


def test_evaluation_on_the_training_folder_takes_the_held_out_images(tmp_path):
    trained = opened(write_coco(tmp_path, [NUT], count=10).parent)
    settings = DataSettings(path=str(tmp_path))
    dataset = open_for_evaluation(settings, trained.schema, trained.survey.input, "val", task="instance")
    assert dataset.splits == {"val": trained.splits["val"]}


@pytest.mark.parametrize("stated", [(60, 40), (0, 0), (400, 600), (None, "wide")])
def test_the_true_size_wins(tmp_path, stated):
    write_coco(tmp_path, [])
    content = coco_content({f"{n}.png": [{"segmentation": [square(45, 25)]}] for n in range(3)}, size=stated)
    dataset = opened(write_json(tmp_path / "labels.json", content))
    assert {record.size for record in records_of(dataset).values()} == {SIZE}
    assert np.array_equal(whole_masks(labels_of(dataset)), [block(45, 25)])


def test_labels_drawn_before_the_images_were_shrunk_are_scaled(tmp_path):
    write_coco(tmp_path, [])
    shapes = [[square(90, 50, 20)], packed_runs(block(90, 50, 20, size=(80, 120)))]
    content = coco_content({f"{n}.png": [{"segmentation": own} for own in shapes] for n in range(3)}, size=(80, 120))
    dataset = opened(write_json(tmp_path / "labels.json", content))
    assert np.array_equal(whole_masks(labels_of(dataset)), [block(45, 25)] * 2)
    assert said(dataset, "shrunk").level == "warning"


def test_runs_whose_size_is_stated_width_first(tmp_path):
    dataset = opened(write_coco(tmp_path, [{"segmentation": packed_runs(block(45, 25)) | {"size": [60, 40]}}]))
    assert np.array_equal(whole_masks(labels_of(dataset)), [block(45, 25)])


@pytest.mark.parametrize("stated", [SIZE, SIZE[::-1]])
def test_a_turned_photograph_is_seen_as_it_was_labelled(tmp_path, stated):
    exif = Image.Exif()
    exif[0x0112] = 6
    names = [write_image(tmp_path / f"{number}.png", exif=exif).name for number in range(3)]
    dataset = opened(write_json(tmp_path / "labels.json", coco_content(dict.fromkeys(names, (NUT,)), size=stated)))
    image, labels = dataset.open(records_of(dataset)["0.png"])
    assert np.array_equal(image.read(), np.rot90(Image.open(tmp_path / "0.png"), -1))
    assert labels.objects.windows.tolist() == [[5, 25 if stated == SIZE else 5, 10, 10]]
    assert said(dataset, "EXIF")


def test_crowds_are_kept_apart_unless_all_are_crowds(tmp_path):
    crowd = {"segmentation": listed_runs(block(30, 20)), "iscrowd": 1}
    mixed, only = opened(write_coco(tmp_path / "a", [NUT, crowd])), opened(write_coco(tmp_path / "b", [crowd]))
    assert (labels_of(mixed).crowd.tolist(), mixed.objects) == ([False, True], 3)
    assert (labels_of(only).crowd.tolist(), only.objects) == ([False], 3)
    assert said(only, "flagged as a crowd")


def test_unusable_objects_are_counted(tmp_path):
    flat = [[[1, 1, 9, 9]], [[3, 3, 3, 9, 3, 20]], [square(100, 100)]]
    others = [{"bbox": [1, 1, 0, 5]}, {"segmentation": [[1, 2, "x"]]}, NUT | {"image_id": 99}]
    dataset = opened(write_coco(tmp_path, [NUT, *({"segmentation": own} for own in flat), *others]))
    assert dataset.objects == 3
    for words, count in [("cover no pixel", 9), ("no mask", 3), ("malformed", 3), ("not listed", 3)]:
        assert f": {count}." in said(dataset, words).message


def test_a_boxes_only_export_is_named(tmp_path):
    with pytest.raises(InputError, match="boxes-only"):
        opened(write_coco(tmp_path, [{"bbox": [1, 1, 5, 5], "segmentation": []}]).parent)


def test_the_files_boxes_and_areas_are_kept_where_they_fit(tmp_path):
    boxes = [[5.2, 4.9, 10, 10], [0.1, 0.1, 0.2, 0.2], [5, 5, 0, 10]]
    labels = labels_of(opened(write_coco(tmp_path, [NUT | {"bbox": box, "area": 98.5} for box in boxes])))
    assert labels.given_boxes.tolist() == [[5.2, 4.9, 15.2, 14.9], [5, 5, 15, 15], [5, 5, 15, 15]]
    assert labels.areas.tolist() == [98.5] * 3


@pytest.mark.parametrize(
    "spelling",
    ["{}.png", "..\\Bilder\\{}.png", "C:\\Users\\me\\data\\{}.png", "/home/me/{}.png", "{}.PNG", "{}.jpg", "{}"],
)
@pytest.mark.parametrize("given", ["", "annotations", "annotations/instances_default.json"])
def test_images_are_found_wherever_they_lie(tmp_path, spelling, given):
    stems = ["Ärger 1", "b.2", "c"]
    for stem in stems:
        write_image(tmp_path / "images/default" / f"{stem}.png")
        write_image(tmp_path / "masks" / f"{stem}.png")
    content = coco_content({spelling.format(stem.lower()): [NUT] for stem in stems})
    write_json(tmp_path / "annotations/instances_default.json", content)
    found = {record.image for record in records_of(opened(tmp_path / given)).values()}
    assert found == set((tmp_path / "images/default").iterdir())


def test_a_missing_image_is_not_taken_from_another_split(tmp_path):
    for split in ("train", "val"):
        shutil.move(write_coco(tmp_path / f"{split}2017", [NUT]), tmp_path / f"instances_{split}2017.json")
    (tmp_path / "val2017/1.png").unlink()
    dataset = opened(tmp_path)
    assert [record.name for record in dataset.splits["val"]] == ["val2017/0.png", "val2017/2.png"]
    assert said(dataset, "not found").files == ("1.png",)


def test_two_folders_that_fit_equally_stop_with_the_option(tmp_path):
    for folder in ("day", "night"):
        write_coco(tmp_path / folder, [NUT]).replace(tmp_path / "labels.json")
    with pytest.raises(InputError, match=r"data\.images"):
        opened(tmp_path)
    assert {record.image.parent.name for record in records_of(opened(tmp_path, images="night")).values()} == {"night"}


def test_split_files_over_one_linked_folder(tmp_path):
    write_coco(tmp_path / "store", [], count=5)
    (tmp_path / "set").mkdir()
    try:
        (tmp_path / "set/images").symlink_to(tmp_path / "store")
    except OSError:
        pytest.skip("links cannot be made here")
    (tmp_path / "store/labels.json").unlink()
    for name, numbers in {"train": "134", "val": "02", "trainval": "01234"}.items():
        write_json(tmp_path / f"set/{name}.json", coco_content({f"{number}.png": [NUT] for number in numbers}))
    splits = opened(tmp_path / "set").splits
    assert {name: "".join(record.image.stem for record in own) for name, own in splits.items()} == {
        "train": "134",
        "val": "02",
    }


def test_explicit_splits_name_annotation_files(tmp_path):
    for name in "ab":
        write_coco(tmp_path / name, [NUT])
    splits = {"train": {"images": "b", "masks": "b/labels.json"}, "val": {"images": "a", "masks": "a/labels.json"}}
    assert {record.image.parent.name for record in opened(tmp_path, splits=splits).splits["val"]} == {"a"}


def test_files_of_other_classes_add_up_and_copies_do_not(tmp_path):
    write_coco(tmp_path, [NUT], name="a.json")
    write_coco(tmp_path, [NUT], name="a copy.json")
    write_coco(tmp_path, [NUT], [{"id": 1, "name": "fig"}], name="b.json")
    dataset = opened(tmp_path)
    assert sorted(dataset.schema.names[own] for own in labels_of(dataset).classes) == ["fig", "nut"]
    assert said(dataset, "repeat the labels")


def test_predictions_beside_the_labels_are_not_labels(tmp_path):
    write_coco(tmp_path, [NUT])
    write_coco(tmp_path, [NUT | {"score": 0.9}] * 2, name="predictions.json")
    assert (opened(tmp_path).objects, opened(tmp_path / "predictions.json").objects) == (3, 6)


def test_an_object_of_several_run_length_parts(tmp_path):
    parts = [listed_runs(block(5, 5)), packed_runs(block(9, 30))]
    labels = labels_of(opened(write_coco(tmp_path, [{"segmentation": parts}])))
    assert np.array_equal(whole_masks(labels), [block(5, 5) | block(9, 30)])


def test_what_is_damaged_is_listed_and_the_rest_used(tmp_path):
    write_coco(tmp_path / "train", [NUT], count=4)
    (tmp_path / "train/3.png").write_bytes(b"")
    damaged = write_coco(tmp_path / "test", [NUT])
    damaged.write_text(damaged.read_text()[:-40])
    dataset = opened(tmp_path)
    assert sorted(records_of(dataset)) == ["train/0.png", "train/1.png", "train/2.png"]
    listed = {file for finding in dataset.findings for file in finding.files}
    assert {damaged, tmp_path / "train/3.png"} <= {tmp_path / file for file in listed}


def test_an_image_without_objects_is_kept(tmp_path):
    write_coco(tmp_path, [])
    dataset = opened(write_json(tmp_path / "labels.json", coco_content({"0.png": [], "1.png": [NUT], "2.png": [NUT]})))
    assert len(labels_of(dataset, "0.png")) == 0


def test_objects_train_a_semantic_model(tmp_path):
    large = {"segmentation": [square(0, 0, 30)], "category_id": 0}
    crowd = {"segmentation": [square(25, 25, 12)], "iscrowd": 1}
    dataset = opened(
        write_coco(tmp_path, [NUT, large, crowd], [{"id": 0, "name": "fig"}, {"id": 1, "name": "nut"}]), "semantic"
    )
    expected = np.select([block(5, 5), block(0, 0, 30), block(25, 25, 12)], [2, 1, IGNORE], 0)
    assert classes_of(dataset) == [("background", 0), ("fig", 1), ("nut", 2)]
    _, labels = dataset.open(records_of(dataset)["0.png"])
    assert np.array_equal(labels.class_indices(), expected)
    assert np.array_equal(labels.semantic.read(Window(8, 12, 25, 30))[:, :, 0], expected[8:33, 12:42])
    assert sum(dataset.survey.class_pixels.values()).tolist() == [3 * (expected == own).sum() for own in range(3)]


def test_classes_can_be_chosen_renamed_and_ignored(tmp_path):
    categories = [*NUT_AND_FIG, {"id": 3, "name": "blur"}]
    write_coco(tmp_path, [NUT | {"category_id": number} for number in (1, 2, 3)], categories)
    dataset = opened(tmp_path, classes=[2], names=["Feige"], ignore=[3])
    assert classes_of(dataset) == [("Feige", 2)]
    assert labels_of(dataset).crowd.tolist() == [False, True]
    with pytest.raises(InputError, match=r"1 \(nut\), 2 \(fig\)"):
        opened(tmp_path, classes=[9])


def test_one_image_is_split_by_region(tmp_path):
    write_image(tmp_path / "scene.png", (600, 900))
    objects = [{"segmentation": [square(x, y)]} for x in range(5, 890, 40) for y in range(5, 590, 40)]
    dataset = opened(write_json(tmp_path / "labels.json", coco_content({"scene.png": objects}, size=(600, 900))))
    train, val = ([record.region for record in dataset.splits[name]] for name in ("train", "val"))
    assert not any(first.intersect(second).area for first in train for second in val)
    assert dataset.objects == len(objects)
    assert dataset.survey.class_pixels["val"][0] > 0


def test_real_coco_equals_pycocotools(shared):
    truth, dataset = COCO(shared / "data/coco/annotations/instances_val2017.json"), opened(shared / "data/coco")
    for image in truth.imgs.values():
        labels, own = labels_of(dataset, f"val2017/{image['file_name']}"), truth.imgToAnns[image["id"]]
        assert np.array_equal(
            whole_masks(labels, (image["height"], image["width"])), [truth.annToMask(entry) for entry in own]
        )
        assert [dataset.schema.classes[index].value for index in labels.classes] == [
            entry["category_id"] for entry in own
        ]


def test_an_object_with_only_a_box_is_not_taught_as_background(tmp_path):
    categories = [{"id": 1, "name": "nut"}, {"id": 2, "name": "shelf"}]
    boxes = [{"bbox": [30, 20, 10, 10]}, {"bbox": [0, 0, 60, 40], "category_id": 2}]
    write_coco(tmp_path, [{"segmentation": [square(0, 0)]}, *boxes], categories)
    dataset = opened(tmp_path)
    assert (dataset.schema.names, dataset.objects, labels_of(dataset).crowd.tolist()) == (["nut"], 3, [False, True])
    assert np.array_equal(labels_of(opened(tmp_path, "semantic")).read()[:, :, 0], 1 * block(0, 0) - block(30, 20))


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("gbk", "建筑物"),
        ("cp932", "ひび割れ"),
        ("euc_kr", "건물"),
        ("big5", "建築物"),
        ("cp1251", "трещина"),
        ("cp1252", "Größe"),
    ],
)
def test_text_that_is_not_unicode(tmp_path, encoding, name):
    path = write_coco(tmp_path, [{"segmentation": [square(0, 0)]}], [{"id": 1, "name": name}])
    path.write_bytes(path.read_text("utf-8").encode(encoding))
    assert opened(tmp_path, encoding=encoding).schema.names == [name]
    with pytest.raises(InputError, match="no text encoding"):
        opened(tmp_path, encoding="zip")


@pytest.mark.parametrize(("encoding", "name"), [("gbk", "建筑物"), ("cp1252", "Größe")])
def test_the_encoding_of_text_is_guessed(tmp_path, encoding, name):
    path = write_coco(tmp_path, [{"segmentation": [square(0, 0)]}], [{"id": 1, "name": name}])
    path.write_bytes(path.read_text("utf-8").encode(encoding))
    dataset = opened(tmp_path)
    assert dataset.schema.names == [name]
    assert encoding == "cp1252" or said(dataset, "data.encoding").files == (path.name,)


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp932", "ひび割れ"), ("euc_kr", "건물"), ("big5", "建築物"), ("cp1251", "трещина")]
)
def test_an_encoding_that_cannot_be_guessed_never_gives_wrong_names_silently(tmp_path, encoding, name):
    path = write_coco(tmp_path, [{"segmentation": [square(0, 0)]}], [{"id": 1, "name": name}])
    path.write_bytes(path.read_text("utf-8").encode(encoding))
    try:
        dataset = opened(tmp_path)
    except InputError as error:
        assert "data.encoding" in error.remedy and error.path == path
    else:
        if dataset.schema.names != [name]:
            finding = said(dataset, "data.encoding")
            assert (finding.level, finding.files) == ("warning", (path.name,))


def test_an_image_without_a_name_does_not_spoil_the_file(tmp_path):
    path = write_coco(tmp_path, [{"segmentation": [square(0, 0)]}])
    path.write_text(path.read_text().replace('"1.png"', "null"))
    dataset = opened(tmp_path)
    assert dataset.found == {"train": 2} and said(dataset, "malformed field")
