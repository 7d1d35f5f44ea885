"""Reading and writing plan files, and model folders, which contain `plan.yaml` and `weights.safetensors`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from anysize.data.history import ImageHistory
from anysize.errors import InputError
from anysize.io.atomic import atomic, write_text
from anysize.io.text import decode_text
from anysize.models.custom import attach_module
from anysize.models.network import Network, build_network
from anysize.plan.keys import check_keys, validate_settings
from anysize.plan.plan import FORMAT_VERSION, Plan
from anysize.plan.shareable import remove_local_paths

PLAN_FILE = "plan.yaml"
WEIGHTS_FILE = "weights.safetensors"
HISTORY_KEY = "anysize.history"
"""The metadata of a weights file or an exported file stores the `ImageHistory` under this key, as JSON."""
_MAX_BYTES = 4 << 20
_MAX_VALUES = 200_000
_MAX_NESTING = 16
_COPY_AGAIN = "Copy it again from where it was made."
_LINE_START = re.compile(r"^[ \t\xa0]*(-[ \t\xa0]*)?(\w+:[\t\xa0]+)?", re.MULTILINE)
"""At the start of a line, editors insert tabs and web pages insert no-break spaces. YAML accepts neither."""


class _Dumper(yaml.SafeDumper):
    """Short lists of numbers stay on one line, so that a plan is easy to edit."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        inline = not any(isinstance(item, dict | str) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=inline)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def format_plan(plan: Plan) -> str:
    return format_settings(plan.model_dump(mode="json", exclude={"history"}))


