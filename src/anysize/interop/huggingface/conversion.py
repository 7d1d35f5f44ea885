"""Converting a Mask2Former that transformers saved into a plan and a state dict."""

import re
from typing import Literal

import torch

from anysize.errors import InputError
from anysize.interop.huggingface.config import (
    ImportedBackbone,
    get_backbone_section,
    read_backbone,
    read_band_count,
    read_data_settings,
    read_head,
    read_inference_settings,
    read_input_spec,
    read_schema,
)
from anysize.interop.huggingface.files import CONFIG_FILE, SavedModel
from anysize.interop.section import ConfigSection
from anysize.methods.settings import InstanceSettings
from anysize.models.network import build_network, fill_defaults
from anysize.models.settings import LossSettings, ModelSettings
from anysize.models.weights import RenameRules, Weights, match_weights, pack_qkv, rename
from anysize.plan.plan import Plan

_DOCS_PAGE = "docs/how-to/importing.md"
_PROCESSOR_FILE = "preprocessor_config.json"
_INSTANCE_DATASETS: dict[tuple[int | str, ...], str] = {
    (80, "person", "bicycle"): "COCO",
    (8, "person", "rider"): "Cityscapes",
    (100, "bed", "windowpane"): "ADE20K",
}
"""The class count and the first two classes of published instance models. The semantic models have other classes."""

_BACKBONE_PREFIX = "model.pixel_level_module.encoder."
_CLASS_WEIGHTS = "criterion.empty_weight"
_PIXEL_DECODER = r"^model\.pixel_level_module\.decoder\."
_TRANSFORMER = r"^model\.transformer_module\."
_HEAD_RULES: RenameRules = (
    (_PIXEL_DECODER + r"input_projections\.", "pixel_decoder.input_convs."),
    (_PIXEL_DECODER + r"adapter_1\.", "pixel_decoder.lateral_convs.0."),
    (_PIXEL_DECODER + r"layer_1\.", "pixel_decoder.output_convs.0."),
    (r"(_convs\.\d)\.0\.", r"\1.conv."),
    (r"(_convs\.\d)\.1\.", r"\1.gn."),
    (_PIXEL_DECODER + r"level_embed$", "pixel_decoder.level_encoding.weight"),
    (_PIXEL_DECODER + r"mask_projection\.", "pixel_decoder.mask_feature."),
    (_PIXEL_DECODER + r"encoder\.", "pixel_decoder."),
    (r"^(pixel_decoder\..*)self_attn_layer_norm", r"\1norms.0"),
    (r"^(pixel_decoder\..*)final_layer_norm", r"\1norms.1"),
    (_TRANSFORMER + r"input_projections\.", "decoder_input_projs."),
    (_TRANSFORMER + r"queries_embedder\.", "query_embed."),
    (_TRANSFORMER + r"queries_features\.", "query_feat."),
    (_TRANSFORMER + r"decoder\.layernorm\.", "post_norm."),
    (_TRANSFORMER + r"decoder\.mask_predictor\.mask_embedder\.(\d)\.0\.", lambda m: f"mask_embed.{2 * int(m[1])}."),
    (_TRANSFORMER + r"(decoder\.)?", ""),
    (r"cross_attn_layer_norm", "norms.0"),
    (r"self_attn_layer_norm", "norms.1"),
    (r"final_layer_norm", "norms.2"),
    (r"\.(fc[12])\.", r".ffn.\1."),
    (r"\.self_attn\.([qkv])_proj\.", r".attn.\1."),
    (r"^class_predictor\.", "cls_embed."),
)


def convert_transformers(source: str, task: str | None = None) -> tuple[Plan, Weights]:
    """Return the plan and the state dict for `hf:OWNER/NAME[@REVISION]` or a folder that `save_pretrained` wrote.

    `task` is "semantic" or "instance". If it is None, it is inferred from the model's classes, name and card.
    """
    try:
        return _convert(SavedModel(source), task)
    except InputError as error:
        raise InputError(error.cause, error.remedy, error.path or source) from error


