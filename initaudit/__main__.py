"""The process around the command: what must happen before NumPy loads, and how it ends."""

import gc
import os
import signal
import sys
from contextlib import suppress

INTERRUPTED = 130
_RUNS_A_MODEL = ("--model", "--probe", "--declared-models")


def main() -> None:
    """Run the command, and exit with its status."""
    if not any(argument.startswith(_RUNS_A_MODEL) for argument in sys.argv[1:]):
        # The analysis runs a thread on each core; BLAS's own would only compete with them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and graphs make many objects and few cycles, so looking for them is wasted time.
    gc.set_threshold(1_000_000)
    # A cancelled CI job or a closed terminal then cleans up as Ctrl-C does.
    for name in ("SIGTERM", "SIGHUP"):
        # Under nohup a hangup is ignored, and stays so. Windows has none.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        from initaudit.cli.command import run

        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may be gone
            print("initaudit: interrupted", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)  # without waiting for threads that are still reading
    if "torch" not in sys.modules:  # whose extensions would report their objects as leaked
        gc.freeze()  # spares the interpreter a last collection
    sys.exit(status)


if __name__ == "__main__":
    main()
