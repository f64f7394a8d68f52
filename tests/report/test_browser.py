"""The page in headless Chromium."""

import json
import re

import pytest

from orchestrator.report.comparison import Comparison
from orchestrator.report.page import write_comparison, write_report
from tests.chromium import HOSTILE, needs_chromium, offline_browser
from tests.report.jobs import SPACE, bowl, play

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def browser():
    with offline_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a job's report, or several jobs' comparison. A request, dialog or error fails."""
    page, unwanted = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("request", lambda r: r.is_navigation_request() or unwanted.append(r.url))
    page.on("dialog", lambda dialog: (unwanted.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: unwanted.append(message.text))
    page.on("pageerror", lambda error: unwanted.append(error))

    def visit(job, *others):
        if others:
            write_comparison(Comparison([job, *others]), file := job.run / "comparison.html")
        else:
            write_report(job.state, job.run)
            file = job.run / "report.html"
        page.goto(file.local.as_uri())
        return page

    yield visit
    page.close()
    assert not unwanted


def sorted_by(page, heading):
    """Clicks a heading, and gives the trials' numbers from the top."""
    page.locator("#leaderboard button", has_text=re.compile(f"^{re.escape(heading)}$")).click()
    cells = page.locator("#leaderboard tbody td:nth-child(2)").all_text_contents()
    return [int(text) for text in cells]


def test_sorting_is_by_value_and_keeps_empty_cells_last(tmp_path, visit):
    job = play(tmp_path, lambda trial: "boom" if trial.number == 3 else bowl(trial), trials=14)
    page, trials = visit(job), job.state.searched
    by_rate = [t.number for t in sorted(trials, key=lambda t: t.params["optimizer.lr"])]
    by_loss = [trial.number for trial in job.state.ranked()]
    assert sorted_by(page, "optimizer.lr") == by_rate
    assert sorted_by(page, "optimizer.lr") == by_rate[::-1]
    assert sorted_by(page, "trial") == list(range(14))
    assert sorted_by(page, "val/loss") == [*by_loss, 3]
    assert sorted_by(page, "val/loss") == [*by_loss[::-1], 3]
    assert sorted_by(page, "rank") == [*by_loss, 3]
    schedules = [trials[number].params["schedule"] for number in sorted_by(page, "schedule")]
    assert schedules == sorted(schedules)


def test_hostile_text_stays_text(tmp_path, visit):
    space = {**SPACE, "model.<b>note": {"choice": [HOSTILE, {"a": HOSTILE}]}}
    job = play(
        tmp_path / "<i>run",
        lambda trial: HOSTILE if trial.number == 1 else bowl(trial),
        settings={"name": HOSTILE},
        trials=14,
        space=space,
        metric="val/<u>score",
        mode="min",
    )
    state, folder = job.state, job.folder(job.best)
    state.error, state.notices, state.provenance = HOSTILE, [HOSTILE], {"git_commit": HOSTILE}
    data = {"rows": {}, "columns": [[HOSTILE, HOSTILE]], "notes": [HOSTILE], "first_trial": None}
    state.data["f"] = {"fingerprint": "f", **data}
    matrix = {"classes": [HOSTILE, "\udcff"], "counts": [[1, 0], [0, 1]], "rows": 2, "of_rows": 2}
    stored = {"format": 1, "step": job.best.best_step, "kind": "confusion", **matrix}
    folder.write("showcase.json", json.dumps(stored).encode())
    picture = 'artifacts/"><b>.svg'
    drawing = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="alert(3)"/>'
    folder.write(picture, drawing.encode())
    job.best.artifacts.append(picture)

    page = visit(job)
    assert page.title() == f"{HOSTILE}: report"
    for part in ("h1", "#error", "#leaderboard", "#failures", "#outputs", "#data", "#record"):
        assert HOSTILE in page.locator(part).text_content()
    assert page.locator(".matrix tbody th").first.get_attribute("title") == HOSTILE
    assert page.locator("script").count() == 1 and page.locator("u, [onerror]").count() == 0
    assert page.locator("img").evaluate("image => [image.alt, image.naturalWidth]") == [picture, 9]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_thousand_trials_render_and_sort_in_light_and_dark(tmp_path, visit):
    job = play(tmp_path, trials=1000)
    page = visit(job)
    assert len(job.run.read("report.html")) < 1_500_000
    assert page.locator("#curves circle").count() == 1000
    assert page.locator("#parameters circle").count() == 3000
    assert sorted_by(page, "trial") == list(range(1000))
    assert page.evaluate("document.documentElement.scrollHeight") < 3000
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light


def test_on_a_phone_the_leaderboard_shows_the_score_without_scrolling(tmp_path, visit):
    page = visit(play(tmp_path, trials=3))
    page.set_viewport_size({"width": 375, "height": 700})
    frame = page.locator("#leaderboard .scroll").bounding_box()
    score = page.locator("#leaderboard tbody td").nth(4).bounding_box()
    assert score["x"] + score["width"] <= frame["x"] + frame["width"]


@pytest.mark.parametrize("width", [375, 1280])
def test_the_comparison_fits_the_window_and_tells_its_runs_apart(tmp_path, visit, width):
    jobs = [
        play(tmp_path / f"<u>{n}", trials=2, settings={"name": HOSTILE * n + "x", "seed": n})
        for n in range(4)
    ]
    page = visit(*jobs)
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert HOSTILE in page.locator("#settings").text_content()
    assert page.locator("u, img, script").count() == 0
    lowest = min(job.scores["val/loss"] for job in jobs)
    assert page.locator("#scores .best").all_text_contents() == [f"{lowest:.4g}"]

    def colours(selector, style):
        return page.locator(selector).evaluate_all(f"a => a.map(e => getComputedStyle(e).{style})")

    lines = colours("#curves polyline", "stroke")
    assert len(set(lines)) == 4 and lines == colours("#curves .legend i", "borderTopColor")
    # The names of the rows stay in view while the last run is scrolled to.
    page.locator("#scores tbody td").nth(3).scroll_into_view_if_needed()
    name, last = (
        page.locator(f"#scores tbody {cell}").bounding_box()
        for cell in ("th >> nth=0", "td >> nth=3")
    )
    assert 0 < name["x"] < last["x"] and last["x"] + last["width"] <= width
