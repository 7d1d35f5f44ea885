"""Configs that people could not train or validate with in mmsegmentation, at a small size."""

import numpy as np
import pytest
from PIL import Image

import anysize
from mmseg_examples import write_config, write_data

BEIT = """
backbone=dict(_delete_=True, type='BEiT', img_size=(64, 64), embed_dims=16, num_layers=4, num_heads=2,
              out_indices=(0, 1, 2, 3)),
neck=dict(type='Feature2Pyramid', embed_dim=16),
"""


def train(config, out, data=None):
    return anysize.train(config, data=data, steps=2, pretrained=False, out=out, device="cpu")


def has_note(model, words):
    return any(words in note for note in model.plan.notes)


def predict_and_record_sizes(model, image):
    sizes = []
    model.network.backbone.register_forward_pre_hook(lambda _, given: sizes.append(tuple(given[0].shape[2:])))
    return model.predict(image).labels, sizes


@pytest.mark.parametrize(
    ("changes", "window", "count"),
    [
        (
            """_base_.val_dataloader.dataset.pipeline.pop(1)
model = dict(test_cfg=dict(mode='slide', crop_size=(68, 102), stride=(57, 86)))""",
            (68, 102),
            16,  # Four rows and four columns on the image padded to 192x288.
        ),
        (f"model = dict({BEIT} test_cfg=dict(mode='slide', crop_size=(64, 64), stride=(46, 46)))", (64, 64), 2),
    ],
    ids=["swin", "beit"],
)
def test_mask2former_slides_over_large_padded_images(tmp_path, changes, window, count):
    data = write_data(tmp_path / "photos", [0, 1, 2], size=(182, 274))
    model = train(write_config(tmp_path, "mask2former", changes), tmp_path / "run", data)
    labels, sizes = predict_and_record_sizes(model, data / "images/validation/s10.jpg")
    assert labels.shape == (182, 274)
    assert sizes == [window] * count
    assert len(model.plan.labels.classes) == 3


def test_mae_edited_to_a_smaller_size_validates(tmp_path):
    data = write_data(tmp_path / "tiles", [0, 1], suffixes=(".tif", ".png"), modes=("RGB", "RGB"))
    changes = """
model = dict(backbone=dict(img_size=(48, 48)), decode_head=dict(num_classes=2), auxiliary_head=dict(num_classes=2))
_base_.data.train.pipeline[3].crop_size = (48, 48)
"""
    model = train(write_config(tmp_path, "old_mae", changes), tmp_path / "run", data)
    labels, sizes = predict_and_record_sizes(model, data / "images/validation/s10.tif")
    assert labels.shape == (48, 48)
    assert set(sizes) == {(48, 48)}
    assert model.plan.inference.tta
    assert [entry.value for entry in model.plan.labels.classes] == [0, 1]
    assert has_note(model, "sliding window")
    assert has_note(model, "padded size")
    assert np.isfinite(model.evaluate(data, precision="bf16")["miou"])


def test_an_image_size_that_disagrees_with_the_crop_is_corrected(tmp_path):
    config = write_config(tmp_path, "old_mae", "model = dict(backbone=dict(img_size=(48, 48)))")
    plan = anysize.check(config, data=write_data(tmp_path / "tiles", [0, 1])).plan
    assert (plan.model.backbone["grid"], plan.augment.crop, plan.inference.tile) == ((4, 4), (64, 64), (64, 64))
    assert any("img_size" in note for note in plan.notes)


@pytest.mark.parametrize("head", ["num_classes=3, loss_cls=dict(class_weight=[1.0] * 3)", "num_classes=3", ""])
def test_custom_grey_data_trains_from_the_ade20k_config(tmp_path, monkeypatch, head):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    data = write_data(tmp_path / "my data", [0, 100, 200], suffixes=(".bmp", ".bmp"), modes=("L", "L"))
    changes = f"""
model = dict(decode_head=dict({head}))
train_dataloader = dict(dataset=dict(type='MyDataset', data_root='~/my data'))
val_dataloader = dict(dataset=dict(type='MyDataset', data_root='~/my data'))
test_dataloader = val_dataloader
"""
    model = train(write_config(tmp_path, "mask2former", changes), tmp_path / "run")
    assert [entry.value for entry in model.plan.labels.classes] == [0, 100, 200]
    assert has_note(model, "MyDataset")
    assert has_note(model, "reduce_zero_label")
    [written] = model.predict_files(data / "images/validation/s10.bmp", tmp_path / "out")
    assert set(np.unique(Image.open(written))) <= {0, 100, 200}


def test_an_imported_model_is_fine_tuned_on_other_classes(tmp_path, request):
    anysize.convert(request.path.with_name("mmseg_cases") / "old_mae/checkpoint.pth", out=tmp_path / "imported")
    data = write_data(tmp_path / "data", [0, 255], modes=("L", "L"))
    small = {"augment.crop": 32, "train.batch": 2}
    model = anysize.train(data, start_from=tmp_path / "imported", steps=2, out=tmp_path / "run", set=small)
    assert model.plan.model.name == "upernet-mae"
    assert set(np.unique(model.predict(data / "images/training/s00.jpg").labels)) <= {0, 255}


def test_joined_datasets_are_all_trained_on(tmp_path):
    folders = [("a/img", "a/ann"), ("b/img", "b/ann"), ("images/validation", "annotations/validation")]
    write_data(tmp_path / "data/ade", [0, 1], splits=folders)
    changes = "data = dict(train=dict(img_dir=['a/img', 'b/img'], ann_dir=['a/ann', 'b/ann']))"
    splits = anysize.check(write_config(tmp_path, "old_mae", changes)).dataset.splits
    assert {name: len(records) for name, records in splits.items()} == {"train": 4, "val": 2}
