"""The order of a table's rows in time: its series, and the holes in them."""

from orchestrator.data.timeline.timeline import Spacing, Timeline, read_timeline

__all__ = ["Spacing", "Timeline", "read_timeline"]
