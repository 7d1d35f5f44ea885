import shutil

import numpy as np
import pytest

from anysize.errors import InputError
from fixtures_data import finding, opened, picture, save, truth, write_set

NAMES = {"train": ["a1", "b.2", "Ü c"], "val": ["d4", "e5"]}


def write(root, image, mask, spelling=("train", "val"), names=NAMES):
    """Write pairs by two patterns, and give each split's (image, mask) paths."""
    expected = {}
    for (split, own), word in zip(names.items(), spelling, strict=False):
        expected[split] = {
            tuple(root / p.format(s=word, n=name, N=name.upper()) for p in (image, mask)) for name in own
        }
        for image_path, mask_path in expected[split]:
            save(image_path, picture(image_path.relative_to(root)))
            save(mask_path, truth(mask_path.name))
    return expected


def pairs_of(dataset):
    return {split: {(record.image, record.labels) for record in own} for split, own in dataset.splits.items()}


@pytest.mark.parametrize(
    "image, mask, spelling",
    [
        ("images/{s}/{n}.bmp", "annotations/{s}/{n}.bmp", ("training", "validation")),
        ("{s}/images/{n}.JPG", "{s}/labels/{N}.png", ("Train", "valid")),
        ("{s}/{n}.jpg", "{s}annot/{n}.png", ("train", "val")),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png", ("train", "val")),
        ("wrap/img_dir/{s}/{n}.jpg", "wrap/ann_dir/{s}/{n}.jpg.png", ("train", "val")),
        ("{s}/{n}.png", "{s}/{n}_mask.png", ("train", "val")),
        ("{s}/{n}.png", "{s}/{n}_L.png", ("train", "val")),
        ("{s}/img_{n}.png", "{s}/gt_{n}.png", ("train", "val")),
        ("{s}/seg_{n}.png", "{s}/seg_{n}-mask.png", ("train", "val")),
        ("{s}/{n}.jpg", "{s}/{n}.png", ("train", "val")),
        ("{s}/{n}.png", "{s}/{n}_cls.png", ("train", "val")),
        ("{s}/{n}/image.png", "{s}/{n}/mask.png", ("train", "val")),
        ("images/{s}/{n}/0.png", "masks/{s}/{n}/0.png", ("train", "val")),
        ("{s}/bilder/{n}.png", "{s}/klassen/{n}.png", ("train", "val")),
        ("{s}/images/{n}_{s}.png", "{s}/1st_manual/{n}_manual1.gif", ("training", "validation")),
        ("leftImg8bit/{s}/x/{n}_leftImg8bit.png", "gtFine/{s}/x/{n}_gtFine_labelIds.png", ("train", "val")),
        ("{s}2017/{n}.jpg", "gt/{n}.png", ("train", "val")),
        ("images/{n}.jpg", "masks/{s}/{n}.png", ("train", "val")),
        ("segmentation/{s}_images/{n}_0000.png", "segmentation/{s}_masks/{n}.png", ("train", "val")),
    ],
)
def test_layouts(tmp_path, image, mask, spelling):
    expected = write(tmp_path, image, mask, spelling)
    for junk in (".DS_Store", "__MACOSX/images/._a1.png", "Thumbs.db"):
        (tmp_path / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / junk).touch()
    dataset = opened(tmp_path)
    assert (pairs_of(dataset), dataset.found, dataset.findings) == (expected, {"train": 3, "val": 2}, [])


def test_unpaired_files_are_listed_and_never_paired_by_chance(tmp_path):
    write(tmp_path, "images/{n}.png", "masks/{n}.png", names={"train": [f"s_{n}" for n in range(5)]})
    for name in ("images/x_1.png", "images/x_2.png", "masks/y_1.png", "masks/y_2.png"):
        save(tmp_path / name, truth(name))
    dataset = opened(tmp_path)
    assert dataset.found == {"train": 5}
    assert finding(dataset, "with no mask").files == ("images/x_1.png", "images/x_2.png")
    assert finding(dataset, "with no image").files == ("masks/y_1.png", "masks/y_2.png")


def test_class_masks_are_preferred_and_real_ambiguity_is_named(tmp_path):
    expected = write(tmp_path, "images/{s}/{n}.png", "gt/{s}/{n}_labelIds.png")
    write(tmp_path, "images/{s}/{n}.png", "gt/{s}/{n}_color.png")
    write(tmp_path, "images/{s}/{n}.png", "gt/{s}/{n}_instanceIds.png")
    assert pairs_of(opened(tmp_path)) == expected
    other = write(tmp_path, "images/{s}/{n}.png", "gt/{s}/{n}_second.png")
    with pytest.raises(InputError, match=r"several masks.*(labelIds.*second|second.*labelIds).*data\.masks"):
        opened(tmp_path)
    assert pairs_of(opened(tmp_path, masks="_second")) == other


@pytest.mark.parametrize("other", ["mask/{n}_mask.png", "labels/{n}.png"])
def test_two_folders_of_masks_are_ambiguous(tmp_path, other):
    expected = write(tmp_path, "{s}/images/{n}.png", "{s}/1st_manual/{n}_manual1.png")
    write(tmp_path, "{s}/images/{n}.png", "{s}/" + other)
    with pytest.raises(InputError, match="several masks"):
        opened(tmp_path)
    assert pairs_of(opened(tmp_path, masks="1st_manual/")) == expected


