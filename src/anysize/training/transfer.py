"""A new run's initial weights: random, pretrained, or those of another model whose classes or channels may differ."""

from pathlib import Path

import torch
from torch import Tensor

from anysize.errors import InputError
from anysize.models.network import Network, build_network
from anysize.models.pretrained import adapt_stem
from anysize.plan.files import WEIGHTS_FILE, build_plan_network, read_plan, read_tensors
from anysize.plan.plan import Plan
from anysize.plan.shareable import LOCAL
from anysize.progress import say


def initialise_network(plan: Plan) -> Network:
    """Build the plan's network, with the weights that training starts from."""
    if plan.train.start_from == LOCAL:
        cause = "the plan was fine-tuned from a model on another machine, and does not record that model's path"
        raise InputError(cause, "Name it with --from MODEL, or do without it with --set train.start_from=none.")
    if plan.model.pretrained == LOCAL:
        cause = "the plan started from a file of pretrained weights, and does not record that file's path"
        raise InputError(cause, "Name it with --set model.pretrained=FILE, or do without it with --no-pretrained.")
    torch.manual_seed(plan.train.seed)
    network = build_plan_network(plan)
    if plan.train.start_from is not None:
        say(transfer_weights(network, plan, Path(plan.train.start_from).expanduser()))
    elif plan.model.pretrained is not None:
        network.backbone.load_pretrained(plan.model.pretrained)
    return network


def _adapt_input_channels(weight: Tensor, target: Tensor, old_count: int, new_count: int) -> Tensor | None:
    """Adapt a convolution whose last input channels are the image's. Return None if it cannot match `target`."""
    if target.ndim != 4:
        return None
    others = target.shape[1] - new_count
    if others < 0 or weight.shape != (target.shape[0], others + old_count, *target.shape[2:]):
        return None
    return torch.cat([weight[:, :others], adapt_stem(weight[:, others:], new_count)], dim=1)


def _adapt_classes(weight: Tensor, target: Tensor, old_names: list[str], new_names: list[str]) -> Tensor | None:
    """Copy a classifier's rows into `target` by class name, with any "no object" row. Return None on a mismatch."""
    if weight.shape != (len(target) - len(new_names) + len(old_names), *target.shape[1:]):
        return None
    result = target.clone()
    for row, name in enumerate(new_names):
        if name in old_names:
            result[row] = weight[old_names.index(name)]
    result[len(new_names) :] = weight[len(old_names) :]
    return result


def _name_outputs(plan: Plan, names: list[str]) -> list[str]:
    """Grouped keypoints have two offsets for each heatmap."""
    axes = "xy" if plan.keypoints and plan.keypoints.grouped else ""
    return [*names, *(f"{name}, offset in {axis}" for axis in axes for name in names)]


def transfer_weights(network: Network, plan: Plan, folder: Path) -> str:
    """Load the compatible weights of a model folder into `network`, and return a sentence that summarises them."""
    source, weights = read_plan(folder), read_tensors(folder / WEIGHTS_FILE)
    old_names, new_names = source.labels.names, plan.labels.names
    if source.labels.raw_values().tolist() == plan.labels.raw_values().tolist() and not {*old_names} & {*new_names}:
        old_names = new_names  # Only the names differ, as when masks come without a list of names.
    old_outputs, new_outputs = _name_outputs(source, old_names), _name_outputs(plan, new_names)
    state = network.state_dict()
    # The tensors that depend on the classes are those whose shape changes with their count.
    old_channels, new_channels = source.input.network_channels, plan.input.network_channels
    with_extra_class = build_network(plan.model, new_channels, len(new_outputs) + 1).state_dict()
    loaded = {}
    for name in state.keys() & weights.keys():
        weight: Tensor | None = weights[name]
        if with_extra_class[name].shape != state[name].shape:
            weight = _adapt_classes(weights[name], state[name], old_outputs, new_outputs)
        elif weights[name].shape != state[name].shape:
            weight = _adapt_input_channels(weights[name], state[name], old_channels, new_channels)
        if weight is not None:
            loaded[name] = weight
    if missing := sorted(name for name in state.keys() - loaded.keys() if name.startswith("backbone.")):
        cause = f"holds a {source.model.name}, whose backbone does not fit {plan.model.name} (first: {missing[0]})"
        raise InputError(cause, "Leave out --model and the config, so that its architecture is used.", folder)
    network.load_state_dict(state | loaded)
    shared = len({*old_names} & {*new_names})
    parts = [f"{len(loaded)} of {len(state)} tensors", f"the outputs of {shared} of {len(new_names)} classes"]
    if old_channels != new_channels:
        parts.append(f"its stem adapted from {old_channels} bands to {new_channels}")
    return f"Starting from {folder}: {', '.join(parts)}."
