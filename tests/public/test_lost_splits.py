"""A split that is lost, or most of which is unusable, stops a command. A few bad files are left out and named."""

import json
import shutil

import pytest

import anysize
from splitting import command, page_text, tiny, truncate, write_squares

FORMS = ["masks", "coco", "keypoints", "yolo", "labelme"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model for each form of labels."""
    folder, trained = tmp_path_factory.mktemp("models"), {}
    for form in FORMS:
        options = tiny("keypoints" if form == "keypoints" else "semantic")
        settings = options[6::2]
        data = write_squares(folder / form, form, side=12, train=4, val=1)
        model = anysize.train(
            data,
            task=options[1],
            out=folder / f"{form}-run",
            model="unet-plain",
            pretrained=False,
            steps=1,
            set=settings,
        )
        trained[form] = model.folder
    return trained


def label_files(data, form, split):
    patterns = {"masks": f"masks/{split}/*", "yolo": f"labels/{split}/*", "labelme": f"images/{split}/*.json"}
    return sorted(data.glob(patterns.get(form, f"annotations/instances_{split}.json")))


def damage(paths):
    for path in paths:
        if path.suffix == ".txt":
            path.write_text("not a row of numbers\n")
        else:
            truncate(path)


def refusal(capsys, *arguments):
    code, _, said = command(capsys, *arguments)
    assert code == 2, said
    return said.splitlines()[-1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("fault", ["labels damaged", "labels deleted", "images damaged", "images deleted"])
def test_a_lost_split_is_refused(tmp_path, capsys, models, form, split, fault):
    data = write_squares(tmp_path / "data", form)
    if (form, split, fault) == ("labelme", "val", "labels deleted"):
        fault = "labels damaged"  # Without a label folder that could be missing, its images are merely unlabelled.
    images = sorted((data / "images" / split).glob("*.png"))
    files = label_files(data, form, split) if fault.startswith("labels") else images[1:]
    if fault.endswith("damaged"):
        damage(files)
    else:
        for path in files:
            path.unlink()
    for arguments in (
        ["check", data],
        ["train", data, "--out", tmp_path / "run", "--steps", 1],
        ["evaluate", models[form], data, *(["--split", "train"] if split == "train" else [])],
    ):
        error = refusal(capsys, *arguments)
        assert f"the {split} split" in error or "masks can be used" in error
        assert f"images/{split}" in error if fault == "labels deleted" else files[0].stem in error
    assert not (tmp_path / "run").exists()
    if split == "train":
        assert anysize.evaluate(models[form], data).images == 4


@pytest.mark.parametrize("form", FORMS)
def test_evaluate_lists_the_images_that_it_left_out(tmp_path, capsys, models, form):
    data = write_squares(tmp_path / "data", form, train=4, val=7)
    assert json.loads(command(capsys, "evaluate", models[form], data, "--json")[1])["left_out"] == []
    truncate(data / "images/val/va01.png", data / "images/train/tr01.png")
    (data / "images/val/va02.png").unlink()
    expected = ["va01", "va02"]
    if form not in ("coco", "keypoints"):
        damage(label_files(data, form, "val")[3:4])
        expected.append("va03")
    code, printed, _ = command(capsys, "evaluate", models[form], data, "--json", "--report", tmp_path / "page.html")
    scores = json.loads(printed)
    assert code == 0 and scores["images"] == 7 - len(expected)
    entries = sorted(scores["left_out"], key=lambda entry: entry["file"].rpartition("/")[2])
    assert [entry["file"].rpartition("/")[2][:4] for entry in entries] == expected
    assert entries[0]["file"] == "images/val/va01.png" and "damaged" in entries[0]["reason"]
    assert all(entry.keys() == {"file", "reason"} and str(tmp_path) not in str(entry) for entry in entries)
    sentence = f"Left out: {len(expected)} images that could not be scored."
    assert sentence in page_text(tmp_path / "page.html") and sentence in repr(anysize.evaluate(models[form], data))
    assert anysize.check(data).splits["train"] == 4


def test_the_remedy_goes_on_with_what_is_left(tmp_path, capsys, models):
    data = write_squares(tmp_path / "data", train=4, val=10)
    truncate(*sorted((data / "images/val").iterdir())[1:])
    error = refusal(capsys, "evaluate", models["masks"], data, "--json")
    assert "9 of the 10 images" in error and error.endswith("add --set data.skip_unusable=true.")
    scores = anysize.evaluate(models["masks"], data, set={"data.skip_unusable": True})
    assert (scores.images, len(scores.left_out)) == (1, 9)


def test_the_validation_split_is_never_trained_on_in_place_of_a_lost_one(tmp_path):
    data = write_squares(tmp_path / "data", "coco")
    truncate(data / "annotations/instances_train.json")
    with pytest.raises(anysize.InputError, match=r"instances_train\.json: the train split is lost.*cut short"):
        anysize.check(data, set={"data.skip_unusable": True})
    data = write_squares(tmp_path / "other", "coco")
    truncate(data / "annotations/instances_val.json")
    assert anysize.check(data, set={"data.skip_unusable": True}).splits == {"train": 6}


def test_a_missing_or_empty_list_is_a_lost_split(tmp_path):
    data = write_squares(tmp_path / "yolo", "yolo", pool=8)
    (data / "data.yaml").write_text("names: [square]\ntrain: train.txt\nval: val.txt\n")
    lists = {"train": range(5), "val": range(5, 8)}
    for missing in lists:
        for split, numbers in lists.items():
            (data / f"{split}.txt").write_text("".join(f"./images/pool/po{number:02}.png\n" for number in numbers))
        assert anysize.check(data).splits == {"train": 5, "val": 3}
        (data / f"{missing}.txt").unlink()
        with pytest.raises(anysize.InputError, match=rf"{missing}\.txt: the {missing} split is lost"):
            anysize.check(data)
    data = write_squares(tmp_path / "masks", pool=8)
    (data / "train.txt").write_text("po00\npo01\npo02\npo03\n")
    (data / "val.txt").write_text("")
    with pytest.raises(anysize.InputError, match=r"val\.txt: the val split is lost"):
        anysize.check(data)


@pytest.mark.parametrize(("form", "labels"), [("masks", "masks/{}"), ("coco", "annotations/instances_{}.json")])
def test_a_split_that_the_settings_name_must_exist(tmp_path, form, labels):
    data = write_squares(tmp_path / "data", form)
    splits = {name: {"images": f"images/{name}", "masks": labels.format(name)} for name in ("train", "val")}
    splits["train"]["masks"] = labels.format("gone")
    with pytest.raises(anysize.InputError, match=r"gone.*: the train split is lost.*data\.splits\.train"):
        anysize.check(data, set={"data.splits": splits})


def test_most_of_the_held_out_images_of_unsplit_data_is_most_of_the_split(tmp_path, capsys):
    data, run = write_squares(tmp_path / "data", pool=20), tmp_path / "run"
    assert command(capsys, "train", data, "--out", run, "--steps", 1, *tiny(data__group="image"))[0] == 0
    held_out = sorted(anysize.evaluate(run, data).per_image)
    truncate(data / held_out[0])
    assert [entry["file"] for entry in anysize.evaluate(run, data).left_out] == held_out[:1]
    truncate(*(data / name for name in held_out[1:-1]))
    assert f"{len(held_out) - 1} of the {len(held_out)} images" in refusal(capsys, "evaluate", run, data)
    truncate(data / held_out[-1])
    assert "cannot be used" in refusal(capsys, "evaluate", run, data)


def test_images_without_labels_and_data_with_one_split_stay_usable(tmp_path):
    data = write_squares(tmp_path / "data", train=9, val=2, test=2)
    shutil.rmtree(data / "masks/test")
    for path in label_files(data, "masks", "train")[3:]:
        path.unlink()
    assert anysize.check(data, set=["data.unlabelled=skip"]).splits == {"train": 3, "val": 2}
    assert anysize.check(write_squares(tmp_path / "one", val=6)).splits == {"val": 6}
