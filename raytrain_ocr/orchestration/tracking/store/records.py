"""Finds what MLflow holds of a run, and has MLflow mark it as deleted. It deletes no file."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Run, ViewType

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.destination import KEY_TAG
from raytrain_ocr.orchestration.tracking.store import views
from raytrain_ocr.orchestration.tracking.store.database import connect_as_it_is

_EXPERIMENTS_AT_ONCE = 200  # A database limits the number of values in one query.


class Version(NamedTuple):
    """A version of a registered model."""

    title: str
    source: str
    run_id: str | None


class StoredRecords:
    """One MLflow server or database. Opening it neither creates nor repairs it.

    Args:
        uri: Its URI, or None for the storage's embedded database.
        storage: The folder that holds the runs.
    """

    def __init__(self, uri: str | None, storage: Location) -> None:
        self.client = client = connect_as_it_is(uri, storage)
        self._experiments = [
            each.experiment_id for each in _pages(partial(client.search_experiments, ViewType.ALL))
        ]
        # With MLFLOW_REGISTRY_URI or `set_registry_uri`, `client` sees only that other registry.
        own = MlflowClient(client.tracking_uri, client.tracking_uri)
        self.versions = list(dict.fromkeys([*_versions(own), *_versions(client)]))

    def find(self, our_ids: Collection[str]) -> "RunRecords":
        """Returns the records of every attempt and trial of a run, deleted runs included.

        Args:
            our_ids: The ids that it has had in `run.json`. Each key of a run begins with one.
        """
        runs: list[Run] = []
        for our_id in sorted(our_ids):
            for start in range(0, len(self._experiments), _EXPERIMENTS_AT_ONCE):
                some = self._experiments[start : start + _EXPERIMENTS_AT_ONCE]
                where = f"tags.`{KEY_TAG}` LIKE '{our_id}%'"
                runs += _pages(partial(self.client.search_runs, some, where, ViewType.ALL))
        ids = {run.info.run_id for run in runs}
        experiments = sorted({run.info.experiment_id for run in runs})
        models = _pages(partial(self.client.search_logged_models, experiments)) if runs else ()
        return RunRecords(self, runs, [model for model in models if model.source_run_id in ids])


@dataclass(frozen=True)
class RunRecords:
    """The MLflow runs of one run or search, and their logged models."""

    store: StoredRecords
    runs: list[Run]
    models: list[LoggedModel]

    def registered(self, run_ids: set[str]) -> list[str]:
        """Returns the registered model versions that come from these runs or their models."""
        ids = run_ids | {each.model_id for each in self.models if each.source_run_id in run_ids}
        return [
            version.title
            for version in self.store.versions
            if ids & {version.run_id, *re.split(r"[/:]", version.source)}
        ]

    def delete(self) -> None:
        """The runs go last, because the rest is found through them. So this can be repeated."""
        client, ids = self.store.client, [run.info.run_id for run in self.runs]
        for model in self.models:
            client.delete_logged_model(model.model_id)
        for experiment in map(client.get_experiment, {run.info.experiment_id for run in self.runs}):
            view = experiment.tags.get(views.TAG, "")
            if experiment.lifecycle_stage == "active" and any(run_id in view for run_id in ids):
                client.delete_experiment_tag(experiment.experiment_id, views.TAG)
        for run in self.runs:
            if run.info.lifecycle_stage == "active":
                client.delete_run(run.info.run_id)


def _versions(client: MlflowClient) -> Iterator[Version]:
    for each in _pages(client.search_model_versions):
        source = each.source or ""
        if re.match(r"models:/.+[/@]", source):  # It is a copy of another version.
            source = client.get_model_version_download_uri(each.name, each.version)
        yield Version(f"{each.name} version {each.version}", source, each.run_id)


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))
