"""Counts the steps that `tune` needs to reach the best score of a random search without pruning.

python benchmarks/search.py experiments/quickstart.yaml STORAGE SEED [KEY=VALUE ...]

Both sides train one trial at a time, on one thread. Repeat the command to resume.
"""

import sys
from contextlib import closing

import numpy as np
import torch

from raytrain_ocr import load_config, tune
from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.torch_engine import choose_device
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.trials import stored_trials
from raytrain_ocr.runs.identity import SEARCH
from raytrain_ocr.text.metrics import error_of
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import WorkerCache
from raytrain_ocr.training.trainer import fit

TRIALS = 16


def random_search(config: Config) -> tuple[list[float], int]:
    """Returns the error of each trial, and the steps of one. The space must hold only ranges."""
    config, rng = with_base(config), np.random.default_rng(config.seed)
    packs, cache, errors = pack_splits(config, packs_folder(config)), WorkerCache(), []
    dist = DistributedContext.current(choose_device(config.cluster.device))
    for number in range(TRIALS):
        params = {}
        for key, dimension in Space(config).config.tune.space.items():
            there, back = (np.log, np.exp) if dimension.loguniform else (np.array, np.array)
            params[key] = float(back(rng.uniform(*there(dimension.bounds))))
        folder = Location.of(config.storage) / f"{config.name}-random-{number}"
        with closing(fit(with_values(config, params), packs, folder, dist, cache=cache)) as reports:
            *_, last = reports
        scores = last.saved.best_metrics
        errors.append(error_of(scores, config.train.metric) if scores else np.inf)
        print(f"Random trial {number}: {params}, error {errors[-1]:.5f}", file=sys.stderr)
    return errors, last.steps


def main(recipe: str, storage: str, seed: str, *overrides: str) -> None:
    torch.set_num_threads(1)
    own = [f"storage={storage}", f"seed={seed}", f"name=seed-{seed}", f"tune.trials={TRIALS}"]
    one_by_one = ["tune.concurrency=1", "cluster.cpus_per_worker=1"]
    config = load_config(recipe, [*own, *one_by_one, *overrides])
    errors, steps = random_search(config)
    best, whole = min(errors), TRIALS * steps

    tune(config)
    trials, spent, reached = stored_trials(Location.of(storage) / config.name / SEARCH), 0, []
    for trial in trials:
        reached += [spent + steps * percent / 100 for percent, e in trial.curve if e <= best]
        spent += trial.outcome.step
    ours = min(trial.error(config.train.metric) for trial in trials)
    print("| Seed | Random search | Our search | Steps to reach the former | All our steps |")
    needed = f"{reached[0] / whole:.0%}" if reached else "not reached"
    print(f"| {seed} | {best:.5f} | {ours:.5f} | {needed} | {spent / whole:.0%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
