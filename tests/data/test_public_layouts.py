"""Small imitations of how public datasets and tools lay out their files."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from anysize.errors import InputError
from fixtures_data import SIZE, finding, indexed, opened, picture, save, truth, values_of

COLOURS = np.array([(0, 0, 0), (0, 0, 255), (255, 255, 0)], np.uint8)


def photo(number):
    return cv2.resize(picture(number, (6, 8)), SIZE[::-1]) // 2 + picture(number) // 32


def binary(number):
    return np.uint8(255) * (truth(number) > 0)


def only(index):
    return lambda number: np.uint8(255) * (truth(number) == index)


def second_opinion(number):
    return np.roll(binary(number), 2, axis=1)


def field_of_view(number):
    return cv2.circle(np.zeros(SIZE, np.uint8), (40, 30), 33, 255, -1)


def coloured(number):
    return COLOURS[truth(number)]


def overlay(number):
    return photo(number) + coloured(number) // 3


def objects(number):
    return cv2.connectedComponents(binary(number))[1].astype(np.uint8)


def other_photo(number):
    return photo(number + 100)


def trimap(number):
    inside = binary(number) > 0
    return np.where(inside, 1, 2 + (cv2.dilate(binary(number), np.ones((5, 5))) > 0)).astype(np.uint8)


def write(root, files, splits):
    """Four numbers in the first split, and two in each other. Gives the images' names by split."""
    names = {}
    for place, (split, word) in enumerate(splits.items()):
        for number in range(8, 12) if place == 0 else range(10 * place + 10, 10 * place + 12):
            for pattern, make in files.items():
                save(root / pattern.format(s=word, n=number), make(number))
            names.setdefault(split, {})[next(iter(files)).format(s=word, n=number)] = number
    return names


def labels_by_name(dataset):
    records = (record for own in dataset.splits.values() for record in own)
    return {record.name: dataset.open(record)[1].semantic.read()[:, :, 0] for record in records}


