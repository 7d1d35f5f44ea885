"""An exported file as a network, for the predictor."""

from pathlib import Path

import onnx
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from anysize.geometry import Size, describe
from anysize.inference.onnx.cuts import Computed, cut_of, inner_names
from anysize.inference.onnx.file import network_in, read_file
from anysize.inference.onnx.session import Session, bands_of, fixed_size
from anysize.models.network import Network
from anysize.plan.plan import Plan
from anysize.progress import say


class OnnxNetwork(Network):
    """Runs its graph with ONNX Runtime. What the graph cannot take runs in PyTorch, on the same weights.

    Padding a tile to a fixed graph's size would change what a network with attention or pooled context predicts.
    """

    def __init__(self, plan: Plan, model: onnx.ModelProto, path: Path) -> None:
        network = network_in(model, plan, path)
        head = network.head
        names = inner_names(head)
        head.__class__ = type(type(head).__name__, (cut_of(head), type(head)), {})
        super().__init__(network.backbone, network.neck, head, [], network.loss)
        self._path, self._input, self._said = path, plan.input, set[str]()
        self._size = fixed_size(model)
        self._session = Session(model, names, path)

    def features(self, images: Tensor, cached: list[Tensor] | None = None) -> list[Tensor]:
        # Memory is estimated by watching PyTorch's operations, which a graph would hide.
        if cached is not None or self.training or is_in_torch_dispatch_mode():
            return super().features(images, cached)
        if obstacle := self._obstacle(images):
            if obstacle not in self._said:
                self._said.add(obstacle)
                say(f"{self._path.name}: {obstacle} run in PyTorch, on the file's weights.")
            return super().features(images)
        pixels = images.detach() * bands_of(self._input.std) + bands_of(self._input.mean)
        return Computed([list(self._session(image).values()) for image in pixels.split(1)])

    def _obstacle(self, images: Tensor) -> str | None:
        """What the graph cannot take, if `images` are of that kind."""
        size: Size = images.shape[2], images.shape[3]
        if images.device.type != "cpu":
            return "without --device cpu, tiles"
        if torch.is_autocast_enabled("cpu"):
            return "tiles in half precision"
        if self._size is not None:
            return None if size == self._size else f"tiles of another size than {describe(self._size)}"
        if size != self.input_size(size):
            return f"tiles whose sides are not multiples of {self.spec.multiple}"
        return None


def read_onnx(path: Path) -> tuple[Plan, Network]:
    plan, model = read_file(path)
    return plan, OnnxNetwork(plan, model, path).eval()
