"""Running the command line as a user would, and measuring it. Linux or macOS."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    output: str
    cpu_seconds: float


def command(*arguments: str | Path | float) -> Measured:
    """Run `anysize` in a process of its own."""
    return python("-m", "anysize", *arguments)


def python(*arguments: str | Path | float) -> Measured:
    """A child starts with its parent's peak memory, so keep this process small."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: python {' '.join(map(str, arguments))}")
        output.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(time.perf_counter() - started, peak / 1e9, output.read(), usage.ru_utime + usage.ru_stime)


def add_budget(parser: argparse.ArgumentParser, minutes: float) -> None:
    parser.add_argument("--minutes", type=float, default=minutes)
    parser.add_argument("--steps", type=int, help="in place of minutes, where other work shares the machine")


def get_budget(options: argparse.Namespace) -> tuple[str, float]:
    return ("--minutes", options.minutes) if options.steps is None else ("--steps", options.steps)


def evaluation(*arguments: str | Path) -> dict[str, Any]:
    return json.loads(command("evaluate", *arguments, "--json").output)
