"""A saved view for MLflow's UI that compares the trials of a search. The default view does not."""

import json
from typing import Any

from raytrain_ocr.text.metrics import HIGHER_IS_BETTER

_KEY = "trials"
TAG = f"mlflow.sharedViewState.{_KEY}"
# The UI derives its own colours from the run ids, so two trials often get the same one.
COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
)


def trials_view(search_id: str, keys: list[str], metric: str, time: int) -> str:
    """Returns the value of the experiment tag that the UI's "Save as new view" would write."""
    score = f"best/{metric}"
    widths = {"attributes.`Run Name`": 270, "runDateAndNestInfo": 140, f"metrics.`{score}`": 110}
    widths |= {f"params.`{key}`": 135 for key in keys}
    widths |= {"tags.`status`": 90, "tags.`reason`": 320, "attributes.`Models`": 130}
    line = {"type": "LINE", "xAxisKey": "step", "lineSmoothness": 0, "scaleType": "linear"}
    charts: list[dict[str, Any]] = [
        {"type": "PARALLEL", "selectedParams": keys, "selectedMetrics": [score]},
        line | {"metricKey": f"val/{metric}"},
        line | {"metricKey": "train/loss", "scaleType": "log"},
    ]
    state = {
        "searchFilter": f"tags.mlflow.parentRunId = '{search_id}'",
        "orderByKey": f"metrics.`{score}`",
        "orderByAsc": metric not in HIGHER_IS_BETTER,
        "selectedColumns": list(widths)[2:],  # The first two are always shown.
        "columnOrder": list(widths),
        "columnWidths": widths,
        "runsHiddenMode": "SHOWALL",
        "compareRunSections": [{"uuid": _KEY, "name": "Trials", "display": True, "columns": 3}],
        "compareRunCharts": [
            chart | {"uuid": f"{_KEY}-{n}", "metricSectionId": _KEY}
            for n, chart in enumerate(charts)
        ],
        "isAccordionReordered": True,
    }
    return json.dumps({"name": "Trials", "createdAt": time, "state": json.dumps(state)})


def pages_of(experiment: Any) -> dict[str, str]:
    """Returns the URL paths of an experiment's runs and of its saved view, by their titles."""
    # Without `workflowType`, the UI opens its pages for language models.
    page = f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"
    trials = {f"{experiment.name}, trials": f"{page}&viewStateShareKey={_KEY}"}
    # The browser may remember the view's filter, which hides every run that is not a trial.
    runs = {f"{experiment.name}, all runs": f"{page}&searchFilter="}
    return trials | runs if TAG in experiment.tags else runs
