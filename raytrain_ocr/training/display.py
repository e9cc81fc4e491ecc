"""Shows the reports of runs as progress: a bar for each run, and a note for each validation."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from raytrain_ocr.config import Config
from raytrain_ocr.runtime.progress import Bar

if TYPE_CHECKING:
    from raytrain_ocr.training.report import Report

log = logging.getLogger(__name__)

_TRAINING_FORMATS = {
    "train/loss": "loss {:.3g}",
    "train/samples_per_second": "{:,.0f} samples/s",
    "train/data_wait_share": "data wait {:.0%}",
}


@contextmanager
def showing_reports(config: Config) -> Iterator[Callable[[str, "Report"], None]]:
    """Yields a function that takes the name of a run or trial, and one of its reports."""
    formats = _TRAINING_FORMATS | {f"val/{k}": form for k, form in score_formats(config).items()}
    formats["val/samples"] = "on {:,.0f}"
    bars: dict[str, Bar] = {}

    def show(name: str, report: "Report") -> None:
        bar = bars[name] = bars.get(name) or Bar(name, report.steps)
        metrics = report.metrics
        line = "  ".join([f"step {report.step}/{report.steps}", *format_metrics(metrics, formats)])
        if "val/cer" in metrics:
            log.info(f"{name}  {line}")
        elif metrics:
            bar.update(report.step, line)
        if report.status != "running":
            bars.pop(name).close()

    try:
        yield show
    finally:
        for bar in bars.values():
            bar.close()


def score_formats(config: Config) -> dict[str, str]:
    """Returns the validation scores that are worth showing, each with its format."""
    formats = {"accuracy": "exact {:.1%}", "cer": "CER {:.1%}"}
    is_text = config.model.tokenizer == "characters" and config.train.metric != "bleu"
    if not is_text:
        formats |= {"bleu": "BLEU {:.3f}", "same_rendering": "same rendering {:.1%}"}
    return formats


def format_metrics(metrics: dict[str, float], formats: dict[str, str]) -> list[str]:
    return [form.format(metrics[key]) for key, form in formats.items() if key in metrics]
