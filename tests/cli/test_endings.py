"""However a command ends, there is no traceback, no half-written file and no lost result."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cvmc.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "softplus.csv"
ESTIMATE = ["estimate", str(EXAMPLE), "--target", "softplus", "--control", "z=0.5"]
CVMC = [sys.executable, "-m", "cvmc"]
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /dev/full")


def run(arguments, stdout):
    return subprocess.run(
        CVMC + arguments, stdout=stdout, stderr=subprocess.PIPE, text=True, env=BUFFERED
    )


def test_ctrl_c():
    # A process that was started in the background inherits a SIGINT that is ignored.
    script = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script += "; runpy.run_module('cvmc', run_name='__main__')"
    process = subprocess.Popen(
        [sys.executable, "-c", script, "estimate", "--target", "y"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    process.stdin.write(b"y\n" + b"1.5\n" * 6_000_000)  # returns once the command is reading
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == b"cvmc: interrupted\n"
    assert process.returncode == 130


def test_a_closed_pipe_is_silent_and_the_report_is_still_written(tmp_path):
    pytest.importorskip("matplotlib")
    reading, writing = os.pipe()
    os.close(reading)
    ended = run([*ESTIMATE, "--report", str(tmp_path / "a.html")], writing)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (141, "")
    assert "softplus" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("arguments", [ESTIMATE, ["--help"]])
def test_a_full_disk_under_standard_output(arguments):
    with Path("/dev/full").open("w") as full:
        ended = run(arguments, full)
    assert ended.returncode == 2
    assert ended.stderr.endswith("No space left on device\n")
    assert ended.stderr.count("\n") == 1


def test_a_full_disk_under_the_report_keeps_the_result_and_the_old_file(
    tmp_path, capsys, monkeypatch
):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pytest.importorskip("matplotlib")
    monkeypatch.setattr(os, "fsync", full)
    old = "<!DOCTYPE html> default-src 'none'; img-src data:;"
    (tmp_path / "a.html").write_text(old)
    assert main([*ESTIMATE, "--report", str(tmp_path / "a.html")]) == 2
    printed = capsys.readouterr()
    assert "2,000 rows" in printed.out
    assert "a.html: No space left" in printed.err
    assert [path.read_text() for path in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize("report", ["missing/a.html", ".", "runs.csv"])
def test_a_bad_report_path_is_refused_before_any_reading(report, tmp_path, command):
    message = command("estimate", "absent.csv", "--target", "y", "--report", tmp_path / report)
    assert str(tmp_path) in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "option", "extra"),
    [("matplotlib", "--report", "plot"), ("distributed", "--scheduler", "dask")],
)
def test_a_missing_extra_names_its_install_command(
    module, option, extra, tmp_path, command, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"[{extra}]" in command(*ESTIMATE, option, tmp_path / "a.html")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"polars", "scipy"}), (ESTIMATE, {"scipy.stats", "pandas", "pyarrow", "rich"})],
)
def test_a_command_loads_only_what_it_needs(arguments, unwanted):
    code = f"import sys, cvmc.cli; cvmc.cli.main({arguments}); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not unwanted & set(loaded.stdout.splitlines()[-1].split())
