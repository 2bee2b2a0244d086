"""What tests of several parts share."""

from initaudit.analysis.pipeline import analyse
from initaudit.lint.engine import judge
from initaudit.lint.rule import History
from initaudit.lint.settings import Settings
from initaudit.lint.summary import summarize


def check(model, settings=Settings(), history=History()):  # noqa: B008
    """The result for a ``Model``, without the files that the command reads around it."""
    return summarize(judge(analyse(model, settings.hints), settings, history), settings)
