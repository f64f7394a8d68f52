"""Users' text on a console."""

from rich.text import Text

from orchestrator.redact import redact


def plain(text: str, style: str = "") -> Text:
    """Return text without markup, and without control characters that would steer a terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in redact(text))
    return Text(shown, style)
