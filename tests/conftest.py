import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ANYSIZE_CACHE"] = "off"
# Sums round differently with each thread count, and a tiny training amplifies that.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["OPENCV_FOR_THREADS_NUM"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SLOWEST_FIRST = ("distributed", "platforms", "commands", "training", "tasks", "inference", "models", "public")
"""The files of the other folders are quick and come last, so that all workers end at about the same time."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries are a million lasting objects, which the garbage collector need not search."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    ranks = {folder: rank for rank, folder in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_unconfigure():
    gc.unfreeze()  # Some libraries report the objects that are never freed.


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference outputs that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no shared folder beside the checkout")
    return folder


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell makes its background jobs ignore SIGINT, and some tests raise it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _weights_seem_reachable(monkeypatch):
    """Else the default model would depend on the network, and on what this machine has downloaded."""
    monkeypatch.setattr("anysize.io.hub.is_reachable", lambda _: True)


@pytest.fixture(autouse=True)
def _transformers_have_one_speed(monkeypatch):
    """Else the size of the default backbone would depend on this machine."""
    monkeypatch.setattr("anysize.plan.rules.foundation.measure_transformer_efficiency", lambda _: 0.1)


@pytest.fixture(autouse=True)
def _flips_confuse_no_class(monkeypatch):
    """Comparing patches takes longer than the rest of a tiny `check`. The tests of that choice override this."""
    monkeypatch.setattr("anysize.plan.rules.symmetry._find_confusions", lambda *_: {})
    monkeypatch.setattr("anysize.plan.rules.symmetry._MAX_CROPS", 8)
