"""Running the command line as a user would, and measuring it. Linux or macOS."""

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
        return Measured(time.perf_counter() - started, peak / 1e9, output.read())


def evaluation(*arguments: str | Path) -> dict[str, Any]:
    return json.loads(command("evaluate", *arguments, "--json").output)