def _convert(saved: SavedModel, requested_task: str | None) -> tuple[Plan, Weights]:
    content = saved.read_json(CONFIG_FILE)
    if content is None:
        raise InputError(f"has no {CONFIG_FILE}", "Give hf:OWNER/NAME, or a folder that save_pretrained wrote.")
    config = ConfigSection(content, saved.folder / CONFIG_FILE, _DOCS_PAGE)
    config.get_required("model_type", Literal["mask2former"])
    backbone_section = get_backbone_section(config)
    backbone, bands = read_backbone(backbone_section), read_band_count(backbone_section)
    head = read_head(config, backbone.finest_stride)
    processor = _read_processor(saved, bands, config.notes)
    input_spec = read_input_spec(processor, bands)

    weights = saved.read_weights()
    if "class_predictor.bias" not in weights:
        raise InputError("has no class_predictor", "Save a Mask2FormerForUniversalSegmentation, not its base model.")
    class_count = weights["class_predictor.bias"].numel() - 1  # The last output is "no object".
    labels = read_schema(config, class_count)
    task = choose_task(saved, labels.names, requested_task, config.notes)
    if task == "instance":
        labels = labels.model_copy(update={"ignore": ()})  # The ignore value applies only to semantic masks.
    data = read_data_settings(processor, task)
    config.note("Masks are upsampled directly. transformers resizes them to 384x384 first, so edges can differ.")

    name = f"mask2former-{backbone_section.values['model_type']}"
    loss = LossSettings(class_weights=_read_class_weights(weights, class_count))
    model = fill_defaults(ModelSettings(name=name, backbone=backbone.settings, head=head, loss=loss))
    with torch.device("meta"):
        expected = build_network(model, bands, class_count).state_dict()
    plan = Plan(
        task=task,
        labels=labels,
        input=input_spec,
        data=data,
        model=model,
        inference=read_inference_settings(processor),
        # As in transformers, no object is dropped as a duplicate.
        instance=InstanceSettings(duplicate_iou=1, duplicate_cover=1) if task == "instance" else None,
        notes=tuple(config.notes),
    )
    weights = _rename_weights(weights, backbone)
    if any(".decoder_input_projs." in name for name in expected.keys() - weights.keys()):
        raise InputError(
            "lacks transformer_module.input_projections, which transformers 4 neither trained nor saved",
            "These weights cannot be recovered. Train again with hidden_dim equal to feature_size.",
        )
    remedy = "Give the config.json that an unchanged Mask2FormerForUniversalSegmentation saved with them."
    return plan, match_weights(weights, expected, CONFIG_FILE, remedy, saved.source)


def _read_processor(saved: SavedModel, bands: int, notes: list[str]) -> ConfigSection:
    content = saved.read_json(_PROCESSOR_FILE)
    if content is None:
        treatment = "normalised with ImageNet's mean and standard deviation" if bands == 3 else "divided by 255"
        notes.append(f"There is no {_PROCESSOR_FILE}, so images keep their size and are {treatment}.")
        content = {"do_resize": False, "do_normalize": bands == 3}
    return ConfigSection(content, saved.folder / _PROCESSOR_FILE, _DOCS_PAGE, notes)


def choose_task(saved: SavedModel, class_names: list[str], requested: str | None, notes: list[str]) -> str:
    """Return the `requested` task, or else infer it and add a note. transformers does not record the task."""
    if requested in ("semantic", "instance"):
        return requested
    if requested is not None:
        remedy = "Give --task semantic or --task instance."
        raise InputError(f"is a Mask2Former, which has no task '{requested}'", remedy)
    task, reason = _infer_task(saved, class_names)
    other = "instance" if task == "semantic" else "semantic"
    notes.append(f"It is imported for {task} masks, since {reason}. If that is wrong, give --task {other}.")
    return task


def _infer_task(saved: SavedModel, class_names: list[str]) -> tuple[str, str]:
    """Return the task and the reason for it."""
    first_names = [name.strip().lower() for name in class_names[:2]]
    if dataset := _INSTANCE_DATASETS.get((len(class_names), *first_names)):
        return "instance", f"it has the instance classes of {dataset}"
    if task := _find_task_name(saved.name):
        return task, "its name mentions the task"
    # The card's text and the config's `_name_or_path` are not used, because they may describe the base model.
    if task := _find_task_name(saved.read_card_metadata(), suffix="[-_ ]segmentation"):
        return task, "its model card mentions the task"
    return "semantic", "neither its classes, its name nor its model card identify a task"


def _find_task_name(text: str, suffix: str = "") -> str | None:
    """Return the task that `text` names, if it names exactly one. Panoptic counts as semantic."""
    words = re.findall(rf"(?<![a-z])(instance|semantic|panoptic)s?{suffix}(?![a-z])", text.lower())
    tasks = {"instance" if word == "instance" else "semantic" for word in words}
    return tasks.pop() if len(tasks) == 1 else None


def _rename_weights(saved: Weights, backbone: ImportedBackbone) -> Weights:
    """Return the saved weights under the names that `Network` uses, without those that prediction does not need."""
    backbone_weights = {name: tensor for name, tensor in saved.items() if name.startswith(_BACKBONE_PREFIX)}
    head_weights = {name: tensor for name, tensor in saved.items() if name not in backbone_weights}
    head_weights.pop(_CLASS_WEIGHTS, None)
    # transformers 5 wraps Swin in a further module, but leaves that out of most names when it saves.
    backbone_weights = rename(backbone_weights, [(rf"^{re.escape(_BACKBONE_PREFIX)}(swin\.)?", "")])
    backbone_weights = backbone.convert_weights(backbone_weights)
    head_weights = rename(pack_qkv(rename(head_weights, _HEAD_RULES)), [(r"\.attn\.qkv\.", ".self_attn.in_proj_")])
    used = [name for name in backbone_weights if not re.fullmatch(backbone.unused_weights, name)]
    return {f"backbone.{name}": backbone_weights[name] for name in used} | rename(head_weights, [("^", "head.")])


def _read_class_weights(saved: Weights, class_count: int) -> tuple[float, ...] | None:
    """Return the weights of the classes in the loss, or None if they are all 1 or are not valid."""
    weights = saved.get(_CLASS_WEIGHTS)
    if weights is None or weights.shape != (class_count + 1,):
        return None
    is_usable = weights.isfinite().all() and (weights >= 0).all() and (weights[:-1] != 1).any()
    return tuple(weights[:-1].tolist()) if is_usable else None
