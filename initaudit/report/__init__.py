"""One module per output format, each with ``render(run) -> str``."""

#: By the name that ``--output-format`` takes.
MODULES = {
    "text": "text",
    "json": "json_report",
    "sarif": "sarif",
    "github": "github",
    "markdown": "markdown",
    "junit": "junit",
    "html": "page",
}