ONE, TWO = {"train": ""}, {"train": "train", "val": "val"}
# The images come first, then the masks that are to be read, then what lies beside them.
LAYOUTS = {
    "trimaps": ({"images/Bengal_{n}.jpg": photo, "annotations/trimaps/Bengal_{n}.png": trimap}, ONE),
    "jpeg masks": ({"images/cju{n}x.jpg": photo, "masks/cju{n}x.jpg": binary}, ONE),
    "jpeg masks, unnamed": ({"polyps/{n}.jpg": photo, "regions/{n}.jpg": binary}, ONE),
    "long folder names": (
        {
            "ISIC2018_Task1-2_{s}_Input/ISIC_{n:07}.jpg": photo,
            "ISIC2018_Task1_{s}_GroundTruth/ISIC_{n:07}_segmentation.png": binary,
            "ISIC2018_Task1-2_{s}_Input/ISIC_{n:07}_superpixels.png": coloured,
        },
        {"train": "Training", "val": "Validation"},
    ),
    "two observers and a field of view": (
        {
            "{s}/images/{n:02}_{s}.tif": photo,
            "{s}/1st_manual/{n:02}_manual1.gif": binary,
            "{s}/2nd_manual/{n:02}_manual2.gif": second_opinion,
            "{s}/mask/{n:02}_{s}_mask.gif": field_of_view,
        },
        {"train": "training", "test": "test"},
    ),
    "field of view": (
        {"images/{n:02}_dr.JPG": photo, "manual1/{n:02}_dr.tif": binary, "mask/{n:02}_dr_mask.tif": field_of_view},
        ONE,
    ),
    "observers in one folder": (
        {"Image_{n:02}L.jpg": photo, "Image_{n:02}L_1stHO.png": binary, "Image_{n:02}L_2ndHO.png": second_opinion},
        ONE,
    ),
    "a sharper copy": (
        {"train/0c{n}d_01.jpg": photo, "train_masks/0c{n}d_01_mask.gif": binary, "train_hq/0c{n}d_01.jpg": photo},
        ONE,
    ),
    "domains": ({"{s}/Rural/images_png/{n}.png": photo, "{s}/Rural/masks_png/{n}.png": truth}, TWO),
    "numbered folders": (
        {"2_Ortho_RGB/top_potsdam_2_{n}_RGB.tif": photo, "5_Labels_all/top_potsdam_2_{n}_label.tif": coloured},
        ONE,
    ),
    "heights beside": (
        {
            "top/top_mosaic_09cm_area{n}.tif": photo,
            "gts_for_participants/top_mosaic_09cm_area{n}.tif": coloured,
            "dsm/dsm_09cm_matching_area{n}.tif": other_photo,
        },
        ONE,
    ),
    "sat and mask": ({"train/{n}_sat.jpg": photo, "train/{n}_mask.png": coloured, "valid/9{n}_sat.jpg": photo}, ONE),
    "tiff and tif": ({"tiff/{s}/{n}_15.tiff": photo, "tiff/{s}_labels/{n}_15.tif": binary}, TWO),
    "classes also apart": (
        {
            "images/d_r_{n}_.jpg": photo,
            "masks/d_r_{n}_.bmp": coloured,
            "masks/FV/d_r_{n}_.bmp": only(1),
            "masks/HD/d_r_{n}_.bmp": only(2),
        },
        ONE,
    ),
    "raw and labelled": (
        {"701_StillsRaw_full/1TP_{n:06}.png": photo, "LabeledApproved_full/1TP_{n:06}_L.png": coloured},
        ONE,
    ),
    "for people and machines": (
        {
            "ds0/img/{n}.jpg": photo,
            "ds0/masks_machine/{n}.png": truth,
            "ds0/masks_human/{n}.png": lambda number: np.hstack([photo(number), overlay(number)]),
            "ds0/masks_instances/{n}/car_8.png": only(1),
            "ds0/masks_instances/{n}/car_9.png": only(2),
        },
        ONE,
    ),
    "a folder for each patient": ({"TCGA_{n}/TCGA_{n}_1.tif": photo, "TCGA_{n}/TCGA_{n}_1_mask.tif": binary}, ONE),
    "a folder for each file": (
        {
            "IMD{n:03}/IMD{n:03}_Dermoscopic_Image/IMD{n:03}.bmp": photo,
            "IMD{n:03}/IMD{n:03}_lesion/IMD{n:03}_lesion.bmp": binary,
        },
        ONE,
    ),
    "three spellings": (
        {
            "training/image_2/{n:06}_10.png": photo,
            "training/semantic/{n:06}_10.png": truth,
            "training/semantic_rgb/{n:06}_10.png": coloured,
            "training/instance/{n:06}_10.png": objects,
        },
        ONE,
    ),
    "numbers and colours": ({"img/{n}.png": photo, "labels/{n}.png": truth, "masks/{n}.png": coloured}, ONE),
    "colour maps": (
        {
            "images/10k/{s}/b{n}.jpg": photo,
            "labels/sem_seg/masks/{s}/b{n}.png": truth,
            "labels/sem_seg/colormaps/{s}/b{n}.png": coloured,
        },
        TWO,
    ),
    "nested copies": (
        {
            "dataset/semantic_drone_dataset/original_images/{n:03}.jpg": photo,
            "dataset/semantic_drone_dataset/label_images_semantic/{n:03}.png": truth,
            "RGB_color_image_masks/RGB_color_image_masks/{n:03}.png": coloured,
        },
        ONE,
    ),
    "all also as jpeg": (
        {
            "png_images/IMAGES/img_{n:04}.png": photo,
            "png_masks/MASKS/seg_{n:04}.png": truth,
            "jpeg_images/IMAGES/img_{n:04}.jpeg": photo,
            "jpeg_masks/MASKS/seg_{n:04}.jpeg": truth,
        },
        ONE,
    ),
    "visualisations": (
        {
            "JPEGImages/a{n}.jpg": photo,
            "SegmentationClassPNG/a{n}.png": lambda number: indexed(truth(number), COLOURS),
            "SegmentationClassVisualization/a{n}.jpg": overlay,
            "SegmentationObjectPNG/a{n}.png": objects,
            "SegmentationObjectVisualization/a{n}.jpg": overlay,
        },
        ONE,
    ),
    "one folder, three roles": (
        {"plant{n:03}_rgb.png": photo, "plant{n:03}_label.png": truth, "plant{n:03}_fg.png": binary},
        ONE,
    ),
    "splits in names": ({"{s}_{n}.bmp": photo, "{s}_{n}_anno.bmp": truth}, {"train": "train", "test": "testA"}),
    "other padding": ({"img/{n}.jpg": photo, "gt/{n:05}.png": truth}, ONE),
    "sequences": ({"01/t{n:03}.tif": photo, "01_GT/SEG/drawn{n:03}.tif": truth}, ONE),
    "slides": ({"Slide_{n}/{n}_1.png": photo, "GT_{n}/{n}_1.png": binary}, ONE),
    "org and label": ({"{s}/{s}-org-img/{n}.jpg": photo, "{s}/{s}-label-img/{n}_lab.png": truth}, TWO),
    "cameras": ({"dataA/CameraRGB/F61-{n}.png": photo, "dataA/CameraSeg/F61-{n}.png": coloured}, ONE),
    "bands numbered": ({"imagesTr/case_{n:03}_0000.png": photo, "labelsTr/case_{n:03}.png": truth}, ONE),
    "a word in the middle": ({"image_2/um_{n:06}.png": photo, "gt_image_2/um_road_{n:06}.png": coloured}, ONE),
    "masks only in test": (
        {"test/crack/{n:03}.png": photo, "ground_truth/crack/{n:03}_mask.png": binary},
        {"test": ""},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_right_masks_are_read(tmp_path, name):
    files, splits = LAYOUTS[name]
    names = write(tmp_path, files, splits)
    dataset = opened(tmp_path)
    assert dataset.found == {split: len(own) for split, own in names.items()}
    (_, (pattern, make), *_), numbers = files.items(), {name: n for own in names.values() for name, n in own.items()}
    for record in (record for own in dataset.splits.values() for record in own):
        number = numbers[record.name]
        assert record.labels in [tmp_path / pattern.format(s=word, n=number) for word in splits.values()]
        indices = dataset.open(record)[1].semantic.read()[:, :, 0]
        read, labelled = np.array(values_of(dataset))[indices], indices >= 0
        stored = Image.open(record.labels) if pattern.endswith(".gif") else make(number)
        assert labelled.mean() > 0.6 and labelled.all() != ("field of view" in name)
        assert np.mean((read != np.asarray(stored))[labelled]) <= 0.002 * pattern.endswith(".jpg")
    assert not [own for own in dataset.findings if own.level == "error"]


def test_a_split_with_only_fields_of_view_is_not_scored_on_them(tmp_path):
    files, splits = LAYOUTS["two observers and a field of view"]
    write(tmp_path, files, splits)
    for path in tmp_path.glob("test/*manual/*"):
        path.unlink()
    dataset = opened(tmp_path)
    assert dataset.found == {"train": 4}
    assert finding(dataset, "same area in every image").files[0] == "training/mask/08_training_mask.gif"
    assert "data.masks" in finding(dataset, "named as the first").message


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("masks/{n}.png", binary), ("labels/{n}.png", second_opinion)),
        (("masks_anna/{n}.png", binary), ("masks_bert/{n}.png", second_opinion)),
        (("masks_old/{n}.png", only(1)), ("masks_new/{n}.png", only(2))),
        (("masks1/{n}.png", only(1)), ("masks2/{n}.png", only(2))),
    ],
)
def test_rival_masks_that_nothing_tells_apart_stop(tmp_path, first, second):
    write(tmp_path, dict([("images/{n}.png", photo), first, second]), ONE)
    with pytest.raises(InputError, match=r"several masks.*data\.masks.*data\.parts"):
        opened(tmp_path)
    assert values_of(opened(tmp_path, masks=first[0].split("{")[0])) == [0, 255]


