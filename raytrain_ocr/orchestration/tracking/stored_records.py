"""Finds and deletes what MLflow holds of a run: its runs, logged models and artifacts."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from raytrain_ocr.location import FileStat, Location
from raytrain_ocr.orchestration.tracking import views
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    KEY_TAG,
    RUN_CHECKPOINTS,
    local_path,
    mlflow_client,
)
from raytrain_ocr.uris import is_server

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel, Run
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

_EXPERIMENTS_AT_ONCE = 200  # A database limits the number of values in one query.


class StoredRecords:
    """One MLflow server or database.

    Args:
        uri: Its URI, or None for the storage's embedded database.
        storage: The folder that holds the runs.
    """

    def __init__(self, uri: str | None, storage: Location) -> None:
        self.uri, self.storage = uri, storage
        # If this storage is a copy, a shared database must go on pointing at the original.
        self._client = mlflow_client(uri, storage, as_it_is=bool(uri))

    def runs(self, our_id: str) -> list["Run"]:
        """Returns the runs of every attempt and trial of a run, deleted ones included.

        Args:
            our_id: The id in `run.json`, with which each of their keys begins.
        """
        from mlflow.entities import ViewType

        if not re.fullmatch(r"[0-9a-f]{32}", our_id):  # Anything else could match other runs.
            return []
        ids = self._experiment_ids
        found: list[Run] = []
        for start in range(0, len(ids), _EXPERIMENTS_AT_ONCE):
            where = ids[start : start + _EXPERIMENTS_AT_ONCE], f"tags.`{KEY_TAG}` LIKE '{our_id}%'"
            found += _pages(partial(self._client.search_runs, *where, ViewType.ALL))
        return found

    def models(self, runs: Sequence["Run"]) -> list["LoggedModel"]:
        ids = {run.info.run_id for run in runs}
        experiments = sorted({run.info.experiment_id for run in runs})
        found = _pages(partial(self._client.search_logged_models, experiments)) if runs else ()
        return [model for model in found if model.source_run_id in ids]

    def registered(self, ids: Collection[str], folder: Location) -> list[str]:
        """Returns the registered model versions that come from these runs, models or folder."""
        return [
            f"{version.name} version {version.version}"
            for version in self._versions
            if version.run_id in ids
            or any(part in ids for part in re.split(r"[/:]", version.source))
            or ((path := local_path(version.source)) and Location.of(path).is_within(folder))
        ]

    def artifacts(self, address: str, subfolder: str = "") -> dict[str, FileStat]:
        """Returns the files at the artifact address of a run or model, by their full paths."""
        if path := local_path(address):
            folder = Location.of(path / subfolder)
            files = folder.files() if self._may_delete(folder) else {}
            return {f"{folder}/{name}": stat for name, stat in files.items()}
        return {
            f"{address}/{name}": FileStat(size, 0, f"{address}/{name}")
            for name, size in _walk(self._repository(address), subfolder or None)
        }

    def delete_checkpoints(self, addresses: Sequence[str]) -> None:
        """Deletes the copies of checkpoints at the artifact addresses of runs."""
        for address in addresses:
            self._delete_artifacts(address, RUN_CHECKPOINTS)

    def _delete_artifacts(self, address: str, subfolder: str = "") -> None:
        if not (path := local_path(address)):
            self._repository(address).delete_artifacts(subfolder or None)
        elif self._may_delete(folder := Location.of(path / subfolder)):
            folder.delete_files(folder.files())
            folder.delete_empty_folders()
            with suppress(OSError):
                path.parent.rmdir()  # This is the folder that is named after the run or model.

    def delete(self, runs: Sequence["Run"], models: Sequence["LoggedModel"]) -> None:
        """Deletes runs and models with their artifacts. A server only marks them as deleted.

        The runs go last, because the rest is found through them. So this can be repeated.
        """
        from raytrain_ocr.orchestration.tracking import mlflow_internals as internals

        client, for_good = self._client, not is_server(self.uri or "")
        for model in models:
            self._delete_artifacts(model.artifact_location)
            if for_good:
                internals.erase_logged_model(client, model.model_id)
            else:
                client.delete_logged_model(model.model_id)
        experiments = [client.get_experiment(id) for id in {run.info.experiment_id for run in runs}]
        for experiment in experiments:
            view = experiment.tags.get(views.TAG, "")
            if experiment.lifecycle_stage == "active" and any(r.info.run_id in view for r in runs):
                client.delete_experiment_tag(experiment.experiment_id, views.TAG)
        # A trial's key is longer than its search's, so the trials go first.
        for run in sorted(runs, key=lambda run: -len(run.data.tags[KEY_TAG])):
            self._delete_artifacts(run.info.artifact_uri)
            if for_good:
                internals.erase_run(client, run.info.run_id)
            elif run.info.lifecycle_stage == "active":
                client.delete_run(run.info.run_id)
        for experiment in experiments:
            # Others may use an experiment of a server or of an external database.
            if not self.uri and self._is_unused(experiment):
                internals.erase_experiment(client, experiment)

    def _is_unused(self, experiment: Any) -> bool:
        from mlflow.entities import ViewType

        ids = [experiment.experiment_id]
        return not (
            experiment.name == "Default"
            or "mlflow.note.content" in experiment.tags
            or self._client.search_runs(ids, run_view_type=ViewType.ALL, max_results=1)
            or self._client.search_logged_models(ids, max_results=1)
        )

    def _may_delete(self, folder: Location) -> bool:
        """A copied database may still point into the storage that it was copied from."""
        return bool(self.uri) or folder.uri.startswith(f"{self.storage.local}/")

    def _repository(self, address: str) -> "ArtifactRepository":
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(address, self._client.tracking_uri)

    @cached_property
    def _experiment_ids(self) -> list[str]:
        from mlflow.entities import ViewType

        experiments = _pages(partial(self._client.search_experiments, ViewType.ALL))
        return [experiment.experiment_id for experiment in experiments]

    @cached_property
    def _versions(self) -> list[Any]:
        return list(_pages(self._client.search_model_versions))


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def _walk(repository: "ArtifactRepository", folder: str | None) -> Iterator[tuple[str, int]]:
    for entry in repository.list_artifacts(folder):
        if entry.is_dir:
            yield from _walk(repository, entry.path)
        else:
            yield entry.path, entry.file_size or 0
