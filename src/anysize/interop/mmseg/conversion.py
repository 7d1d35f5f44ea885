"""Converting an mmsegmentation config into a training recipe, or a config and its checkpoint into a model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from torch import Tensor

from anysize.data.augment import AugmentSettings
from anysize.errors import InputError
from anysize.interop.mmseg import datasets
from anysize.interop.mmseg.config import read_config
from anysize.interop.mmseg.datasets import get_pipeline
from anysize.interop.mmseg.heads import read_class_count
from anysize.interop.mmseg.model import (
    choose_pretrained,
    get_decode_head,
    read_band_count,
    read_model_settings,
    with_input_size,
)
from anysize.interop.mmseg.pipeline import flatten_pipeline, format_size, read_normalisation, read_prediction_pipeline
from anysize.interop.mmseg.training import read_augment, read_train
from anysize.interop.mmseg.weights import WeightConverter
from anysize.interop.section import ConfigSection
from anysize.io.checkpoint import read_checkpoint
from anysize.models.settings import ModelSettings
from anysize.models.weights import Weights
from anysize.plan.keys import validate_settings
from anysize.plan.plan import Plan
from anysize.plan.request import Recipe
from anysize.plan.settings import TrainSettings
from anysize.structures import InputSpec, Schema
from anysize.structures.schema import ClassInfo, Colour

_IGNORE_INDEX = 255


def read_recipe(path: Path, data: str | None) -> Recipe:
    """Read the recipe for `anysize train CONFIG`. `data` is a folder to use in place of the config's data."""
    config = read_config(path)
    settings = read_plan_settings(config)
    head = get_decode_head(config)
    class_count = read_class_count(head)
    is_per_pixel_head = settings["model"].head["kind"] != "mask2former"
    if is_per_pixel_head and 1 in (class_count, head.get("out_channels", int)):
        config.note("The single sigmoid output is trained as two classes, and the more likely one is predicted.")
        class_count = 2
    settings["data"] |= _read_data_settings(config, data, class_count)
    return Recipe(to_jsonable_python(settings), tuple(config.notes), datasets.read_class_names(config), class_count)


def read_plan_settings(config: ConfigSection) -> dict[str, Any]:
    """Read the sections of a training plan that do not depend on the data."""
    model = read_model_settings(config)
    train_steps = _get_train_pipeline(config)
    val_steps = get_pipeline(config, "val") or get_pipeline(config, "test") or config.sections("test_pipeline")
    normalisation = read_normalisation(config, train_steps or flatten_pipeline(val_steps), read_band_count(config))
    spec = normalisation.spec if normalisation.is_configured else None
    augment = read_augment(config, train_steps, spec)
    crop = augment.get("crop")
    if crop and with_input_size(model, crop) != model:
        config.note(f"The backbone's img_size is replaced by the size of the training crop, {format_size(crop)}.")
        model = with_input_size(model, crop)
    pipeline = read_prediction_pipeline(config, val_steps, crop, model.backbone)
    for description in pipeline.unsupported:
        config.note(f"Validation and prediction do not use {description}.")
    settings = {
        "task": "semantic",
        "data": {"resize": pipeline.resize, "resampling": "bilinear"},
        "model": model.model_copy(update={"pretrained": choose_pretrained(config, model)}),
        "augment": augment,
        "train": read_train(config, model),
        "inference": pipeline.inference,
    }
    if spec:
        settings["input"] = spec
    return settings


def _read_data_settings(config: ConfigSection, data: str | None, class_count: int | None) -> dict[str, Any]:
    root, splits = datasets.find_data(config, data)
    settings: dict[str, Any] = {"path": str(root), "splits": splits}
    for dataset in datasets.list_datasets(config, "train"):
        if dataset.kind not in datasets.DATASET_CLASSES:
            config.note(f"The dataset class {dataset.kind} is not needed: classes and suffixes are read from the data.")
    reduce_zero_label = False
    if datasets.reduces_zero_label(config):
        reduce_zero_label = "train" in splits and datasets.masks_start_at_one(root, splits["train"], class_count or 0)
        settings["reduce_zero_label"] = reduce_zero_label
        if not reduce_zero_label:
            config.note(
                f"reduce_zero_label is not applied, because the masks do not seem to use the values 1 to "
                f'{class_count}. If 0 does mean "unlabelled" in them, add --set data.reduce_zero_label=true.'
            )
    ignore_index = get_decode_head(config).get("ignore_index", int, _IGNORE_INDEX)
    if ignore_index not in (_IGNORE_INDEX, -1, -100):  # The usual defaults need no setting.
        # `ignore_index` applies after reduce_zero_label, but `ignore` lists the values in the mask files.
        settings["ignore"] = [ignore_index + 1 if reduce_zero_label else ignore_index]
    return settings


