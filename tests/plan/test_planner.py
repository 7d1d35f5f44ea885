import numpy as np
import pytest
import yaml
from PIL import Image

import anysize
from anysize.plan.files import format_plan, read_settings
from anysize.plan.keys import nest_keys
from anysize.plan.planner import make_plan
from anysize.plan.request import Recipe, Request
from drawn import write_discs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"))


def test_choices_have_reasons_and_overrides_have_none(data):
    plan = anysize.check(data, set=["train.lr=1e-2", "augment.crop=32x48", "model.head.width=8"]).plan
    assert (plan.train.lr, plan.augment.crop, plan.model.head["width"]) == (0.01, (32, 48), 8)
    assert {"model.name", "train.batch", "data.scale"} <= plan.reasons.keys()
    assert not {"train.lr", "augment.crop"} & plan.reasons.keys()


def test_without_pretrained_weights_the_default_needs_no_download(data):
    assert anysize.check(data, pretrained=False).plan.model.pretrained is None
    assert anysize.check(data, model="unet-resnet18").plan.model.pretrained == "timm/resnet18.a1_in1k"


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.ignor=3", "Did you mean 'data.ignore'"),
        ("lr=3", "Did you mean 'train.lr'"),
        ("train.lr=fast", "train.lr = 'fast'"),
        ("train.lr", "KEY=VALUE"),
        ("train=3", "is a section"),
        ("train.batch=0", "train.batch"),
        ("data.scale=0", "data.scale"),
        ("augment.crop=[1,", "cannot be read"),
        ("model.head.widht=3", "Did you mean 'width'"),
        ("model.head=3", "model.head"),
        ("model.head.width=-3", "model.head.width"),
        ("model.loss.class_weights=[1, 2]", "2 entries for 3 classes"),
        ("labels.ignore=[3]", "data.ignore"),
        ("task=panoptic", "panoptic"),
    ],
)
def test_bad_settings_are_named(data, setting, words):
    with pytest.raises(anysize.InputError, match=words):
        anysize.check(data, set=[setting])


def test_set_reads_values_as_people_type_them():
    assert nest_keys(["a.b=011", "a.c=[0, 255]", "d = None", "e=a=b"]) == {
        "a": {"b": 11, "c": [0, 255]},
        "d": None,
        "e": "a=b",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_plan_file_gives_the_same_plan(data, tmp_path, encoding):
    plan = anysize.check(data, model="fpn-plain", set={"data.names": "fond,sombre,éclairé"}).plan
    (tmp_path / "plan.yaml").write_text(format_plan(plan), encoding, newline="\r\n")
    again = anysize.check(tmp_path / "plan.yaml").plan
    assert again.model_dump(exclude={"automatic", "reasons"}) == plan.model_dump(exclude={"automatic", "reasons"})


def test_a_partial_plan_finds_its_data_beside_it(data):
    (data.parent / "mine.yaml").write_text(
        f"data:\n  path: {data.name}\nmodel:\n  name: fpn-plain\ntrain:\n  steps: 7\n"
    )
    plan = anysize.check(data.parent / "mine.yaml", set={"train.epochs": 2}).plan
    assert (plan.model.name, plan.train.steps, plan.train.epochs) == ("fpn-plain", None, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format_version: 99\nnew: 1", "Upgrade anysize"),
        ("- a", "not a plan"),
        ("data: [", "not valid YAML"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("notes: &a [*a]", "levels"),
    ],
)
def test_bad_plan_files_are_refused(tmp_path, text, words):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(anysize.InputError, match=words):
        read_settings(tmp_path / "plan.yaml")


def test_a_recipe_that_does_not_fit_the_data_is_mended(data):
    settings = yaml.safe_load("{model: {loss: {class_weights: [1, 1]}}, input: {mean: [1, 2, 3], std: [1, 1, 1]}}")
    checked = anysize.check(data)
    plan = make_plan(Request(Recipe(settings, class_count=150)), checked.dataset)
    assert (plan.model.loss.class_weights, plan.input, len(plan.notes)) == (None, checked.plan.input, 3)


def test_classes_that_keep_to_a_side_are_not_flipped(tmp_path):
    for index in range(8):
        mask = np.zeros((40, 40), np.uint8)
        mask[10:30, 2 : 8 + index], mask[10:30, 30:38] = 1, 2
        for kind, pixels in (("images", mask * 90 + np.arange(40, dtype=np.uint8)), ("masks", mask)):
            (tmp_path / kind).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / kind / f"{index}.png")
    augment = anysize.check(tmp_path).plan.augment
    assert (augment.flip, augment.transpose) == (0, 0)
