"""What a project of 2,000 source files beside 5 GB of data adds to each trial of a script.

    python benchmarks/project.py [--trials 40] [--gigabytes 5] [--in-process]

The same sweep runs in a bare project and in the large one, whose data is `shared` or is not. A
trial's time runs from one script's start to the next one's, in one slot. The rest is the job's.
Prints one line of JSON last.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """\
import sys
import time

print("start", time.time())
rate = float(sys.argv[1])
open("model.pt", "w").write(str(rate))
print("loss", rate)
"""
EXPERIMENT = """\
run: [train.py, "{lr}"]
metrics: {val/loss: 'loss (\\S+)'}
sweep: {search: random, asha: false, concurrency: 1, space: {params.lr: {uniform: [0, 1]}}}
"""
MOST_SECONDS, MOST_MEGABYTES = 0.2, 1


def write_project(folder: Path, source_files: int, gigabytes: float) -> None:
    (folder / "data").mkdir(parents=True)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "e.yaml").write_text(EXPERIMENT)
    for number in range(source_files):
        file = folder / f"package_{number // 20}/module_{number}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"VALUE = {number}\n" * 300)
    megabyte = os.urandom(10**6)
    for number in range(round(gigabytes * 10)):
        with (folder / f"data/shard_{number}.bin").open("wb") as shard:
            shard.writelines([megabyte] * 100)


def megabytes(folder: Path) -> float:
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*")) / 10**6


def costs(project: Path, trials: int, words: list[str]) -> dict[str, float]:
    run = project / "runs/sweep"
    command = [sys.executable, "-m", "orchestrator", "sweep", "e.yaml", f"sweep.trials={trials}"]
    began = time.perf_counter()
    subprocess.run([*command, *words, f"--out={run}"], cwd=project, capture_output=True, check=True)
    seconds = time.perf_counter() - began
    logs = "".join(log.read_text() for log in run.glob("trials/*/output.log"))
    starts = [float(start) for start in re.findall(r"^start (\S+)", logs, re.MULTILINE)]
    trial_seconds = (max(starts) - min(starts)) / (len(starts) - 1)
    found = {
        "trial_seconds": trial_seconds,
        "trial_megabytes": megabytes(run / "trials") / trials,
        "job_seconds": seconds - trials * trial_seconds,
        "job_megabytes": megabytes(run) - megabytes(run / "trials"),
    }
    shutil.rmtree(run.parent)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--in-process", action="store_true")
    options = parser.parse_args()
    where = "--in-process" if options.in_process else "--address=local"
    added = {}
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        bare, large = Path(first, "project"), Path(second, "project")
        write_project(bare, 0, 0)
        write_project(large, 2000, options.gigabytes)
        costs(bare, 2, [where])  # to warm the disk's cache
        base = costs(bare, options.trials, [where])
        for name, words in {"shared": ["shared=[data]", where], "not_shared": [where]}.items():
            own = costs(large, options.trials, words)
            added[name] = {key: round(own[key] - base[key], 3) for key in own}
    meets_target = all(
        own["trial_seconds"] <= MOST_SECONDS and own["trial_megabytes"] <= MOST_MEGABYTES
        for own in added.values()
    )
    print(json.dumps({"bare": base, "added": added, "meets_target": meets_target}))


if __name__ == "__main__":
    main()
