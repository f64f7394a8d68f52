"""A job in words and tables. Users' text goes into `Text`, so it is never read as markup."""

import shlex
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.failure import without_command
from orchestrator.programs.output import TAIL_LINES
from orchestrator.report.ablation import overview
from orchestrator.report.baselines import comparison
from orchestrator.report.console_leaderboard import console_leaderboard
from orchestrator.report.held_out import held_out_names
from orchestrator.report.table_formats import as_lines
from orchestrator.report.text import plain
from orchestrator.runs import layout
from orchestrator.runs.display import show
from orchestrator.runs.result import all_metrics
from orchestrator.runs.state import ENDED, JobState
from orchestrator.storage import Folder
from orchestrator.tracking.uri import default_uri


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{key}={show(value)}" for key, value in values.items())


def scores(metrics: Mapping[str, float], first: str) -> str:
    """Format the validation and test metrics, with the deciding one first."""
    deciding = [name for name in (first, "train/loss") if name in metrics][:1]
    return pairs({name: metrics[name] for name in deciding + held_out_names(metrics)})


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def progress(step: int, total: int | None) -> str:
    return f"step {step} of {total}" if total else f"step {step}"


def tally(state: JobState) -> str:
    """Describe progress, as in `7 of 16 trials: 2 completed, 5 stopped` or `step 90 of 450`."""
    if state.kind == "train":
        trial = state.trials.get("0")
        if not trial:
            return "not begun"
        if not trial.total_steps and not trial.points:
            return "no report" if state.runs_program else "not begun"
        return progress(trial.steps, trial.total_steps)
    counts = Counter(trial.shown_status for trial in state.searched)
    shown = (*ENDED, "running", "paused")
    parts = [f"{counts[status]} {status}" for status in shown if counts[status]]
    done = f"{sum(counts[status] for status in ENDED)} of {state.planned} trials"
    repeats = [trial.status in ENDED for trial in state.trials.values() if trial.repeat]
    runs = "runs on further seeds" if state.seeds > 1 else "confirming runs"
    confirming = f"; {sum(repeats)} {runs}" if repeats else ""
    return f"{done}: {', '.join(parts)}{confirming}" if parts else done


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
        parts += ["", console_leaderboard(state, 10)]
    if ablation:
        lines = as_lines(ablation, width=shutil.get_terminal_size((200, 0)).columns)
        parts += ["", plain("\n".join(lines))]
    parts.append(plain("\n".join(["", *_confirmation(state), *_winner(state)])))
    return Group(*parts, *_baselines(state), plain("\n".join(["", *_next_steps(state, run)])))


def problems(state: JobState, run: Folder) -> list[Text]:
    """Return each distinct error or cause of divergence, with the trials that met it."""
    met: dict[str, list[str]] = {}
    for trial in state.trials.values():
        text = trial.error
        if not text and trial.status in ("diverged", "pending"):
            text = trial.reason
        if text:
            met.setdefault(without_command(text), []).append(trial.key)
    found = []
    for text, keys in met.items():
        text = state.trials[keys[0]].error or text
        folder, log = layout.trial_folder(run, state.kind, keys[0]), layout.output_log()
        # An error of the code has the end of its output in it already.
        if state.trials[keys[0]].cause in ("input", "machine") and folder.exists(log):
            tail = folder.read(log)[-4000:].decode(errors="replace").splitlines()[-TAIL_LINES:]
            text = "\n".join([*tail, text])
        found.append(f"Trial {', '.join(keys)}:\n{text}\n")
    if state.error and without_command(state.error) not in met:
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


def near(folder: Folder) -> str:
    """Return a folder's path, relative to the working directory if it lies below that."""
    if folder.local and folder.local.is_relative_to(Path.cwd()):
        return str(folder.local.relative_to(Path.cwd()))
    return str(folder)
