"""Corrects the absolute addresses in MLflow's database after a storage was moved or copied.

MLflow cannot change an address, and a rebuild from the journals would lose the registered models.
"""

import re
from pathlib import Path
from urllib.parse import unquote

import sqlalchemy as sql

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.destination import ARTIFACTS, DATABASE, is_link
from raytrain_ocr.orchestration.tracking.events import PATH_TAGS
from raytrain_ocr.orchestration.tracking.journal import relocate
from raytrain_ocr.runs.run_ids import INDEX

# The tables and columns that hold addresses.
_OF_RUNS = (("experiments", "artifact_location"), ("runs", "artifact_uri"))
_OF_MODELS = (
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_IN_A_STORAGE = re.compile(rf"(?P<storage>(file://)?/.*)/{ARTIFACTS}(/(?P<run>\w+)/artifacts)?")


def follow_moved_storage(connection: sql.Connection, storage: Location, embedded: bool) -> None:
    here = storage.local
    for old in _past_folders(connection, here, embedded) - {here}:
        if embedded and is_link(here / DATABASE) and old.exists():
            continue  # The database is that storage's.
        for table, column in (*_OF_RUNS, *_OF_MODELS, ("tags", "value")):
            _move(connection, table, column, old.as_uri(), here.as_uri())
            _move(connection, table, column, str(old), str(here))


def _past_folders(connection: sql.Connection, here: Path, embedded: bool) -> set[Path]:
    """A database may serve many storages. This returns the folders that were this one."""
    folders = set()
    for table, name in _OF_RUNS:
        column = sql.table(table, sql.column(name, sql.Text)).c[name]
        for address in connection.scalars(sql.select(column).where(column.contains(ARTIFACTS))):
            if found := _IN_A_STORAGE.fullmatch(address):
                folder, run = _path(found["storage"]), found["run"]
                is_ours = run and any((here / top / run).exists() for top in (ARTIFACTS, INDEX))
                if is_ours or (embedded and not folder.exists()):
                    folders.add(folder)
    return folders


def _move(connection: sql.Connection, table: str, name: str, old: str, new: str) -> None:
    """Moves the addresses in the column `name` from the folder `old` to the folder `new`."""
    rows = sql.table(table, sql.column(name, sql.Text))
    column, ours = rows.c[name], [sql.column("key").in_(PATH_TAGS)] if table == "tags" else []
    found = sql.select(column).where(column.startswith(old, autoescape=True), *ours).distinct()
    for value in connection.scalars(found).all():
        moved = relocate(value, old, new)
        # A file that was added to the old folder after the copy was made keeps its address.
        only_in_old = value != old and _path(value).exists() and not _path(moved).exists()
        if moved != value and not only_in_old:
            connection.execute(rows.update().where(column == value, *ours).values({name: moved}))


def _path(address: str) -> Path:
    is_uri = address.startswith("file://")
    return Path(unquote(address.removeprefix("file://")) if is_uri else address)
