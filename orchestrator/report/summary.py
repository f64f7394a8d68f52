"""A job's leaderboard, winner and errors on a console. Users' text is never read as markup."""

import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from orchestrator.failure import without_command
from orchestrator.programs.output import TAIL_LINES
from orchestrator.report.ablation import overview
from orchestrator.report.baselines import comparison
from orchestrator.report.table_formats import as_lines
from orchestrator.report.text import PIPE_WIDTH, clock, near, plain, scores, tally
from orchestrator.runs import layout
from orchestrator.runs.display import show
from orchestrator.runs.leaderboard import Row, leaderboard
from orchestrator.runs.result import all_metrics
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder
from orchestrator.tracking.uri import default_uri

_SUMMARY_ROWS = 10
_TAIL_BYTES = 4000
_STYLES = {"running": "cyan", "completed": "green", "stopped": "dim", "pending": "dim"}
_GAP = 2


def summary(state: JobState, run: Folder) -> RenderableType:
    """Show how the job stands, who leads, and what to type next."""
    title = f"{state.name}: {state.status} after {clock(state.seconds)}, {tally(state)}"
    if state.status == "waiting":
        title = f"{state.name}: waiting, {tally(state)}"
    parts: list[RenderableType] = [plain(title, "bold")]
    if state.reason:
        parts.append(plain(state.reason, "yellow"))
    ablation = overview(state)
    if state.kind == "sweep" and state.trials and not (ablation and state.status == "finished"):
        parts += ["", console_leaderboard(state, _SUMMARY_ROWS)]
    if ablation:
        lines = as_lines(ablation, width=shutil.get_terminal_size((PIPE_WIDTH, 0)).columns)
        parts += ["", plain("\n".join(lines))]
    parts.append(plain("\n".join(["", *_confirmation(state), *_winner(state)])))
    return Group(*parts, *_baselines(state), plain("\n".join(["", *_next_steps(state, run)])))


def problems(state: JobState, run: Folder) -> list[Text]:
    """Return each distinct error or cause of divergence, with the trials that met it."""
    trials_by_text: dict[str, list[str]] = {}
    for trial in state.trials.values():
        text = trial.error
        if not text and trial.status in ("diverged", "pending"):
            text = trial.reason
        if text:
            trials_by_text.setdefault(without_command(text), []).append(trial.key)
    found = []
    for text, keys in trials_by_text.items():
        text = state.trials[keys[0]].error or text
        folder, log = layout.trial_folder(run, state.kind, keys[0]), layout.output_log()
        # An error of the code has the end of its output in it already.
        if state.trials[keys[0]].cause in ("input", "machine") and folder.exists(log):
            tail = (
                folder.read(log)[-_TAIL_BYTES:].decode(errors="replace").splitlines()[-TAIL_LINES:]
            )
            text = "\n".join([*tail, text])
        found.append(f"Trial {', '.join(keys)}:\n{text}\n")
    if state.error and without_command(state.error) not in trials_by_text:
        found.append(f"{state.error}\n")
    return [plain(text, "red") for text in found]


def _confirmation(state: JobState) -> list[str]:
    if not state.confirmation or state.variants:
        return []
    ranking = state.confirmation["ranking"]
    lines = [f"{state.metric} on fresh seeds (mean ± standard deviation):"]
    for entry in ranking:
        spread = "a run gave no score"
        if entry["mean"] is not None:
            spread = f"{show(entry['mean'])} ± {entry['std']:.2g}"
        lines.append(f"  trial {entry['trial']}: {spread}")
    if state.runs_program and ranking[0]["std"] == 0:
        lines.append("All seeds gave the very same score. Seed the code with trial.seed.")
    if tied := state.confirmation["tied_with"]:
        names = " and ".join(map(str, [ranking[0]["trial"], *tied]))
        lines.append(f"Trials {names} cannot be told apart with this many seeds.")
    return [*lines, ""]


def _winner(state: JobState) -> list[str]:
    best = state.best
    if best is None or best.best_step is None:
        return ["No trial has all its folds." if state.ranked() else "No trial has a score."]
    word = "Winner" if state.status == "finished" else "Best so far"
    who = f"{word}: trial {best.number}" if state.kind == "sweep" else "Best model:"
    if best.variant:
        who += f" ({best.variant})"
    heading = f"{who} at step {best.best_step}"
    if state.seeds > 1:
        heading += " of its first seed"
    lines = [heading, f"  {scores(all_metrics(state, best), state.metric)}"]
    lines += [f"  {key}: {show(value)}" for key, value in best.params.items()]
    if len(state.objectives) > 1:
        lines.append(f"Pareto front: trial {', '.join(trial.key for trial in state.pareto())}")
    return lines


def _baselines(state: JobState) -> list[RenderableType]:
    """Show the baselines with a line for each metric, since there may be many of those."""
    if not (found := comparison(state)):
        return []
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Baselines", overflow="fold")
    for row in found.rows:
        table.add_column(row.title, justify="right", overflow="fold")
    for name in found.columns:
        cells = [
            plain(show(row.metrics.get(name, "")), "yellow" if name in row.better else "")
            for row in found.rows
        ]
        table.add_row(plain(name), *cells)
    parts: list[RenderableType] = [""]
    if found.rows:
        parts.append(table)
    parts += [plain(sentence, "yellow" if found.beaten else "") for sentence in found.verdict]
    parts += [plain(note) for note in found.notes]
    return parts


