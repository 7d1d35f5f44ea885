import json

import pytest
from pycocotools.coco import COCO

import anysize
from anysize.interop.maskrcnn_benchmark import is_maskrcnn_config, read_recipe
from anysize.training import run
from maskrcnn_kit import CONFIG, write_boxes


def write_config(folder, text=CONFIG, encoding="utf-8"):
    (folder / "config.yaml").write_bytes(text.encode(encoding))
    return folder / "config.yaml"


def make_recipe(folder, old="", new="", devices=1):
    assert old in CONFIG
    return read_recipe(write_config(folder, CONFIG.replace(old, new)), "data", devices)


def test_the_network_sizes_and_solver_are_followed(tmp_path):
    recipe = make_recipe(tmp_path, devices=2)
    model, train = recipe.settings["model"], recipe.settings["train"]
    assert (model["backbone"]["depth"], model["pretrained"], recipe.class_count) == (101, "timm/resnet101.a1_in1k", 1)
    assert (model["head"]["anchor_strides"], model["head"]["mask_size"]) == ([4, 8, 16, 32, 64], 28)
    assert recipe.settings["data"]["resize"] == {"short_side": 400, "long_side": 1333}
    assert [train[key] for key in ("optimizer", "lr", "weight_decay", "steps")] == ["sgd", 0.01, 1e-4, 54000]
    assert [round(share * 54000) for share in (train["warmup"], *train["milestones"])] == [500, 36000, 48000]
    assert train["batch"] * train["accumulate"] == 4
    assert recipe.notes[-1] == "These keys are ignored: MODEL.RPN.PRE_NMS_TOP_N_TEST."
    assert "parts_train" in recipe.notes[0] and not any("RESOLUTION" in note for note in recipe.notes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(400,)", "400"),
        ("(400,)", "[400]"),
        ("(400,)", '"(400, )"'),
        ("(36000, 48000)", "36000, 48000"),
        ("\n", "\r\n"),
    ],
)
def test_other_spellings_read_the_same(tmp_path, old, new):
    expected = make_recipe(tmp_path)
    for encoding in ("utf-8-sig", "utf-16"):
        path = write_config(tmp_path, CONFIG.replace(old, new), encoding)
        assert is_maskrcnn_config(path) and read_recipe(path, "data") == expected
    assert not is_maskrcnn_config(write_config(tmp_path, "model:\n  name: maskrcnn\n"))


@pytest.mark.parametrize(
    ("old", "new", "key", "value", "note"),
    [
        ("POOLER_RESOLUTION: 14", "POOLER_RESOLUTION: 24", "mask_size", 28, "pooled at 14x14"),
        (" RESOLUTION: 28", " RESOLUTION: 48", "mask_size", 48, "pooled at 24x24"),
        (" RESOLUTION: 28", " RESOLUTION: 27", "mask_size", 28, "masks are 28x28"),
        ("(4, 8, 16, 32, 64)", "(16,)", "anchor_strides", None, "1 entries for 5 anchor sizes"),
        ("R-101-FPN", "R-50-C4", "width", 256, "built as R-50-FPN"),
    ],
)
def test_inconsistent_keys_are_corrected_with_a_note(tmp_path, old, new, key, value, note):
    recipe = make_recipe(tmp_path, old, new)
    assert recipe.settings["model"]["head"].get(key) == value
    assert any(note in line for line in recipe.notes)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("MASK_ON", "RETINANET_ON", "RetinaNet"),
        ("R-101-FPN", "FBNet", "CONV_BODY: FBNet"),
        ("(400,)", "(400", "MIN_SIZE_TRAIN"),
        ("(400,)", "__import__('os').getpid()", "MIN_SIZE_TRAIN"),
        ("BASE_LR: 0.01", "BASE_LR: .nan", "BASE_LR"),
        (" WEIGHT:", " WEIGHTS:", "Detectron2"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, old, new, words):
    with pytest.raises(anysize.InputError, match=words):
        make_recipe(tmp_path, old, new)


def test_the_data_must_be_named_and_determines_the_classes(tmp_path):
    config = write_config(tmp_path, CONFIG.replace("NUM_CLASSES: 2", "NUM_CLASSES: 12"))
    with pytest.raises(anysize.InputError, match="--data"):
        anysize.train(config, out=tmp_path / "run")
    plan = anysize.check(config, data=write_boxes(tmp_path / "data")).plan
    assert len(plan.labels.classes) == 1 and any("11 classes" in note for note in plan.notes)
    assert plan.augment.crop == (416, 544)


@pytest.mark.slow
def test_the_config_that_could_not_train_trains_in_two_processes_and_predicts(tmp_path):
    """R-101-FPN, one class, pooler 14, resolution 28 and short side 400. Only widths and counts are shrunk."""
    data = write_boxes(tmp_path / "data", size=(48, 50), images=2, empty=[0])
    narrow = {"backbone.width": 2, "backbone.stem_width": 4, "head.width": 4, "head.box_width": 8, "head.mask_width": 4}
    few = {"head.regions": 8, "head.train_proposals": 8, "head.proposals": 8, "head.min_score": 0}
    settings = {f"model.{key}": value for key, value in (narrow | few).items()} | {
        "train.batch": 1,
        "train.accumulate": 1,
    }
    options = {"adversarial": True, "devices": 2, "pretrained": False, "steps": 2, "set": settings}
    model = anysize.train(write_config(tmp_path), data=data, out=tmp_path / "run", **options)
    tensors, plan, state = run.read_checkpoint(model.folder)
    assert (plan.model.backbone["depth"], plan.model.head["mask_size"], plan.data.resize.short_side) == (101, 28, 400)
    assert (state.step, state.skipped_steps) == (2, 0)
    for discriminator in ("mask", "box"):
        assert tensors[f"discriminators/optimiser/{discriminator}.stages.0.0.weight/momentum_buffer"].any()

    model.network.head.mask_branch.predictor.bias.data.fill_(50)  # Two steps are too few to learn a mask.
    model.predict_files(data / "val", tmp_path / "found", set={"instance.min_score": 0})
    found = COCO(tmp_path / "found/predictions.json")
    assert found.anns and all(found.annToRLE(entry)["size"] == [48, 50] for entry in found.anns.values())
    assert json.loads((tmp_path / "found/predictions.json").read_text())["categories"][0]["name"] == "part"
