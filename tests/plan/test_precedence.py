"""Which source of a setting wins, and how a plan records which values were automatic."""

from itertools import permutations
from pathlib import Path

import pytest
import yaml

import anysize
from anysize.plan.files import format_plan, parse_stored_plan, read_plan
from anysize.plan.rules.base import Choice, Draft, Level

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("levels", list(permutations([Level.GENERAL, Level.TASK, Level.SPECIAL_CASE])))
def test_the_highest_level_wins_in_any_order(levels):
    draft = Draft({"train": {"batch": 50, "seed": 50}}, {"train": {"seed": 60}})
    for level in levels:
        draft.choose(level, {f"train.{key}": Choice(int(level), level.name) for key in ("lr", "batch", "seed")})
    assert draft.settings["train"] == {"lr": Level.SPECIAL_CASE, "batch": 50, "seed": 60}
    assert draft.choices == {"train.lr": Choice(Level.SPECIAL_CASE, "SPECIAL_CASE")}
    assert (draft.get_level("train.batch"), draft.get_level("train.seed")) == (Level.CONFIG, Level.COMMAND_LINE)


def test_a_section_that_a_config_describes_gets_only_required_choices():
    draft = Draft({"train": {"optimizer": "sgd"}}, {})
    draft.choose(Level.TASK, {"train.clip": Choice(1, ""), "train.batch": Choice(2, "")})
    draft.choose(Level.GENERAL, {"train.batch": Choice(4, "")}, required=True)
    assert draft.settings["train"] == {"optimizer": "sgd", "batch": 4}


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_stored_plan_without_a_list_of_automatic_keys_gets_it_from_its_reasons(version):
    plan = read_plan(STORED / version / "semantic")
    assert plan.is_automatic("train.rules") and set(plan.automatic) == set(plan.reasons)
    changed = plan.mark_as_user_set(["train.rules"])
    assert not changed.is_automatic("train.rules") and changed.is_automatic("model.loss.dice")


def test_reasons_can_be_edited_without_changing_what_is_automatic():
    plan = read_plan(STORED / "format2/semantic")
    settings = yaml.safe_load(format_plan(plan)) | {"reasons": {}}
    assert parse_stored_plan(settings, Path("plan.yaml")).automatic == plan.automatic
    with pytest.raises(anysize.InputError, match="'automatic' is derived"):
        anysize.check(STORED, set={"automatic": []})