def format_settings(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _check_tree_size(settings: Any, path: Path) -> None:
    """Refuse a huge or endless tree, which YAML aliases can describe in a few lines."""
    level, count = [settings], 0
    for _ in range(_MAX_NESTING):
        containers = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        count += sum(map(len, containers))
        if count > _MAX_VALUES:
            break
        level = [value for container in containers for value in container]
        if not level:
            return
    raise InputError(f"has over {_MAX_VALUES:,} values or {_MAX_NESTING} levels", "Give a plan file.", path)


def check_version(settings: dict[str, Any], path: Path) -> None:
    """Refuse a newer format. This comes before any other check, since a newer format has keys that are unknown."""
    version = settings.get("format_version", FORMAT_VERSION)
    try:
        newer = float(version) > FORMAT_VERSION
    except (TypeError, ValueError, OverflowError):
        newer = True
    if newer:
        cause = f"has format version {version}, and this release reads up to {FORMAT_VERSION}"
        raise InputError(cause, "Upgrade anysize.", path)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the sections of a plan or a config, in whatever encoding the file was saved."""
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(_MAX_BYTES + 1), path)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "Check the path.", path) from error


def parse_yaml(raw: bytes, path: Path) -> dict[str, Any]:
    """Return the sections in the YAML text `raw`, which came from the file `path`."""
    if len(raw) > _MAX_BYTES:
        raise InputError(f"is over {_MAX_BYTES >> 20} MB, too large for a plan", "Give a plan file.", path)
    try:
        text = decode_text(raw, path).removeprefix("\ufeff")
    except InputError as error:
        raise InputError(error.cause, "Save it as UTF-8.", path) from None  # data.encoding does not apply to plans
    text = _LINE_START.sub(lambda start: start[0].replace("\xa0", " ").expandtabs(4), text)
    try:
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"is not valid YAML ({' '.join(str(error).split())[:300]})", "Correct it.", path) from None
    if len(documents) != 1 or not isinstance(settings := documents[0], dict):
        raise InputError("is not a plan", "A plan has sections such as `data:` and `train:`.", path)
    _check_tree_size(settings, path)
    return settings


def read_settings(path: Path) -> dict[str, Any]:
    """Return the nested settings of a complete or partial plan file, after checking their keys and format version."""
    settings = read_yaml(path)
    check_version(settings, path)
    check_keys(Plan, settings, path)
    return settings


def read_plan(folder: Path) -> Plan:
    if not (folder / PLAN_FILE).is_file():
        if folder.suffix in (".pth", ".pt", ".py") and folder.is_file():
            remedy = "Convert it first: anysize import CONFIG CHECKPOINT --out MODEL."
            raise InputError("is not a model folder", remedy, folder)
        cause = f"has no {PLAN_FILE}" if folder.is_dir() else "is not a folder"
        raise InputError(cause, "Give a folder that `anysize train` or `anysize import` wrote.", folder)
    return parse_stored_plan(read_yaml(folder / PLAN_FILE), folder / PLAN_FILE)


def parse_stored_plan(settings: dict[str, Any], path: Path) -> Plan:
    """Check and migrate a model's complete plan, whose sections came from the file `path`."""
    check_version(settings, path)
    try:
        check_keys(Plan, settings, path)
    except InputError as error:
        raise InputError(error.cause, f"{error.remedy} If a later release wrote it, upgrade anysize.", path) from None
    return validate_settings(Plan, migrate(settings), path=path)


def migrate(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a stored model or run, in the current format."""
    data = settings.get("data") or {}
    # Format 1 held out single images, so its runs must continue with that split.
    if float(settings.get("format_version", FORMAT_VERSION)) < 2 and (data.get("path") or data.get("splits")):
        settings = settings | {"data": data | {"group": data.get("group") or "image", "label_rules": 1}}
    return settings | {"format_version": FORMAT_VERSION, "automatic": get_automatic_keys(settings)}


def get_automatic_keys(settings: dict[str, Any]) -> tuple[str, ...]:
    """Return a stored plan's automatic keys. In plans that do not list them, they are the keys that have a reason."""
    keys = settings.get("automatic", settings.get("reasons"))
    return tuple(keys) if isinstance(keys, dict | list | tuple) else ()


def encode_history(plan: Plan) -> dict[str, str]:
    return {} if plan.history is None else {HISTORY_KEY: plan.history.model_dump_json()}


def attach_history(plan: Plan, metadata: Mapping[str, str], path: Path) -> Plan:
    """Return the plan with the history from the metadata of the file `path`."""
    if HISTORY_KEY not in metadata:
        return plan
    try:
        return plan.model_copy(update={"history": ImageHistory.model_validate_json(metadata[HISTORY_KEY])})
    except ValidationError as error:
        raise InputError("has a damaged list of training images", _COPY_AGAIN, path) from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # The tensors are copied, because safetensors refuses tensors that share memory.
    packed = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(packed, temporary, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(mode)  # safetensors makes files that only their owner can read


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _explain_tensor_errors(path):
        return load_file(path)


@contextmanager
def _explain_tensor_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        remedy = "If this is a run that was stopped early, continue it with --resume."
        raise InputError("does not exist", remedy, path) from None
    except (OSError, SafetensorError) as error:
        raise InputError(f"is damaged ({error})", _COPY_AGAIN, path) from error


def write_plan(folder: Path, plan: Plan) -> None:
    write_text(folder / PLAN_FILE, format_plan(remove_local_paths(plan)[0]))


def write_model(folder: Path, plan: Plan, weights: Mapping[str, Tensor]) -> None:
    write_tensors(folder / WEIGHTS_FILE, weights, encode_history(plan) or None)
    write_plan(folder, plan)


def build_plan_network(plan: Plan) -> Network:
    """Build the plan's network, with random weights."""
    output_channels = plan.get_task().method.channels(plan.labels)
    return attach_module(build_network(plan.model, plan.input.network_channels, output_channels))


def load_weights(network: Network, weights: Mapping[str, Tensor], path: Path) -> None:
    """Load every weight, or raise an InputError about the file `path` that they came from."""
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = f"does not fit the model in {PLAN_FILE} ({' '.join(str(error).split())[:400]})"
        raise InputError(cause, "Undo any edit to the plan's model, labels or input sections.", path) from error


def read_model_plan(folder: Path) -> Plan:
    """Return the plan of a model folder, with the history that its weights file stores."""
    plan, path = read_plan(folder), folder / WEIGHTS_FILE
    with _explain_tensor_errors(path), safe_open(path, "pt") as file:
        return attach_history(plan, file.metadata() or {}, path)


def read_model(folder: Path) -> tuple[Plan, Network]:
    plan = read_model_plan(folder)
    weights = read_tensors(folder / WEIGHTS_FILE)
    network = build_plan_network(plan)
    load_weights(network, weights, folder / WEIGHTS_FILE)
    return plan, network.eval()
