"""Tests which trials the best one has really beaten on the validation set."""

import json
from collections.abc import Sequence

from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.evaluation.pairing import Pairing, groups_of
from raytrain_ocr.evaluation.significance import LEVEL
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.trials import PREDICTIONS, Trial
from raytrain_ocr.training.report import Report

RIVALS = 5  # The winner is compared with so many of the next best trials, and with the first one.


def store_predictions(folder: Location, report: Report) -> None:
    """Keeps what a trial's new best checkpoint has predicted, so that no model must run again."""
    if report.predictions and report.saved:
        stored = {"step": report.saved.best_step, "texts": report.predictions}
        (folder / PREDICTIONS).write(json.dumps(stored).encode())


def rival_trials(
    search: Location, ranked: Sequence[Trial], packs: PackedData, metric: str
) -> tuple[list[str], list[str]]:
    """Names the trials that a paired test cannot tell from `ranked[0]`, and the worse ones."""
    winner, *others = ranked
    finished = [trial for trial in others if trial.outcome.status == "finished"]
    rivals = [trial for rank, trial in enumerate(finished) if rank < RIVALS or not trial.number]
    # Only a model that writes text stores its predictions.
    if not (rivals and (search / winner.name / PREDICTIONS).exists()):
        return [], []
    dataset, rows = val = packs.open()[1]
    images, groups = dataset.column("fingerprint"), groups_of(val)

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

    best, p_values = texts_of(winner), dict[str, float]()
    for trial in rivals:
        if best and (texts := texts_of(trial)):
            pairing = Pairing(dataset, rows, [best, texts], packs.vocab, str)
            p_values[trial.name] = pairing.difference(metric, groups).p_value
    tied = [name for name, p_value in p_values.items() if p_value >= LEVEL]
    # These same lines chose the winner, so each other trial had a chance to lead by luck. A lead
    # over the runner-up too needs no such allowance (https://arxiv.org/abs/1610.03944).
    chances = sum(trial.scored for trial in others) if tied else 1
    return tied, [name for name, p_value in p_values.items() if p_value * chances < LEVEL]
