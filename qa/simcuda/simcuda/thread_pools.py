"""Gives each job of a `ThreadPoolExecutor` a clock of its own, so its waits hold nobody else up.

A job starts when it has been submitted and a worker is free. Its time reaches another thread
through its future's result, or through an event that it has recorded.
"""

import concurrent.futures
import heapq
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import native

in_program_order = False  # each job really runs as it is submitted, which makes times repeatable
_submit, _result = ThreadPoolExecutor.submit, Future.result
_lock = threading.Lock()


def submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    free_at = vars(pool).setdefault("_simulated_free_at", [0.0] * pool._max_workers)
    times = [native.lib.sim_now()]

    def run() -> Any:
        with _lock:
            native.lib.sim_set_own_time(max(times[0], heapq.heappop(free_at)))
        try:
            return function(*args, **kwargs)
        finally:
            times.append(native.lib.sim_now())
            native.lib.sim_set_own_time(-1)
            with _lock:
                heapq.heappush(free_at, times[-1])

    native.lib.sim_count_jobs(1)
    future: Any = _submit(pool, run)
    future._simulated_times = times
    future.add_done_callback(lambda _: native.lib.sim_count_jobs(-1))
    if in_program_order:
        concurrent.futures.wait([future])
    return future


def result(future: Future[Any], timeout: float | None = None) -> Any:
    try:
        return _result(future, timeout)
    finally:
        native.lib.sim_wait_until(getattr(future, "_simulated_times", [0.0])[-1])
        del future  # or an error's traceback would make a cycle


def install() -> None:
    ThreadPoolExecutor.submit, Future.result = submit, result
