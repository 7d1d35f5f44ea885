"""Reading transformers' config.json and preprocessor_config.json as sections of a plan.

These files leave out any value that equals transformers' default, so the defaults are repeated here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Resize
from anysize.interop.section import ConfigSection
from anysize.models.backbones.weight_layouts import convert_resnet_weights, convert_swin_weights, convert_vit_weights
from anysize.models.settings import PartSettings
from anysize.models.weights import Weights, range_pattern
from anysize.plan.settings import InferenceSettings
from anysize.settings import Share
from anysize.structures import ClassInfo, InputSpec, Schema
from anysize.structures.schema import MAX_CLASSES

_DEFAULT_BACKBONE = {"model_type": "swin", "depths": (2, 2, 18, 2), "drop_path_rate": 0.3, "out_indices": (1, 2, 3, 4)}
_PILLOW_BILINEAR = 2


def _collapse_square(size: Any) -> Any:
    return size[0] if isinstance(size, list) and len(size) == 2 and size[0] == size[1] else size


_Depth = Annotated[int, Field(ge=1, le=256)]
_Width = Annotated[int, Field(ge=1, le=65536)]
_Depths = tuple[_Depth, _Depth, _Depth, _Depth]
_Widths = tuple[_Width, _Width, _Width, _Width]
_SquareSide = Annotated[_Width, BeforeValidator(_collapse_square)]
_MlpRatio = Annotated[float, Field(gt=0, le=64)]
_SizeKey = Literal["height", "width", "shortest_edge", "longest_edge", "max_height", "max_width"]
_SizeDict = dict[_SizeKey, PositiveInt | None]


@dataclass(frozen=True)
class ImportedBackbone:
    settings: PartSettings
    convert_weights: Callable[[Weights], Weights]
    finest_stride: int
    unused_weights: str = ""
    """A regular expression for the converted weights that transformers does not use in prediction either."""


def get_backbone_section(config: ConfigSection) -> ConfigSection:
    if "backbone_config" not in config and (name := config.get("backbone", str)):
        remedy = "Load the model with transformers 5 and save it again, which writes backbone_config."
        raise InputError(f"names its backbone ('{name}') but does not describe it", remedy, config.path)
    return config.section("backbone_config") or config.make_child("backbone_config", _DEFAULT_BACKBONE)


def read_backbone(backbone: ConfigSection) -> ImportedBackbone:
    readers = {"swin": _read_swin, "resnet": _read_resnet, "dinov2": _read_dinov2}
    kind = str(backbone.values.get("model_type"))
    if kind not in readers:
        remedy = f"These can be imported: {', '.join(readers)}."
        raise InputError(f"the backbone '{kind}' is not supported", remedy, backbone.path)
    if backbone.get("hidden_dropout_prob", float) or backbone.get("attention_probs_dropout_prob", float):
        backbone.note("The backbone's dropout is left out. This affects further training, but not predictions.")
    return readers[kind](backbone)


def read_band_count(backbone: ConfigSection) -> int:
    return backbone.get("num_channels", _Width, 3)


def _read_out_indices(backbone: ConfigSection, stages: int) -> tuple[int, ...]:
    """Return the four stages that feed the head, counted from 0. transformers counts them from 1, after the stem."""
    names = backbone.get("out_features", tuple[Annotated[str, Field(pattern=r"^stage\d{1,3}$")], ...], ())
    indices = backbone.get("out_indices", tuple[int, ...]) or (-1,)
    numbers = [int(name.removeprefix("stage")) for name in names] or [index % (stages + 1) for index in indices]
    if len(set(numbers)) != 4 or not all(1 <= number <= stages for number in numbers):
        remedy = "Only a backbone that outputs four of its stages can be imported."
        raise backbone.unsupported_error(f"{backbone.full_key('out_features')} with the stages {numbers}", remedy)
    return tuple(number - 1 for number in numbers)


def _read_swin(backbone: ConfigSection) -> ImportedBackbone:
    backbone.require(hidden_act="gelu", use_absolute_embeddings=False, layer_norm_eps=1e-5)
    settings = {
        "kind": "swin",
        "width": backbone.get("embed_dim", _Width, 96),
        "depths": backbone.get("depths", _Depths, (2, 2, 6, 2)),
        "heads": backbone.get("num_heads", _Widths, (3, 6, 12, 24)),
        "window": backbone.get("window_size", Annotated[int, Field(ge=1, le=256)], 7),
        "patch": backbone.get("patch_size", _SquareSide, 4),
        "mlp_ratio": backbone.get("mlp_ratio", _MlpRatio, 4.0),
        "qkv_bias": backbone.get("qkv_bias", bool, True),
        "drop_path": backbone.get("drop_path_rate", Share, 0.1),
        "out_indices": _read_out_indices(backbone, 4),
    }
    unused = r"norm\.\w+|.*\.relative_position_index"
    return ImportedBackbone(settings, convert_swin_weights, settings["patch"], unused)


def _read_resnet(backbone: ConfigSection) -> ImportedBackbone:
    backbone.require(hidden_act="relu")
    is_bottleneck = backbone.get("layer_type", Literal["basic", "bottleneck"]) != "basic"
    expansion = 4 if is_bottleneck else 1
    stage_widths = backbone.get("hidden_sizes", _Widths, (256, 512, 1024, 2048))
    width = stage_widths[0] // expansion
    if stage_widths != tuple(expansion * width * 2**stage for stage in range(4)):
        remedy = "Only a ResNet whose width doubles at each stage can be imported."
        raise backbone.unsupported_error(f"{backbone.full_key('hidden_sizes')} = {list(stage_widths)}", remedy)
    settings = {
        "kind": "resnet",
        "depth": 50 if is_bottleneck else 34,
        "blocks": backbone.get("depths", _Depths, (3, 4, 6, 3)),
        "width": width,
        "stem_width": backbone.get("embedding_size", _Width, 64),
        "style": "caffe" if backbone.get("downsample_in_bottleneck", bool) else "pytorch",
        "strides": (2 if backbone.get("downsample_in_first_stage", bool) else 1, 2, 2, 2),
        "out_indices": _read_out_indices(backbone, 4),
    }
    return ImportedBackbone(settings, convert_resnet_weights, finest_stride=4)


def _read_dinov2(backbone: ConfigSection) -> ImportedBackbone:
    backbone.require(hidden_act="gelu", use_swiglu_ffn=False, reshape_hidden_states=True)
    depth = backbone.get("num_hidden_layers", _Depth, 12)
    patch = backbone.get("patch_size", _SquareSide, 14)
    grid_side = backbone.get("image_size", _SquareSide, 224) // patch
    has_final_norm = backbone.get_nullable("apply_layernorm", bool, True)
    settings = {
        "kind": "vit",
        "width": backbone.get("hidden_size", _Width, 768),
        "depth": depth,
        "heads": backbone.get("num_attention_heads", _Width, 12),
        "patch": patch,
        "grid": (grid_side, grid_side),
        "qkv_bias": "qkv" if backbone.get("qkv_bias", bool, True) else "none",
        "layer_scale": 1.0,
        "mlp_ratio": backbone.get("mlp_ratio", _MlpRatio, 4.0),
        "eps": backbone.get("layer_norm_eps", PositiveFloat, 1e-6),
        "final_norm": "all" if has_final_norm else "none",
        "pad": False,
        "drop_path": backbone.get("drop_path_rate", Share, 0.0),
        "out_indices": _read_out_indices(backbone, depth),
    }
    unused = rf"embeddings\.mask_token|layers\.{range_pattern(max(settings['out_indices']) + 1, depth)}\..*"
    if not has_final_norm:
        unused += r"|ln1\.\w+"
    return ImportedBackbone(settings, convert_vit_weights, patch, unused)


def read_head(config: ConfigSection, finest_stride: int) -> PartSettings:
    """Read the Mask2Former head's options, for a backbone whose finest feature map has the stride `finest_stride`."""
    # transformers derives its number of top-down steps from these two keys, whatever the backbone's real strides are.
    strides = config.get("feature_strides", Annotated[list[PositiveInt], Field(min_length=1)], [4, 8, 16, 32])
    common_stride = config.get("common_stride", PositiveInt, 4)
    if not 2 <= min(strides[-3:]) / common_stride < 4:
        remedy = "Only a pixel decoder with one top-down step can be imported."
        raise config.unsupported_error(f"common_stride {common_stride} with feature_strides {strides}", remedy)
    heads = config.get("num_attention_heads", _Width, 8)
    return {
        "kind": "mask2former",
        "queries": config.get("num_queries", _Width, 100),
        "width": config.get("feature_size", _Width, 256),
        "mask_width": config.get("mask_feature_size", _Width, 256),
        "mask_stride": finest_stride,
        "encoder_layers": config.get("encoder_layers", _Depth, 6),
        "encoder_heads": heads,
        "encoder_ffn": config.get("encoder_feedforward_dim", _Width, 1024),
        "decoder_width": config.get("hidden_dim", _Width, 256),
        # transformers also counts the prediction that is made before the first layer.
        "decoder_layers": config.get("decoder_layers", Annotated[_Depth, Field(ge=2)], 10) - 1,
        "decoder_heads": heads,
        "decoder_ffn": config.get("dim_feedforward", _Width, 2048),
        "decoder_activation": config.get("activation_function", Literal["relu", "gelu"], "relu"),
        "pre_norm": config.get("pre_norm", bool, False),
        "project_inputs": config.get("enforce_input_projection", bool, False),
        "dropout": config.get("dropout", Share, 0.0),
        "deep_supervision": config.get("use_auxiliary_loss", bool, True),
        "class_weight": config.get("class_weight", NonNegativeFloat, 2.0),
        "mask_weight": config.get("mask_weight", NonNegativeFloat, 5.0),
        "dice_weight": config.get("dice_weight", NonNegativeFloat, 5.0),
        "no_object_weight": config.get("no_object_weight", NonNegativeFloat, 0.1),
        "loss_points": config.get("train_num_points", PositiveInt, 12544),
        "oversample": config.get("oversample_ratio", Annotated[float, Field(ge=1)], 3.0),
        "uncertain_share": config.get("importance_sample_ratio", Share, 0.75),
    }


