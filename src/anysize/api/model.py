"""A trained model, and `anysize evaluate` and `anysize predict`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from PIL.Image import Image
from torch import nn

from anysize.api.arguments import PathLike, as_path
from anysize.api.arrays import Arrays, collect_arrays, locate_data
from anysize.api.evaluating import Evaluation, evaluate_data, score_on_other_rank
from anysize.api.loading import is_onnx, open_model
from anysize.api.operating_point import check_save_folder, check_target_recall
from anysize.api.probing import open_module, remember_trained_module, wrap
from anysize.distributed.launch import join_job
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.inference.files import predict_files, stage_files
from anysize.inference.in_memory import predict_in_memory
from anysize.inference.naming import find_inputs
from anysize.inference.options import InferenceOptions, apply_options, forget_training_files
from anysize.inference.output_folder import Policy
from anysize.inference.predictor import Predictor
from anysize.models.custom import CustomBackbone, use_module
from anysize.models.network import Network
from anysize.ops.devices import move_to_device
from anysize.plan.files import build_plan_network
from anysize.plan.hardware import pick_device
from anysize.plan.keys import Overrides, check_keys, flatten_keys, merge_settings, nest_keys, validate_settings
from anysize.plan.plan import Plan
from anysize.tasks.writer import Outputs

ImageLike = PathLike | np.ndarray | Image


class Model:
    """A plan and its network. `train`, `load` and `convert` return one."""

    def __init__(self, plan: Plan, network: Network, folder: Path) -> None:
        self.plan, self.network, self.folder = plan, network.eval(), folder
        remember_trained_module(plan, network, folder)

    def __repr__(self) -> str:
        return f"Model({self.plan.model.name}, {len(self.plan.labels.classes)} classes, {self.folder})"

    def _make_predictor(
        self, options: InferenceOptions, overrides: Overrides, processes: int = 1, **predictor_options: bool
    ) -> Predictor:
        changes = nest_keys(overrides)
        check_keys(Plan, changes)
        plan = forget_training_files(self.plan)
        for key in flatten_keys(changes):
            if not key.startswith(("data.", "inference.", f"{plan.task}.")):
                raise InputError(f"'{key}' cannot be changed after training", "Set only data.* and inference.* keys.")
        if changes:
            plan = validate_settings(Plan, merge_settings(plan.model_dump(), changes))
            plan = plan.mark_as_user_set(flatten_keys(changes))
        device = pick_device(options.get("device") or "auto")
        network = move_to_device(self.network.eval(), device)
        return Predictor(apply_options(plan, options), network, device, processes=processes, **predictor_options)

    def predict(
        self,
        image: ImageLike | Sequence[ImageLike],
        *,
        scores: bool = False,
        track: bool = False,
        animals: int | None = None,
        set: Overrides = None,
        **options: Unpack[InferenceOptions],
    ) -> Any:
        """Predict a file, an array ((H, W) or (H, W, C), RGB) or a PIL image at its own size, or a list of them.

        A semantic result has `labels` (H, W) in the dataset's own values, and `overlay()`. With `scores` it also has
        `scores` and `probabilities`, (K, H, W): only these need memory in proportion to the class count.

        A stack is a file with time points or slices, or an array with `axes` such as `"TYX"`. Its result indexes to
        those of its planes, and its `labels` start with the axes T and Z. A file with several positions gives a list.
        With `track`, objects keep their ids through time, and a list of images is one sequence. `animals` is the
        number of objects, if it is known. A video's result predicts each frame when it is asked for, and keeps none.
        """
        predictor = self._make_predictor(options, set, scores=scores, kept=True)

        def convert(item: Any) -> Any:
            return as_path(item) if isinstance(item, str | os.PathLike) else item

        given = list(map(convert, image)) if isinstance(image, list | tuple) else convert(image)
        with predictor.limit_memory():
            track = track or animals is not None
            return predict_in_memory(predictor, given, scores=scores, track=track, animals=animals)

    def predict_files(
        self,
        inputs: PathLike | Sequence[PathLike],
        out: PathLike,
        *,
        overlay: bool = False,
        scores: bool = False,
        ids: bool = False,
        track: bool = False,
        animals: int | None = None,
        format: str | Sequence[str] = (),
        resume: bool = False,
        overwrite: bool = False,
        skip_existing: bool = False,
        devices: int | None = None,
        nodes: int | None = None,
        set: Overrides = None,
        **options: Unpack[InferenceOptions],
    ) -> list[Path]:
        """Predict images, folders or glob patterns into the folder `out`, and return the files written.

        With `resume`, inputs that this model has finished there with the same options are not predicted again.
        If an output would replace a file that a person made or edited, nothing is predicted. `skip_existing`
        keeps such files and predicts the other inputs, and `overwrite` moves them to `out/.anysize/replaced`.
        """
        formats = tuple(dict.fromkeys(name.lower() for name in ([format] if isinstance(format, str) else format)))
        outputs = Outputs(overlay, scores, ids, track or animals is not None, animals, formats)
        with join_job(devices, nodes, _predict_on_other_rank, (self.folder, inputs, out, set, options)) as world:
            if not world.is_main:
                return _predict_on_other_rank(world, self.network)
            predictor = self._make_predictor(options, set, world.info.devices, scores=scores)
            folder = as_path(out)
            if folder.is_file():
                raise InputError("is a file", "Give a folder as --out.", folder)
            given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
            found = find_inputs([as_path(entry) for entry in given], folder, predictor.plan)
            _send_model(world, predictor, self.folder)
            return predict_files(world, predictor, found, folder, outputs, Policy(resume, overwrite, skip_existing))

    def evaluate(
        self,
        data: PathLike | Arrays,
        labels: Arrays | None = None,
        *,
        split: str | None = None,
        target_recall: float | None = None,
        save: PathLike | None = None,
        report: PathLike | None = None,
        devices: int | None = None,
        nodes: int | None = None,
        set: Overrides = None,
        **options: Unpack[InferenceOptions],
    ) -> Evaluation:
        """Score one split of labelled data at full resolution; by default, the validation split.

        `data` is a folder, or a list of images with their `labels`, as `train` takes them. `target_recall`, from 0
        to 1, chooses the highest threshold that flags this share of the images with objects. `save` writes the model
        with the threshold and the other options to a new folder, or to its own. This object stays as it is.
        """
        if target_recall is not None:
            check_target_recall(target_recall, self.plan, options.get("threshold"))
        if save is not None:
            check_save_folder(save := as_path(save), self.folder)
        points = self.plan.labels.keypoints
        arrays = collect_arrays(data, labels, None, options.get("axes"), self.plan.task, points.names if points else ())
        if arrays:
            options["axes"] = None  # The copies of the arrays declare their axes.
        arguments = self.folder, None if arrays else data, split, report, set, options
        with join_job(devices, nodes, _evaluate_on_other_rank, arguments) as world:
            if not world.is_main:
                return _evaluate_on_other_rank(world, self.network)
            predictor = self._make_predictor(options, set, world.info.devices)
            _send_model(world, predictor, self.folder)
            with locate_data(data, arrays) as folder:
                return evaluate_data(
                    world, predictor, self.folder, folder, split, report, set, self.plan, target_recall, save
                )


def _send_model(world: World, predictor: Predictor, source: Path) -> None:
    """Send rank 0's plan and current weights to the other ranks. They open an ONNX file at `source` themselves."""
    if world.size == 1:
        return
    network = predictor.network
    if isinstance(network.backbone, CustomBackbone) and world.info.has_children:
        cause = f"the processes that `devices` starts do not have the code of your {network.backbone.name}"
        raise InputError(cause, "Start your script with torchrun or srun, so that each process builds the module.")
    weights = source if is_onnx(source) else {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    world.broadcast((predictor.plan, weights, str(predictor.device)))


def _receive_model(world: World, local: Network | None) -> Predictor:
    """Build a predictor from what `_send_model` sends. `local` provides the code of any user's module."""
    plan, weights, device_name = world.broadcast()
    if isinstance(weights, Path):
        network = open_model(weights)[1]
    else:
        backbone = None if local is None else local.backbone
        with use_module(backbone.wrapped if isinstance(backbone, CustomBackbone) else None):
            network = build_plan_network(plan)
        network.load_state_dict(weights)
    device = world.select_device(device_name)
    return Predictor(plan, move_to_device(network.eval(), device), device, processes=world.info.devices)


def _predict_on_other_rank(world: World, local: Network | None = None) -> list[Path]:
    return stage_files(world, _receive_model(world, local))


def _evaluate_on_other_rank(world: World, local: Network | None = None) -> Evaluation:
    return score_on_other_rank(world, _receive_model(world, local))


def load(model: PathLike | Model | nn.Module, *, module: nn.Module | None = None) -> Model:
    """Open a model folder, a run, an exported FILE.onnx, `hf:REPO`, or a module of your own.

    A folder that was trained from your own module contains no code: give that `module` again, and it gets the weights.
    """
    if isinstance(model, nn.Module):
        return Model(*open_module(model))
    with use_module(module, wrap):
        return model if isinstance(model, Model) else Model(*open_model(model))


def evaluate(
    model: PathLike | Model | nn.Module,
    data: PathLike | Arrays,
    labels: Arrays | None = None,
    *,
    split: str | None = None,
    target_recall: float | None = None,
    save: PathLike | None = None,
    report: PathLike | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    set: Overrides = None,
    **options: Unpack[InferenceOptions],
) -> Evaluation:
    """Load a model and score it on labelled data. See `Model.evaluate`."""
    return load(model).evaluate(
        data,
        labels,
        split=split,
        target_recall=target_recall,
        save=save,
        report=report,
        devices=devices,
        nodes=nodes,
        set=set,
        **options,
    )


def predict(
    model: PathLike | Model | nn.Module,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    overlay: bool = False,
    scores: bool = False,
    ids: bool = False,
    track: bool = False,
    animals: int | None = None,
    format: str | Sequence[str] = (),
    resume: bool = False,
    overwrite: bool = False,
    skip_existing: bool = False,
    devices: int | None = None,
    nodes: int | None = None,
    set: Overrides = None,
    **options: Unpack[InferenceOptions],
) -> list[Path]:
    """Load a model and predict files with it. See `Model.predict_files`."""
    return load(model).predict_files(
        inputs,
        out,
        overlay=overlay,
        scores=scores,
        ids=ids,
        track=track,
        animals=animals,
        format=format,
        resume=resume,
        overwrite=overwrite,
        skip_existing=skip_existing,
        devices=devices,
        nodes=nodes,
        set=set,
        **options,
    )
