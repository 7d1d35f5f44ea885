"""The files that transformers' `save_pretrained` writes, read from a folder or from the hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from anysize.errors import InputError
from anysize.io.checkpoint import read_checkpoint
from anysize.io.hub import WEIGHT_FILES, download_file
from anysize.models.weights import Weights

CONFIG_FILE = "config.json"
_WEIGHTS_OR_INDEX = [file for name in WEIGHT_FILES for file in (name, f"{name}.index.json")]
_MAX_JSON_BYTES = 16 << 20
_MAX_CARD_BYTES = 1 << 16
_SAVE_AGAIN_REMEDY = "Copy the folder again, or save the model again with model.save_pretrained(FOLDER)."


def is_transformers_source(source: str) -> bool:
    """Return whether `source` is `hf:REPO`, a folder with a config.json, or the config or weights in such a folder."""
    if source.startswith("hf:"):
        return True
    try:
        path = Path(source).expanduser()
        if path.name.lower() not in (CONFIG_FILE, *_WEIGHTS_OR_INDEX):
            return (path / CONFIG_FILE).is_file()
        # mmsegmentation's configs may be JSON too.
        return "model_type" in (SavedModel(source).read_json(CONFIG_FILE) or {})
    except (OSError, RuntimeError, InputError):
        return False


@dataclass(frozen=True)
class SavedModel:
    source: str
    """`hf:OWNER/NAME[@REVISION]`, a folder, or a file in that folder."""

    @property
    def folder(self) -> Path:
        """The folder that contains the files. For a model on the hub, it is used only in messages."""
        path = Path(self.source).expanduser()
        return path.parent if path.is_file() else path

    @property
    def name(self) -> str:
        """The name of the repository or folder. For a Trainer's `checkpoint-N`, it is that of the parent folder."""
        if self.source.startswith("hf:"):
            return self.source
        path = Path(self.source).expanduser().resolve()
        folder = path.parent if path.is_file() else path
        return folder.parent.name if folder.name.startswith("checkpoint-") else folder.name

    def find(self, name: str) -> Path | None:
        """Return the local path of the file `name`, downloading it if needed, or None if there is no such file."""
        if self.source.startswith("hf:"):
            return download_file(self.source, name)
        path = self.folder / name
        return path if path.is_file() else None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        if path is None:
            return None
        try:
            if path.stat().st_size > _MAX_JSON_BYTES:
                raise ValueError(f"it is larger than {_MAX_JSON_BYTES >> 20} MB")
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot be read as JSON ({error})", _SAVE_AGAIN_REMEDY, path) from error
        if not isinstance(content, dict):
            raise InputError("does not contain a JSON object", _SAVE_AGAIN_REMEDY, path)
        return content

    def read_card_metadata(self) -> str:
        """Return the YAML header of the model card without its `base_model` line, or "" if there is none."""
        try:
            path = self.find("README.md")
            if path is None:
                return ""
            with path.open("rb") as file:
                card = file.read(_MAX_CARD_BYTES).decode("utf-8-sig", "replace")
        except (OSError, InputError):
            return ""
        return re.sub(r"(?m)^base_model:.*", "", card.split("---")[1]) if card.startswith("---") else ""

    def read_weights(self) -> Weights:
        """Read the tensors of all shards, under the names that they were saved with."""
        name = self._find_weights_or_index()
        shards = self._list_shards(name) if name.endswith(".json") else [name]
        weights: Weights = {}
        for shard in shards:
            path = self.find(shard)
            if path is None:
                raise InputError(f"lacks {shard}, which {name} lists", _SAVE_AGAIN_REMEDY, self.source)
            weights |= {str(key): value for key, value in read_checkpoint(path).items() if isinstance(value, Tensor)}
        return weights

    def _find_weights_or_index(self) -> str:
        failures = []
        for name in _WEIGHTS_OR_INDEX:
            try:
                if self.find(name):
                    return name
            except InputError as error:  # Offline, or behind a mirror, an absent file looks like a failed download.
                failures.append(error)
        if failures:
            raise failures[0]
        raise InputError(f"has no {' or '.join(WEIGHT_FILES)}", _SAVE_AGAIN_REMEDY, self.source)

    def _list_shards(self, index: str) -> list[str]:
        weight_map = (self.read_json(index) or {}).get("weight_map")
        if not isinstance(weight_map, dict) or not all(name == Path(str(name)).name for name in weight_map.values()):
            raise InputError(
                f"{index} has no weight_map that lists files in the same folder", _SAVE_AGAIN_REMEDY, self.source
            )
        return sorted(set(weight_map.values()))
