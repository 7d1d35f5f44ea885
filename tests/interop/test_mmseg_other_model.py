"""Configs whose model is replaced, or whose bases or starting weights are elsewhere."""

import re
import sys

import numpy as np
import pytest
from PIL import Image

import anysize
from anysize.errors import InputError
from anysize.interop.mmseg.config import read_config
from anysize.interop.mmseg.conversion import read_recipe
from anysize.interop.mmseg.nearest import find_nearest_model
from anysize.models.registry import parse_model_name
from mmseg_examples import OLD_MAE, write_config, write_data

UNSUPPORTED = """
model = dict(_delete_=True, type='MySegmentor', backbone=dict(type='MyResNet', depth=18), neck=dict(type='JPU'),
             decode_head=dict(type='MyPSPHead', num_classes=3, loss_decode=[dict(type='FocalLoss', alpha=0.25),
                                                                            dict(type='LovaszLoss', reduction='none')]))
optimizer = dict(_delete_=True, type='SGD', lr=0.02, momentum=0.9, paramwise_cfg=dict(
    custom_keys=dict(head=dict(lr_mult=10), my_block=dict(lr_mult=0))))
lr_config = dict(min_lr=0.002)
custom_hooks = [dict(type='EarlyStoppingHook', patience=3)]
data = dict(train=dict(classes=('soil', 'crop', 'weed')))
_base_.data.train.pipeline.insert(2, dict(type='CLAHE', clip_limit=2))
_base_.data.train.pipeline.insert(5, dict(type='ShearX', prob=1.0))
_base_.data.val.pipeline.insert(1, dict(type='CLAHE', clip_limit=2))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"), [0, 1, 2])


def check(folder, data, changes, **options):
    return anysize.check(write_config(folder, "old_mae", changes), data=data, **options)


def test_the_model_that_a_refusal_names_trains_with_the_rest_of_the_config(tmp_path, data):
    config = write_config(tmp_path, "old_mae", UNSUPPORTED)
    with pytest.raises(InputError, match=r"MySegmentor.*not supported.*--model psp-resnet18 "):
        anysize.check(config, data=data)
    options = {"pretrained": False, "steps": 1, "device": "cpu", "set": {"inference.tta": False}}
    plan = anysize.train(config, data=data, model="fpn-plain", out=tmp_path / "run", **options).plan
    assert (plan.model.name, plan.model.loss.terms) == ("fpn-plain", {"focal": 1, "lovasz": 1})
    assert [entry.name for entry in plan.labels.classes] == ["soil", "crop", "weed"]
    assert (plan.augment.crop, plan.augment.scale_range, plan.augment.extra[0].shear_x) == (
        (64, 64),
        (0.5, 2),
        (-30, 30),
    )
    assert (plan.input.mean[0], plan.input.filters[0].clahe, plan.augment.filters) == (123.675, 2, None)
    assert (plan.train.optimizer, plan.train.lr, plan.train.rules[0].lr, plan.train.warmup) == ("sgd", 0.02, 10, 0.01)
    assert any("my_block" in note for note in plan.notes)
    stored = anysize.load(tmp_path / "run").plan
    assert (stored.augment, stored.input, stored.model.loss) == (plan.augment, plan.input, plan.model.loss)


def test_a_model_of_another_kind_keeps_the_schedule_but_not_the_optimiser_or_the_loss(tmp_path, data):
    plan = check(tmp_path, data, UNSUPPORTED, model="mask2former-swin-t").plan
    assert (plan.train.optimizer, plan.train.rules, plan.model.loss.is_plain) == ("adamw", (), True)
    assert (plan.train.steps, plan.train.patience, plan.train.final_lr) == (80000, 3, pytest.approx(0.1))
    assert all(any(words in note for note in plan.notes) for words in ("optimiser was tuned", "losses of its own"))


def test_clahe_is_noted_if_one_pipeline_lacks_it_or_the_images_are_not_8_bit(tmp_path):
    data = write_data(tmp_path / "data", [0, 1, 2], suffixes=(".png", ".png"), modes=("L", "L"))
    for file in data.glob("images/*/*.png"):
        Image.fromarray(np.asarray(Image.open(file)).astype(np.uint16) * 200).save(file)
    plan = check(tmp_path, data, "_base_.data.train.pipeline.append(dict(type='CLAHE'))").plan
    assert not plan.augment.needs_bytes
    assert all(any(words in note for note in plan.notes) for words in ("training but not in prediction", "need 8-bit"))
    with pytest.raises(InputError, match="need 8-bit"):
        anysize.check(data, pretrained=False, set={"input.filters": [{"clahe": 2}]})


@pytest.mark.parametrize(
    ("backbone", "head", "nearest"),
    [
        ("type='MobileNetV2'", "DepthwiseSeparableASPPHead", "deeplabv3plus-timm/mobilenetv2_100"),
        ("type='ResNetV1c', depth=101", "APCHead", "psp-resnet101"),
        ("type='mit_b3'", "SegFormerHead", "segformer-mit-b3"),
        ("type='SwinTransformer', embed_dim=96, depths=[2, 2, 18, 2]", "MaskFormerHead", "mask2former-swin-s"),
        ("type='BEiTAdapter', embed_dims=1024", "UPerHead", "upernet-beit-l"),
        ("type='BiSeNetV2'", "FCNHead", "pidnet-s"),
        ("type='SwinMine', embed_dims='wide'", "MyHead", "upernet"),
    ],
)
def test_the_nearest_model(tmp_path, backbone, head, nearest):
    config = read_config(
        tmp_path / "mine.py", f"model = dict(backbone=dict({backbone}), decode_head=dict(type='{head}'))"
    )
    assert find_nearest_model(config) == nearest
    assert parse_model_name(nearest)


@pytest.mark.parametrize(
    "options", [{}, {"pretrained": False}, {"model": "unet-plain"}, {"set": {"model.pretrained": None}}], ids=str
)
def test_starting_weights_are_named_only_if_they_are_used(tmp_path, data, options):
    changes = "model = dict(backbone=dict(embed_dims=768, num_layers=12, num_heads=12))\nload_from = 'old.pth'"
    checked = check(tmp_path, data, changes, **options)
    text = f"{checked} {checked.plan.model_dump()}"
    assert [name in text for name in ("timm/vit_base", "mae.pth", "old.pth")] == [not options] * 3


def install(folder, runtime):
    configs = folder / "mmseg/.mim/configs"
    files = {"_base_/default_runtime.py": runtime, "mae/mae_512x512_160k_ade20k.py": OLD_MAE}
    for name, text in files.items():
        (configs / name).parent.mkdir(parents=True)
        (configs / name).write_text(text)
    (folder / "mmseg/__init__.py").write_text("raise SystemExit('It was imported.')")
    return folder


def test_missing_bases_come_from_an_installed_mmsegmentation_of_the_same_generation(tmp_path, monkeypatch):
    config, names = tmp_path / "mine.py", ["./mae_512x512_160k_ade20k.py", "../_base_/default_runtime.py"]
    config.write_text(f"_base_ = {names}\nrunner = dict(max_iters=10)")
    with pytest.raises(InputError, match=r"mae_512.*one of mmsegmentation's own.*pip install --no-deps"):
        read_config(config)
    monkeypatch.syspath_prepend(install(tmp_path / "new", "default_scope = 'mmseg'"))
    with pytest.raises(InputError, match=r"is for mmsegmentation 0\.x.*==0\.30\.0"):
        read_config(config)
    monkeypatch.setattr("sys.path", [*sys.path, str(install(tmp_path / "old", "log_level = 'INFO'"))])
    recipe = read_recipe(config, str(tmp_path / "absent"))
    assert (recipe.settings["train"]["steps"], recipe.settings["augment"]["crop"]) == (5, [64, 64])
    assert re.search(r"mae/mae_512.*default_runtime.*0\.x in .*old.mmseg", recipe.notes[0])

    config.write_text("_base_ = '../_base_/datasets/my_data.py'")
    with pytest.raises(InputError, match=r"not among those in .* If you wrote it"):
        read_config(config)
