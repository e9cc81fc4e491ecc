"""Finds the trials that the validation set cannot tell from the best one."""

import json
from collections.abc import Sequence

from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.inference.pairing import Pairing, independent_groups
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.search.trials import PREDICTIONS, Trial
from raytrain_ocr.training.report import Report

RIVALS = 5  # The winner is compared with so many of the next best trials, and with the first one.


def store_predictions(folder: Location, report: Report) -> None:
    """Keeps what a trial's new best checkpoint has predicted, so that no model must run again."""
    if report.predictions and report.saved:
        stored = {"step": report.saved.best_step, "texts": report.predictions}
        (folder / PREDICTIONS).write(json.dumps(stored).encode())


def tied_trials(
    search: Location, ranked: Sequence[Trial], packs: PackedData, metric: str
) -> list[Trial]:
    """Returns the finished trials that a paired test does not find worse than `ranked[0]`."""
    winner, *others = ranked
    finished = [trial for trial in others if trial.outcome.status == "finished"]
    rivals = [trial for rank, trial in enumerate(finished) if rank < RIVALS or not trial.number]
    if not rivals:
        return []
    dataset, rows = packs.open()[1]
    images, groups = dataset.column("fingerprint"), independent_groups(dataset, None)

    def texts_of(trial: Trial) -> list[str] | None:
        """Returns None if an earlier release ran the trial, or if it had other validation lines."""
        file = search / trial.name / PREDICTIONS
        stored = json.loads(file.read()) if file.exists() else None
        if not stored or stored["step"] != trial.outcome.saved.best_step:
            return None
        texts = [""] * len(dataset)
        for row in rows[dataset.readable[rows]]:
            if (text := stored["texts"].get(str(images[row]))) is None:
                return None
            texts[row] = text
        return texts

    def is_tied(trial: Trial) -> bool:
        if not (best and (texts := texts_of(trial))):
            return False
        pairing = Pairing(dataset, rows, [best, texts], packs.vocab, str)
        return not pairing.difference(metric, groups).is_real

    best = texts_of(winner)
    return list(filter(is_tied, rivals))