def test_two_different_pictures_for_a_mask_stop(tmp_path):
    write(tmp_path, {"sunny/{n}.png": photo, "cloudy/{n}.png": other_photo, "label/{n}.png": binary}, ONE)
    with pytest.raises(InputError, match=r"several images.*data\.images"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("image", "first", "second"),
    [
        ("CXR_png/CXR_{n:04}_0.png", "ManualMask/leftMask/CXR_{n:04}_0.png", "ManualMask/rightMask/CXR_{n:04}_0.png"),
        ("HQ-img/{n}.jpg", "HQ-mask-anno/0/{n:05}_left.png", "HQ-mask-anno/0/{n:05}_right.png"),
        (
            "1. Original Images/a. Training Set/ID_{n:02}.jpg",
            "2. All Segmentation Groundtruths/a. Training Set/1. Left/ID_{n:02}_LE.tif",
            "2. All Segmentation Groundtruths/a. Training Set/2. Right/ID_{n:02}_RI.tif",
        ),
    ],
)
def test_a_mask_file_for_each_class(tmp_path, image, first, second):
    (names,) = write(tmp_path, {image: photo, first: only(1), second: only(2)}, ONE).values()
    dataset = opened(tmp_path)
    assert dataset.schema.names == ["background", "left", "right"]
    np.testing.assert_equal(labels_by_name(dataset), {name: truth(number) for name, number in names.items()})
    assert finding(dataset, "marks one class")


