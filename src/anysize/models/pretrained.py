"""Finding and reading pretrained weights, and fitting them to other band counts."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anysize.errors import InputError
from anysize.io.atomic import atomic
from anysize.io.checkpoint import read_checkpoint
from anysize.progress import say

REMEDY = "Train from random weights with --no-pretrained, or name a file of weights with --set model.pretrained=FILE."

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_WRAPPERS = ("state_dict", "model", "module")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SECONDS_TO_ANSWER = 10


def fetch_weights(source: str) -> dict[str, Tensor]:
    """The named tensors of a file, a folder, an https address or a hub repository (`OWNER/NAME` or `hf:OWNER/NAME`)."""
    path = _locate(source.strip())
    try:
        weights = _unwrap(read_checkpoint(path))
    except InputError as error:
        raise InputError(error.cause, REMEDY, path) from error
    if not weights:
        raise InputError("holds no named weights", REMEDY, path)
    return weights


def is_reachable(repository: str) -> bool:
    """Whether a hub repository's weights are on this machine already, or the hub answers for them."""
    import huggingface_hub as hub

    if any(isinstance(hub.try_to_load_from_cache(repository, name), str) for name in _USUAL_NAMES):
        return True
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _USUAL_NAMES[0]), timeout=_SECONDS_TO_ANSWER)
    except Exception:  # As in `_from_hub`.
        return False
    return True


def adapt_stem(weight: Tensor, bands: int) -> Tensor:
    """A first convolution's (outputs, any bands, h, w) kernel for `bands`. Its response to a grey image is kept."""
    trained = weight.shape[1]
    if bands == trained:
        return weight
    weight = weight.float()
    if bands < trained:
        return weight[:, :bands] + weight[:, bands:].sum(dim=1, keepdim=True) / bands
    origins = torch.arange(bands) % trained
    return weight[:, origins] / origins.bincount()[origins, None, None]


def _locate(source: str) -> Path:
    if source.startswith("https://"):
        return _from_address(source)
    if source.startswith("hf:"):
        return _from_hub(source.removeprefix("hf:").lstrip("/"))
    try:
        path = Path(source).expanduser()
        if path.is_file():
            return path
        if source and path.is_dir():
            return _in_folder(path)
    except (OSError, RuntimeError) as error:
        raise InputError(f"the pretrained weights cannot be read ({error})", REMEDY, source) from error
    if _REPOSITORY.fullmatch(source) and path.suffix.lower() not in _SUFFIXES:
        return _from_hub(source)
    raise InputError("there is no such file of pretrained weights", REMEDY, source)


def _in_folder(folder: Path) -> Path:
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
    for name in _USUAL_NAMES:
        if folder / name in files:
            return folder / name
    if len(files) != 1:
        found = f"several files of weights ({', '.join(path.name for path in files[:5])})" if files else "no weights"
        raise InputError(f"this folder holds {found}", REMEDY, folder)
    return files[0]


def _from_hub(repository: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    if repository.startswith("timm/") and "." not in repository:
        import timm

        default = timm.models.get_pretrained_cfg(repository.removeprefix("timm/"), allow_unregistered=True)
        repository = (default and default.hf_hub_id) or repository
    try:
        for name in _USUAL_NAMES:
            if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
                return Path(cached)
        for name in _USUAL_NAMES:
            try:
                # Without a network this fails at once, whereas the download would retry for half a minute.
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_SECONDS_TO_ANSWER)
            except EntryNotFoundError:
                continue
            say(f"Downloading the pretrained weights {repository}")
            return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # The hub's client has changed its HTTP library, and so its exceptions, more than once.
        raise _unavailable(repository, error) from error
    raise InputError(f"the hub has no {' or '.join(_USUAL_NAMES)} in {repository}", REMEDY)


def _from_address(address: str) -> Path:
    import shutil
    import urllib.request
    from http.client import HTTPException

    path = Path(torch.hub.get_dir(), "checkpoints", hashlib.sha256(address.encode()).hexdigest()[:24])
    if not path.is_file():
        say(f"Downloading the pretrained weights {address}")
        with atomic(path) as temporary, temporary.open("wb") as file:
            try:
                with urllib.request.urlopen(address, timeout=_SECONDS_TO_ANSWER) as response:
                    shutil.copyfileobj(response, file)
                    if response.length:
                        raise ConnectionError("the connection closed early")
            except (OSError, ValueError, HTTPException) as error:
                raise _unavailable(address, error) from error
    return path


def _unavailable(source: str, error: Exception) -> InputError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        why = f"the hub answered {status}: it does not exist, or is not open to you"
    else:
        why = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return InputError(f"the pretrained weights {source} cannot be downloaded ({why})", REMEDY)


def _unwrap(content: Mapping[Any, Any]) -> dict[str, Tensor]:
    """The tensors inside a training checkpoint, without the prefix that data-parallel training adds."""
    for _ in _WRAPPERS:
        content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    return {str(name).removeprefix("module."): value for name, value in content.items() if isinstance(value, Tensor)}
