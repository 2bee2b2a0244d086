"""An assertion for test suites."""

from typing import Any

from initaudit.api import Report, audit


def assert_well_initialized(model: Any, example_inputs: Any = None, **options: Any) -> Report:
    """Fail with the readable report unless the model passes. Takes what ``audit`` takes."""
    __tracebackhide__ = True  # pytest then shows the caller's line, not this one
    report = audit(model, example_inputs, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report
