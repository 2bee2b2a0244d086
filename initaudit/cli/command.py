"""From arguments to an exit status, with a sentence and never a traceback for what goes wrong."""

import os
from collections.abc import Sequence

import click

from initaudit.cli import terminal
from initaudit.cli.batch import Batch, complain
from initaudit.cli.options import Flags, command
from initaudit.errors import UsageError
from initaudit.lint.registry import all_rules
from initaudit.settings import values
from initaudit.version import __version__


def _dispatch(context: click.Context) -> int:
    flags = Flags(**context.params)
    if flags.help:
        terminal.show(context.get_help())
    elif flags.version:
        terminal.show(f"initaudit {__version__}")
    elif flags.list_rules:
        width = max(map(len, all_rules()))
        rules = all_rules().values()
        terminal.show("\n".join(f"{rule.name:<{width}}  {rule.summary}" for rule in rules))
    elif flags.explain is not None:
        terminal.show(all_rules()[values.rule(flags.explain)].manual)
    else:
        flags.check()
        return Batch(flags).run()
    return 0


def _parsed(arguments: Sequence[str]) -> click.Context:
    """pre-commit appends file names with no ``--`` before them, and one may start with a dash."""
    parser = command()
    options = {"-", "--", *(name for parameter in parser.params for name in parameter.opts)}
    spelled = [
        f"./{x}" if x.startswith("-") and x not in options and os.path.lexists(x) else x
        for x in arguments
    ]
    return parser.make_context("initaudit", spelled, max_content_width=100)


def run(arguments: Sequence[str]) -> int:
    """Run the command in this process, and return its exit status."""
    try:
        # Not click's own ``main``, which turns a closed pipe and Ctrl-C into "findings" (1).
        return _dispatch(_parsed(arguments))
    except click.ClickException as error:
        complain(UsageError(error.format_message()))
    except Exception as error:
        complain(error)
    return 2
