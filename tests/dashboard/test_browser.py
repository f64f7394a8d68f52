"""What people do with the dashboard, in headless Chromium."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

import orchestrator
from tests.chromium import HOSTILE, needs_chromium, offline_browser
from tests.dashboard.events import lease, validate
from tests.report.jobs import SPACE, bowl, play

pytestmark = needs_chromium
expect.set_options(timeout=60_000)

ENDLESS = """
import itertools, time
from orchestrator import trial
for step in itertools.count(1):
    print(f"<b>step {step} of many", flush=True)
    trial.report({"val/loss": 1 / step})
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def browser():
    with offline_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser, serve):
    """Opens a folder's dashboard. A request to any other place, an alert or an error fails."""
    page, unwanted = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.on("dialog", lambda dialog: (unwanted.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: unwanted.append(message.text))
    page.on("pageerror", lambda error: unwanted.append(error))

    def visit(root):
        client = serve(root)
        page.on("request", lambda r: r.url.startswith(client.origin) or unwanted.append(r.url))
        page.goto(client.address)
        return page

    yield visit
    page.close()
    assert not unwanted


def test_the_queue_the_curves_and_the_leaderboard_change_in_place(tmp_path, visit, drive):
    page = visit(tmp_path)
    first, second = drive(tmp_path / "first"), drive(tmp_path / "second", "train")
    second.record("waiting", reason="All 2 slots are taken.", queued=True)
    second.sync()
    lease(first, 0, slot=0)
    lease(first, 1, slot=1)
    expect(page.locator("#queue .status")).to_have_text(["running", "waiting"])
    expect(page.locator("#queue")).to_contain_text("All 2 slots are taken.")

    page.locator("#queue").get_by_role("link", name="first").click()
    expect(page.locator("#timeline .lane")).to_have_count(2)
    page.evaluate("window.settings = document.querySelector('#settings pre')")
    page.locator("#leaderboard").get_by_role("link", name="rank").focus()
    for step, loss in [(1, 0.9), (2, 0.8), (3, 0.75)]:
        validate(first, 1, step, loss)
        expect(page.locator("#best .figures dd")).to_have_text(str(loss))
    assert len(page.locator("#curves polyline.winner").get_attribute("points").split()) == 3
    trials = page.locator("#leaderboard tbody td:nth-child(2)")
    expect(trials).to_have_text(["1", "0"])
    validate(first, 0, 1, 0.5)
    expect(trials).to_have_text(["0", "1"])
    first.kill()
    expect(page.locator("header .badge")).to_have_text("interrupted")
    expect(page.locator("button.stop")).to_have_count(0)
    assert page.evaluate("[settings.isConnected, document.activeElement.text]") == [True, "rank"]


def test_a_trial_and_then_its_job_are_stopped(tmp_path, visit):
    (project := tmp_path / "project").mkdir()
    (project / "fit.py").write_text(ENDLESS)
    (project / "job.yaml").write_text(
        f"run: [{sys.executable}, fit.py, '{{trial.args}}']\ntracking: false\n"
        "sweep: {trials: 3, asha: false, space: {params.lr: {uniform: [0, 1]}}}\n"
    )
    run = tmp_path / "runs" / "job"
    command = [sys.executable, "-m", "orchestrator", "sweep", "job.yaml", "--in-process"]
    with subprocess.Popen([*command, "--out", run], cwd=project) as job:
        try:
            page = visit(tmp_path / "runs")
            page.locator("#queue").get_by_role("link", name="job").click()
            page.locator("#running").get_by_role("link", name="trial 0").click()
            expect(page.locator("#log")).to_contain_text("<b>step 3 of many")
            expect(page.locator("#settings")).to_contain_text("lr: 0.")
            page.get_by_role("button", name="Stop trial").click()
            page.get_by_role("button", name="Cancel").click()
            assert orchestrator.status(run).trials[0].status == "running"
            page.get_by_role("button", name="Stop trial").click()
            page.locator("#confirm").click()
            expect(page.locator("#message")).to_contain_text("Trial 0 is stopped")
            expect(page.locator("header .badge").first).to_have_text("stopped")

            page.get_by_role("link", name="job").click()
            expect(page.locator("#running")).to_contain_text("trial 1")
            page.get_by_role("button", name="Stop job").click()
            page.locator("#confirm").click()
            expect(page.locator("header .badge")).to_have_text("interrupted")
            assert job.wait(60) == 130
        finally:
            job.terminate()
    assert [trial.status for trial in orchestrator.status(run).trials[:2]] == ["stopped", "pending"]


def test_runs_are_found_chosen_and_compared(tmp_path, visit):
    jobs = {n: play(tmp_path / f"run-{n}", trials=2, settings={"seed": n}) for n in (2, 9, 10)}
    page = visit(tmp_path)
    names = page.locator("#runs .name")
    expect(names).to_have_text(["run-10", "run-9", "run-2"])
    page.get_by_label("Choose run-10").check()
    expect(page.locator("#compare")).to_be_disabled()
    page.get_by_role("link", name="run", exact=True).click()
    expect(names).to_have_text(["run-2", "run-9", "run-10"])
    expect(page.get_by_label("Choose run-10")).to_be_checked()
    expect(page.get_by_label("Choose run-2")).not_to_be_checked()
    page.get_by_label("Find runs").press_sequentially("n-9")
    expect(names).to_have_text(["run-9"])
    page.get_by_label("Choose run-9").check()
    page.get_by_role("button", name="Compare 2").click()
    scores = page.locator("#scores tbody tr").first.locator("td")
    expect(scores).to_have_text([f"{jobs[n].scores['val/loss']:.4g}" for n in (10, 9)])
    expect(page.locator("#settings tr", has_text="seed").locator("td")).to_have_text(["10", "9"])


def test_a_long_leaderboard_is_sorted_as_a_whole_and_paged(tmp_path, visit):
    job = play(tmp_path / "sweep", trials=130, search="random")
    page = visit(tmp_path)
    page.locator("#runs").get_by_role("link", name="sweep").click()
    trials = page.locator("#leaderboard tbody td:nth-child(2)")
    expect(trials).to_have_text([trial.key for trial in job.state.ranked()[:100]])
    by_rate = [t.key for t in sorted(job.state.searched, key=lambda t: t.params["optimizer.lr"])]
    for expected in (by_rate, by_rate[::-1]):
        page.locator("#leaderboard th", has_text="optimizer.lr").locator("a").click()
        expect(trials).to_have_text(expected[:100])
    page.get_by_role("link", name="Next").click()
    expect(trials).to_have_text(by_rate[::-1][100:])


def test_hostile_text_stays_text_and_every_page_fits_a_phone(tmp_path, visit):
    name = "<u>\"'&run=x#"
    for seed, folder in enumerate([name, "plain"]):
        job = play(
            tmp_path / folder,
            lambda trial: HOSTILE if trial.number == 1 else bowl(trial),
            settings={"name": HOSTILE * (1 + seed)},
            trials=4,
            space={**SPACE, "model.<u>note": {"choice": [HOSTILE]}},
            metric="val/<u>score",
            mode="min",
        )
        job.run.write("orchestrator.log", f"{HOSTILE} s3://me:hunter22@host/x\n".encode())
    page = visit(tmp_path)
    page.set_viewport_size({"width": 360, "height": 700})

    def check(*parts):
        for part in parts:
            expect(page.locator(part)).to_contain_text(HOSTILE)
        for _ in range(2):  # By then the script has parsed the page too.
            page.wait_for_event("request", lambda request: request.resource_type == "fetch")
        assert page.locator("u, img, main script").count() == 0 and "hunter22" not in page.content()
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    check()
    page.get_by_role("link", name=name).click()
    check("#best", "#leaderboard", "#failures", "#log")
    assert page.title().startswith(name)
    page.locator("#leaderboard").get_by_role("link", name="1", exact=True).click()
    check("#failure", "#scores", "#log")
    page.get_by_role("link", name="orchestrator").click()
    for folder in (name, "plain"):
        page.get_by_label(f"Choose {folder}").check()
    page.locator("#compare").click()
    check("#settings")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
