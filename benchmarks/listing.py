"""How long `raytrain-ocr runs` takes, from the start of the command to its end.

python benchmarks/listing.py STORAGE [--runs N] [--searches N] [--trials N] [--unfinished]

STORAGE is a new folder or S3 prefix. It is filled with copies of a small checkpoint, and with
journals as long as those of real runs. The listing reads no weights, so their size does not matter.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from raytrain_ocr import list_runs
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.events import EndEvent, LogEvent, StartEvent
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs.checkpoint import WINNER, Checkpoint, Progress

SAMPLE = Path(__file__).parents[1] / "tests/stored/v3/runs/svtr"
LOGS = 600


def store(folder: Location, trials: int, finished: bool) -> None:
    """Writes a run, or a search if it has trials."""
    record, key = json.loads((SAMPLE / "run.json").read_text()), uuid.uuid4().hex
    now, metrics = int(time.time() * 1000), {f"train/metric_{n}": 1 / 3 for n in range(9)}
    events = [StartEvent(key, now, folder.name, None, record["config"])]
    events += [LogEvent(key + "-0" * bool(trials), now, step, metrics) for step in range(LOGS)]
    events += [EndEvent(key, now, "FINISHED", {"status": "finished"})] * finished
    files = {
        "run.json": json.dumps(record | {"id": key}).encode(),
        "journal.jsonl": b"".join(event.to_line() for event in events),
    }
    for number in range(trials):
        outcome = Outcome("finished", None, 300, Progress(300, None, 300, {"cer": number / 100}))
        trial = Trial(number, {"optim.lr": 0.001}, outcome)
        files |= {
            f"{trial.name}/trial.json": json.dumps(asdict(trial)).encode(),
            WINNER: b"trial-000",
        }
    for inside in [f"trial-{number:03d}/" for number in range(trials)] or [""]:
        for file in SAMPLE.glob("checkpoints/*/*"):
            for step in (150, 300):
                files[f"{inside}checkpoints/step-{step:08d}/{file.name}"] = file.read_bytes()
    for name, content in files.items():
        if folder.remote:
            (folder / name).write(content)
        else:  # `Location.write` would wait for the disk after each file.
            (folder / name).local.parent.mkdir(parents=True, exist_ok=True)
            (folder / name).local.write_bytes(content)


def show(what: str, work: Callable[[], object], repeats: int = 5) -> None:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    print(f"{what:<34}{statistics.median(seconds):6.2f} s  (fastest {min(seconds):.2f} s)")


def command(*arguments: str) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "raytrain_ocr", *arguments])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", type=Location.of)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--searches", type=int, default=0)
    parser.add_argument("--trials", type=int, default=50, help="in each search")
    parser.add_argument("--unfinished", action="store_true", help="as if all had been killed")
    given = parser.parse_args()
    if (storage := given.storage).children():
        parser.error(f"{storage} is not empty.")
    trials = {storage / f"run-{n}": 0 for n in range(given.runs)}
    trials |= {storage / f"search-{n}/search": given.trials for n in range(given.searches)}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda each: store(*each, not given.unfinished), trials.items()))

    listed = json.loads(command("runs", "--storage", storage.uri, "--json"))["runs"]
    status = "interrupted" if given.unfinished else "finished"
    assert [run["status"] for run in listed] == [status] * len(trials)
    print(f"{given.runs:,} runs, and {given.searches:,} searches of {given.trials} trials")
    show("raytrain-ocr runs", lambda: command("runs", "--storage", storage.uri))
    show("list_runs", lambda: list_runs(storage.uri))
    show("the command on an empty storage", lambda: command("runs", "--storage", f"{storage}/none"))
    show("only opening each best checkpoint", lambda: [Checkpoint.find(f.uri) for f in trials], 1)


if __name__ == "__main__":
    main()
