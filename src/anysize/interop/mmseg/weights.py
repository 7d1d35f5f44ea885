"""Converting the tensors of an mmsegmentation checkpoint into a state dict, with every tensor accounted for."""

import math
import re
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.interop.mmseg.heads import read_class_count
from anysize.interop.mmseg.model import build_meta_network, find_auxiliary_heads, get_decode_head
from anysize.interop.mmseg.names import to_mmseg_name
from anysize.interop.mmseg.pipeline import format_size
from anysize.interop.section import ConfigSection
from anysize.models.parts import Backbone
from anysize.models.settings import ModelSettings, PartSettings
from anysize.models.weights import BATCH_COUNTER, Weights, abbreviate, match_weights, rename
from anysize.structures.schema import MAX_CLASSES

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
_BACKBONE_STAGE = re.compile(
    r"backbone\.(?:(?:layers|stages|downsample_layers|patch_embeds|position_encodings|norm_list)\.(\d+)|layer(\d))\.(downsample\.)?"
)
_CLASS_OUTPUTS = re.compile(r"(conv_seg|p_cls_seg|aux_cls_seg)\.(weight|bias)$")
_CLASS_BIASES = {"mask2former": "head.cls_embed.bias", "knet": "head.base.classifier.bias"}
_WRONG_CONFIG_REMEDY = (
    "Give the config that it was trained with. Most checkpoints include it, and can be imported alone."
)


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
        if model.head["kind"] == "segmenter":  # Its weights were trained so, even with two classes.
            model = model.model_copy(update={"head": model.head | {"standardise": True}})
        prefixes = list(find_auxiliary_heads(self.config))
        network = build_meta_network(self.config, model, class_count)
        meta_state = network.state_dict()
        mmseg_names = {name: to_mmseg_name(name, model, prefixes) for name in meta_state}
        self._adapt_tensors(model, {mmseg_names[name]: tensor.shape for name, tensor in meta_state.items()})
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
        if band_order != tuple(sorted(band_order)):
            for stem in self._find_stems(network.backbone):
                state[stem] = state[stem][:, list(band_order)].contiguous()
        return model, class_count, state

    def _adapt_tensors(self, model: ModelSettings, shapes: dict[str, torch.Size]) -> None:
        """Supply the tensors that only the network here has, and give all of them its axes of length 1."""
        supplied = make_supplied_tensors(model, shapes)
        if any(name.endswith(".bases") and name not in self.tensors for name in supplied):
            self.config.note(
                "mmsegmentation starts LightHamHead from new random numbers for each image, so its masks vary slightly "
                "from run to run. This model always starts from the same ones."
            )
        self.tensors = supplied | self.tensors
        for name in shapes.keys() & self.tensors.keys():
            if self.tensors[name].squeeze().shape == tuple(side for side in shapes[name] if side != 1):
                self.tensors[name] = self.tensors[name].reshape(shapes[name])

    def _find_stems(self, backbone: Backbone) -> list[str]:
        """Name the kernels of the convolutions that read the image: those whose input depends on no weight."""
        stems: list[nn.Module] = []
        names = {layer: name for name, layer in backbone.named_modules()}

        def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if not inputs[0].requires_grad:
                stems.append(layer)

        for layer in names:
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_pre_hook(record)
        side, device = max(backbone.spec.minimum, backbone.spec.multiple), next(backbone.parameters()).device
        with torch.enable_grad():
            backbone.eval().requires_grad_()(torch.zeros(1, backbone.spec.bands, side, side, device=device))
        if not stems or any(layer.get_parameter("weight").shape[1] != backbone.spec.bands for layer in stems):
            raise self.config.unsupported_error("this backbone on images in BGR order")
        return [f"backbone.{names[layer]}.weight" for layer in dict.fromkeys(stems)]

    def _count_classes(self, model: ModelSettings) -> int:
        """Count the classifier's outputs. A single sigmoid output is converted to two classes."""
        head = get_decode_head(self.config)
        is_mask2former = model.head["kind"] == "mask2former"
        name = to_mmseg_name(_CLASS_BIASES.get(model.head["kind"], "head.classifier.bias"), model, [])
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
        # These heads compute with each class's scores, so a second class would change the first one's.
        regions = self.tensors.get("decode_head.0.conv_seg.bias", self.tensors[name])
        if model.head["kind"] in ("ocr", "knet", "segmenter") and 1 in (count, regions.numel()):
            raise self.config.unsupported_error(f"one sigmoid output in the head '{model.head['kind']}'")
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
            if _CLASS_OUTPUTS.search(name) and tensor.shape[:1] == (1,):
                constant = math.log(threshold / (1 - threshold)) if name.endswith(".bias") else 0.0
                self.tensors[name] = torch.cat([torch.full(tensor.shape, constant), tensor.float()])

    def _correct_input_size(self, model: ModelSettings) -> ModelSettings:
        """Give a plain transformer the input size that the checkpoint's position tables were trained at."""
        if (grid := model.backbone.get("grid")) is None:
            return model
        relative = self.tensors.get("backbone.layers.0.attn.relative_position_bias_table")
        absolute = self.tensors.get("backbone.pos_embed")
        if relative is not None and relative.ndim == 2:
            grid = self._infer_grid(len(relative) - 3, grid)  # Three rows belong to the class token.
        elif absolute is not None and absolute.ndim == 3 and absolute.shape[1] != 1 + math.prod(grid):
            grid = (max(math.isqrt(absolute.shape[1]), 1),) * 2
        if grid != model.backbone["grid"]:
            size = grid[0] * model.backbone["patch"], grid[1] * model.backbone["patch"]
            self.config.note(f"The config's img_size is replaced by the checkpoint's, which is {format_size(size)}.")
        return model.model_copy(update={"backbone": model.backbone | {"grid": grid}})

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


def make_supplied_tensors(model: ModelSettings, shapes: dict[str, torch.Size]) -> Weights:
    """Return values for those of `shapes`, under mmsegmentation's names, that its checkpoints may lack."""
    constants = {}
    if model.backbone["kind"] == "vit" and not model.backbone["relative"]:
        constants["backbone.patch_embed.projection.bias"] = 0.0
    if model.head["kind"] == "knet":
        constants |= {"decode_head.conv_seg.weight": 1.0, "decode_head.conv_seg.bias": 0.0}
    supplied = {name: torch.full(shapes[name], value) for name, value in constants.items()}
    for name in shapes:
        if name.endswith(".hamburger.ham.bases"):
            supplied[name] = torch.rand(shapes[name], generator=torch.Generator().manual_seed(0))
    return supplied


def _is_unused(name: str, backbone: PartSettings) -> bool:
    """Return whether a weight is used only in training, or is in a backbone layer after the last output."""
    if name.startswith(("auxiliary_head.", "ema_")):
        return True
    if name == "backbone.cls_token":
        return backbone.get("class_token") is False
    if name.startswith("backbone.ln1."):
        return backbone.get("final_norm") == "last"
    match = _BACKBONE_STAGE.match(name)
    if match is None or not backbone.get("out_indices"):
        return False
    zero_based, one_based, downsample = match.groups()
    stage = int(one_based) - 1 if one_based else int(zero_based)  # Only ResNet numbers its stages from 1.
    if zero_based and downsample:  # Swin's downsampling only feeds the next stage.
        stage += 1
    stage_count = len(backbone.get("depths") or backbone.get("strides") or ()) or backbone["depth"]
    return backbone["out_indices"][-1] < stage < stage_count
