"""What surrounds the step: the loop on Ray, the change of trials, a search, and the start."""

import time
from itertools import pairwise
from pathlib import Path

from harness import Options, apart, timed
from peers import calls_per_second
from step import ON_GPU, bare_step

from raytrain_ocr import load_config, tune
from raytrain_ocr.training.report import Report


def whole_run(options: Options) -> str:
    """Over the same steps, and so the same batches, from the end of a warm-up."""
    first, last = (2, 6) if options.tiny else (1500, 3000) if ON_GPU else (40, 440)
    log_every = 2 if options.tiny else 20
    length = dict.fromkeys(["train.steps", "train.validate_every"], last + log_every)
    changes = length | {"train.log_every": log_every, "train.refine": 0}
    logged = {log.step: log.seconds for log in timed("train", options, "whole", changes).logs}
    whole = logged[last] - logged[first]
    bare = apart(_bare_seconds, options.recipe, options.receipts("whole", changes), first, last)
    return f"{bare / whole:.2f}: {last - first:,} steps in {whole:.1f} s against {bare:.1f} s"


def _bare_seconds(recipe: Path, overrides: list[str], first: int, last: int) -> float:
    update, batch_of = bare_step(load_config(recipe, overrides))
    batches = [batch_of(step) for step in range(last)]
    for batch in batches[:first]:
        update(batch)
    return 1 / calls_per_second(lambda: [update(batch) for batch in batches[first:]], 0, warm_up=0)


def trial_gap(options: Options) -> str:
    trace = options.scratch / "compiles"  # PyTorch notes there each function that it compiles.
    return apart(_watch_trials, options, trace, TORCH_TRACE=str(trace))


def _watch_trials(options: Options, trace: Path) -> str:
    """The gap is all but the steps, from one trial's end to the next: its checkpoint counts too."""
    few = options.head(options.data / "receipts/val.txt", 16)
    changes = {"data.val": str(few), "model.image.sizes": [[32, 256]], "train.compile": True}
    changes |= {"train.steps": 10, "train.validate_every": 10, "train.refine": 0}
    changes |= {"tune.trials": 4, "tune.concurrency": 1, "tune.prune_after": 1}
    trained: dict[str, float] = {}
    ended: dict[str, float] = {}
    compiles: list[int] = []

    def watch(trial: str, report: Report) -> None:
        trained[trial] = trained.get(trial, 0) + report.metrics.get("train/seconds", 0)
        if report.status == "finished":
            ended[trial] = time.perf_counter()
            compiles.append(sum(log.read_text().count('"dynamo_start"') for log in trace.glob("*")))

    tune(load_config(options.recipe, options.receipts("gap", changes)), watch)
    gap = max(ended[trial] - ended[before] - trained[trial] for before, trial in pairwise(ended))
    return (
        f"{gap:.1f} s, the longest of {len(ended) - 1}; the first trial compiled {compiles[0]} "
        f"graphs and the others {compiles[-1] - compiles[0]}"
    )


def search(options: Options) -> str:
    changes = {"tune.trials": 2 if options.tiny else 16, "cluster.gpus_per_worker": 0.25}
    found = timed("tune", options, "search", changes)
    alone = [
        timed("train", options, f"search/alone-{number}", trial["params"])
        for number, trial in enumerate(found.result["trials"])
    ]
    total = sum(run.seconds for run in alone)
    starts = sum(run.logs[0].seconds - run.logs[0].metrics["train/seconds"] for run in alone[1:])
    return (
        f"{total / found.seconds:.2f}x: {found.seconds:,.0f} s against {total:,.0f} s; "
        f"{(total - starts) / found.seconds:.2f}x if those runs had one start-up among them"
    )


def first_step(options: Options) -> str:
    """The first command packs the data and fills the compile cache."""
    changes = {"train.steps": 2, "train.log_every": 1, "train.validate_every": 2}
    cache = empty_cache(options, "start")
    cold, warm = (
        timed("train", options, f"start/{name}", changes, **cache).logs[0].seconds
        for name in ("cold", "warm")
    )
    return f"{warm:.1f} s; {cold:.1f} s the first time"


def empty_cache(options: Options, name: str) -> dict[str, str]:
    folder = str(options.scratch / f"{name}-cache")
    return {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