@pytest.mark.parametrize(
    ("image", "first", "second", "name"),
    [
        ("train/f{n}e/images/f{n}e.png", "train/f{n}e/masks/{h}.png", "train/f{n}e/masks/{g}.png", "object"),
        ("images/{n}.png", "masks/{n}/8.png", "masks/{n}/9.png", "object"),
        ("images/im{n}.png", "masks/im{n}_0.png", "masks/im{n}_1.png", "object"),
        ("images/{n}.png", "annotations/{n}_cell_0.png", "annotations/{n}_cell_1.png", "cell"),
    ],
)
def test_a_mask_file_for_each_object(tmp_path, image, first, second, name):
    for number, letters in enumerate(["ab3cd", "be7f", "c1de2a", "ffa4"], 8):
        for pattern, make in {image: photo, first: only(1), second: only(2)}.items():
            save(tmp_path / pattern.format(n=number, h=letters, g=f"{letters}x"), make(number))
    dataset = opened(tmp_path)
    assert (dataset.task, dataset.schema.names, dataset.objects) == ("instance", [name], 8)
    for record in dataset.splits["train"]:
        (number,) = (number for number in range(8, 12) if image.format(n=number) == record.name)
        assert dataset.annotations(record).pixel_counts().tolist() == np.bincount(truth(number).ravel())[1:].tolist()


def test_a_second_mask_of_a_few_images_adds_to_the_first(tmp_path):
    (names,) = write(tmp_path, {"benign/benign ({n}).png": photo, "benign/benign ({n})_mask.png": binary}, ONE).values()
    save(tmp_path / "benign/benign (9)_mask.png", only(1)(9) > 0)
    save(tmp_path / "benign/benign (9)_mask_1.png", np.dstack([only(2)(9)] * 3))
    dataset = opened(tmp_path)
    assert (dataset.task, values_of(dataset)) == ("semantic", [0, 255])
    np.testing.assert_equal(labels_by_name(dataset), {name: truth(number) > 0 for name, number in names.items()})


def test_an_orphan_with_a_longer_number_is_no_part(tmp_path):
    write(tmp_path, {"images/a_{n}.png": photo, "masks/a_{n}_mask.png": only(1)}, ONE)
    save(tmp_path / "masks/a_9_2_mask.png", only(2)(9))
    assert finding(opened(tmp_path), "with no image").files == ("masks/a_9_2_mask.png",)


def test_lists_of_sequences_and_of_rows(tmp_path):
    write(
        tmp_path,
        {"JPEGImages/480p/{s}/{n:05}.jpg": photo, "Annotations/480p/{s}/{n:05}.png": truth},
        {1: "bear", 2: "dog"},
    )
    (tmp_path / "train.txt").write_text("bear\n")
    (tmp_path / "val.txt").write_text("dog\n")
    assert opened(tmp_path).found == {"train": 4, "val": 2}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("codes.txt", "background\ncat\ndog\n"),
        ("category_id.txt", "0\tbackground\n1\tcat\n2\tdog\n"),
        ("pets_classes.txt", "background\ncat\ndog\n"),
        ("obj_class_to_machine_color.json", json.dumps({"cat": [1, 1, 1], "dog": [2, 2, 2]})),
        ("dataset.json", json.dumps({"channel_names": {"0": "R"}, "labels": {"background": 0, "cat": 1, "dog": 2}})),
    ],
)
def test_class_files_of_other_tools(tmp_path, name, text):
    write(tmp_path, {"images/{n}.png": photo, "masks/{n}.png": truth}, ONE)
    (tmp_path / name).write_text(text)
    assert opened(tmp_path).schema.names == ["background", "cat", "dog"]


def test_labels_of_a_kind_that_is_not_read_are_named(tmp_path):
    write(tmp_path, {"images/{n}.png": photo}, ONE)
    for number in range(8, 12):
        (tmp_path / f"{number}.seg").write_bytes(truth(number).tobytes())
    with pytest.raises(InputError, match=r"4 \.seg files"):
        opened(tmp_path)


def test_splits_may_be_abbreviated_after_the_name_of_the_set(tmp_path):
    files = {"SET-{s}/SET-{s}-Image/{n}.jpg": photo, "SET-{s}/SET-{s}-Mask/{n}.png": binary}
    names = write(tmp_path, files, {"train": "TR", "test": "TE"})
    assert opened(tmp_path).found == {split: len(own) for split, own in names.items()}
