"""Runs array work on every core, with BLAS held to one thread in each."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np

T = TypeVar("T")

#: Beyond this, threads only queue for the interpreter lock and for memory.
MOST_THREADS = 16


class _Helper(threading.Thread):
    """A thread that ``run_all`` started."""


class _HandedBack(BaseException):
    """The job has to start again in the caller's thread."""


def require_callers_thread() -> None:
    """Call this before using a device. MPS crashes under several threads, and CUDA gives each its
    own stream and workspace."""
    if isinstance(threading.current_thread(), _Helper):
        raise _HandedBack


def _single_blas_thread() -> AbstractContextManager[object]:
    if os.environ.get("OPENBLAS_NUM_THREADS") == "1":
        return nullcontext()
    from threadpoolctl import threadpool_limits

    limit: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limit


def run_all(work: Callable[[T], None], jobs: Sequence[T]) -> None:
    """Call ``work`` on each job, in this thread and others. The first error stops them all.

    A job that calls ``require_callers_thread`` must have had no effect until then.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    others = min(cores or 1, MOST_THREADS, len(jobs)) - 1
    pending = iter(jobs)
    errors: list[BaseException] = []
    handed_back: list[T] = []

    def drain() -> None:
        try:
            for job in pending:
                if errors:
                    return
                try:
                    work(job)
                except _HandedBack:
                    handed_back.append(job)
        except BaseException as error:
            errors.append(error)

    # Once glibc has freed a block this large, it keeps smaller ones for reuse. Until then it hands
    # each chunk's buffers back to the kernel, which has to clear them again for the next.
    np.empty(16 << 20, np.uint8)
    threads = [_Helper(target=drain, daemon=True) for _ in range(others)]
    with _single_blas_thread() if threads else nullcontext():
        for thread in threads:
            thread.start()
        drain()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    for job in handed_back:
        work(job)
