"""Time small commands, each in a new process: the best of a few runs, after one that fills the caches.

python benchmarks/start_up.py [REPEATS]

To time another revision, put its `src` on PYTHONPATH.
"""

import os
import sys
import tempfile
from pathlib import Path

from measuring import command, python
from survey import draw

STORED = Path(__file__).parents[1] / "tests/stored/format1"


def main() -> None:
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ANYSIZE_CACHE"] = str(folder / "cache")
        draw(folder / "data", 20)
        runs = {
            "import torch": lambda _: python("-c", "import os, torch; os._exit(0)"),
            "check, 20 pairs": lambda _: command("check", folder / "data"),
        }
        for task in ("semantic", "instance", "keypoints"):
            model = STORED / task
            runs[f"predict, {task}"] = lambda number, model=model: command(
                "predict", model, model / "input.png", "--out", folder / f"{model.name}-{number}"
            )
        for title, run in runs.items():
            measured = [run(number) for number in range(repeats + 1)][1:]
            seconds, cpu_seconds = min(one.seconds for one in measured), min(one.cpu_seconds for one in measured)
            print(f"{title}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU")


if __name__ == "__main__":
    main()
