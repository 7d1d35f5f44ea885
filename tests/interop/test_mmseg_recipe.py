import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anysize.errors import InputError
from anysize.interop.mmseg.config import read_config
from anysize.interop.mmseg.conversion import read_recipe
from anysize.models.network import build_network
from anysize.models.settings import ModelSettings
from anysize.plan.settings import TrainSettings
from anysize.training.optimiser import build_optimiser
from mmseg_examples import write_config, write_data

ADE = "data/ade/ADEChallengeData2016"


def make_recipe(folder, changes="", base="mask2former"):
    """Read the recipe with a --data folder that does not exist."""
    return read_recipe(write_config(folder, base, changes), str(folder / "absent"))


def has_note(recipe, *words):
    return any(all(word in note for word in words) for note in recipe.notes + recipe.weight_notes)


def get_lr_and_decay(recipe):
    """The learning rate and the weight decay that training gives each parameter."""
    network = build_network(ModelSettings(**recipe.settings["model"]), 3, 2)
    groups = build_optimiser(network, TrainSettings(**recipe.settings["train"]), fused=False).param_groups
    found = {id(weight): (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    return {name: found.get(id(weight)) for name, weight in network.named_parameters()}


def test_a_1x_config_is_followed(tmp_path):
    recipe = make_recipe(tmp_path)
    augment, train, inference = (recipe.settings[name] for name in ("augment", "train", "inference"))
    assert (augment["crop"], augment["max_class_share"], augment["flip"], augment["hue"]) == ([64, 64], 0.75, 0.5, 36)
    assert (augment["short_sides"][0], augment["short_sides"][-1], augment["resize"]["long_side"]) == (32, 128, 256)
    assert (train["steps"], train["validate_every"], train["batch"], train["clip"]) == (160000, 5000, 2, 0.01)
    assert (train["schedule"], train["power"], train["warmup"], train["precision"]) == ("poly", 0.9, 0, "fp32")
    assert (inference["whole"], inference["tile"], inference["pad_multiple"]) == (True, [64, 64], 32)
    assert recipe.settings["data"]["resize"]["short_side"] == 64
    assert recipe.settings["input"]["mean"] == [123.675, 116.28, 103.53]
    assert recipe.class_count == 150


def test_a_0x_config_is_followed(tmp_path):
    recipe = make_recipe(tmp_path, base="old_mae")
    train, inference = recipe.settings["train"], recipe.settings["inference"]
    assert (train["steps"], train["accumulate"], train["validate_every"], train["warmup"]) == (80000, 2, 8000, 0.01)
    assert (train["precision"], recipe.settings["augment"]["scale_range"]) == ("fp16", [0.5, 2.0])
    assert (inference["tta"], inference["tta_scales"], inference["stride"]) == (True, [0.5, 1.0, 1.5], [43, 43])
    assert recipe.settings["model"]["auxiliary"][0]["loss_weight"] == 0.4
    found = get_lr_and_decay(recipe)
    assert found["backbone.layers.3.attn.qkv.weight"] == pytest.approx((0.65e-4, 0.05))
    assert found["backbone.patch_embed.projection.bias"] == pytest.approx((0.65**5 * 1e-4, 0))
    assert found["head.classifier.weight"] == pytest.approx((1e-4, 0.05))


def test_custom_keys_reach_the_parameters_that_they_name_in_mmsegmentation(tmp_path):
    keys = "{'transformer_decoder': dict(lr_mult=3), 'w_msa.qkv': dict(lr_mult=2), 'stages.3.blocks': dict(lr_mult=0)}"
    found = get_lr_and_decay(make_recipe(tmp_path, f"optim_wrapper = dict(paramwise_cfg=dict(custom_keys={keys}))"))
    expected = {
        "backbone.patch_embed.projection.weight": (1e-5, 0.05),
        "backbone.stages.2.blocks.1.norm2.bias": (1e-5, 0),
        "backbone.stages.0.blocks.0.attn.qkv.weight": (2e-4, 0.05),
        "head.query_embed.weight": (1e-4, 0),
        "head.layers.1.ffn.fc1.weight": (3e-4, 0.05),
        "head.pixel_decoder.layers.0.ffn.fc1.weight": (1e-4, 0.05),
        "head.pixel_decoder.layers.0.norms.0.weight": (1e-4, 0),
    }
    for name, rate in expected.items():
        assert found[name] == pytest.approx(rate), name
    assert found["backbone.stages.3.blocks.0.attn.qkv.weight"] is None


def test_an_epoch_based_step_schedule(tmp_path):
    changes = """
train_cfg = dict(_delete_=True, type='EpochBasedTrainLoop', max_epochs=50)
param_scheduler = [dict(type='LinearLR', start_factor=0.1, end=5), dict(type='MultiStepLR', milestones=[30, 45])]
"""
    train = make_recipe(tmp_path, changes).settings["train"]
    assert (train["epochs"], train["warmup"], train["schedule"], train["milestones"]) == (50, 0.1, "step", [0.6, 0.9])


@pytest.mark.parametrize(
    ("classes", "given", "weights", "no_object"),
    [(3, [1, 2, 3, 0.2], [1, 2, 3], 0.2), (3, [1, 2, 3], [1, 2, 3], 0.1), (150, [1, 2, 0.05], [1, 2], 0.05)],
)
def test_the_weight_of_no_object_is_kept_apart(tmp_path, classes, given, weights, no_object):
    changes = f"model = dict(decode_head=dict(num_classes={classes}, loss_cls=dict(class_weight={given})))"
    model = make_recipe(tmp_path, changes).settings["model"]
    assert (model["loss"]["class_weights"], model["head"]["no_object_weight"]) == (weights, no_object)


def test_what_only_concerns_training_is_noted(tmp_path):
    changes = """
_base_.data.train.pipeline.append(dict(type='RandomMosaic'))
model = dict(decode_head=dict(sampler=dict(type='MySampler'), loss_decode=[
    dict(type='BoundaryLoss'), dict(type='DiceLoss', loss_weight=3.0)]), auxiliary_head=dict(type='MyHead'))
optimizer = dict(eps=1e-3)
load_from = 'old.pth'
"""
    recipe = make_recipe(tmp_path, changes, "old_mae")
    for word in ("RandomMosaic", "MySampler", "BoundaryLoss", "MyHead", "optimizer.eps", "--from"):
        assert has_note(recipe, word), word
    assert (recipe.settings["model"]["loss"]["dice"], recipe.settings["model"]["auxiliary"]) == (3, [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("backbone=dict(type='ICNet'), decode_head=dict(type='MyHead')", "backbone ICNet and the decode_head MyHead"),
        ("neck=dict(type='JPU')", "neck JPU"),
        ("backbone=dict(type='mmpretrain.SwinTransformer')", "mmpretrain.SwinTransformer"),
        ("backbone=dict(use_abs_pos_embed=True)", "model.backbone.use_abs_pos_embed = True"),
        ("backbone=dict(my_option=2)", "model.backbone.my_option"),
        ("backbone=dict(act_cfg=dict(type='SiLU'))", "SiLU"),
        ("backbone=dict(num_heads=[3, 3, 3, 3])", "cannot be built"),
        ("test_cfg=dict(mode='slide')", "model.test_cfg.crop_size is missing"),
    ],
)
def test_what_changes_the_model_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(InputError, match=rf"mine\.py: .*{words}"):
        make_recipe(tmp_path, f"model = dict({changes})")


def test_pretrained_weights_are_the_configs_file_or_else_the_hubs(tmp_path):
    assert make_recipe(tmp_path).settings["model"]["pretrained"] is None
    small = "model = dict(backbone=dict(embed_dims=96, depths=[2, 2, 18, 2], num_heads=[3, 6, 12, 24]))"
    recipe = make_recipe(tmp_path, small)
    assert recipe.settings["model"]["pretrained"].startswith("timm/swin_small")
    assert has_note(recipe, "pretrain/swin.pth")
    (tmp_path / "pretrain").mkdir()
    (tmp_path / "pretrain/swin.pth").touch()
    assert make_recipe(tmp_path, small).settings["model"]["pretrained"] == str(tmp_path / "pretrain/swin.pth")


def test_data_is_found_above_the_config_or_asked_for(tmp_path):
    config = write_config(tmp_path, "mask2former")
    with pytest.raises(InputError, match=f"{ADE}.*--data"):
        read_recipe(config, None)
    write_data(tmp_path / ADE, [0, 1])
    data = read_recipe(config, None).settings["data"]
    assert (data["path"], list(data["splits"])) == (str(tmp_path / ADE), ["train", "val"])
    assert (data["splits"]["val"]["masks"], data["splits"]["val"]["image_suffix"]) == ("annotations/validation", ".jpg")


def test_wrapped_datasets_with_list_files_and_no_root(tmp_path):
    write_data(tmp_path / "voc", [0, 1], splits=[("jpeg", "seg")], suffixes=(".jpg", "_m.png"))
    (tmp_path / "voc/train.txt").write_text("s00\n")
    changes = r"""
one = dict(type='Mine', ann_file='voc/train.txt', seg_map_suffix='_m.png', pipeline={{_base_.train_pipeline}},
           data_prefix=dict(img_path='voc\\jpeg', seg_map_path='voc/seg'), metainfo=dict(classes=('a', 'b')))
train_dataloader = dict(dataset=dict(_delete_=True, type='RepeatDataset', times=9, dataset=one))
"""
    recipe = read_recipe(write_config(tmp_path, "mask2former", changes), None)
    split = {"images": "jpeg", "masks": "seg", "image_suffix": "", "mask_suffix": "_m.png", "list_file": "train.txt"}
    assert recipe.settings["data"]["splits"] == {"train": split}
    assert recipe.class_names == ("a", "b")
    assert has_note(recipe, "val_dataloader", "not found")


def test_other_data_keeps_the_configs_folders_only_if_it_has_them(tmp_path):
    config = write_config(tmp_path, "mask2former")
    same = write_data(tmp_path / "same", [0, 1], suffixes=(".bmp", ".png"))
    other = write_data(tmp_path / "other", [0, 1], splits=[("img", "gt")])
    assert read_recipe(config, str(same)).settings["data"]["splits"]["train"]["image_suffix"] == ""
    assert read_recipe(config, str(other)).settings["data"]["splits"] == {}


@pytest.mark.parametrize(
    ("classes", "values", "reduced"),
    [
        (150, range(0, 151, 5), True),
        (3, [0, 1, 2, 3, 255], True),
        (150, [0, 1, 2], False),
        (150, [0, 150], False),
        (3, [0, 1, 2], False),
        (3, [0, 100, 200], False),
        (2, [0, 255], False),
    ],
)
def test_reduce_zero_label_applies_only_to_masks_that_start_at_one(tmp_path, classes, values, reduced):
    config = write_config(tmp_path, "mask2former", f"model = dict(decode_head=dict(num_classes={classes}))")
    recipe = read_recipe(config, str(write_data(tmp_path / "data", list(values))))
    assert recipe.settings["data"]["reduce_zero_label"] == reduced
    assert has_note(recipe, "reduce_zero_label") != reduced


def _list_paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return [place for key, item in items for place in ((*path, key), *_list_paths(item, (*path, key)))]


def _replace_at(value, path, new):
    if not path:
        return new
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    changed[path[0]] = _replace_at(value[path[0]], path[1:], new)
    return changed


@pytest.mark.parametrize("base", ["mask2former", "old_mae"])
@settings(max_examples=30)
@given(random=st.randoms(use_true_random=True), new=st.sampled_from([None, 0, -1, 0.5, "x", [], [0], {}, True, [{}]]))
def test_no_wrong_value_gives_a_traceback(tmp_path_factory, base, random, new):
    folder = tmp_path_factory.mktemp("wrong")
    values = read_config(write_config(folder, base, "model = dict(decode_head=dict(num_classes=2))")).values
    place = random.choice([place for place in _list_paths(values) if "class_weight" not in place[:-1]])
    (folder / "flat.py").write_text("\n".join(f"{k} = {v!r}" for k, v in _replace_at(values, place, new).items()))
    try:
        assert read_recipe(folder / "flat.py", str(folder / "absent")).settings["model"]["backbone"]
    except InputError as error:
        assert "flat.py" in str(error)
