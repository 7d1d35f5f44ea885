"""Downloads from the Hugging Face hub and from https addresses. Both are cached on disk."""

import hashlib
import shutil
from pathlib import Path

import torch

from anysize.errors import InputError
from anysize.io.atomic import atomic
from anysize.progress import say

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""The usual names of a repository's weights, in order of preference."""
_TIMEOUT_SECONDS = 10
_REMEDY = "Check the name, the network and `hf auth login`, or download the model and give its folder."


def download_file(source: str, name: str) -> Path | None:
    """Return a local copy of the file `name` of `[hf:]OWNER/NAME[@REVISION]`, or None if there is no such file."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = source.removeprefix("hf:").strip("/ ").partition("@")
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except LocalEntryNotFoundError as error:
        # The hub cannot be reached, but the cache also records which files the repository does not have.
        if hub.try_to_load_from_cache(repository, name, revision=revision or None) is None:
            raise _download_error(source, name, error) from error
        return None
    except EntryNotFoundError:
        return None
    except Exception as error:  # The hub's client has changed its HTTP library, and so its exceptions, more than once.
        raise _download_error(source, name, error) from error


def download_weights(repository: str) -> Path:
    """Return a local copy of the weights of `OWNER/NAME`. A cached copy is used without asking the hub."""
    if cached := _find_cached_weights(repository):
        return cached
    for name in WEIGHT_FILES:
        if _hub_has_file(repository, name):
            say(f"Downloading the pretrained weights {repository}")
            if path := download_file(repository, name):
                return path
    raise InputError(f"has no {' or '.join(WEIGHT_FILES)} on the hub", _REMEDY, repository)


def is_reachable(repository: str) -> bool:
    """Return whether the weights of `OWNER/NAME` are cached or can be downloaded."""
    try:
        return _find_cached_weights(repository) is not None or _hub_has_file(repository, WEIGHT_FILES[0])
    except InputError:
        return False


def download_url(url: str) -> Path:
    """Return a local copy of the weights at `url`. Only a complete download is cached."""
    import urllib.request
    from http.client import HTTPException

    path = Path(torch.hub.get_dir(), "checkpoints", hashlib.sha256(url.encode()).hexdigest()[:24])
    if path.is_file():
        return path
    say(f"Downloading the pretrained weights {url}")
    with atomic(path) as temporary, temporary.open("wb") as file:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise ConnectionError("the connection closed early")
        except (OSError, ValueError, HTTPException) as error:
            raise _download_error(url, "the pretrained weights", error) from error
    return path


def _find_cached_weights(repository: str) -> Path | None:
    import huggingface_hub as hub

    for name in WEIGHT_FILES:
        try:
            cached = hub.try_to_load_from_cache(repository, name)
        except (OSError, ValueError) as error:
            raise _download_error(repository, name, error) from error
        if isinstance(cached, str):
            return Path(cached)
    return None


def _hub_has_file(repository: str, name: str) -> bool:
    """Ask the hub about a file. Without a network this fails at once, whereas a download retries for half a minute."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_TIMEOUT_SECONDS)
    except EntryNotFoundError:
        return False
    except Exception as error:  # See `download_file`.
        raise _download_error(repository, name, error) from error
    return True


def _download_error(source: str, name: str, error: Exception) -> InputError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        reason = f"the hub answered {status}: it does not exist, or you have no access to it"
    else:
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return InputError(f"{name} cannot be downloaded ({reason})", _REMEDY, source)
