"""`anysize import` and `anysize export`: converting models from and to other formats."""

from pathlib import Path

from anysize.api.arguments import PathLike, as_path
from anysize.api.loading import is_onnx
from anysize.api.model import Model, load
from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.inference.options import apply_options
from anysize.interop.huggingface.conversion import convert_transformers
from anysize.interop.huggingface.files import is_transformers_source
from anysize.interop.mmseg.conversion import convert_mmseg
from anysize.interop.onnx import require
from anysize.plan.files import build_plan_network, load_weights, write_model
from anysize.progress import say
from anysize.training.run import require_free


def convert(source: PathLike, checkpoint: PathLike | None = None, *, out: PathLike, task: str | None = None) -> Model:
    """Write another project's model as the model folder `out`.

    `source` is an mmsegmentation config (with its `checkpoint`), an mmsegmentation checkpoint that contains its config,
    or a transformers Mask2Former: a folder or `hf:REPO`. Nothing in them is executed. `task` says whether a
    transformers Mask2Former predicts semantic or instance masks, which its files do not record.
    """
    folder, path = as_path(out), as_path(source)
    require_free(folder)
    if checkpoint is None and is_transformers_source(str(source)):
        plan, weights = convert_transformers(str(source), task)
    elif checkpoint is not None:
        plan, weights = convert_mmseg(path, as_path(checkpoint), task)
    elif path.suffix.lower() == ".py":
        raise InputError("is a config, which contains no weights", "Give its checkpoint too.", path)
    elif not path.is_file():
        remedy = "Give an mmsegmentation config and checkpoint, a transformers folder with config.json, or hf:REPO."
        raise InputError("is not a model that can be imported" if path.exists() else "does not exist", remedy, path)
    else:
        plan, weights = convert_mmseg(None, path, task)
    network = build_plan_network(plan)
    load_weights(network, weights, as_path(checkpoint or source))
    write_model(folder, plan, network.state_dict())
    for note in plan.notes:
        say(f"Note: {note}")
    return Model(plan, network, folder)


def export(
    model: PathLike | Model,
    out: PathLike,
    *,
    tile: int | str | Size | None = None,
    int8: bool = False,
    data: PathLike | None = None,
) -> Path:
    """Write a model as one ONNX file, check it against PyTorch, and return its path.

    Args:
        model: A model, its folder or `hf:REPO`.
        out: `FILE.onnx`. An existing file is replaced, once the new one has passed its check.
        tile: A fixed input size for the graph, which is also stored as the file's tile size. By default a
            convolutional network accepts any size, and any other network is fixed to the model's tile size.
        int8: Quantise the graph to 8-bit integers, and print the score and the speed before and after.
        data: With `int8`, labelled data. Its training images calibrate the graph, and its held-out images are scored.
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
    accepted = describe(size) if size else f"any sides that are multiples of {model.network.spec.multiple}"
    say(f"The graph agrees with PyTorch. It accepts {accepted}.")
    return path
