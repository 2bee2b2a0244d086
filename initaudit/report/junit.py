"""JUnit XML: a test case for each model, so that a CI server can follow it from run to run."""

from xml.etree import ElementTree as xml

from initaudit.report import text, wording
from initaudit.report.outcome import Run
from initaudit.report.wording import printable


def _case(suite: xml.Element, path: str) -> xml.Element:
    return xml.SubElement(suite, "testcase", classname="initaudit", name=printable(path))


def render(run: Run) -> str:
    totals = {
        "name": "initaudit",
        "tests": str(len(run.outcomes) + len(run.failures)),
        "failures": str(sum(not outcome.result.ok for outcome in run.outcomes)),
        "errors": str(len(run.failures)),
    }
    root = xml.Element("testsuites", totals)
    suite = xml.SubElement(root, "testsuite", totals)
    for outcome in run.outcomes:
        result, case = outcome.result, _case(suite, outcome.result.path)
        if result.ok:
            body = xml.SubElement(case, "system-out")
        else:
            rules = dict.fromkeys(
                f.rule for f in result.findings if f.severity >= result.settings.fail_on
            )
            message = f"{wording.tally(outcome)}: {', '.join(rules)}"
            body = xml.SubElement(case, "failure", message=message)
        body.text = text.render(Run([outcome]), text.Look(layers="none"))
    for path, message in run.failures:
        xml.SubElement(_case(suite, path), "error", message=printable(message))
    xml.indent(root)
    # Character references make it right under any encoding of stdout.
    document = xml.tostring(root, "us-ascii").decode()
    return wording.without_ci_commands(f'<?xml version="1.0" encoding="UTF-8"?>\n{document}')
