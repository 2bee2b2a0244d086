"""The optional packages that running a model needs."""

from importlib.util import find_spec

from initaudit.errors import UsageError


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}: pip install 'initaudit[probe]'")
