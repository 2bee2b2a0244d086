"""From arguments to an exit status, with a sentence and never a traceback for what goes wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from initaudit.cli import terminal
from initaudit.cli.batch import Batch, complain
from initaudit.cli.options import Flags, command
from initaudit.errors import UsageError
from initaudit.lint import settings_values as values
from initaudit.lint.registry import documented_rules


def _dispatch(**parsed: Any) -> int:
    flags = Flags(**parsed)
    if flags.list_rules:
        width = max(map(len, documented_rules()))
        rules = documented_rules().values()
        terminal.show("\n".join(f"{rule.name:<{width}}  {rule.summary}" for rule in rules))
        return 0
    if flags.explain is not None:
        terminal.show(documented_rules()[values.rule(flags.explain)].manual)
        return 0
    flags.check()
    return Batch(flags).run()


def run(arguments: Sequence[str]) -> int:
    """Run the command in this process, and return its exit status."""
    built = command(_dispatch)
    try:
        # Not click's own ``main``, which turns a closed pipe and Ctrl-C into "findings" (1).
        with built.make_context("initaudit", list(arguments)) as context:
            status: int = built.invoke(context)
            return status
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        complain(UsageError(error.format_message()))
    except Exception as error:
        complain(error)
    return 2
