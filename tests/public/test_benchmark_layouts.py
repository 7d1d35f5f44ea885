"""Miniatures of the best-known segmentation benchmarks are read rightly, with no option and no warning."""

import cv2
import numpy as np
import pytest

import anysize
from mask_drawing import mosaic, save, scatter, scene, with_palette

COLOURS = np.array([(0, 0, 0), (0, 0, 255), (0, 255, 255), (255, 255, 0), (255, 0, 0), (255, 255, 255)], np.uint8)


def seeded(number):
    return np.random.default_rng(number)


def photo(number):
    hills = cv2.resize(seeded(number).uniform(40, 200, (8, 8, 3)), (96, 96), interpolation=cv2.INTER_CUBIC)
    return (hills + seeded(number).normal(0, 6, hills.shape)).clip(0, 255).astype(np.uint8)


def grey(number):
    return photo(number)[:, :, 0]


def binary(number):
    return scatter(seeded(number), [255], radii=(9, 14))


def elsewhere(number):
    return np.where(binary(number) > 0, 0, scatter(seeded(number + 1000), [255], radii=(5, 6))).astype(np.uint8)


def empty(number):
    return np.zeros((96, 96), np.uint8)


def ids(number):
    return scatter(seeded(number), range(1, 6 + number % 7), dtype=np.uint16)


def centres(number):
    dots = empty(number)
    for value in range(1, ids(number).max() + 1):
        dots[tuple(np.argwhere(ids(number) == value).mean(axis=0).astype(int))] = 255
    return dots


def regions(*values):
    return lambda number: mosaic(seeded(number), values * 2).astype(np.uint8)


def painted(*values):
    return lambda number: COLOURS[regions(*values)(number)]


def add_rim(labels, value):
    return np.where(cv2.dilate(labels, np.ones((5, 5))) > labels, value, labels).astype(np.uint8)


