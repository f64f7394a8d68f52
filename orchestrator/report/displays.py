"""A job's progress in several places at once: on the terminal, and in its log."""

from rich.console import RenderableType

from orchestrator.report.console import Progress
from orchestrator.runs.state import Event


class Displays:
    def __init__(self, *displays: Progress) -> None:
        self._displays = displays

    def say(self, text: str, style: str = "") -> None:
        for display in self._displays:
            display.say(text, style)

    def show(self, content: RenderableType) -> None:
        for display in self._displays:
            display.show(content)

    def on_event(self, event: Event) -> None:
        for display in self._displays:
            display.on_event(event)

    def tick(self) -> None:
        for display in self._displays:
            display.tick()

    def close(self) -> None:
        for display in self._displays:
            display.close()
