"""What a script prints: numbers, progress bars, and patterns."""

import io
import re
import time

import pytest
from rich.console import Console
from rich.live import Live
from tqdm import tqdm

from orchestrator import InputError
from orchestrator.programs import patterns
from orchestrator.programs.output import Output
from orchestrator.programs.patterns import Patterns, read_number, read_step

NUMBERS = {
    0.3: [
        *("0.3,", "(0.3)", "[0.3],", "0.3}", "'0.3'", "0.3.", "3e-1;", ".3|", "0.3,acc=0.9"),
        *("np.float64(0.3),", "tensor(0.3,", "tensor(0.3, device='cuda:0')", "tensor([0.3])"),
        *("array([0.3],", "tf.Tensor(0.3,", "0.3±0.01", "0.3+/-0.01", "3/10", "3.0/10,"),
    ],
    0.74: ["740/1000", "740/1000 (74%)", "7,400/10,000", "tensor(740)/1000", "740 / 1000"],
    74: ["74%", "(74%)", "74.0%,", "tensor(74.)"],
    -1234.5: ["-1,234.5", "\N{MINUS SIGN}1234.5"],
    float("inf"): ["inf,", "tensor(inf)"],
}


def test_a_number_is_read_however_it_is_wrapped():
    for number, texts in NUMBERS.items():
        assert {text: read_number(text) for text in texts} == dict.fromkeys(texts, number)
    steps = ["3", "3/10", "[3/10]", "3:", "003", "2.5"]
    assert {read_step(text) for text in steps} == {3} and read_step("1,000/5,000") == 1000


def test_what_is_ambiguous_is_no_number():
    texts = ["", "is", "info", "N/A", "0,5", "1,234", "1.2k", "0.31/0.42", "0/0", "12:30", "1.2.3"]
    assert [read_number(text) for text in texts] == texts


def scores_and_log(tmp_path, text, size):
    log = tmp_path / f"{size}.log"
    log.touch()
    output, content = Output(log, {"loss": r"loss[ =:]+([^\s\]]+)"}, None), text.encode()
    reports = []
    for start in range(0, len(content), size):
        reports += output.add(content[start : start + size])
    reports += output.add(b"", last=True)
    return [report.metrics["loss"] for report in reports], log.read_text()


def bars(leave=True, inner=False, printing=False):
    file = io.StringIO()
    for running in ([0.1, 0.2, 0.9], [0.15, 0.25, 0.5]):
        with tqdm(total=3, file=file, leave=leave, mininterval=0) as bar:
            for loss in running:
                if printing and loss == running[-1]:
                    print("loss", loss + 1, file=file)
                bar.set_postfix(loss=loss)
                for _ in tqdm(range(2 * inner), file=file, leave=False, disable=not inner):
                    pass
                bar.update()
    return file.getvalue()


def live_table():
    console = Console(file=io.StringIO(), force_terminal=True, _environ={"TERM": "xterm"})
    with Live(console=console, auto_refresh=False) as live:
        for loss in (0.1, 0.2, 0.5):
            live.update(f"[red]loss {loss}[/]\nsecond line\nthird line", refresh=True)
            if loss == 0.1:
                console.print("loss 0.9")
    return console.file.getvalue()


KERAS = "\x1b[1m1/2\x1b[0m - loss: 0.1" + "\b" * 20 + "\r\x1b[1m2/2\x1b[0m - loss: {}\n"
DRAWINGS = {
    "carriage returns": (lambda: "loss 0.125\rloss 0.9\r\n\rloss 0.1\rloss 0.5\r", [0.9, 0.5]),
    "erasures": (lambda: "loss 0.1\x1b[2K\x1b[1Gloss 0.9\nloss 0.1\r\x1b[K\n", [0.9]),
    "backspaces": (lambda: "loss 0.1\b\b\b0.9\b\b\b\n", [0.9]),
    "keras": (lambda: KERAS.format(0.9) + KERAS.format(0.5), [0.9, 0.5]),
    "tqdm": (bars, [0.9, 0.5]),
    "cleared": (lambda: bars(leave=False), []),
    "nested": (lambda: bars(inner=True), [0.9, 0.5]),
    "interrupted": (lambda: bars(printing=True), [1.9, 0.9, 1.5, 0.5]),
    "rich": (live_table, [0.9, 0.5]),
}


@pytest.mark.parametrize("name", DRAWINGS)
def test_only_a_lines_final_state_is_scored_and_logged(tmp_path, monkeypatch, name):
    monkeypatch.setattr("orchestrator.programs.terminal._SETTLE_SECONDS", 60)
    draw, expected = DRAWINGS[name]
    for size in (1, 7, 10**6):
        scores, log = scores_and_log(tmp_path, draw(), size)
        assert scores == expected
        assert [float(text) for text in re.findall(r"loss[ =:]+([\d.]+)", log)] == expected
        assert "\x1b" not in log


def test_a_finished_bar_is_scored_without_waiting_for_more_output(tmp_path):
    output = Output(tmp_path / "log", {"loss": r"loss (\S+)"}, None)
    reports = output.add(b"\rloss 0.1\rloss 0.9\n")
    time.sleep(0.11)
    assert [report.metrics for report in reports + output.add(b"")] == [{"loss": 0.9}]


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        (r"(?<=val )loss (\S+)", "train loss 1 val loss 2"),
        (r"(?i)LOSS\s{1,2}(?P<value>\d++)(?!%)", "loss 1% loss  2"),
        (r"(?x) loss \s (\d) # the score", "loss 2"),
        (r"{'loss': (\d)}", "{'loss': 2}"),
        (r"loss{e} (\d)", "lose 1 loss{e} 2"),
        (r"[a[:digit:]] (\d)", "7 1 d] 2"),
        (r"\N{GREEK SMALL LETTER MU}[:=](\d)\Z", "μ:1 μ=2"),
    ],
)
def test_a_pattern_means_what_it_means_to_python(pattern, line):
    found = [report.metrics["m"] for report in Patterns({"m": pattern}).reports_in(line, 0)]
    assert found == [float(text) for text in re.findall(pattern, line)] == [2]


@pytest.mark.parametrize(
    "line", ["x" * 200_000, "loss 2 " + "x" * 200_000, "x " * 10**5 + "loss 2"]
)
def test_a_long_line_is_searched_quickly(line):
    began = time.thread_time()
    reports = Patterns({"m": r".*loss (\S+)"}).reports_in(line, 0)
    assert [report.metrics for report in reports] == [{"m": 2}] * line.count("loss")
    assert time.thread_time() - began < 0.5


@pytest.mark.parametrize(("length", "lines"), [(60, 1), (16, 10_000)])
def test_a_pattern_that_backtracks_is_named_and_the_log_stays_whole(
    tmp_path, monkeypatch, length, lines
):
    monkeypatch.setattr(patterns, "_MOST_SECONDS", 0.1)
    output = Output(tmp_path / "log", {"m": r"(?:a|a)+ loss (\S+)"}, None)
    content = (b"a" * length + b"! loss 1\n") * lines
    with pytest.raises(InputError, match=re.escape(r"metrics.m: '(?:a|a)+ loss (\S+)' takes too")):
        output.add(content)
    assert output.add(content) == [] and (tmp_path / "log").read_bytes() == content * 2
