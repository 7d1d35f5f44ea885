"""`anysize import` and `anysize export`: converting models from and to other formats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from anysize.api.arguments import PathLike, as_path
from anysize.api.evaluating import select_images
from anysize.api.loading import is_onnx, open_model
from anysize.api.model import Model, load
from anysize.data.dataset import Dataset, Record
from anysize.errors import InputError
from anysize.findings import count
from anysize.geometry import Size, describe
from anysize.inference.options import apply_options, forget_training_files
from anysize.inference.predictor import Predictor
from anysize.interop.huggingface.conversion import convert_transformers
from anysize.interop.huggingface.files import is_transformers_source
from anysize.interop.mmseg.conversion import convert_mmseg
from anysize.interop.onnx import require
from anysize.io.atomic import atomic
from anysize.models.custom import CustomBackbone, use_module
from anysize.plan.files import build_plan_network, load_weights, write_model
from anysize.plan.plan import Plan
from anysize.progress import console, say
from anysize.report.text import format_table
from anysize.training.run import require_free

_MAX_SCORE_LOSS = 1.0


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
    """Write a model as an ONNX file, with a script that predicts without anysize, and return the ONNX file's path.

    Both are checked against `predict`. The script is `FILE.py`, or `FILE_2.py` if a person made or edited that.

    Args:
        model: A model, its folder or `hf:REPO`.
        out: `FILE.onnx`. An existing file is replaced, once the new one has passed its check.
        tile: A fixed input size for the graph, which is also stored as the file's tile size. By default the graph
            accepts any size, unless the network does not allow that.
        int8: Quantise the graph to 8-bit integers, and print the score and the speed before and after.
        data: With `int8`, labelled data. Its training images calibrate the graph, and its held-out images are scored.
    """
    path = as_path(out)
    if not is_onnx(path):
        cause = "is a folder" if path.is_dir() else "does not end in .onnx"
        raise InputError(cause, "Give --out FILE.onnx.", path)
    if int8 and data is None:
        raise InputError("--int8 needs images to calibrate on", "Add --data with the data that the model learned from.")
    if data is not None and not int8:
        raise InputError("--data is only used with --int8", "Add --int8, or leave out --data.")
    require("onnx", "onnxscript", "onnxruntime")
    from anysize.interop.onnx.export import write_onnx
    from anysize.interop.onnx.script import check_script, choose_script_path, make_script, write_script

    model = load(model)
    if is_onnx(model.folder):
        raise InputError("is exported already", "Give the folder that it was made from.", model.folder)
    plan, script_path = apply_options(model.plan, {"tile": tile}), choose_script_path(path)
    with atomic(path) as temporary:
        temporary.touch()  # Fail before the slow export if the path is not writable.
        calibration = None if data is None else _select_calibration_images(model, plan, as_path(data))
        say(f"Exporting {plan.model.name}. A large model takes a few minutes.")
        backbone = model.network.backbone
        with (
            _name_errors(temporary, path),
            use_module(backbone.wrapped if isinstance(backbone, CustomBackbone) else None),
        ):
            sizes = write_onnx(plan, model.network, temporary, fixed=tile is not None)
            check_script(temporary, model.network.spec)
            say(f"The graph agrees with PyTorch, and its script with `predict`. The graph takes {sizes}.")
            if data is not None and calibration is not None:
                _quantise(Model(plan, model.network, model.folder), temporary, data, *calibration)
            script = make_script(temporary, path.name)
        write_script(script, script_path)
    for note in script.notes:
        say(f"Note: {note}")
    if script_path.stem != path.stem:
        say(f"Note: {path.stem}.py is left as it is, because a person made or edited it.")
    say(f"{script_path} predicts with only NumPy and ONNX Runtime: Model().predict(array).")
    return path


@contextmanager
def _name_errors(temporary: Path, path: Path) -> Iterator[None]:
    """Make errors about the temporary file name the file that the user asked for."""
    try:
        yield
    except InputError as error:
        if error.path != temporary:
            raise
        raise InputError(error.cause, error.remedy, path) from error.__cause__


def _select_calibration_images(model: Model, plan: Plan, data: Path) -> tuple[Predictor, Dataset, Sequence[Record]]:
    """Return the training images of `data`. None of them is among those that `evaluate` scores."""
    predictor = Predictor(forget_training_files(plan), model.network.cpu(), torch.device("cpu"))
    scored, training = (select_images(predictor, data, split, None, plan.data) for split in (None, "train"))
    scored_regions = {record.ref: record.region for record in scored.selection.records}
    records = [
        record
        for record in training.selection.records
        if record.ref not in scored_regions or not record.region.intersect(scored_regions[record.ref]).area
    ]
    if not records:
        cause = "has no training images to calibrate on, apart from those that are scored"
        raise InputError(
            cause, "Give the data that the model learned from, or data with a train and a val split.", data
        )
    return predictor, training.dataset, records


def _quantise(
    model: Model, path: Path, data: PathLike, predictor: Predictor, dataset: Dataset, records: Sequence[Record]
) -> None:
    """Replace the exported file at `path` by its 8-bit version, and print what that changes."""
    from anysize.interop.onnx.quantisation import quantise_file

    with console.capture():  # `evaluate` reports on the data below.
        tile_count, tile, seconds, sizes = quantise_file(path, predictor, dataset, records)
    before = model.evaluate(data, device="cpu", precision="fp32")
    with console.capture():
        after = Model(model.plan, open_model(path)[1], model.folder).evaluate(data, device="cpu", precision="fp32")
    scores = [evaluation.scores.primary_metric for evaluation in (before, after)]
    name = model.plan.get_task().score_name
    rows = [
        ["", "float32", "int8"],
        [f"{name} on {count(len(before.scores.per_image), 'held-out image')}", *(f"{score:.1f}" for score in scores)],
        [f"Milliseconds for a tile of {describe(tile)}", *(f"{1000 * value:,.1f}" for value in seconds)],
        ["Megabytes", *(f"{value / 1e6:,.1f}" for value in sizes)],
    ]
    say(f"Calibrated on {count(tile_count, 'tile')} of training images.\n{format_table(rows, numbers=True)}")
    if scores[1] < scores[0] - _MAX_SCORE_LOSS:
        say(f"Warning: Quantising lowered the {name} by {scores[0] - scores[1]:.1f}. Consider leaving out --int8.")
    if seconds[1] >= seconds[0]:
        say("Note: The 8-bit graph is not faster on this processor. Time it on the one that will run it.")
