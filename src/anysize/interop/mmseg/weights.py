"""Converting the tensors of an mmsegmentation checkpoint into a state dict, with every tensor accounted for."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.interop.mmseg.heads import read_class_count
from anysize.interop.mmseg.model import build_meta_network, find_auxiliary_heads, get_decode_head, with_input_size
from anysize.interop.mmseg.pipeline import format_size
from anysize.interop.section import ConfigSection
from anysize.models.settings import ModelSettings, PartSettings
from anysize.models.weights import BATCH_COUNTER, Weights, abbreviate, match_weights, rename, rename_key
from anysize.structures.schema import MAX_CLASSES

_FEED_FORWARD = ((r"\.ffn\.fc1\.", ".ffn.layers.0.0."), (r"\.ffn\.fc2\.", ".ffn.layers.1."))
_TO_MMSEG = {
    "swin": ((r"\.attn\.", ".attn.w_msa."), *_FEED_FORWARD),
    "vit": _FEED_FORWARD,
    "unet": (
        (r"^(\.decoder\.\d+)\.convs\.", r"\1.conv_block.convs."),
        (r"\.upsample\.", ".upsample.interp_upsample.1."),
    ),
    "multilevel": ((r"\.(\d+)\.", r".\1.conv."),),
    "mask2former": (
        (r"^\.pixel_decoder\.layers\.", ".pixel_decoder.encoder.layers."),
        (r"^(\.layers\.\d+\.\w+_attn)\.", r"\1.attn."),
        (r"^\.(layers|post_norm)\.", r".transformer_decoder.\1."),
        *_FEED_FORWARD,
    ),
}
_CLASSIFIER = (r"^\.classifier\.", ".conv_seg.")
_PLAIN_STEM = ((r"^\.stem\.0\.", ".conv1."), (r"^\.stem\.1\.", ".bn1."))
_TO_CURRENT_MMSEG = (
    (r"^(module\.|_orig_mod\.)+", ""),
    (r"(\.encoder\.layers\.\d+)\.attentions\.0\.", r"\1.self_attn."),
    (r"\.attentions\.0\.", ".cross_attn."),
    (r"\.attentions\.1\.", ".self_attn."),
    (r"\.ffns\.0\.", ".ffn."),
)
"""These drop the prefixes of wrapper modules, and turn mmdetection 2's layer names into those of version 3."""
_BUFFERS = re.compile(r"relative_position_index$|^data_preprocessor\.|\.num_batches_tracked$")
"""Buffers that are recomputed or read from the config, so they are dropped without a note."""
_BACKBONE_STAGE = re.compile(r"backbone\.(?:(?:layers|stages|downsample_layers)\.(\d+)|layer(\d))\.(downsample\.)?")
_WRONG_CONFIG_REMEDY = (
    "Give the config that it was trained with. Most checkpoints include it, and can be imported alone."
)


def to_mmseg_name(name: str, model: ModelSettings, auxiliary_prefixes: Sequence[str]) -> str:
    """Return the name that a key of `Network.state_dict()` has in a checkpoint of mmsegmentation 1.x."""
    module, _, rest = name.partition(".")
    if module == "auxiliary":
        index, _, rest = rest.partition(".")
        prefix, part = auxiliary_prefixes[int(index)], model.auxiliary[int(index)]
    else:
        prefix, part = module.replace("head", "decode_head"), getattr(model, module)
    rules = [*_TO_MMSEG.get(part["kind"], ()), _CLASSIFIER]
    if part["kind"] == "resnet" and not part["deep_stem"]:
        rules += _PLAIN_STEM
    if part["kind"] == "unet" and (match := re.match(r"encoder\.(\d+)\.", rest)):
        # In a stage that starts by pooling, the convolutions are the second module.
        stage = int(match[1])
        starts_with_pooling = stage > 0 and part["strides"][stage] == 1 and part["downsamples"][stage - 1]
        rules.append((r"\.convs\.", ".1.convs." if starts_with_pooling else ".0.convs."))
    return prefix + rename_key(f".{rest}", rules)


