import pytest

import anysize
from anysize.plan.settings import TrainSettings
from anysize.training import run
from anysize.training.optimiser import build_optimiser, rate_factor
from anysize.training.state import CurvePoint, RunState, TrainingBudget
from drawn import TINY, random_model, write_discs


@pytest.mark.parametrize("validation_seconds", [0.1, 20, 100])
def test_minutes_hold_on_a_simulated_clock(tmp_path, validation_seconds):
    state = RunState(seconds=15)
    budget = TrainingBudget(random_model(tmp_path, train__minutes=10).plan, 100, state, lambda: validation_seconds)
    budget.choose_validation_count(1)
    shares, validations = [], 0
    while state.done < 1:
        step_seconds = 0.5 if state.step < 300 else 1.5
        state.step, state.seconds = state.step + 1, state.seconds + step_seconds
        budget.advance(step_seconds)
        shares.append(state.done)
        if budget.validation_is_due():
            state.seconds, state.validated_at = state.seconds + validation_seconds, state.done
            validations += 1
    assert state.seconds == pytest.approx(600, abs=2)
    assert shares == sorted(shares) and shares[-2] > 0.99
    assert validations == budget.validations


@pytest.mark.parametrize("budget_key", [{"train__minutes": 10}, {"train__steps": 600}])
@pytest.mark.parametrize(("level_from", "end"), [(100, (320, 340)), (600, (595, 601)), (0, (595, 601))])
def test_a_stalled_run_cools_and_ends_but_a_noisy_rise_goes_on(tmp_path, budget_key, level_from, end):
    """The score rises until the step `level_from`. One that never leaves zero has not begun to learn."""
    state = RunState()
    budget = TrainingBudget(random_model(tmp_path, train__patience=4, **budget_key).plan, 100, state, lambda: 0.01)
    budget.choose_validation_count(1)
    shares = [0]
    while state.done < 1:
        state.step, state.seconds = state.step + 1, state.seconds + 1
        budget.advance(1)
        shares.append(state.done)
        if budget.validation_is_due():
            score = min(state.step, level_from) / 30 + bool(level_from) * 3 * (len(state.validations) % 2)
            state.validations.append(CurvePoint(step=state.step, seconds=state.seconds, value=score))
            state.validated_at = state.done
    assert end[0] <= state.step <= end[1]
    assert shares == sorted(shares) and shares[-2] > 0.97


def test_schedules():
    poly = TrainSettings(warmup=0.1, warmup_start=0.2, power=2, final_lr=0.1)
    assert [rate_factor(poly, done) for done in (0, 0.05, 0.1, 0.55, 1)] == pytest.approx([0.2, 0.6, 1, 0.325, 0.1])
    stepped = TrainSettings(warmup=0, schedule="step", milestones=(0.5, 0.75))
    assert [rate_factor(stepped, done) for done in (0.4, 0.6, 0.8)] == pytest.approx([1, 0.1, 0.01])
    assert rate_factor(TrainSettings(warmup=0, schedule="cosine"), 0.5) == pytest.approx(0.5)


def test_parameter_groups(tmp_path):
    network = random_model(tmp_path).network
    rules = [
        {"match": "head.", "lr": 3},
        {"match": "head.classifier", "lr": 5, "decay": 2},
        {"match": ".reduce", "lr": 0},
    ]
    settings = TrainSettings(lr=1, weight_decay=1, backbone_lr=0.1, layer_decay=0.5, rules=rules)
    groups = build_optimiser(network, settings, fused=False).param_groups
    found = {id(weight): (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    for name, expected in {
        "backbone.stages.0.0.conv.weight": (0.025, 1),
        "backbone.stages.1.0.bn.weight": (0.05, 0),
        "head.stages.0.merge.0.conv.weight": (3, 1),
        "head.classifier.weight": (5, 2),
        "head.classifier.bias": (5, 0),
        "head.stages.0.reduce.conv.weight": None,
    }.items():
        assert found.get(id(network.get_parameter(name))) == expected


def test_the_loss_curve_stays_short_and_keeps_its_mean():
    state = RunState()
    for state.step in range(1, 8001):
        state.add_loss(float(state.step))
    assert len(state.losses) <= 2000
    assert sum(point.value for point in state.losses) / len(state.losses) == pytest.approx(4000.5)


def test_a_real_run_that_learns_nothing_ends_early_with_a_model(tmp_path):
    data = write_discs(tmp_path / "data")
    stuck = {"train.lr": 1e-12, "train.settle_norms": 0, "train.patience": 2, "train.validate_every": 3}
    anysize.train(data, out=tmp_path / "run", model="unet-plain", pretrained=False, steps=200, set=TINY | stuck)
    state = run.read_checkpoint(tmp_path / "run")[2]
    assert state.finished and [point.step for point in state.validations] == [3, 6, 9, 12, 14]
    assert anysize.load(tmp_path / "run").evaluate(data).miou == pytest.approx(state.best.value)
