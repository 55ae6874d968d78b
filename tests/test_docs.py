"""Every example in the README and the manual runs, and prints what the page shows.

A page's `python` blocks run in order in one namespace, and a `text` block straight after one is its
output. In a `console` block, each `$ cvmc …` line is followed by its output. `...` matches
anything. A page with `<!-- needs: a b -->` is skipped where those modules are missing. With
CVMC_UPDATE_DOCS=1, outputs that differ are rewritten.
"""

import contextlib
import doctest
import io
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"|^\$ (?P<command>cvmc (?:\\\n|[^\n])*)\n(?P<shown>.*?)(?=^\$ |^```)",
    re.MULTILINE | re.DOTALL,
)


def run_python(code, namespace, page):
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"\[[a-z-]+\] ")
        exec(compile(code, str(page), "exec"), namespace)
    return printed.getvalue()


def run_command(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command,
        shell=True,
        env={**os.environ, "PATH": path, "COLUMNS": "100"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    text = updated = page.read_text(encoding="utf-8")
    for needs in re.findall(r"<!-- needs: (.*?) -->", text):
        for module in needs.split():
            pytest.importorskip(module)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace, stale = {"__name__": "__main__"}, []
    for example in EXAMPLE.finditer(text):
        if example["code"] is not None:
            group, actual = "printed", run_python(example["code"], namespace, page)
        else:
            group, actual = "shown", run_command(example["command"])
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        expected = example[group]
        if expected is not None and not doctest.OutputChecker().check_output(
            expected, actual, flags
        ):
            stale.append((example.span(group), expected, actual))
    if os.environ.get("CVMC_UPDATE_DOCS"):
        for (start, end), _, actual in reversed(stale):
            updated = updated[:start] + actual + updated[end:]
        page.write_text(updated, encoding="utf-8")
    else:
        assert [actual for _, _, actual in stale] == [expected for _, expected, _ in stale]


def test_every_finding_is_explained():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    explained = set(
        re.findall(r"^\| `([a-z-]+)`", (ROOT / "docs/findings.md").read_text("utf-8"), re.M)
    )
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', source)) <= explained
    assert [code for code in explained if f'"{code}"' not in source] == []