def read_schema(config: ConfigSection, count: int) -> Schema:
    """Name the `count` classes that the weights predict, and give them the values 0 to `count` - 1."""
    if not 1 <= count <= MAX_CLASSES:
        raise InputError(f"its weights predict {count} classes", f"From 1 to {MAX_CLASSES} are supported.")
    names = config.get("id2label", dict[int, Any], {})
    if names and names.keys() != set(range(count)):
        config.note(
            f"id2label does not list exactly the model's classes 0 to {count - 1}; "
            "those that it leaves out are named by their number."
        )
    classes = tuple(ClassInfo(name=str(names.get(index, f"class {index}")), value=index) for index in range(count))
    ignore_value = config.get_nullable("ignore_value", int, 255) or 0
    return Schema(classes=classes, ignore=(ignore_value,) if ignore_value >= count else ())


def read_input_spec(processor: ConfigSection, bands: int) -> InputSpec:
    """Read the normalisation, and express its mean and standard deviation in raw pixel values."""
    rescales = processor.get_nullable("do_rescale", bool, True)
    full_scale = 1 / processor.get("rescale_factor", PositiveFloat, 1 / 255) if rescales else 1.0
    mean, std = (0.0,) * bands, (1.0,) * bands
    if processor.get_nullable("do_normalize", bool, True):
        mean = processor.get_per_band("image_mean", float, bands, [0.485, 0.456, 0.406])
        std = processor.get_per_band("image_std", PositiveFloat, bands, [0.229, 0.224, 0.225])
        if not rescales and max(std) <= 1:
            processor.note("do_rescale is off, but image_std suits values from 0 to 1, so pixels are divided by 255.")
            full_scale = 255.0
    return InputSpec(
        dtype="uint8" if full_scale < 257 else "uint16",  # 8-bit data is divided by at most 256.
        mean=tuple(value * full_scale for value in mean),
        std=tuple(value * full_scale for value in std),
    )


