"""Converting an mmsegmentation config into a training recipe, or a config and its checkpoint into a model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from torch import Tensor

from anysize.data.augment import AugmentSettings
from anysize.errors import InputError
from anysize.interop.mmseg import datasets
from anysize.interop.mmseg.augmentation import read_augment
from anysize.interop.mmseg.config import read_config
from anysize.interop.mmseg.datasets import get_pipeline
from anysize.interop.mmseg.heads import read_class_count
from anysize.interop.mmseg.losses import read_class_weights, read_loss
from anysize.interop.mmseg.model import (
    choose_pretrained,
    get_decode_head,
    read_band_count,
    read_model_settings,
    with_input_size,
)
from anysize.interop.mmseg.nearest import find_nearest_model
from anysize.interop.mmseg.pipeline import flatten_pipeline, format_size, read_normalisation, read_prediction_pipeline
from anysize.interop.mmseg.training import read_train
from anysize.interop.mmseg.weights import WeightConverter
from anysize.interop.section import ConfigSection
from anysize.io.checkpoint import read_checkpoint
from anysize.models.network import fill_defaults
from anysize.models.registry import parse_model_name
from anysize.models.settings import LossSettings, ModelSettings, find_misfit_lists
from anysize.models.weights import Weights
from anysize.plan.keys import validate_settings
from anysize.plan.plan import Plan
from anysize.plan.request import Recipe
from anysize.plan.settings import TrainSettings
from anysize.structures import InputSpec, Schema
from anysize.structures.schema import ClassInfo, Colour, ImageFilter

_IGNORE_INDEX = 255
_TRAINING_REMEDY = (
    "The nearest model is {0}: add --model {0} to train it with the config's data, classes, pipeline and schedule."
)
_IMPORT_REMEDY = (
    "The nearest model is {0}. It cannot take these weights; train it with anysize train CONFIG --model {0}."
)


def read_recipe(path: Path, data: str | None, model_name: str | None = None) -> Recipe:
    """Read the recipe for `anysize train CONFIG`. `data` and `model_name` replace the config's data and its model."""
    config = read_config(path)
    settings = read_plan_settings(config, model_name)
    weight_notes: list[str] = []
    if model_name is None:
        pretrained = choose_pretrained(replace(config, notes=weight_notes), settings["model"])
        settings["model"] = settings["model"].model_copy(update={"pretrained": pretrained})
    head = get_decode_head(config)
    class_count = read_class_count(head)
    if not _has_queries(head) and 1 in (class_count, head.get("out_channels", int)):
        config.note("The single sigmoid output is trained as two classes, and the more likely one is predicted.")
        class_count = 2
    settings["data"] |= _read_data_settings(config, data, class_count)
    names = datasets.read_class_names(config)
    return Recipe(to_jsonable_python(settings), tuple(config.notes), names, class_count, tuple(weight_notes))


def read_plan_settings(config: ConfigSection, model_name: str | None = None) -> dict[str, Any]:
    """Read the sections of a training plan that depend neither on the data nor on which weight files exist."""
    model = _read_model(config, _TRAINING_REMEDY) if model_name is None else _replace_model(config, model_name)
    train_steps = _get_train_pipeline(config)
    val_steps = get_pipeline(config, "val") or get_pipeline(config, "test") or config.sections("test_pipeline")
    normalisation = read_normalisation(config, train_steps or flatten_pipeline(val_steps), read_band_count(config))
    spec = normalisation.spec if normalisation.is_configured else None
    augment = read_augment(config, train_steps, spec)
    crop = augment.get("crop")
    if crop and with_input_size(model, crop) != model:
        if model_name is None:
            config.note(f"The backbone's img_size is replaced by the size of the training crop, {format_size(crop)}.")
        model = with_input_size(model, crop)
    pipeline = read_prediction_pipeline(config, val_steps, crop, model.backbone)
    for description in pipeline.unsupported:
        config.note(f"Validation and prediction do not use {description}.")
    _compare_filters(config, augment, pipeline.filters)
    datasets.note_sampling(config)
    settings = {
        "task": "semantic",
        "data": {"resize": pipeline.resize, "resampling": "bilinear"},
        "model": model,
        "augment": augment,
        "train": read_train(config, model, is_other_model=model_name is not None),
        "inference": pipeline.inference,
    }
    if spec:
        settings["input"] = spec.model_copy(update={"filters": pipeline.filters})
    elif pipeline.filters:
        settings["input"] = {"filters": pipeline.filters}
    return settings


