"""CPU seconds on one thread, in float32, from one tile's pixels to its class scores, in each runtime.

    python benchmarks/runtimes.py FOLDER

The exported files are kept in FOLDER, and used again. OpenVINO is timed if it is installed.
"""

import sys
import time
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

import anysize
from anysize.inference.tuned import tune
from anysize.interop.onnx.export import Runtime
from anysize.interop.onnx.file import Session, read_file, rebuild_network
from anysize.interop.onnx.network import ExportedModel
from anysize.models.network import Network, fill_defaults
from anysize.models.registry import parse_model_name
from anysize.ops.devices import move_to_device
from anysize.ops.memory import keep_freed_memory
from anysize.ops.tuning import plain
from anysize.plan.files import build_plan_network
from anysize.plan.plan import Plan

CASES = {"unet-resnet18": (19, (512, 1024)), "mask2former-swin-t": (150, (512,))}
PASSES = 3


def export(name: str, classes: int, path: Path) -> None:
    labels = {"classes": [{"name": str(value), "value": value} for value in range(classes)]}
    settings = {"task": "semantic", "labels": labels, "input": {"mean": [128] * 3, "std": [64] * 3}}
    plan = Plan.model_validate(settings | {"model": fill_defaults(parse_model_name(name))})
    started = time.process_time()
    anysize.export(anysize.Model(plan, build_plan_network(plan), path.parent), path)
    print(f"{name}: export {time.process_time() - started:.0f} s, {path.stat().st_size / 1e6:.0f} MB", flush=True)


def folded(network: Network) -> Network:
    network = deepcopy(network)
    for parent in network.modules():
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(first, fuse_conv_bn_eval(conv, norm))
                parent.add_module(second, nn.Identity())
    return move_to_device(network, torch.device("cpu"))


def openvino(path: Path, image: Tensor) -> Runtime:
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(image.shape))
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"})
    return lambda image: {"scores": torch.from_numpy(compiled(image.contiguous().numpy())[0])}


def measure(path: Path, side: int) -> None:
    plan, model, _ = read_file(path)
    network = move_to_device(rebuild_network(model, plan, path), torch.device("cpu"))
    image = 255 * torch.rand(1, 3, side, side).contiguous(memory_format=torch.channels_last)
    makers = {
        "PyTorch": lambda: plain()(ExportedModel(plan, folded(network))),
        "anysize": lambda: ExportedModel(plan, tune(network)),
        "ONNX Runtime": lambda: Session(onnx.load(path), ["scores"], path),
    }
    if find_spec("openvino"):
        makers["OpenVINO"] = partial(openvino, path, image)
    runtimes = {name: make() for name, make in makers.items()}
    labels = {name: runtime(image)["scores"].argmax(1) for name, runtime in runtimes.items()}
    seconds = {name: [] for name in runtimes}
    for _ in range(PASSES):
        for name, runtime in runtimes.items():
            started = time.process_time()
            runtime(image)
            seconds[name].append(time.process_time() - started)
    for name, times in seconds.items():
        equal = (labels[name] == labels["PyTorch"]).float().mean()
        print(f"{path.stem} {side}x{side}, {name}: {min(times):.2f} s, {equal:.2%} equal labels", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    keep_freed_memory()
    for name, (classes, sides) in CASES.items():
        if not (path := Path(sys.argv[1], f"{name}.onnx")).exists():
            export(name, classes, path)
        for side in sides:
            measure(path, side)


if __name__ == "__main__":
    main()
