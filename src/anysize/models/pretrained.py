"""Finding pretrained weights, and loading them into a backbone with any number of input bands."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.io.checkpoint import read_checkpoint
from anysize.io.hub import WEIGHT_FILES, download_url, download_weights
from anysize.models.presets import BACKBONE_PRESETS
from anysize.models.weights import Weights, match_weights, rename
from anysize.progress import say

_REMEDY = "Train from random weights with --no-pretrained, or name a file of weights with --set model.pretrained=FILE."
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_WRAPPER_KEYS = ("state_dict", "model", "module")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BACKBONE_PREFIXES = ("backbone.", "model.pixel_level_module.encoder.")
_FAMILY_PREFIX = r"^(_orig_mod\.)?((swin|vit|beit|dinov2|convnext|resnet|segformer)\.)?"
# Classifiers, pretraining tokens and buffers that are recomputed.
_NEVER_USED = r"(head|fc|classifier|pooler)\..*|.*(mask_token|relative_position_index|attn_mask)"


def fetch_weights(source: str) -> Weights:
    """Read the tensors of a file, a folder, an https address or a hub repository (`OWNER/NAME` or `hf:OWNER/NAME`)."""
    path = _locate(source.strip())
    try:
        weights = _unwrap(read_checkpoint(path))
    except InputError as error:
        raise InputError(error.cause, _REMEDY, path) from error
    if not weights:
        raise InputError("contains no named weights", _REMEDY, path)
    return weights


def fetch_backbone_weights(source: str) -> Weights:
    """Read the backbone's weights from `source`, which may contain a whole classifier or segmentation model."""
    weights = fetch_weights(source)
    for prefix in _BACKBONE_PREFIXES:
        if any(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
            break
    return rename(weights, [(_FAMILY_PREFIX, "")])


def load_backbone(
    backbone: nn.Module, weights: Weights, source: str, *, stem: str, optional: str = "", unused: str = ""
) -> None:
    """Load `weights` into `backbone`. If they do not fit, change nothing and raise an InputError about `source`.

    `stem` names the first convolution's kernel, which is adapted to the backbone's number of input bands. `optional`
    is a regular expression for the names that `weights` may lack, and `unused` for those that the backbone may lack.
    """
    state = backbone.state_dict()
    candidates = {name: tensor for name, tensor in state.items() if re.fullmatch(optional, name)}
    for name, tensor in weights.items():
        if name in state:
            if name == stem and tensor.ndim == 4 and tensor.numel():
                tensor = adapt_stem(tensor, state[stem].shape[1])
            # Libraries differ in axes of length 1: one may store a linear layer where another has a 1x1 convolution.
            if tensor.squeeze().shape == state[name].squeeze().shape:
                tensor = tensor.reshape(state[name].shape)
        elif re.fullmatch(f"{_NEVER_USED}|{unused}", name):
            continue
        candidates[name] = tensor
    remedy = f"Choose the backbone that they were made for with --model. {_REMEDY}"
    target = f"this {type(backbone).__name__} backbone"
    backbone.load_state_dict(match_weights(candidates, state, target, remedy, source))


def adapt_stem(weight: Tensor, bands: int) -> Tensor:
    """Adapt an (outputs, inputs, h, w) kernel to `bands` inputs, keeping its response to a grey image."""
    trained_bands = weight.shape[1]
    if bands == trained_bands:
        return weight
    weight = weight.float()
    if bands < trained_bands:
        return weight[:, :bands] + weight[:, bands:].sum(dim=1, keepdim=True) / bands
    # Repeat the trained bands cyclically, and divide each by its number of copies.
    source_bands = torch.arange(bands) % trained_bands
    return weight[:, source_bands] / source_bands.bincount()[source_bands, None, None]


def _locate(source: str) -> Path:
    if source.startswith(("https://", "hf:")):
        return _download(source)
    try:
        path = Path(source).expanduser()
        if path.is_file():
            return path
        if source and path.is_dir():
            return _find_in_folder(path)
    except (OSError, RuntimeError) as error:
        raise InputError(f"the pretrained weights cannot be read ({error})", _REMEDY, source) from error
    if _REPOSITORY.fullmatch(source) and path.suffix.lower() not in _SUFFIXES:
        return _download(source)
    raise InputError("there is no such file of pretrained weights", _REMEDY, source)


def _find_in_folder(folder: Path) -> Path:
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
    for name in WEIGHT_FILES:
        if folder / name in files:
            return folder / name
    if len(files) != 1:
        found = f"several files of weights ({', '.join(path.name for path in files[:5])})" if files else "no weights"
        raise InputError(f"this folder contains {found}", _REMEDY, folder)
    return files[0]


def _download(source: str) -> Path:
    repository = source.removeprefix("hf:").lstrip("/")
    if repository.startswith("timm/") and "." not in repository:
        import timm

        # The name has no tag such as `.a1_in1k`, so use timm's default for that architecture.
        default = timm.models.get_pretrained_cfg(repository.removeprefix("timm/"), allow_unregistered=True)
        if default and default.hf_hub_id:
            repository = default.hf_hub_id
    if any(preset.is_non_commercial and preset.pretrained == repository for preset in BACKBONE_PRESETS.values()):
        say(f"Note: The licence of {repository} forbids commercial use, also of a model that is trained from it.")
    try:
        return download_url(source) if source.startswith("https://") else download_weights(repository)
    except InputError as error:
        raise InputError(error.cause, _REMEDY, error.path) from error


def _unwrap(content: Mapping[Any, Any]) -> Weights:
    """Extract the tensors from a training checkpoint, and drop the prefix that data-parallel training adds."""
    for _ in _WRAPPER_KEYS:  # The wrappers may be nested, in any order.
        content = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), content)
    return {str(name).removeprefix("module."): value for name, value in content.items() if isinstance(value, Tensor)}
