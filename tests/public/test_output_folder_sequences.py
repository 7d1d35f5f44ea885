"""Any sequence of predicting, editing, adding, killing and resuming keeps all that a person wrote."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import anysize
from predicting import STORED, contents, other_model, paint, read_rows, save, write_input

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="a job is killed in a forked process"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

NAMES = st.sampled_from(["a.png", "b.png", "c.png", "sub/a.png"])
JOBS = st.fixed_dictionaries(
    {
        "model": st.sampled_from([0, 0, 1]),
        "batch": st.sampled_from(["first", "first", "second"]),
        "overlay": st.booleans(),
        "resume": st.booleans(),
        "existing": st.sampled_from([{}, {"skip_existing": True}, {"skip_existing": True}, {"overwrite": True}]),
    }
)


@cache
def models(task):
    with tempfile.TemporaryDirectory() as scratch:
        return anysize.load(STORED / task), anysize.load(other_model(task, Path(scratch, "other")))


class OutputFolder(RuleBasedStateMachine):
    task = "semantic"

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.out, self.numbers = self.root / "out", count()
        self.by_hand, self.replaced = {}, []
        self.outputs = {}
        """The models that write each content, found by predicting into an empty folder."""

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize()
    def start(self):
        for batch, name in (("first", "a.png"), ("first", "b.png"), ("second", "c.png")):
            self.add_image(batch, name)
        self.predict({"model": 0, "batch": "first", "overlay": False, "resume": False, "existing": {}})

    @rule(batch=st.sampled_from(["first", "second"]), name=NAMES)
    def add_image(self, batch, name):
        image = write_input(self.task, self.root / batch / name, next(self.numbers))
        for index, model in enumerate(models(self.task)):
            with tempfile.TemporaryDirectory() as fresh:
                model.predict_files(image, fresh, ids=self.task == "instance", overlay=True)
                for data in contents(Path(fresh)).values():
                    self.outputs.setdefault(data, set()).add(index)

    @rule(name=NAMES)
    def draw_mask(self, name):
        pixels = np.random.default_rng(next(self.numbers)).integers(0, 3, (20, 20), dtype=np.uint8)
        self.by_hand[name] = save(self.out / name, pixels).read_bytes()

    @precondition(lambda self: contents(self.out))
    @rule(choice=st.integers(0, 20))
    def edit(self, choice):
        names = list(contents(self.out))
        name, number = names[choice % len(names)], next(self.numbers)
        if name.endswith(".png"):
            paint(self.out / name, number + 3)
        else:
            (self.out / name).write_bytes((self.out / name).read_bytes() + b" " * (number + 1))
        self.by_hand[name] = (self.out / name).read_bytes()

    def run(self, job):
        options = {"overlay": job["overlay"], "resume": job["resume"], "ids": self.task == "instance"}
        model = models(self.task)[job["model"]]
        return model.predict_files(self.root / job["batch"], self.out, **options, **job["existing"])

    def allow_backups(self, job):
        if job["existing"].get("overwrite"):
            now = contents(self.out)
            moved = [name for name, data in self.by_hand.items() if now.get(name) != data]
            self.replaced += [self.by_hand.pop(name) for name in moved]

    @rule(job=JOBS)
    def predict(self, job):
        before = contents(self.out)
        try:
            written = self.run(job)
        except anysize.InputError as error:
            assert "--overwrite" in str(error) and "overwrite" not in job["existing"]
            assert contents(self.out) == before
            return
        self.allow_backups(job)
        now = contents(self.out)
        for path in written:
            if path.suffix == ".csv":
                unedited = {name for name in now if name.endswith(".png") and name not in self.by_hand}
                assert {row["image"] for row in read_rows(path)} >= unedited
            elif path.suffix != ".json":
                assert job["model"] in self.outputs[path.read_bytes()]

    @rule(job=JOBS, operations=st.integers(1, 60))
    def kill(self, job, operations):
        """The job dies, with no clean-up, just before one of its renames, removals or connections to a database."""
        events = count(1)

        def die(event, _):
            if event in ("os.rename", "os.remove", "sqlite3.connect") and next(events) == operations:
                os._exit(9)

        if (child := os.fork()) == 0:
            try:
                sys.addaudithook(die)
                with suppress(anysize.InputError):
                    self.run(job)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, 9)
        self.allow_backups(job)

    @invariant()
    def nothing_by_hand_is_lost(self):
        assert contents(self.out).items() >= self.by_hand.items()
        backups = {path.read_bytes() for path in self.out.glob(".anysize/replaced/**/*") if path.is_file()}
        assert backups.issuperset(self.replaced)

    @invariant()
    def all_predictions_are_whole_and_of_one_model(self):
        now = contents(self.out)
        pictures = [now[name] for name in now if name.endswith((".png", ".jpg")) and name not in self.by_hand]
        assert {0, 1}.intersection(*(self.outputs[data] for data in pictures))


class FolderWithTables(OutputFolder):
    task = "instance"


TestMasks, TestObjects = OutputFolder.TestCase, FolderWithTables.TestCase
TestMasks.settings = settings(max_examples=6, stateful_step_count=15)
TestObjects.settings = settings(max_examples=3, stateful_step_count=15)
