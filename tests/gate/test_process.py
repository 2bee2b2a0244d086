"""The command as a process: what it loads, and how it ends."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gate.support import COMMAND, environment, save, with_nan

pytestmark = pytest.mark.usefixtures("folder")
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def run(*arguments, command=COMMAND, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([*command, *arguments], text=True, check=False, **options)


def patched(code):
    """The command, after some code that sets the scene."""
    return [sys.executable, "-c", f"{code}\nfrom initaudit.__main__ import main\nmain()"]


def test_a_file_is_audited_without_the_heavy_imports():
    spy = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    loaded = set(run("xavier.safetensors", command=patched(spy)).stderr.split())
    assert "numpy" in loaded
    assert not loaded & {"torch", "onnx", "onnxruntime", "ml_dtypes", "xml", "initaudit.fix.plan"}


def test_importing_the_package_loads_no_numpy():
    code = "import sys, initaudit.__main__; sys.exit('numpy' in sys.modules)"
    assert run(command=[sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("argument", "status"), [("he.safetensors", 0), ("nan.safetensors", 1), ("--help", 0)]
)
def test_a_closed_pipe_keeps_the_verdict(argument, status):
    reader, writer = os.pipe()
    os.close(reader)
    ran = run(argument, stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (status, "")


@needs_full_device
def test_a_full_stdout_is_an_error():
    with Path("/dev/full").open("w") as full:
        ran = run("he.safetensors", stdout=full)
    assert ran.returncode == 2
    assert ran.stderr == "initaudit: error: the report cannot be written: No space left on device\n"


def test_a_report_that_does_not_fit_leaves_the_old_one(folder):
    Path("report").write_text("old")
    before = set(folder.iterdir())
    ran = run(
        "he.safetensors",
        "--output-file=report",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        env=environment(PYTHONDONTWRITEBYTECODE="1"),
    )
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert (Path("report").read_text(), set(folder.iterdir())) == ("old", before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_ctrl_c_or_a_cancelled_job_while_values_are_read(number):
    scene = f"""
import os
from initaudit.formats.stored import StoredTensor
chunks, once = StoredTensor.chunks, iter([True])
def interrupted(*arguments):
    if next(once, False):
        os.kill(os.getpid(), {number:d})
    return chunks(*arguments)
StoredTensor.chunks = interrupted
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
"""
    ran = run("he.safetensors", command=patched(scene))
    assert (ran.returncode, ran.stdout, ran.stderr) == (130, "", "initaudit: interrupted\n")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_file_does_not_stop_the_others():
    Path("he.safetensors").chmod(0)
    ran = run("he.safetensors", "nan.safetensors")
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert "nan.safetensors: failed" in ran.stdout


def test_an_ascii_terminal_gets_escapes():
    save("größe.safetensors", with_nan("重み"))
    ran = run("größe.safetensors", env=environment(PYTHONIOENCODING="ascii"))
    assert (ran.returncode, ran.stderr) == (1, "")
    assert ran.stdout.startswith("gr\\xf6\\xdfe.safetensors: failed")