def convert_mmseg(config_file: Path | None, checkpoint: Path, task: str | None = None) -> tuple[Plan, Weights]:
    """Return the plan and the state dict of a model that predicts as mmsegmentation does.

    If `config_file` is None, the config that is stored in the checkpoint is used.
    """
    if task not in (None, "semantic"):
        cause = "mmsegmentation models are semantic segmentation models only"
        raise InputError(cause, "Leave out --task.", config_file or checkpoint)
    config = None if config_file is None else read_config(config_file)
    content = read_checkpoint(checkpoint)
    meta = _as_dict(content.get("meta"))
    if config is None:
        config = _read_stored_config(meta, checkpoint)
    stored = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    tensors = {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}

    model = read_model_settings(config)
    steps = _get_inference_pipeline(config)
    normalisation = read_normalisation(config, flatten_pipeline(steps), read_band_count(config))
    model, class_count, state = WeightConverter(tensors, checkpoint, config).convert(model, normalisation.band_order)
    if (weights := model.loss.class_weights) and len(weights) != class_count:
        config.note(f"class_weight has {len(weights)} entries for {class_count} classes, so it is left out.")
        model = model.model_copy(update={"loss": model.loss.model_copy(update={"class_weights": None})})
    training = _read_training_sections(config, model, normalisation.spec)
    pipeline = read_prediction_pipeline(config, steps, training.get("augment", AugmentSettings()).crop, model.backbone)
    if pipeline.unsupported:
        remedy = "To predict without it, remove it from the config."
        raise config.unsupported_error(f"in the test pipeline, {' and '.join(pipeline.unsupported)}", remedy)
    reduce_zero_label = datasets.reduces_zero_label(config)
    settings = {
        "task": "semantic",
        "labels": _read_schema(config, meta, class_count),
        "input": normalisation.spec,
        "data": {"resize": pipeline.resize, "resampling": "bilinear", "reduce_zero_label": reduce_zero_label},
        "model": model,
        "inference": pipeline.inference | {"precision": "fp32"},
        **training,
    }
    return validate_settings(Plan, settings | {"notes": config.notes}, path=config.path), state


def _read_stored_config(meta: dict[str, Any], checkpoint: Path) -> ConfigSection:
    remedy = "Give the config too: anysize import CONFIG CHECKPOINT."
    text = meta.get("cfg") or meta.get("config")
    if not isinstance(text, str):
        raise InputError("contains no config", remedy, checkpoint)
    try:
        return read_config(checkpoint, text)
    except InputError as error:
        raise InputError(f"contains a config that cannot be read ({error.cause})", remedy, checkpoint) from error


def _get_train_pipeline(config: ConfigSection) -> list[ConfigSection]:
    return get_pipeline(config, "train") or config.sections("train_pipeline")


def _get_inference_pipeline(config: ConfigSection) -> list[ConfigSection]:
    """Return the steps that mmsegmentation's `inference_model` uses: `test_pipeline` in 1.x, the dataset's in 0.x."""
    dataset_steps = get_pipeline(config, "test") or get_pipeline(config, "val")
    test_steps = config.sections("test_pipeline")
    if not test_steps or (dataset_steps and "data" in config):
        return dataset_steps
    if dataset_steps and [step.values for step in test_steps] != [step.values for step in dataset_steps]:
        config.note("test_pipeline is used, as in inference_model, although the test dataloader's pipeline differs.")
    return test_steps


def _read_training_sections(config: ConfigSection, model: ModelSettings, spec: InputSpec) -> dict[str, Any]:
    """Read the `augment` and `train` sections. An error in them becomes a note, since prediction does not need them."""
    steps = _get_train_pipeline(config)
    sections: dict[str, Any] = {}
    try:
        sections["augment"] = validate_settings(AugmentSettings, read_augment(config, steps, spec), "augment")
        sections["train"] = validate_settings(TrainSettings, read_train(config, model), "train")
    except InputError as error:
        config.note(f"The config's training settings are left out: {error.cause}.")
    return sections


def _read_schema(config: ConfigSection, meta: dict[str, Any], count: int) -> Schema:
    """Name and colour the `count` classes from the checkpoint's metadata, or else name them from the config."""
    dataset_meta = _as_dict(meta.get("dataset_meta"))
    candidates = [_as_list(dataset_meta.get("classes", meta.get("CLASSES"))), list(datasets.read_class_names(config))]
    names = next((names for names in candidates if len(names) == count), None)
    if names is None and count == 2:  # A sigmoid head may name only its foreground.
        names = next((["background", *names] for names in candidates if len(names) == 1), None)
    if names is None:
        config.note(f"Neither the checkpoint nor the config names {count} classes, so they are named by number.")
        names = [f"class {index}" for index in range(count)]
    colours: list[Any] = []
    with suppress(ValidationError):
        colours = TypeAdapter(list[Colour]).validate_python(_as_list(dataset_meta.get("palette", meta.get("PALETTE"))))
    if dataset_meta.get("label_map"):
        config.note("The model was trained on a subset of its dataset's classes, and writes their new indices.")
    classes = tuple(
        ClassInfo(name=str(name), value=index, colour=colours[index] if len(colours) == count else None)
        for index, name in enumerate(names)
    )
    return Schema(classes=classes, ignore=(_IGNORE_INDEX,) if count <= _IGNORE_INDEX else ())


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    """Turn names or colours, stored as a sequence, an array or a tensor, into a plain list."""
    if isinstance(value, np.ndarray | Tensor):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return []
    return [item.tolist() if isinstance(item, np.ndarray) else item for item in value]