class WeightConverter:
    """Maps the tensors of the checkpoint at `path` to the model of `config`."""

    def __init__(self, tensors: Weights, path: Path, config: ConfigSection) -> None:
        self.tensors = rename(tensors, _TO_CURRENT_MMSEG)
        self.path = path
        self.config = config

    def convert(self, model: ModelSettings, band_order: tuple[int, ...]) -> tuple[ModelSettings, int, Weights]:
        """Return the model corrected to agree with the tensors, its class count and its state dict.

        Band `i` of the result's input is channel `band_order[i]` of the checkpoint's input.
        """
        class_count = self._count_classes(model)
        model = self._correct_input_size(model)
        prefixes = list(find_auxiliary_heads(self.config))
        meta_state = build_meta_network(self.config, model, class_count).state_dict()
        mmseg_names = {name: to_mmseg_name(name, model, prefixes) for name in meta_state}
        auxiliary = {name for name in meta_state if name.startswith("auxiliary.")}
        if not all(self._has_tensor(mmseg_names[name], meta_state[name].shape) for name in auxiliary):
            self.config.note("The auxiliary heads are left out, because their weights are missing or do not fit.")
            model = model.model_copy(update={"auxiliary": ()})
            mmseg_names = {name: mmseg_name for name, mmseg_name in mmseg_names.items() if name not in auxiliary}

        # The weights are checked under mmsegmentation's names, so that an error names what is in the user's file.
        expected = {mmseg_name: meta_state[name] for name, mmseg_name in mmseg_names.items()}
        tensors = self._drop_unused(model, expected)
        matched = match_weights(tensors, expected, "the config's model", _WRONG_CONFIG_REMEDY, self.path)
        state = {name: matched[mmseg_name] for name, mmseg_name in mmseg_names.items()}
        stem = next(name for name, tensor in state.items() if name.startswith("backbone.") and tensor.ndim == 4)
        state[stem] = state[stem][:, list(band_order)].contiguous()
        return model, class_count, state

    def _count_classes(self, model: ModelSettings) -> int:
        """Count the classifier's outputs. A single sigmoid output is converted to two classes."""
        head = get_decode_head(self.config)
        is_mask2former = model.head["kind"] == "mask2former"
        name = "decode_head.cls_embed.bias" if is_mask2former else "decode_head.conv_seg.bias"
        if name not in self.tensors:
            remedy = "To train from a backbone's weights, give the file as --set model.pretrained=FILE."
            if any(key.startswith("decode_head.") for key in self.tensors):
                remedy = _WRONG_CONFIG_REMEDY
            raise InputError(f"has no {name}, so it is not a trained {head.kind}", remedy, self.path)
        count = self.tensors[name].numel()
        if is_mask2former:
            count -= 1  # The last output is "no object".
        if not 1 <= count <= MAX_CLASSES:
            raise InputError(f"has {count} classes", f"From 1 to {MAX_CLASSES} are supported.", self.path)
        if count == 1 and not is_mask2former:
            threshold = head.get("threshold", Annotated[float, Field(gt=0, lt=1)], 0.3)
            self._split_sigmoid_outputs(threshold)
            self.config.note(f"The sigmoid output became two classes. The second is predicted above {threshold}.")
            return 2
        if read_class_count(head) != count:
            self.config.note(f"The config says {read_class_count(head)} classes, but the checkpoint has {count}.")
        return count

    def _split_sigmoid_outputs(self, threshold: float) -> None:
        """Replace each output x by the two logits (logit(threshold), x), whose argmax is sigmoid(x) > threshold."""
        for name, tensor in self.tensors.items():
            if ".conv_seg." in name and tensor.shape[:1] == (1,):
                constant = math.log(threshold / (1 - threshold)) if name.endswith(".bias") else 0.0
                self.tensors[name] = torch.cat([torch.full(tensor.shape, constant), tensor.float()])

    def _correct_input_size(self, model: ModelSettings) -> ModelSettings:
        """Give BEiT or MAE the input size that the checkpoint's relative position tables were trained at."""
        table = self.tensors.get("backbone.layers.0.attn.relative_position_bias_table")
        if "grid" not in model.backbone or table is None or table.ndim != 2:
            return model
        grid = self._infer_grid(len(table) - 3, model.backbone["grid"])  # Three rows belong to the class token.
        size = grid[0] * model.backbone["patch"], grid[1] * model.backbone["patch"]
        if grid != model.backbone["grid"]:
            self.config.note(f"The config's img_size is replaced by the checkpoint's, which is {format_size(size)}.")
        return with_input_size(model, size)

    def _infer_grid(self, offset_count: int, config_grid: Size) -> Size:
        """Return the patch grid (h, w) for which (2h - 1)(2w - 1) is `offset_count`, or else `config_grid`."""
        side = (math.isqrt(max(offset_count, 1)) + 1) // 2
        candidates = [config_grid, (side, side)]
        index = self.tensors.get("backbone.layers.0.attn.relative_position_index")
        if index is not None and index.ndim == 2 and len(index) > 1:
            # For the first patch, the index drops by one along the first row of patches, and jumps at the second row.
            entries = index[1, 1:].tolist()
            width = next((column for column, entry in enumerate(entries) if entry != entries[0] - column), len(entries))
            candidates.insert(0, (len(entries) // width, width))
        return next(((h, w) for h, w in candidates if (2 * h - 1) * (2 * w - 1) == offset_count), config_grid)

    def _has_tensor(self, name: str, shape: torch.Size) -> bool:
        return self.tensors[name].shape == shape if name in self.tensors else name.endswith(BATCH_COUNTER)

    def _drop_unused(self, model: ModelSettings, expected: Weights) -> Weights:
        """Return the tensors without those that are known to have no effect on predictions."""
        extra = {name for name in self.tensors if name not in expected}
        buffers = {name for name in extra if _BUFFERS.search(name)}
        unused = {name for name in extra - buffers if _is_unused(name, model.backbone)}
        if unused:
            self.config.note(f"These weights do not affect predictions and are left out: {abbreviate(sorted(unused))}.")
        return {name: tensor for name, tensor in self.tensors.items() if name not in buffers and name not in unused}


def _is_unused(name: str, backbone: PartSettings) -> bool:
    """Return whether a weight is used only in training, or is in a backbone layer after the last output."""
    if name.startswith(("auxiliary_head.", "ema_")):
        return True
    if name.startswith("backbone.ln1."):
        return backbone.get("final_norm") == "last"
    match = _BACKBONE_STAGE.match(name)
    if match is None or "out_indices" not in backbone:
        return False
    zero_based, one_based, downsample = match.groups()
    stage = int(one_based) - 1 if one_based else int(zero_based)  # Only ResNet numbers its stages from 1.
    if zero_based and downsample:  # Swin's downsampling only feeds the next stage.
        stage += 1
    stage_count = len(backbone.get("depths") or backbone.get("strides") or ()) or backbone["depth"]
    return backbone["out_indices"][-1] < stage < stage_count
