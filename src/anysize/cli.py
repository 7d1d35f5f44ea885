"""The command line. It only parses and prints: each command is the function of the same name in `anysize`."""

import io
import json
import sys
import time
from typing import Annotated, Any

import typer
from typer import Argument, Option

import anysize
from anysize.errors import InputError

_STARTED = time.monotonic()
"""`--minutes` counts from here, so that it includes the import of torch."""

app = typer.Typer(
    help="Train, evaluate and predict masks and keypoints on data as it is, at any image size.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

DataOrPlan = Annotated[
    str, Argument(metavar="DATA|PLAN.yaml|CONFIG", help="A data folder, a plan, or another project's config.")
]
Data = Annotated[str | None, Option(metavar="DIR", help="The data, in place of what a plan or a config names.")]
TaskName = Annotated[
    str | None, Option(metavar="T", help="semantic, instance or keypoints, if the labels support several.")
]
ModelName = Annotated[str | None, Option(metavar="NAME", help="HEAD or HEAD-BACKBONE; see `anysize models`.")]
Pretrained = Annotated[bool, Option(help="Start the backbone from downloaded weights.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key of the plan. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
ModelFolder = Annotated[str, Argument(metavar="MODEL", help="A run, an imported model, FILE.onnx or hf:REPO.")]
Split = Annotated[str | None, Option(metavar="NAME", help="train, val, test or all. Default: val.")]
Report = Annotated[str | None, Option(metavar="FILE.html", help="Also write a report.")]
Tile = Annotated[str | None, Option(metavar="SIZE", help="The tile: N or HxW, height first.")]
Stride = Annotated[str | None, Option(metavar="SIZE", help="The step between tiles: N or HxW.")]
Whole = Annotated[bool, Option("--whole", help="One pass over each whole image, with no tiles.")]
Scale = Annotated[float | None, Option(metavar="F", help="Rescale inputs by this, in place of the training scale.")]
Tta = Annotated[bool, Option("--tta", help="Average over scales and flips.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="A limit such as 2GB. Default: from free memory.")]
Devices = Annotated[int | None, Option(metavar="N", help="Processes on each machine, one per GPU.")]
Nodes = Annotated[int | None, Option(metavar="N", help="Machines. Under torchrun or SLURM, both are found.")]
Axes = Annotated[str | None, Option(metavar="TZCYX", help="The files' axes, in place of those that they declare.")]
Bands = Annotated[str | None, Option(metavar="NAME|INDEX,...", help="The bands to use. They count from 1.")]
PixelSize = Annotated[
    str | None, Option(metavar="SIZE", help="Such as 0.65um or 0.5m, in place of what the files declare.")
]
Threshold = Annotated[
    float | None, Option(metavar="T", help="The lowest score that counts. Default: the one that validation chose.")
]
MinArea = Annotated[str | None, Option(metavar="A", help="Drop smaller objects. In pixels, or as 20um2 or 5m2.")]
Precision = Annotated[
    str | None, Option(metavar="P", help="fp32, fp16, bf16 or int16. Default: the fastest that was validated.")
]


def _print(result: Any, *, as_json: bool) -> None:
    print(json.dumps(dict(result.as_json()), indent=2) if as_json else result)


def _is_main_process() -> bool:
    """Return whether this process prints the result. In a job of several processes, only rank 0 does."""
    from anysize.distributed.launch import was_main_process

    return was_main_process()


def _inference_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Pick the inference options from a command's arguments. A flag that is off keeps the model's setting."""
    names = ["tile", "stride", "whole", "scale", "tta", "memory", "device", "devices", "nodes", "precision"]
    names += ["axes", "bands", "pixel_size", "threshold", "min_area", "set"]
    return {name: arguments[name] for name in names if arguments[name] is not False and arguments[name] is not None}


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _print_version(given: bool) -> None:
    if given:
        print(f"anysize {anysize.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[str | None, Option(metavar="DIR", help="Default: anysize-demo, or the next free name.")] = None,
    minutes: Annotated[float, Option(metavar="M", help="How long to train.")] = 2.0,
) -> None:
    """Draw a dataset, train on it and predict a 20-megapixel image."""
    anysize.demo(out, minutes=minutes)


@app.command()
def check(
    source: DataOrPlan,
    data: Data = None,
    task: TaskName = None,
    model: ModelName = None,
    pretrained: Pretrained = True,
    axes: Axes = None,
    bands: Bands = None,
    pixel_size: PixelSize = None,
    set: Set = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Write a page with the labels drawn.")] = None,
    save: Annotated[str | None, Option(metavar="FILE.yaml", help="Write the settings, to edit and pass back.")] = None,
    as_json: Json = False,
) -> None:
    """Show how the data is read, what may be wrong with it, and the main settings."""
    arguments = {name: value for name, value in locals().items() if name != "as_json"}
    _print(anysize.check(**arguments), as_json=as_json)


@app.command()
def train(
    source: DataOrPlan,
    data: Data = None,
    task: TaskName = None,
    model: ModelName = None,
    out: Annotated[str | None, Option(metavar="RUN", help="Default: a new folder under runs/.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Wall time of the whole command. Default: 10.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps, in place of --minutes.")] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="Passes over the data, in place of --minutes.")] = None,
    start_from: Annotated[str | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    pretrained: Pretrained = True,
    adversarial: Annotated[bool, Option("--adversarial", help="Train Mask R-CNN against discriminators.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.")] = None,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validate by source, within the one budget.")] = None,
    device: Device = None,
    devices: Devices = None,
    nodes: Nodes = None,
    axes: Axes = None,
    bands: Bands = None,
    pixel_size: PixelSize = None,
    set: Set = None,
) -> None:
    """Train a model, and write its run folder and report."""
    anysize.train(**_given(locals()), started=_STARTED)


@app.command()
def evaluate(
    model: ModelFolder,
    data: Annotated[str, Argument(metavar="DATA", help="Labelled data.")],
    split: Split = None,
    target_recall: Annotated[
        float | None, Option(metavar="R", help="Choose the threshold that reaches this recall, such as 0.95.")
    ] = None,
    save: Annotated[
        str | None, Option(metavar="MODEL", help="Write the model with this threshold. It may be its own folder.")
    ] = None,
    report: Report = None,
    as_json: Json = False,
    tile: Tile = None,
    stride: Stride = None,
    whole: Whole = False,
    scale: Scale = None,
    tta: Tta = False,
    memory: Memory = None,
    device: Device = None,
    devices: Devices = None,
    nodes: Nodes = None,
    precision: Precision = None,
    axes: Axes = None,
    bands: Bands = None,
    pixel_size: PixelSize = None,
    threshold: Threshold = None,
    min_area: MinArea = None,
    set: Set = None,
) -> None:
    """Score a model on labelled data, at full resolution."""
    options = _inference_options(locals())
    evaluation = anysize.evaluate(
        model, data, split=split, target_recall=target_recall, save=save, report=report, **options
    )
    if _is_main_process():
        _print(evaluation, as_json=as_json)


@app.command()
def compare(
    models: Annotated[list[str], Argument(metavar="MODEL MODEL...", help="Two or more models of one task.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="Labelled data.")],
    split: Split = None,
    report: Report = None,
    as_json: Json = False,
    memory: Memory = None,
    device: Device = None,
    axes: Axes = None,
    bands: Bands = None,
    pixel_size: PixelSize = None,
    set: Set = None,
) -> None:
    """Score models on the same images, and say whether they differ by more than chance."""
    arguments = {name: value for name, value in locals().items() if name not in ("models", "as_json")}
    _print(anysize.compare(models, **_given(arguments)), as_json=as_json)


@app.command()
def predict(
    model: ModelFolder,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Images, stacks, videos, folders or globs.")],
    out: Annotated[str, Option(metavar="DIR", help="Folders keep their structure under it.")],
    overlay: Annotated[bool, Option("--overlay", help="Also draw each prediction over its image.")] = False,
    scores: Annotated[bool, Option("--scores", "--heatmaps", help="Also write probabilities or heatmaps.")] = False,
    ids: Annotated[bool, Option("--ids", help="Also write a raster of object ids.")] = False,
    track: Annotated[bool, Option("--track", help="Follow objects through time. A folder is one sequence.")] = False,
    animals: Annotated[int | None, Option(metavar="N", help="With --track, how many animals there are.")] = None,
    format: Annotated[
        list[str] | None,
        Option(
            metavar="F",
            help="Also write coco, yolo, labelme, cvat, geojson, gpkg, qupath, imagej, dlc, sleap or ctc. Repeatable.",
        ),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Skip the inputs that an interrupted call finished.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace your own files too; a backup is kept.")] = False,
    skip_existing: Annotated[bool, Option("--skip-existing", help="Skip the inputs whose outputs exist.")] = False,
    tile: Tile = None,
    stride: Stride = None,
    whole: Whole = False,
    scale: Scale = None,
    tta: Tta = False,
    memory: Memory = None,
    device: Device = None,
    devices: Devices = None,
    nodes: Nodes = None,
    precision: Precision = None,
    axes: Axes = None,
    bands: Bands = None,
    pixel_size: PixelSize = None,
    threshold: Threshold = None,
    min_area: MinArea = None,
    set: Set = None,
) -> None:
    """Write masks, objects or keypoints at each image's own size."""
    existing: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "skip_existing": skip_existing}
    outputs: dict[str, Any] = {"overlay": overlay, "scores": scores, "ids": ids, "format": format or ()}
    written = anysize.predict(
        model, inputs, out, track=track, animals=animals, **outputs, **existing, **_inference_options(locals())
    )
    if _is_main_process():
        print(f"Wrote {written[0]}" if len(written) == 1 else f"Wrote the results to {out}")


@app.command("import")
def convert(
    source: Annotated[str, Argument(metavar="CONFIG|FOLDER|hf:REPO", help="Or a checkpoint that contains its config.")],
    out: Annotated[str, Option(metavar="MODEL", help="The model folder to write.")],
    checkpoint: Annotated[str | None, Argument(metavar="[CHECKPOINT]", help="The config's weights.")] = None,
    task: Annotated[str | None, Option(metavar="T", help="semantic or instance, for a model of transformers.")] = None,
) -> None:
    """Convert a model of mmsegmentation or transformers."""
    plan = anysize.convert(source, checkpoint, out=out, task=task).plan
    print(f"Wrote {out}: {plan.model.name}, {len(plan.labels.classes)} classes")


@app.command()
def export(
    model: ModelFolder,
    out: Annotated[str, Option(metavar="FILE.onnx", help="The file to write.")],
    tile: Annotated[str | None, Option(metavar="SIZE", help="Fix the graph's input size: N or HxW.")] = None,
    int8: Annotated[
        bool, Option("--int8", help="Quantise to 8-bit integers, and print the score and the speed before and after.")
    ] = False,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="With --int8, labelled data to calibrate and score on.")
    ] = None,
) -> None:
    """Write a model as ONNX, checked against PyTorch."""
    print(f"Wrote {anysize.export(model, out, tile=tile, int8=int8, data=data)}")


@app.command()
def probe(
    source: Annotated[str, Argument(metavar="FILE.py:FACTORY", help="A class, function or module in your file.")],
    size: Annotated[str | None, Option(metavar="HxW", help="Explain why this size fails, if it does.")] = None,
    channels: Annotated[int | None, Option(metavar="N", help="Input channels. Default: found by trying.")] = None,
    as_json: Json = False,
) -> None:
    """Find the sizes that your own PyTorch module accepts. This runs your file."""
    _print(anysize.probe(source, size=size, channels=channels), as_json=as_json)


@app.command()
def models() -> None:
    """List the heads and backbones that --model can name."""
    for kind, entries in anysize.models().items():  # type: ignore[operator]
        print(f"{kind.capitalize()}:")
        for name, description in entries.items():
            print(f"  {name:<18}{description}")
        print()
    print("Any head goes with any backbone: --model unet-resnet18, upernet-swin-t, fpn-timm/convnext_femto.")


@app.command()
def doctor(device: Device = None, as_json: Json = False) -> None:
    """Check which device is used, and that it computes what the CPU does. The output suits a bug report."""
    _print(anysize.doctor(device=device), as_json=as_json)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A file's name may not fit the terminal's encoding.
    try:
        app(prog_name="anysize")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        if "--json" in sys.argv:
            files = [] if error.path is None else [str(error.path)]
            print(json.dumps({"findings": [{"level": "error", "message": str(error), "files": files}]}, indent=2))
        sys.exit(2)