def _read_model(config: ConfigSection, advice: str) -> ModelSettings:
    """Read the config's model. A refusal ends with `advice`, in which `{}` stands for the nearest model."""
    try:
        return read_model_settings(config)
    except InputError as error:
        if not config.section("model").section("backbone") and not config.section("model").kind:
            raise
        # The long list of supported types would bury the advice.
        remedy = "" if error.remedy.startswith("Choose from") else f"{error.remedy} "
        raise InputError(error.cause, remedy + advice.format(find_nearest_model(config)), error.path) from None


def _has_queries(head: ConfigSection) -> bool:
    return "loss_cls" in head or "num_queries" in head


def _replace_model(config: ConfigSection, name: str) -> ModelSettings:
    """Return the model `name` with the config's loss. Nothing else of the config's model has to be supported."""
    if not config.section("model").sections("decode_head"):
        remedy = "Give a whole mmsegmentation config, or train without one: anysize train DATA --model NAME."
        raise InputError("has no model with a decode_head", remedy, config.path)
    config.note(f"{name} replaces the config's model, with its auxiliary heads and its starting weights.")
    model, head = fill_defaults(parse_model_name(name)), get_decode_head(config)
    if _has_queries(head):
        weights = (read_class_weights(head.section("loss_cls")) or ())[: read_class_count(head)]
        config.note("Of the losses of the config's queries, only the class weights are kept.")
        loss = LossSettings(class_weights=weights if set(weights) - {1.0} else None)
    elif head.kind in ("PIDHead", "DDRHead"):  # Their terms belong to different outputs.
        terms = head.sections("loss_decode")
        loss = read_loss(head, terms[1:2] if head.kind == "PIDHead" else terms[:1])
        config.note(f"Of the losses of {head.kind}, only that of its main output is kept.")
    else:
        loss = read_loss(head)
    return model.model_copy(update={"loss": loss})


def _compare_filters(config: ConfigSection, augment: dict[str, Any], tested: tuple[ImageFilter, ...]) -> None:
    """Note a step that only one pipeline has, and let training follow `input.filters` if both have the same."""
    trained = augment.get("filters", tested)
    has_crop_clahe = any("clahe" in change and change["probability"] == 1 for change in augment.get("extra", ()))
    uses = {
        "CLAHE": (has_crop_clahe or any(step.clahe for step in trained), any(step.clahe for step in tested)),
        "AdjustGamma": (any(step.gamma != 1 for step in trained), any(step.gamma != 1 for step in tested)),
    }
    for name, (in_training, in_testing) in uses.items():
        if in_training != in_testing:
            stage, other = ("training", "prediction") if in_training else ("prediction", "training")
            config.note(f"As in the config, {name} applies in {stage} but not in {other}. That may cost accuracy.")
    if trained == tuple(step.model_copy(update={"after_resize": False}) for step in tested):
        augment.pop("filters", None)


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

    model = _read_model(config, _IMPORT_REMEDY)
    steps = _get_inference_pipeline(config)
    normalisation = read_normalisation(config, flatten_pipeline(steps), read_band_count(config))
    model, class_count, state = WeightConverter(tensors, checkpoint, config).convert(model, normalisation.band_order)
    for key, length in find_misfit_lists(dict(model.loss), class_count).items():
        config.note(f"The loss's {key} has {length} entries for {class_count} classes, so it is left out.")
        model = model.model_copy(update={"loss": LossSettings(**model.loss.model_dump(exclude={key}))})
    training = _read_training_sections(config, model, normalisation.spec)
    pipeline = read_prediction_pipeline(config, steps, training.get("augment", AugmentSettings()).crop, model.backbone)
    if pipeline.unsupported:
        remedy = "To predict without it, remove it from the config."
        raise config.unsupported_error(f"in the test pipeline, {' and '.join(pipeline.unsupported)}", remedy)
    reduce_zero_label = datasets.reduces_zero_label(config)
    settings = {
        "task": "semantic",
        "labels": _read_schema(config, meta, class_count),
        "input": normalisation.spec.model_copy(update={"filters": pipeline.filters}),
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
        augment = validate_settings(AugmentSettings, read_augment(config, steps, spec), "augment")
        if augment.needs_bytes and spec.dtype != "uint8":
            raise InputError("gamma and CLAHE need 8-bit images")
        sections["augment"] = augment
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
