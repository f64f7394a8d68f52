"""Upgrading the events and settings of older journals as they are read.

Nothing is rewritten on disk. A journal may mix formats, since a resume adds today's events to it,
so each step looks at what an event lacks and not at the format of the job.
"""

from collections.abc import Mapping
from typing import Any

from orchestrator.config import variables
from orchestrator.config.direction import infer_mode

Event = dict[str, Any]


class Upgrader:
    """Takes the events of one journal in their order, from the first on."""

    def __init__(self) -> None:
        self._kind = "train"
        self._format = 1
        self._objectives: dict[str, str] = {}
        self._copied: str | None = None
        """The trial that is in `best/`, unless it has run since."""

    def upgrade(self, event: Event) -> list[Event]:
        """The events that a job of today would have recorded in its place."""
        try:
            return self._upgraded(event)
        except KeyError:  # No format lacks that field, and folding the event will refuse it.
            return [event]

    def _upgraded(self, event: Event) -> list[Event]:
        match event.get("event"):
            case "job":
                return [self._job(event)]
            case "opened":
                return [self._opened(event)]
            case "tested":
                return [{"own_metrics": None} | event]
            case "won" if event["trial"] != self._copied:
                # Formats 1 and 2 copied the winner without recording its files.
                self._copied = event["trial"]
                return [event | {"event": "copied", "files": []}, event]
            case "copied":
                self._copied = event["trial"]
            case "leased" if event["trial"] == self._copied:
                self._copied = None
            case "restarted":
                self._copied = None
        return [event]

    def _job(self, event: Event) -> Event:
        absent = {
            "objectives": [[event["metric"], event["mode"]]],
            "python_arguments": {},
            "code_digests": {},
        }
        event = absent | event
        self._kind, self._objectives = event["kind"], dict(event["objectives"])
        self._format = event["format"]
        return event

    def _opened(self, event: Event) -> Event:
        event = {"values": {}, "check_digits": {}, "folder": ""} | event
        if "name" not in event:
            filled = variables.fill(event["settings"], event["values"])
            event["name"] = str(filled.get("name", "experiment"))
        settings = with_first_defaults(event["settings"], self._kind, self._format)
        event["settings"] = upgraded_settings(settings, self._kind, self._objectives)
        return event


def with_first_defaults(settings: dict[str, Any], kind: str, format: int) -> dict[str, Any]:
    """Spell out the defaults that a job of format 1 or 2 began with.

    It compiled nothing. A sweep drew at random, and its ASHA only stopped trials, from their first
    validation on.
    """
    if format >= 3:
        return settings
    if settings.get("run") is None:
        settings = settings | {"train": {"compile": False} | (settings.get("train") or {})}
    if kind != "sweep":
        return settings
    sweep = {"search": "random"} | (settings.get("sweep") or {})
    asha = sweep.get("asha", {})
    if asha is not False and sweep.get("scheduler", "asha") == "asha":
        sweep["asha"] = {"grace": 1, "promote": False} | (asha if isinstance(asha, dict) else {})
    return settings | {"sweep": sweep}


def upgraded_settings(
    settings: dict[str, Any], kind: str, objectives: Mapping[str, str]
) -> dict[str, Any]:
    """A job's settings, spelled so that they mean today what they meant when it began.

    The job keeps the direction of each metric, even where its name now suggests the other one.
    """
    if all(infer_mode(metric) == mode for metric, mode in objectives.items()):
        return settings
    train, sweep = settings.get("train") or {}, settings.get("sweep") or {}
    train_metric = train.get("metric", "val/loss")
    if kind == "train" and settings.get("run") is None:
        mode = train.get("mode") or objectives.get(train_metric)
        return settings | {"train": train | {"mode": mode}}
    named = sweep.get("metric", train_metric)
    metrics = [named] if isinstance(named, str) else named
    if "mode" in sweep or metrics != list(objectives):
        return settings
    modes = dict(objectives)
    if train.get("mode") and train_metric in modes:
        modes[train_metric] = train["mode"]
    listed = list(modes.values())
    return settings | {"sweep": sweep | {"mode": listed if len(listed) > 1 else listed[0]}}
