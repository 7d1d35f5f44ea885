"""Curves for TensorBoard."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from anysize.io.atomic import writing


class Curves:
    """Points from `first_step` on hide those that an earlier command logged there.

    Events are written at once, and not by torch's thread: that one loses them in a kill, and crashes on a full disk.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        with writing(folder):
            self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb", buffering=0))
        self._write(first_step, file_version="brain.Event:2")
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, values: dict[str, float]) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=Summary(value=points))

    def close(self) -> None:
        self._records.close()

    def _write(self, step: int, **content: Any) -> None:
        with suppress(OSError):  # there may be room again by the next checkpoint, which stops the run if not
            self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
