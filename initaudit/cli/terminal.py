"""The command's two streams: the report on stdout, progress and errors on stderr."""

import io
import os
import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

from initaudit.errors import UsageError
from initaudit.report.wording import printable, printable_lines, without_ci_commands

#: Seconds before progress first shows and between its updates: on a terminal, and in a log.
_TERMINAL_PACE, _LOG_PACE = 0.4, 5.0


def wants_color() -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout is not None and sys.stdout.isatty())


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # the caller closed it
        return
    try:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        stream.write(text)
        stream.flush()
    except OSError:
        # Python would try the rest again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def show(text: str) -> None:
    """Print to stdout. A reader that has seen enough, such as ``head``, changes no verdict."""
    try:
        _write(sys.stdout, f"{text}\n" if text else "")
    except BrokenPipeError:
        pass
    except OSError as error:
        raise UsageError(f"the report cannot be written: {error.strerror}") from None


def _aside(text: str) -> None:
    with suppress(OSError):  # there is nowhere left to report that
        _write(sys.stderr, text)


def say(message: str) -> None:
    """One line on stderr."""
    _aside(without_ci_commands(f"initaudit: {printable(message)}\n"))


def say_lines(message: str) -> None:
    """For text whose line breaks are its own, such as a traceback."""
    _aside(without_ci_commands(f"initaudit: {printable_lines(message)}\n"))


class Progress:
    """Silent on quick work. On a terminal it redraws one line; in a log it adds a few."""

    def __init__(self) -> None:
        self._redraws = sys.stderr is not None and sys.stderr.isatty()
        self._pace = _TERMINAL_PACE if self._redraws else _LOG_PACE
        self._due = time.monotonic() + self._pace
        self._lock = threading.Lock()
        self._label, self._drawn = "", 0

    def begin(self, name: str, index: int, total: int) -> None:
        self._label = f"[{index + 1}/{total}] " * (total > 1) + printable(name)[-50:]
        self(0, 1)

    def __call__(self, done: int, total: int) -> None:
        with self._lock:
            if time.monotonic() < self._due:
                return
            self._due = time.monotonic() + self._pace
            line = f"{self._label}: {done / max(total, 1):.0%}"
            if self._redraws:
                _aside(f"\r{line:<{self._drawn}}")
                self._drawn = len(line)
            else:
                say(line)

    def clear(self) -> None:
        if self._drawn:
            _aside(f"\r{'':<{self._drawn}}\r")
            self._drawn = 0
