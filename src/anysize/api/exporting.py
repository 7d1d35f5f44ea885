"""`anysize export`."""

from pathlib import Path

from anysize.api.loading import is_onnx
from anysize.api.model import Model, load
from anysize.api.sources import PathLike, as_path
from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.inference.options import apply_options
from anysize.interop.onnx import require
from anysize.progress import say


def export(model: PathLike | Model, out: PathLike, *, tile: int | str | Size | None = None) -> Path:
    """Write a model as one ONNX file, check it against PyTorch, and return its path.

    Args:
        model: A model, its folder or `hf:REPO`.
        out: `FILE.onnx`. An existing file is replaced, once the new one has passed its check.
        tile: The one size that the graph is to take, which also becomes the file's own tile. By default a
            convolutional network takes any size, and any other takes the model's tile.
    """
    path = as_path(out)
    if not is_onnx(path):
        cause = "is a folder" if path.is_dir() else "does not end in .onnx"
        raise InputError(cause, "Give --out FILE.onnx.", path)
    require("onnx", "onnxscript", "onnxruntime")
    from anysize.interop.onnx.export import write_onnx

    model = load(model)
    if is_onnx(model.folder):
        raise InputError("is exported already", "Give the folder that it was made from.", model.folder)
    say(f"Exporting {model.plan.model.name}. A large model takes a few minutes.")
    size = write_onnx(apply_options(model.plan, {"tile": tile}), model.network, path, fixed=tile is not None)
    takes = describe(size) if size else f"any sides that are multiples of {model.network.spec.multiple}"
    say(f"The graph agrees with PyTorch. It takes {takes}.")
    return path