def voc(number):
    palette = np.zeros((256, 3), np.uint8)
    palette[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
    return with_palette(add_rim(scene(seeded(number)), 255), palette)


def trimap(number):
    return np.array([2, 1, 3], np.uint8)[add_rim(binary(number) // 255, 2)]


def write(root, parts):
    """Each part has a word for `{s}`, the numbers for `{n}`, and a drawing function for each pattern of paths."""
    for word, numbers, files in parts:
        for number in numbers:
            for pattern, draw in files.items():
                save(root / pattern.format(s=word, n=number, k=number // 3), draw(number))


def in_splits(files, *words):
    return [(word, range(20 * place, 20 * place + (4 if place else 8)), files) for place, word in enumerate(words)]


def unlabelled(pattern):
    return [("", range(90, 94), {pattern: photo})]


STREET = "{s}/{s}town/{s}town_{n:06}_000019"
CITYSCAPES = {
    f"leftImg8bit/{STREET}_leftImg8bit.png": photo,
    f"gtFine/{STREET}_gtFine_labelIds.png": regions(1, 7, 11, 26),
    f"gtFine/{STREET}_gtFine_color.png": painted(0, 1, 2, 3),
    f"gtFine/{STREET}_gtFine_instanceIds.png": lambda number: regions(1, 7, 11, 26)(number).astype(np.uint16),
}
ISIC = {
    "ISIC-2017_{s}_Data/ISIC_{n:07}.jpg": photo,
    "ISIC-2017_{s}_Data/ISIC_{n:07}_superpixels.png": painted(0, 1, 2, 3, 4),
    "ISIC-2017_{s}_Part1_GroundTruth/ISIC_{n:07}_segmentation.png": binary,
}
BUSI = {"{s}/{s} ({n}).png": grey, "{s}/{s} ({n})_mask.png": binary}
LGG = "kaggle_3m/TCGA_CS_49{k:02}_19960909/TCGA_CS_49{k:02}_19960909_{n}"
DAGM = {"Class1/{s}/{n:04}.PNG": grey, "Class1/{s}/Label/{n:04}_label.PNG": binary}
AITEX = {"Defect_images/{n:04}_002_00.png": grey}
PLANT = {
    "A1/plant{n:03}_rgb.png": photo,
    "A1/plant{n:03}_label.png": lambda number: with_palette(ids(number), [(0, 0, 0), *photo(0)[::8, 0]]),
    "A1/plant{n:03}_fg.png": lambda number: np.uint8(255) * (ids(number) > 0),
    "A1/plant{n:03}_centers.png": centres,
}
SUIM = {"{s}/images/d_r_{n}_.jpg": photo, "{s}/masks/d_r_{n}_.bmp": painted(0, 1, 2, 3)}
EIGHT, WITH_VAL, WITH_TEST = {"train": 8}, {"train": 8, "val": 4}, {"train": 8, "test": 4}
ALL_THREE = WITH_VAL | WITH_TEST
# The files, the splits, and the number of classes with the background, or else the task.
LAYOUTS = {
    "Pascal VOC": (
        [
            *in_splits(
                {
                    "JPEGImages/2007_{n:06}.jpg": photo,
                    "SegmentationClass/2007_{n:06}.png": voc,
                    "SegmentationObject/2007_{n:06}.png": voc,
                },
                "",
                "",
            ),
            ("", range(50, 90), {"JPEGImages/2008_{n:06}.jpg": photo}),
        ],
        WITH_VAL,
        21,
    ),
    "Cityscapes": (
        [
            *in_splits(CITYSCAPES, "train", "val"),
            ("test", range(90, 94), CITYSCAPES | {f"gtFine/{STREET}_gtFine_labelIds.png": regions(0, 1, 3)}),
        ],
        {"train": 8, "val": 4},  # The masks of the test split are placeholders.
        19,
    ),
    "ADE20K": (
        in_splits(
            {"images/{s}/ADE_{s}_{n:08}.jpg": photo, "annotations/{s}/ADE_{s}_{n:08}.png": regions(0, 1, 3, 150)},
            "train",
            "val",
        ),
        WITH_VAL,
        150,
    ),
    "Kvasir": (in_splits({"images/cju{n}x.jpg": photo, "masks/cju{n}x.jpg": binary}, ""), EIGHT, 2),
    "ISIC": (in_splits(ISIC, "Training", "Validation", "Test_v2"), ALL_THREE, 2),
    "BUSI": (
        [
            ("benign", range(1, 9), BUSI),
            ("benign", [4], {"{s}/{s} ({n})_mask_1.png": elsewhere}),
            ("malignant", range(11, 15), BUSI),
            ("normal", range(21, 25), BUSI | {"{s}/{s} ({n})_mask.png": empty}),
        ],
        {"train": 16},
        2,
    ),
    "LGG": (
        [("", range(15), {f"{LGG}.tif": photo, f"{LGG}_mask.tif": lambda n: empty(n) if n % 3 else binary(n)})],
        {"train": 15},
        2,
    ),
    "Carvana": (
        in_splits({"train/0c{n}d_01.jpg": photo, "train_masks/0c{n}d_01_mask.gif": binary}, "")
        + unlabelled("test/0c{n}d_01.jpg"),
        EIGHT,
        2,
    ),
    "KolektorSDD": (
        [
            (f"kos{part:02}", [8 * part + n], {f"{{s}}/Part{n}.jpg": grey, f"{{s}}/Part{n}_label.bmp": draw})
            for part in range(1, 5)
            for n, draw in enumerate((empty, binary, empty))
        ],
        {"train": 12},
        2,
    ),
    "DAGM": (
        [
            *in_splits(DAGM, "Train", "Test"),
            ("Train", range(100, 130), {"Class1/{s}/{n:04}.PNG": grey}),
            ("Test", range(130, 150), {"Class1/{s}/{n:04}.PNG": grey}),
        ],
        {"train": 38, "test": 24},
        2,
    ),
    "AITEX": (
        [
            *in_splits(AITEX | {"Mask_images/{n:04}_002_00_mask.png": binary}, ""),
            ("", [9], AITEX | {"Mask_images/{n:04}_002_00_mask1.png": binary}),
            ("", [9], {"Mask_images/{n:04}_002_00_mask2.png": elsewhere}),
            ("", range(30, 36), {"NODefect_images/2306881-210020u/{n:04}_000_05.png": grey}),
        ],
        {"train": 15},
        2,
    ),
    "VisA": (
        [
            *in_splits({"Data/Images/Anomaly/{n:03}.JPG": photo, "Data/Masks/Anomaly/{n:03}.png": binary}, ""),
            ("", range(20), {"Data/Images/Normal/{n:04}.JPG": lambda number: photo(number + 100)}),
        ],
        {"train": 28},
        2,
    ),
    "DeepCrack": (in_splits({"{s}_img/{n}-1.jpg": photo, "{s}_lab/{n}-1.png": binary}, "train", "test"), WITH_TEST, 2),
    "Massachusetts": (
        in_splits(
            {
                "tiff/{s}/{n}8_15.tiff": photo,
                "tiff/{s}_labels/{n}8_15.tif": binary,
                "png/{s}/{n}8_15.png": photo,
                "png/{s}_labels/{n}8_15.png": binary,
            },
            "train",
            "val",
            "test",
        ),
        ALL_THREE,
        2,
    ),
    "Inria": (
        in_splits({"train/images/austin{n}.tif": photo, "train/gt/austin{n}.tif": binary}, "")
        + unlabelled("test/images/sfo{n}.tif"),
        EIGHT,
        2,
    ),
    "LoveDA": (
        in_splits(
            {"{s}/Rural/images_png/{n}.png": photo, "{s}/Rural/masks_png/{n}.png": regions(*range(8))}, "Train", "Val"
        )
        + unlabelled("Test/Rural/images_png/{n}.png"),
        WITH_VAL,
        7,
    ),
    "Potsdam": (
        in_splits(
            {
                "2_Ortho_RGB/top_potsdam_2_{n}_RGB.tif": photo,
                "5_Labels_all/top_potsdam_2_{n}_label.tif": painted(1, 2, 3, 4, 5),
                "5_Labels_all_noBoundary/top_potsdam_2_{n}_label_noBoundary.tif": lambda number: COLOURS[
                    add_rim(regions(1, 2, 3, 4, 5)(number), 0)
                ],
            },
            "",
        ),
        EIGHT,
        5,
    ),
    "CVPPP": (in_splits(PLANT, ""), EIGHT, "instance"),
    "Cellpose": (
        in_splits({"{s}/{n:03}_img.png": photo, "{s}/{n:03}_masks.png": ids}, "train", "test"),
        WITH_TEST,
        "instance",
    ),
    "StarDist": (
        in_splits({"{s}/images/a{n}f.tif": grey, "{s}/masks/a{n}f.tif": ids}, "train", "test"),
        WITH_TEST,
        "instance",
    ),
    "Oxford pets": (
        in_splits({"images/Bengal_{n}.jpg": photo, "annotations/trimaps/Bengal_{n}.png": trimap}, "", ""),
        WITH_TEST,
        3,
    ),
    "SUIM": (
        [
            *in_splits(SUIM, "train_val", "TEST"),
            ("TEST", range(20, 24), {"{s}/masks/FV/d_r_{n}_.bmp": binary, "{s}/masks/HD/d_r_{n}_.bmp": elsewhere}),
        ],
        WITH_TEST,
        4,
    ),
}


def list_lines(pattern, *ranges):
    return "".join(pattern.format(n=number) + "\n" for numbers in ranges for number in numbers)


TEXTS = {
    "Pascal VOC": {
        "ImageSets/Segmentation/train.txt": list_lines("2007_{n:06}", range(8)),
        "ImageSets/Segmentation/val.txt": list_lines("2007_{n:06}", range(20, 24)),
        "ImageSets/Segmentation/trainval.txt": list_lines("2007_{n:06}", range(8), range(20, 24)),
        "ImageSets/Main/train.txt": list_lines("2008_{n:06}", range(50, 90)),
    },
    "ADE20K": {
        "objectInfo150.txt": "Idx\tRatio\tTrain\tVal\tName\n" + list_lines("{n}\t0.1\t9\t9\tthing {n}", range(1, 151))
    },
    "Oxford pets": {
        "annotations/trainval.txt": list_lines("Bengal_{n} 6 1 2", range(8)),
        "annotations/test.txt": list_lines("Bengal_{n} 6 1 2", range(20, 24)),
        "annotations/list.txt": "#Image CLASS-ID SPECIES BREED ID\n" + list_lines("Bengal_{n} 6 1 2", range(8)),
    },
    "DAGM": {
        f"Class1/{split}/Label/Labels.txt": "1\n"
        + list_lines("{n:04}\t1\t{n:04}.PNG\t0\t{n:04}_label.PNG", faulty)
        + list_lines("{n:04}\t0\t{n:04}.PNG\t0\t0", good)
        for split, faulty, good in (("Train", range(8), range(100, 130)), ("Test", range(20, 24), range(130, 150)))
    },
}


def check(root, name):
    write(root, LAYOUTS[name][0])
    for path, text in TEXTS.get(name, {}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    # Nothing in DAGM's names says that its images without a mask are free of defects.
    return anysize.check(root, pretrained=False, set=["data.unlabelled=background"] if name == "DAGM" else [])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_benchmark_is_read_as_it_is_published(tmp_path, name):
    result = check(tmp_path, name)
    found = len(result["classes"]) if result["task"] == "semantic" else result["task"]
    assert (result["splits"], found) == LAYOUTS[name][1:]
    # A miniature lacks most classes of its benchmark.
    problems = [finding["message"] for finding in result["findings"] if finding["level"] != "note"]
    assert not [message for message in problems if "classes occur in no split" not in message]