def read_data_settings(processor: ConfigSection, task: str) -> DataSettings:
    # Label reduction applies only to semantic masks. Objects are matched with a dataset's categories by name.
    key = "do_reduce_labels" if "do_reduce_labels" in processor.values else "reduce_labels"
    reduce_zero_label = processor.get(key, bool, False) and task == "semantic"
    if reduce_zero_label:
        processor.note("The model was trained on masks in which 0 is unlabelled, so class k is the mask value k + 1.")
    if not processor.get_nullable("do_resize", bool, True):
        return DataSettings(reduce_zero_label=reduce_zero_label)
    resample = processor.get_nullable("resample", int | str, _PILLOW_BILINEAR)
    if resample != _PILLOW_BILINEAR:
        processor.note(f"The processor's filter (resample = {resample}) is replaced by a bilinear one.")
    return DataSettings(resize=_read_resize(processor), resampling="pillow", reduce_zero_label=reduce_zero_label)


def read_inference_settings(processor: ConfigSection) -> InferenceSettings:
    pad_size = processor.get("pad_size", _SizeDict, {})
    height, width = pad_size.get("height"), pad_size.get("width")
    return InferenceSettings(whole=True, align=False, pad_size=(height, width) if height and width else None)


def _read_resize(processor: ConfigSection) -> Resize:
    key = "size_divisor" if "size_divisor" in processor.values else "size_divisibility"
    multiple = processor.get_nullable(key, NonNegativeInt, 32) or None
    size = processor.get("size", PositiveInt | tuple[PositiveInt, PositiveInt] | _SizeDict, 800)
    if isinstance(size, int):
        return Resize(short_side=size, long_side=processor.get("max_size", PositiveInt, 1333), multiple=multiple)
    if isinstance(size, tuple):
        return Resize(size=size, multiple=multiple)
    size = {key: value for key, value in size.items() if value}
    if size.keys() == {"height", "width"}:
        return Resize(size=(size["height"], size["width"]), multiple=multiple)
    if size.keys() == {"max_height", "max_width"} and size["max_height"] == size["max_width"]:
        return Resize(long_side=size["max_height"], multiple=multiple)
    if size and size.keys() <= {"shortest_edge", "longest_edge"}:
        return Resize(short_side=size.get("shortest_edge"), long_side=size.get("longest_edge"), multiple=multiple)
    raise processor.unsupported_error(f"size = {size}", "Give it height and width, or shortest_edge and longest_edge.")