@pytest.mark.parametrize(
    "line, encoding",
    [
        ("{n}\n", "utf-8"),
        ("{n}.jpg\r\n\r\n", "utf-8-sig"),
        (" {n} \r", "cp1252"),
        ("C:\\Users\\me\\JPEGImages\\{n}.jpg\r\n", "utf-16"),
        ("/old/JPEGImages/{n}.jpg /old/SegmentationClass/{n}.png\n", "utf-8"),
        ('"{n}.jpg";"{n}.png"\n', "utf-8"),
    ],
)
def test_list_files(tmp_path, line, encoding):
    expected = write(tmp_path, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png")
    write(tmp_path, "JPEGImages/{n}.jpg", "SegmentationObject/{n}.png")
    for folder, names in (("Segmentation", NAMES), ("Main", {"train": ["d4"], "val": ["a1"]})):
        (tmp_path / "ImageSets" / folder).mkdir(parents=True)
        for split, own in names.items():
            text = "".join(line.format(n=name) for name in [*own, "gone"])
            (tmp_path / "ImageSets" / folder / f"{split}.txt").write_bytes(text.encode(encoding))
    dataset = opened(tmp_path)
    assert pairs_of(dataset) == expected
    assert len(finding(dataset, "val.txt has 1 line").files) == 1


def test_explicit_splits(tmp_path):
    expected = write(tmp_path, "{s}/p/{n}_a.png", "{s}/q/{n}_b.png", ("one", "two"))
    (tmp_path / "one" / "few.txt").write_text("a1\nb.2\n")
    train = {"images": "p", "masks": "q", "image_suffix": "_a.png", "mask_suffix": "_b.png"}
    val = {"images": str(tmp_path / "two" / "p"), "masks": str(tmp_path / "two" / "q")}
    root = tmp_path / "one"
    assert pairs_of(opened(root, splits={"training": train, "val": val})) == expected
    assert opened(root, splits={"train": train, "train+2": val}).found == {"train": 5}
    assert opened(root, splits={"train": train | {"list_file": "few.txt"}}).found == {"train": 2}
    assert opened(root, splits={"val": val}).splits.keys() == {"train", "val"}
    splits = {"train": train, "val": {"images": "no", "masks": "no"}}
    with pytest.raises(InputError, match="val split is lost"):
        opened(root, splits=splits)
    dataset = opened(root, splits=splits, skip_unusable=True)
    assert finding(dataset, "data.splits.val").level == "warning" and dataset.splits["val"]


def test_home_and_missing_folders(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    write_set(tmp_path / "my data")
    assert opened("~/my data").found == {"train": 5}
    shutil.rmtree(tmp_path / "my data" / "masks")
    for path in ("~/my data", "~/none"):
        with pytest.raises(InputError, match=path[2:]):
            opened(path)


def test_the_held_out_split_is_stable_and_keeps_copies_together(tmp_path):
    names = [f"s{source}_jpg.rf.{source}f{copy}" for source in range(10) for copy in range(3)]
    write(tmp_path / "a", "images/{n}.png", "masks/{n}.png", names={"train": names})
    for source in range(0, 10, 2):
        for folder in (tmp_path / "a" / "images", tmp_path / "a" / "masks"):
            shutil.copy(folder / f"{names[3 * source]}.png", folder / f"s{source}_again.png")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = opened(tmp_path / "a").splits, opened(tmp_path / "b").splits
    train, val = ({record.image.name.split("_")[0] for record in first[split]} for split in ("train", "val"))
    assert not train & val and 7 <= len(first["val"]) <= 10
    assert [record.name for record in first["val"]] == [record.name for record in second["val"]]


def test_a_single_image_is_split_where_both_parts_see_the_classes(tmp_path):
    mask = np.zeros((100, 100), np.uint8)
    mask[2:20, 10:90:3] = 1
    dataset = opened(write_set(tmp_path, lambda _: mask, lambda _: picture(0, (100, 100)), count=1))
    (train,), (val,) = dataset.splits.values()
    assert train.region.intersect(val.region).area == 0 and (train.region.area, val.region.area) == (8000, 2000)
    for split, record in (("train", train), ("val", val)):
        counts = np.bincount(mask[record.region.slices].ravel())
        assert dataset.survey.class_pixels[split].tolist() == counts.tolist() and len(counts) == 2
        points = record.class_locations[1] - record.region[:2]
        assert (points >= 0).all() and mask[record.region.slices][tuple(points.T)].all()


def test_repeats_and_classes_of_one_split_are_warned_of(tmp_path):
    write(tmp_path, "{s}/images/{n}.png", "{s}/masks/{n}.png")
    shutil.copy(tmp_path / "train/images/a1.png", tmp_path / "val/images/d4.png")
    save(tmp_path / "val/masks/e5.png", truth("e5", 4))
    dataset = opened(tmp_path)
    assert finding(dataset, "same image").files == ("val/images/d4.png", "train/images/a1.png")
    assert "class 3" in finding(dataset, "cannot be learned").message
