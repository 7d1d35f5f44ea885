"""Training on an emulated card that has too little memory, or that computes wrongly."""

from unittest.mock import Mock

import pytest
import torch

import gpu_runs
from anysize.training import device_check
from emulated_gpu import Card, call_on


def test_out_of_memory_halves_the_batch_and_accumulates(tmp_path):
    results = call_on(Card(), gpu_runs.train_in_little_memory, cwd=tmp_path)
    assert "Memory ran out" not in results["ample"][0]
    assert "batches of 4 in place of 8" in results["little"][0]
    assert results["little"][1] == results["by hand"][1] != results["ample"][1]


@pytest.mark.slow
def test_the_planned_batch_fits_a_small_card_and_uses_much_of_it(tmp_path):
    batch, accumulate, peak, printed = call_on(Card(gigabytes=0.38), gpu_runs.train_as_planned, cwd=tmp_path)
    assert batch >= 2 and accumulate > 1 and batch * accumulate >= 16
    assert 0.4 * 64e6 < peak < 64e6
    assert "Memory ran out" not in printed


@pytest.mark.parametrize(
    ("dtype", "expected", "words"),
    [("torch.bfloat16", ["auto", "fp32"], "So fp32 is used"), (None, ["cpu", "fp32"], "So the CPU is used")],
)
def test_a_device_with_wrong_gradients_is_not_trained_on(tmp_path, dtype, expected, words):
    *used, printed = call_on(Card(), gpu_runs.train_with_faulty_kernel, dtype, cwd=tmp_path)
    assert used == expected and words in printed


def test_a_pass_of_the_device_check_is_remembered_and_a_fault_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path))
    monkeypatch.setattr(device_check, "compare_with_cpu", Mock(side_effect=[(False, "Wrong."), (True, "Right.")]))
    arguments = device_check.Case("semantic", "unet", False), torch.device("cpu"), "fp32"
    assert [device_check._find_fault(*arguments) for _ in range(3)] == ["Wrong.", None, None]
