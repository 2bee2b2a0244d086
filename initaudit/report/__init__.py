"""One module per output format, each with ``render(run) -> str``."""

#: By the name that ``--output-format`` takes.
MODULES = {name: name for name in ("text", "json", "sarif", "github", "markdown", "junit", "html")}
MODULES |= {"json": "json_report", "html": "page"}
