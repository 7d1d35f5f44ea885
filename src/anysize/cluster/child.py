"""The program of a process that `--devices` started."""

import json
import os
import threading
import time
from contextlib import suppress

import psutil
import torch

from anysize.cluster.joining import seated
from anysize.cluster.meeting import meet
from anysize.cluster.seats import Seat
from anysize.progress import console


def _end_with(parent: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def main(parent: str, seat_text: str, place: str, threads: str) -> None:
    threading.Thread(target=_end_with, args=[int(parent)], daemon=True).start()
    console.quiet = True
    torch.set_num_threads(int(threads))
    seat = Seat(**json.loads(seat_text))
    store = meet(seat, place, {})
    with suppress(Exception), seated(seat, store, {}) as group:  # the parent reports what went wrong
        group.follow()
    os._exit(0)
