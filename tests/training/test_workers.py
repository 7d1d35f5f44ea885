"""A GPU's worker processes, here on a CPU, must not change a run."""

import pickle
from concurrent.futures import wait

import pytest

import runs
from anysize.errors import InputError
from anysize.formats.annotations import IGNORED, UNNAMED, Category
from anysize.training.batches import BatchMaker
from anysize.training.loader import BatchLoader
from drawn import write_discs

STEPS, KILLED_AT, DELETED_AT = 40, 36, 20


def test_workers_give_the_same_run_through_mining_a_lost_image_and_their_own_death(tmp_path, monkeypatch, capsys):
    load, make, made_here = BatchLoader.load, BatchMaker.make, []
    monkeypatch.setattr("anysize.training.loader._SECONDS_BEFORE_WORKERS", 0)
    monkeypatch.setattr("anysize.training.loader.count_cores", lambda: 2)
    monkeypatch.setattr(BatchMaker, "make", lambda self, *given: made_here.append(1) or make(self, *given))

    def train(name, has_workers):
        def load_with_events(self, step, batch):
            if step == 0:
                self._may_start_workers = has_workers
            if self._workers is not None:
                wait(self._workers._starts)
                if step == KILLED_AT:
                    self._workers._children[0].kill()
            if step == DELETED_AT:
                record = self.lost._splits["train"][0]
                self.lost.errors[record.ref] = InputError("it is gone", "Restore it.", record.image)
            return load(self, step, batch)

        monkeypatch.setattr(BatchLoader, "load", load_with_events)
        made_here.clear()
        runs.train("semantic", tmp_path, tmp_path / name, runs.MINING | {"train.validate_every": 99}, STEPS)

    write_discs(tmp_path / "semantic", counts=(8, 1))
    train("alone", False)
    train("workers", True)
    runs.assert_same_run(tmp_path / "alone", tmp_path / "workers")
    assert len(made_here) <= 6 + STEPS - KILLED_AT  # Five timed steps, and one to check the worker.
    assert capsys.readouterr().err.count("without loading ahead") == 1


@pytest.mark.parametrize("category", [IGNORED, UNNAMED, Category("object"), Category("cell", 3)])
def test_only_special_categories_keep_their_identity(category):
    copy = pickle.loads(pickle.dumps(category))
    assert copy == category and (copy is category) == (category is IGNORED or category is UNNAMED)
