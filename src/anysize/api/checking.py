"""`anysize check`: reading a dataset and planning its training, without training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anysize.api.arguments import PathLike, as_path, make_recipe, merge_flags
from anysize.api.arrays import Arrays, collect_arrays, locate_data
from anysize.api.json_view import JsonView
from anysize.api.loading import open_plan
from anysize.data.applicable_settings import refuse_unused_settings
from anysize.data.coverage import find_coverage_doubt
from anysize.data.dataset import Dataset
from anysize.data.history import ImageHistory, postpone_digests
from anysize.data.inputs import adopt_input
from anysize.data.open import open_dataset
from anysize.errors import InputError
from anysize.findings import sort_findings
from anysize.io.atomic import write_text
from anysize.ops.memory import keep_freed_memory
from anysize.plan.files import WEIGHTS_FILE, format_settings
from anysize.plan.keys import Overrides
from anysize.plan.plan import Plan
from anysize.plan.planner import make_plan
from anysize.plan.request import Request
from anysize.plan.shareable import remove_dataset_paths, remove_local_paths
from anysize.report.check_page import write_data_report
from anysize.report.page import require_html_name
from anysize.report.text import format_check
from anysize.training import format1

_REUSED_MEMORY_BYTES = 1 << 24


@dataclass(frozen=True, eq=False, repr=False)
class Check(JsonView):
    """How the data was read, and the plan that `train` would follow. Print it for the summary."""

    dataset: Dataset
    plan: Plan

    def as_json(self) -> dict[str, Any]:
        labels = self.plan.labels.model_dump(mode="json")
        findings = sort_findings(self.dataset.findings, self.plan.notes)
        return {
            "task": self.dataset.task,
            "layout": self.dataset.layout,
            "splits": self.dataset.found,
            "channels": self.plan.input.channels,
            "dtype": self.plan.input.dtype,
            "classes": [{"name": entry["name"], "value": entry["value"]} for entry in labels["classes"]],
            "ignore": labels["ignore"],
            "keypoints": list(self.plan.labels.keypoints.names) if self.plan.labels.keypoints else [],
            "objects": self.dataset.objects,
            "findings": [finding.as_json() for finding in findings],
            "plan": self.plan.model_dump(mode="json", exclude={"history"}),
        }

    def _format_data_settings(self) -> str:
        """Return a short plan in YAML with the settings that the data was read with."""
        automatic = {key.removeprefix("data.") for key in self.plan.automatic}
        given = self.plan.data.model_dump(mode="json", exclude_defaults=True, exclude=automatic)
        data = given | self.plan.get_task().get_data_settings(self.plan.labels)
        if given.get("ignore") and not data.get("ignore"):
            data["ignore"] = given["ignore"]
        if len(names := given.get("names") or ()) > len(dict.fromkeys(names)):
            # Equal names merge classes, which the task's list of classes does not show.
            data = {key: value for key, value in data.items() if key != "classes"} | given
        heading = "# Edit this, and give it to `anysize check` or `anysize train` in place of the data.\n"
        return heading + format_settings({"task": self.plan.task, "data": data})

    def __repr__(self) -> str:
        return format_check(self.dataset, self.plan)


def read_and_plan(request: Request) -> Check:
    # Scanning allocates and frees several images for each file. Reusing that memory saves a sixth of the time.
    keep_freed_memory(_REUSED_MEMORY_BYTES)
    history = _inherited_history(request)
    dataset = open_dataset(request.get_data_settings(), task=request.task, history=history)
    refuse_unused_settings(dataset.findings, request.overrides.get("data") or {})
    if doubt := find_coverage_doubt(dataset, request.get_data_settings()):
        raise InputError(*doubt, dataset.root)
    plan = make_plan(request, dataset).model_copy(update={"history": history})
    return Check(adopt_input(dataset, plan.input), plan)


def _inherited_history(request: Request) -> ImageHistory | None:
    """Return the image history of the model that is fine-tuned, if there is one."""
    start_from = request.get_train_settings().start_from
    if start_from is None or not (as_path(start_from) / WEIGHTS_FILE).is_file():
        return None
    plan = open_plan(as_path(start_from))
    history = plan.history
    if history is None:
        if path := request.get_data_settings().path:
            path = str(as_path(path))
        history = format1.history_from_data(plan, plan.data.model_copy(update={"path": path}))
    return None if history is None else history.for_fine_tuning()


def check(
    source: PathLike | Arrays,
    labels: Arrays | None = None,
    *,
    validation: tuple[Arrays, Arrays] | None = None,
    data: PathLike | None = None,
    task: str | None = None,
    model: str | None = None,
    pretrained: bool = True,
    axes: str | None = None,
    bands: str | Sequence[str | int] | None = None,
    pixel_size: str | None = None,
    set: Overrides = None,
    report: PathLike | None = None,
    save: PathLike | None = None,
) -> Check:
    """Read a dataset as `train` would, and plan its training. Most arguments are those of `train`.

    `report` is an HTML page to write. `save` is a new YAML file for the data settings, to edit and pass as `source`.
    """
    if report is not None:
        require_html_name(as_path(report))
    if save is not None and (as_path(save).exists() or as_path(save).suffix.lower() not in (".yaml", ".yml")):
        raise InputError("exists, or is not the name of a YAML file", "Give --save a new FILE.yaml.", save)
    arrays = collect_arrays(source, labels, validation, axes, task)
    if arrays and (save is not None or data is not None):
        raise InputError("`save` and `data` are for data in files", "Leave them out when you pass arrays.")
    flags = {"task": task, "data.axes": None if arrays else axes, "data.bands": bands, "data.pixel_size": pixel_size}
    overrides = merge_flags(flags, set)
    with locate_data(source, arrays) as path, postpone_digests():
        checked = read_and_plan(Request(make_recipe(path, data, overrides, model), overrides, model, pretrained))
        if report is not None:
            shareable_plan, _ = remove_local_paths(checked.plan)
            write_data_report(as_path(report), remove_dataset_paths(checked.plan, checked.dataset), shareable_plan)
    if save is not None:
        write_text(as_path(save), checked._format_data_settings())
    return checked
