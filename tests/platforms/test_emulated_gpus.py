"""Training and prediction on an emulated CUDA card and an emulated Mac."""

import gpu_runs
from emulated_gpu import MAC, Card, call_on

MAX_SYNCS = {"mining": 2, "queries": 4, "object queries": 3, "maskrcnn": 8}


def test_every_method_runs_on_cuda_with_few_host_syncs(tmp_path):
    names = ["mining", "frozen", "queries", "object queries", "maskrcnn", "flows", "heatmaps"]
    for name, syncs in call_on(Card(), gpu_runs.train_and_predict, names, cwd=tmp_path).items():
        assert isinstance(syncs, dict), syncs
        assert 1 <= sum(syncs.values()) <= MAX_SYNCS.get(name, 1), (name, syncs)


def test_fp16_with_a_loss_scale_needs_no_further_sync(tmp_path):
    syncs = call_on(Card("Tesla T4", 16, (7, 5)), gpu_runs.train_and_predict, ["unet"], cwd=tmp_path)["unet"]
    assert isinstance(syncs, dict) and sum(syncs.values()) == 1, syncs


def test_every_method_keeps_within_the_limits_of_a_mac(tmp_path):
    names = ["upernet", "mining", "detail", "queries", "maskrcnn", "flows", "heatmaps"]
    for syncs in call_on(MAC, gpu_runs.train_and_predict, names, cwd=tmp_path).values():
        assert isinstance(syncs, dict) and syncs, syncs