def _next_steps(state: JobState, run: Folder) -> list[str]:
    folder = shlex.quote(near(run))
    if state.is_live:
        return [f"Folder: {near(run)}"]
    if state.status != "finished":
        if state.can_go_on:
            advice = f"orchestrator resume {folder}"
        elif state.runs_program:
            advice = "try a lower rate"
        else:
            advice = "try a lower optimizer.lr"
        return [f"Log:  {near(_most_useful_log(state, run))}", f"Next: {advice}"]
    lines = [f"Report: {near(run / layout.REPORT)}"]
    if state.compares_means:
        lines.append(f"Table:  orchestrator table {folder} -o table.tex")
    if state.runs_program:
        return [*lines, f"Files:  {near(run / layout.BEST)}"]
    lines.append(f"Model:  {near(run / layout.BEST)}")
    lines.append(f"Next:   orchestrator predict {folder} DATA -o predictions.csv")
    if state.tracking_uri == default_uri():
        lines.append("        orchestrator ui")
    elif state.tracking_uri == layout.own_store(run):
        lines.append(f"        orchestrator ui {folder}")
    return lines


def _most_useful_log(state: JobState, run: Folder) -> Folder:
    """Return the output of a program's first failed trial, or else the job's log."""
    if state.runs_program:
        for trial in state.trials.values():
            if trial.error:
                return layout.trial_folder(run, state.kind, trial.key) / layout.output_log()
    return run / layout.LOG


class _Column:
    def __init__(self, title: str, cells: Sequence[Text], align: Literal["left", "right"]) -> None:
        self.lines = [_cell(title, "bold"), *cells]
        self.width = max(line.cell_len for line in self.lines)
        for line in self.lines:
            line.align(align, self.width)


@dataclass(frozen=True)
class ConsoleLeaderboard:
    trial: _Column
    progress: list[_Column]
    """The status and the steps."""
    metrics: list[_Column]
    """The metrics' columns, with the deciding one first."""
    keys: list[_Column]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        shown = [self.trial, self.metrics[0]]
        room = options.max_width - (self.trial.width + _GAP + self.metrics[0].width)
        for column in [*self.progress, *self.metrics[1:], *self.keys]:
            if _GAP + column.width <= room:
                room -= _GAP + column.width
                shown.append(column)
        every = [self.trial, *self.progress, *self.metrics, *self.keys]
        for cells in zip(*(column.lines for column in every if column in shown), strict=True):
            line = Text(" " * _GAP).join(cells)
            line.rstrip()
            yield line
        if hidden := sum(column not in shown for column in self.keys):
            keys = "key is" if hidden == 1 else "keys are"
            yield Text(f"{hidden} more {keys} in result.json.", "dim")


def console_leaderboard(state: JobState, most: int) -> ConsoleLeaderboard:
    """Draw the best trials, and whichever are running."""
    board = leaderboard(state)
    running = [row for row in board.rows[most:] if row.trial.status == "running"]
    rows = board.rows[:most] + running[:most]
    trials = [row.trial for row in rows]
    metrics = list(state.objectives)
    if rows and rows[0].metric("val/accuracy").text and "val/accuracy" not in metrics:
        metrics.append("val/accuracy")
    statuses = [Text(trial.shown_status, _STYLES.get(trial.status, "red")) for trial in trials]
    return ConsoleLeaderboard(
        trial=_Column("trial", [Text(trial.key) for trial in trials], "right"),
        progress=[
            _Column("status", statuses, "left"),
            _Column("steps", [Text(str(trial.steps)) for trial in trials], "right"),
        ],
        metrics=[
            _Column(name, [_cell(row.metric(name).text) for row in rows], "right")
            for name in metrics
        ],
        keys=_key_columns(board.keys, rows),
    )


def _key_columns(all_keys: Sequence[str], rows: Sequence[Row]) -> list[_Column]:
    """Return the columns of the settings, first those in which the trials differ."""
    keys = [key for key in all_keys if any(row.param(key).text for row in rows)]
    values = {key: [row.param(key).text for row in rows] for key in keys}
    titles = _titles(keys)
    keys.sort(key=lambda key: len(set(values[key])) == 1)
    return [_Column(titles[key], [_cell(value) for value in values[key]], "left") for key in keys]


def _titles(keys: Sequence[str]) -> dict[str, str]:
    """Give each key the shortest ending that no other key has as its title."""
    endings = {}
    for key in keys:
        parts = key.split(".")
        endings[key] = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
    uses = Counter(ending for candidates in endings.values() for ending in candidates)
    return {key: next((end for end in endings[key] if uses[end] == 1), key) for key in keys}


def _cell(text: str, style: str = "") -> Text:
    return plain(text.replace("\n", " "), style)
