"""What the planner is asked for."""

from dataclasses import dataclass, field
from typing import Any

from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.models.catalogue import named_model
from anysize.plan.hardware import pick_device
from anysize.plan.keys import check_keys, merged, validated
from anysize.plan.plan import Plan
from anysize.plan.recipe import Recipe
from anysize.plan.train_settings import TrainSettings
from anysize.tasks import task_named


@dataclass(frozen=True)
class Request:
    """What the user asked for. `overrides` (nested, from flags and `--set`) win over the recipe."""

    recipe: Recipe = field(default_factory=Recipe)
    overrides: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    pretrained: bool = True

    def __post_init__(self) -> None:
        check_keys(Plan, self.overrides)
        for key in self.overrides.keys() & {"labels", "automatic", "reasons", "notes", "format_version"}:
            remedy = "Classes are set with data.classes, data.names and data.ignore."
            raise InputError(f"'{key}' is derived and cannot be set", remedy)
        if "name" in self.overrides.get("model", {}):
            raise InputError("model.name is only a label", "Choose a model with --model NAME.")
        # Mistakes that need no data are found before the survey, which may take a while.
        if self.model is not None:
            named_model(self.model)
        if self.task is not None:
            task_named(self.task)
        pick_device(self.train_settings().device)

    @property
    def task(self) -> str | None:
        task = self.overrides.get("task") or self.recipe.settings.get("task")
        return None if task is None else str(task)

    def _section(self, name: str) -> dict[str, Any]:
        return merged(self.recipe.settings.get(name) or {}, self.overrides.get(name) or {})

    def data_settings(self) -> DataSettings:
        return validated(DataSettings, self._section("data"), "data")

    def train_settings(self) -> TrainSettings:
        return validated(TrainSettings, self._section("train"), "train")
