"""Errors that a user can act on. The command prints their one sentence and exits 2."""


class InitauditError(Exception):
    """Base of every error whose message is meant for the user."""


class ReadError(InitauditError):
    """A file could not be audited. The message names the file and the cause."""


class NotAModelError(ReadError):
    """The file is intact, or of a foreign kind, and holds no weights."""


class UsageError(InitauditError):
    """An option, a setting or an argument is wrong."""


class ModelCodeError(InitauditError):
    """The user's own code raised while it was built or run."""
