"""In a checkout, points ``initaudit.rules`` at ``rules/``. A wheel holds the folder itself."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "rules")]
