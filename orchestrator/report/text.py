"""Users' text on a console."""

from rich.text import Text

from orchestrator.redact import redact


def plain(text: str, style: str = "") -> Text:
    """Without markup, and without the control characters that would steer a terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in redact(text))
    return Text(shown, style)
