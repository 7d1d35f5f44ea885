"""Lock files, which keep two processes from writing to one folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def hold_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock the file `path` within the block, and yield whether that was possible.

    Some cluster file systems have no locks, and the block then runs without one. If another process holds the lock
    and `wait` is false, raise TimeoutError.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=-1 if wait else 0))
            is_locked = True
        except NotImplementedError:
            is_locked = False
        yield is_locked
