"""Rewrites what the manual takes from the program: the rule pages, and the output of commands.

Run ``python docs/generate.py`` after changing a rule or a report. A test fails until you do.
"""

import io
import os
import re
import shlex
import shutil
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from initaudit.cli.command import run
from initaudit.lint.registry import built_in_rules

ROOT = Path(__file__).parents[1]
_TRANSCRIPT = re.compile(r"(?ms)^```console\n\$ (.*?)\n.*?^```$")


def rule_pages() -> dict[Path, str]:
    rules = built_in_rules().values()
    pages = {ROOT / f"docs/rules/{rule.name}.md": f"{rule.manual}\n" for rule in rules}
    index = [
        "# Rules\n",
        "`initaudit --explain RULE` prints these pages. `python docs/generate.py` writes them from",
        "the rules' docstrings.\n",
        "| Rule | Finds |\n|---|---|",
        *(f"| [`{rule.name}`]({rule.name}.md) | {rule.summary} |" for rule in rules),
    ]
    return pages | {ROOT / "docs/rules/README.md": "\n".join(index) + "\n"}


def _transcript(match: re.Match[str]) -> str:
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        run(shlex.split(match[1], comments=True)[1:])
    return f"```console\n$ {match[1]}\n{output.getvalue()}```"


def with_transcripts(page: Path) -> str:
    """The page, with the real output under the command of each ``console`` block."""
    terminal = mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1", INITAUDIT_TRACEBACK="")
    patient = mock.patch("initaudit.cli.terminal._LOG_PACE", float("inf"))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), terminal, patient:
        shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("*.fixed.*"))
        return _TRANSCRIPT.sub(_transcript, page.read_text(encoding="utf-8"))


def pages() -> dict[Path, str]:
    """What each file of the manual should hold."""
    written = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return rule_pages() | {page: with_transcripts(page) for page in written}


if __name__ == "__main__":
    current = pages()
    (ROOT / "docs/rules").mkdir(exist_ok=True)
    for stale in set(ROOT.glob("docs/rules/*.md")) - current.keys():
        stale.unlink()
    for path, text in current.items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
