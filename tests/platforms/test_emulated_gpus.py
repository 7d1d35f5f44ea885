"""Training and prediction on an emulated CUDA card and an emulated Mac."""

import pytest

import gpu_runs
from emulated_gpu import MAC, Card, call_on

MAX_SYNCS = {"queries": 4, "object queries": 3, "maskrcnn": 8}


def test_every_method_runs_on_cuda_with_few_host_syncs(tmp_path):
    names = ["unet", "frozen", "queries", "object queries", "maskrcnn", "flows", "heatmaps"]
    for name, syncs in call_on(Card(), gpu_runs.train_and_predict, names, cwd=tmp_path).items():
        assert isinstance(syncs, dict), syncs
        assert 1 <= sum(syncs.values()) <= MAX_SYNCS.get(name, 1), (name, syncs)


def test_fp16_with_a_loss_scale_needs_no_further_sync(tmp_path):
    syncs = call_on(Card("Tesla T4", 16, (7, 5)), gpu_runs.train_and_predict, ["unet"], cwd=tmp_path)["unet"]
    assert isinstance(syncs, dict) and sum(syncs.values()) == 1, syncs


def test_every_method_keeps_within_the_limits_of_a_mac(tmp_path):
    names = ["upernet", "detail", "queries", "maskrcnn", "flows", "heatmaps"]
    for syncs in call_on(MAC, gpu_runs.train_and_predict, names, cwd=tmp_path).values():
        assert isinstance(syncs, dict) and syncs, syncs


def test_out_of_memory_halves_the_batch_and_accumulates(tmp_path):
    results = call_on(Card(), gpu_runs.train_in_little_memory, cwd=tmp_path)
    assert "Memory ran out" not in results["ample"][0]
    assert "batches of 4 in place of 8" in results["little"][0]
    assert results["little"][1] == results["by hand"][1] != results["ample"][1]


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
