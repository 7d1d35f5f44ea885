"""A quantised or optimised file as a network. Only the outputs of its graph are used, since all else may differ."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.inference.options import apply_options
from anysize.inference.tuned import shallow_copy
from anysize.interop.onnx.file import Session, get_sizes, read_file, rebuild_network, to_raw_pixels
from anysize.interop.onnx.network import ExportedModel, OnnxNetwork
from anysize.methods.heatmaps import INITIAL_LOGIT
from anysize.methods.poses import split_outputs
from anysize.models.heads.dense import DenseHead
from anysize.models.heads.maskrcnn.roi_heads import Detections
from anysize.models.network import Network
from anysize.models.parts import ObjectLimit
from anysize.ops.fields import Field, StoredField, require_finite
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.structures.objects import Objects


class FileOutputs(list[Tensor]):
    """Each image's outputs by name, passed to the head in place of the feature maps. The list only tells of NaN."""

    def __init__(self, per_image: list[dict[str, Tensor]]) -> None:
        super().__init__([torch.stack([values.sum() for outputs in per_image for values in outputs.values()])])
        self.per_image = per_image


def _read_fields(features: FileOutputs, images: Tensor) -> list[Field]:
    return [StoredField(planes[0]) for outputs in features.per_image for planes in outputs.values()]


def _read_logits(plan: Plan, features: FileOutputs, images: Tensor) -> Tensor:
    """Return what a keypoint head would, at a stride of 1."""
    parts = [torch.cat([outputs["heatmaps"] for outputs in features.per_image]).clamp(0, 1).logit()]
    if plan.keypoints is not None and plan.keypoints.grouped:
        unit = split_outputs(torch.full((1, 3), INITIAL_LOGIT + 1), plan.keypoints)[1][0, 0].item()
        parts.append(torch.cat([outputs["offsets"] for outputs in features.per_image]) / unit + INITIAL_LOGIT)
    return torch.cat(parts, dim=1)


def _read_objects(features: FileOutputs, images: Tensor) -> list[Objects]:
    return [Detections(**outputs).to_objects((images.shape[2], images.shape[3])) for outputs in features.per_image]


def _fix_limit(object_limit: Callable[[Size], ObjectLimit | None], size: Size) -> ObjectLimit | None:
    limit = object_limit(size)
    return limit and limit._replace(can_rise=False)


def list_output_names(plan: Plan, network: Network) -> list[str]:
    if not isinstance(network.head, DenseHead) and plan.task == "instance":
        return list(Detections._fields)
    if plan.keypoints is not None and plan.keypoints.grouped:
        return ["heatmaps", "offsets"]
    return [{"semantic": "scores", "instance": "flows", "keypoints": "heatmaps"}[plan.task]]


class ConvertedNetwork(Network):
    """Runs every tile in ONNX Runtime on the CPU. A tile that is too small for the graph is padded, with a note.

    Its PyTorch layers have no weights. They only give its geometry, and an estimate of its memory.
    """

    is_exported = True

    def __init__(self, plan: Plan, model: onnx.ModelProto, path: Path) -> None:
        network = rebuild_network(onnx.ModelProto(), plan, path)
        names = list_output_names(plan, network)
        if missing := [name for name in names if name not in {value.name for value in model.graph.output}]:
            raise InputError(f"has no output named '{missing[0]}'", "Keep the names of the exported outputs.", path)
        digest = hashlib.sha256(model.graph.SerializeToString()).digest()
        sizes, session = get_sizes(model, network.spec), Session(model, names, path)
        head = shallow_copy(
            network.head, fields=_read_fields, forward=partial(_read_logits, plan), objects=_read_objects
        )
        if not session.takes_limit:
            head = shallow_copy(head, object_limit=partial(_fix_limit, network.head.object_limit))
        super().__init__(network.backbone, network.neck, head, [], network.loss)
        self._plan, self._path, self._names, self._session, self.sizes = plan, path, names, session, sizes
        self._stand_in, self._say_once, self._limit_factor = ExportedModel(plan, network), cache(say), 1
        self.register_buffer("digest", torch.tensor(list(digest)))  # A resumed job recognises its model by the weights.

    def with_higher_limits(self, factor: int) -> Network:
        return shallow_copy(self, _limit_factor=factor)

    def features(self, images: Tensor, cached: list[Tensor] | None = None) -> list[Tensor]:
        # Memory is estimated by tracing PyTorch's operations, which a graph would hide.
        if is_in_torch_dispatch_mode():
            estimates = map(self._stand_in, images.split(1))
            return FileOutputs([{name: outputs[name].nan_to_num() for name in self._names} for outputs in estimates])
        return FileOutputs([self._run(image) for image in images.split(1)])

    def _run(self, image: Tensor) -> dict[str, Tensor]:
        height, width = size = image.shape[2], image.shape[3]
        padded = self.sizes.pad(size)
        if height > padded[0] or width > padded[1]:
            cause = f"takes tiles of at most {describe(padded)}"
            raise InputError(cause, "Leave out --tile and --whole, or export it with a larger --tile.", self._path)
        if padded != size:
            self._say_once(
                f"Note: {self._path.name} takes {self.sizes}. Other tiles are padded, which changes results."
            )
        pixels = to_raw_pixels(F.pad(image, (0, padded[1] - width, 0, padded[0] - height)).cpu(), self._plan.input)
        outputs = self._session(pixels, self._limit_factor)
        self._check(outputs, padded)
        for name, values in outputs.items():
            values = values.float() if values.is_floating_point() else values
            require_finite(values)
            outputs[name] = (values[:, :, :height, :width] if values.ndim == 4 else values).to(image.device)
        return outputs

    def _check(self, outputs: dict[str, Tensor], size: Size) -> None:
        if "classes" in outputs:
            fits = bool((outputs["classes"] < len(self._plan.labels.classes)).all())
        else:
            shapes = [values.shape for values in outputs.values()]
            fits = all(shape[2:] == size for shape in shapes)
            fits = fits and sum(shape[1] for shape in shapes) == self._plan.get_task().method.channels(
                self._plan.labels
            )
        if not fits:
            cause = "has outputs that do not fit the classes of its plan"
            raise InputError(cause, "Use the plan of the model that it was exported from.", self._path)


def read_onnx(path: Path) -> tuple[Plan, Network]:
    plan, model, is_converted = read_file(path)
    if not is_converted:
        return plan, OnnxNetwork(plan, model, path).eval()
    network = ConvertedNetwork(plan, model, path).eval()
    fixed_size = network.sizes.fixed
    if fixed_size not in (None, network.input_size(plan.inference.tile, aligned=plan.inference.align)):
        # Some programs fix the input's size.
        plan = apply_options(plan, {"tile": fixed_size})
    # A smaller tile would only be padded, so it must not be chosen to save memory.
    return plan.mark_as_user_set(["inference.tile"] if fixed_size else []), network
