"""Windows' file semantics, emulated: an open file cannot be replaced or deleted, and `mmap` moves a file's position."""

import mmap
import os
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import anysize
from anysize.geometry import Window
from anysize.io.disk_copy import copy_to_disk
from anysize.structures.raster import ArrayRaster
from drawn import TINY, write_discs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it lists open files as Linux does")


@pytest.fixture
def locks(monkeypatch):
    """Maps a file's name to how many more times another program makes replacing or deleting it fail."""
    held, real_mmap = {}, mmap.mmap

    def guard(function, count):
        def guarded(*arguments, **options):
            in_use = {file.path for file in psutil.Process().open_files()}
            in_use.update(Path("/proc/self/maps").read_text().split())
            for path in map(Path, arguments[:count]):
                is_held = path.exists() and held.get(path.name, 0) > 0
                if is_held:
                    held[path.name] -= 1
                if is_held or (str(path.absolute()) in in_use and not path.name.endswith("lock")):
                    raise PermissionError(13, "The process cannot access the file", str(path))
            return function(*arguments, **options)

        return guarded

    def map_file(descriptor, *arguments, **options):
        if descriptor != -1:
            os.lseek(descriptor, 0, os.SEEK_SET)
        return real_mmap(descriptor, *arguments, **options)

    for name, count in (("replace", 2), ("rename", 2), ("unlink", 1)):
        monkeypatch.setattr(os, name, guard(getattr(os, name), count))
    monkeypatch.setattr(mmap, "mmap", map_file)
    return held


def train(folder, steps, **options):
    settings = TINY | {"train.validate_every": 2}
    return anysize.train(
        folder / "data", out=folder / "run", model="unet-plain", pretrained=False, steps=steps, set=settings, **options
    )


def test_a_run_outlasts_a_log_in_excel_and_a_virus_scanner(tmp_path, locks):
    write_discs(tmp_path / "data")
    locks |= {"loss.csv": 1000, "checkpoint.safetensors": 2}
    train(tmp_path, 4)
    assert locks["loss.csv"] < 1000 and locks["checkpoint.safetensors"] == 0
    locks.clear()
    train(tmp_path, 6, resume=True)
    assert len((tmp_path / "run/logs/loss.csv").read_text().splitlines()) == 7


def test_a_loaded_model_and_its_outputs_keep_no_file_open(tmp_path, locks):
    write_discs(tmp_path / "data")
    train(tmp_path, 2)
    model = anysize.load(tmp_path / "run")
    image = next((tmp_path / "data").rglob("*.bmp"))
    for _ in range(2):
        [mask] = model.predict_files(image, tmp_path / "out")
    train(tmp_path, 4, resume=True)
    assert mask.exists() and model.predict(image).labels.shape == (45, 58)


def test_an_output_that_stays_open_elsewhere_is_named_as_the_cause(tmp_path, locks, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    write_discs(tmp_path / "data")
    (tmp_path / "check.html").write_text("")
    locks["check.html"] = 1000
    with pytest.raises(anysize.InputError, match="open in another program"):
        anysize.check(tmp_path / "data", report=tmp_path / "check.html")


def test_reading_one_large_image_does_not_misplace_the_pixels_of_another(locks):
    images = [np.random.default_rng(seed).integers(0, 256, (40, 9000, 1), np.uint8) for seed in range(2)]
    first, second = (copy_to_disk(ArrayRaster(image), "image") for image in images)
    first.read()
    scratch, readers = first._allocation.scratch, []

    class InterruptedFile:
        """Lets another thread read between this thread's seek and its write."""

        def __init__(self, file):
            self.file, self.seek, self.fileno = file, file.seek, file.fileno

        def write(self, data):
            readers.append(threading.Thread(target=first.read))
            readers[-1].start()
            readers[-1].join(0.2)
            return self.file.write(data)

    scratch.file = InterruptedFile(scratch.file)
    try:
        assert np.array_equal(second.read(), images[1])
    finally:
        scratch.file = scratch.file.file
    for reader in readers:
        reader.join()
    assert np.array_equal(first.read(), images[0])
    assert np.array_equal(first.read(Window(3, 8500, 30, 7)), images[0][3:33, 8500:8507])
