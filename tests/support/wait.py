"""Polling, so that no test depends on how busy the machine is."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(
    read: Callable[[], T],
    until: Callable[[T], object] = bool,
    *,
    timeout: float = 60,
    interval: float = 0.05,
) -> T:
    """Returns the first value that passes `until`. Past the deadline, fails with the last."""
    deadline = time.monotonic() + timeout
    while not until(value := read()):
        if time.monotonic() > deadline:
            raise AssertionError(f"after {timeout} s, still {value!r}")
        time.sleep(interval)
    return value
