"""How often the 95% confidence intervals cover the truth, for the real scorers on simulated models.

    python benchmarks/intervals.py [--task semantic] [--trials 200]

A cell is the coverage in per cent and, in brackets, the median width. Samples with too few images for an interval are
left out. "difference" is the interval of `compare` for the primary metric of two equally good models. The last column
treats each image as independent, to show what resampling by source is for.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_scores import TASKS, Population, count_coverage

SOURCES = (3, 10, 40)
SCENARIOS = {
    "two fair models, about 6 images a source": (250, 6, [1.2, 1.2]),
    "a very good model, about 6 images a source": (250, 6, [4.0]),
    "a very good model, 1 image a source": (800, 1, [4.0]),
}
"""The sources of the population, their mean number of images, and each model's log odds of finding an object."""


def format_cell(rows: np.ndarray | None) -> str:
    return "-" if rows is None else f"{100 * rows[:, 0].mean():.1f} ({np.median(rows[:, 1]):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(TASKS), action="append")
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    for task in arguments.task or TASKS:
        for title, scenario in SCENARIOS.items():
            population = Population(task, *scenario, seed=1)
            columns = {f"{size} sources": count_coverage(population, size, arguments.trials) for size in SOURCES}
            columns["10, by image"] = count_coverage(population, 10, arguments.trials // 4, by_source=False)
            print(f"\n{task}, {title}\n{'':30}{'truth':>7}" + "".join(f"{heading:>14}" for heading in columns))
            for key, truth in (population.truths[0] | {"difference": 0}).items():
                if any(key in column for column in columns.values()):
                    cells = "".join(f"{format_cell(column.get(key)):>14}" for column in columns.values())
                    print(f"{key:30}{truth:7.1f}{cells}", flush=True)


if __name__ == "__main__":
    main()
