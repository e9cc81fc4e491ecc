"""Prepares MLflow's SQL database before use: creates, checks, upgrades or replaces it.

The embedded database is the SQLite file in the storage. It can be rebuilt from the journals. An
external database is one that `tracking.uri` names.
"""

import logging
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from filelock import FileLock
from mlflow import __version__ as mlflow_version

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.tracking import mlflow_internals as internals
from raytrain_ocr.orchestration.tracking.events import PATH_TAGS
from raytrain_ocr.orchestration.tracking.journal import relocate
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    ARTIFACTS,
    DATABASE,
    LOCK,
    REBUILDING,
    local_path,
    sqlite_uri,
)
from raytrain_ocr.run_ids import INDEX

log = logging.getLogger(__name__)

# The tables and columns in which MLflow keeps the absolute address of artifacts.
_RUN_ADDRESSES = (("experiments", "artifact_location"), ("runs", "artifact_uri"))
_MODEL_ADDRESSES = (
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_IN_A_STORAGE = re.compile(rf"(?P<storage>(file://)?/.*)/{ARTIFACTS}(/(?P<run>\w+)/artifacts)?")
_SQLITE_SIDE_FILES = ("-journal", "-wal", "-shm")


def prepare_embedded(storage: Location) -> None:
    """Makes sure that the storage has an intact database with MLflow's current schema."""
    file = storage.local / DATABASE
    with FileLock(storage.local / LOCK):
        content = _replacement_for(file)
        if content is not None:
            # A storage in S3 is not rebuilt automatically, since that would download every run.
            if not file.exists() and not storage.remote:
                (storage.local / REBUILDING).touch()
            _install(content, file)
        _follow_moved_storage(storage, sqlite_uri(file), embedded=True)


def prepare_external(uri: str, storage: Location) -> None:
    """Checks the database at `uri`. A missing or empty SQLite file is created.

    Its schema is never changed, because others may use it with another version of MLflow.

    Raises:
        InputError: The database is damaged, or has another schema.
    """
    url = sql.make_url(uri)
    if url.get_backend_name() == "sqlite" and url.database and "uri" not in url.query:
        file = Path(url.database).resolve()
        if _is_missing_or_empty(file):
            with FileLock(file.parent / LOCK):
                if _is_missing_or_empty(file):
                    _install(_empty_database(), file)
        elif not _is_intact(file):
            raise InputError(f"{file}, in tracking.uri, is damaged or is not an SQLite database.")
    with _engine(uri) as engine:
        version, latest = internals.schema_version(engine), internals.latest_schema_version()
        if version is None and not _has_experiments(engine):
            return  # It is new, or its first set-up was interrupted. MLflow will set it up.
        if version != latest or not internals.has_all_tables(engine):
            raise InputError(
                f"The database in tracking.uri does not have the schema of MLflow {mlflow_version} "
                f"(its version is {version}, not {latest}), and was not changed. Set tracking.uri "
                "to its MLflow server, or to a new database. If it is older, and no older MLflow "
                "needs it, you can run `mlflow db upgrade` on it."
            )
    _follow_moved_storage(storage, uri, embedded=False)


def require_ready(uri: str) -> None:
    """Raises RunError if MLflow would have to create or change the tables of this database."""
    url = sql.make_url(uri)
    is_file = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if is_file and _is_missing_or_empty(Path(url.database or "")):
        raise RunError(f"there is no database at {url.database}")
    with _engine(uri) as engine:
        if internals.schema_version(engine) != internals.latest_schema_version():
            raise RunError(f"the database does not have the schema of MLflow {mlflow_version}")
    internals.clear_caches(uri)


def _replacement_for(file: Path) -> bytes | None:
    """Returns the bytes that must replace the embedded database, or None if it is usable.

    An outdated database is backed up, and a damaged one is renamed.
    """
    if not file.exists():
        return _empty_database()
    if _is_intact(file):
        with _engine(sqlite_uri(file)) as engine:
            version, used = internals.schema_version(engine), _has_experiments(engine)
            current = version == internals.latest_schema_version()
            if current and internals.has_all_tables(engine):
                return None
        if version and used and not current and (upgraded := _upgrade_copy(file, version)):
            backup = f"{file}.{version}"
            Location.of(backup).write(file.read_bytes())
            log.info(f"Upgraded {file} for MLflow {mlflow_version}. The old one is {backup}.")
            return upgraded
    renamed = f"{file}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{file.stat().st_ino}"
    for suffix in ("", *_SQLITE_SIDE_FILES):
        with suppress(FileNotFoundError):
            Path(f"{file}{suffix}").rename(renamed + suffix)
    log.warning(f"{file} was incomplete or damaged, and is now {renamed}. Rebuilding it.")
    return _empty_database()


def _upgrade_copy(file: Path, version: str) -> bytes | None:
    """Returns a copy of the database with the current schema, or None if it is too damaged."""
    if version not in internals.known_schema_versions():
        raise InputError(f"A newer MLflow than {mlflow_version} made {file}. Upgrade MLflow.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, DATABASE)
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        try:
            with _engine(sqlite_uri(copy)) as engine:
                internals.upgrade_schema(engine)
                complete = internals.has_all_tables(engine)
        except sql.exc.SQLAlchemyError as error:
            if "disk" in str(error):  # The disk is full or failing, so the database may be fine.
                raise
            return None
        return copy.read_bytes() if complete else None


@cache
def _empty_database() -> bytes:
    """Returns the bytes of a new SQLite database with MLflow's tables.

    Creating them takes seconds and many commits. It happens in a temporary folder, so that no
    other process sees an incomplete database.
    """
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, DATABASE)
        with _engine(sqlite_uri(file)) as engine:
            internals.create_tables(engine)
        return file.read_bytes()


def _install(content: bytes, file: Path) -> None:
    for suffix in _SQLITE_SIDE_FILES:  # SQLite would apply the old ones to the new file.
        Path(f"{file}{suffix}").unlink(missing_ok=True)
    Location.of(file).write(content)


def _is_missing_or_empty(file: Path) -> bool:
    return not file.exists() or not file.stat().st_size


def _is_intact(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(file, timeout=20)) as connection:
            return connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise


def _has_experiments(engine: sql.Engine) -> bool:
    """Returns whether the set-up was completed: MLflow adds its default experiment last."""
    if not sql.inspect(engine).has_table("experiments"):
        return False
    with engine.connect() as connection:
        return bool(connection.scalar(sql.text("SELECT COUNT(*) FROM experiments")))


@contextmanager
def _engine(uri: str) -> Iterator[sql.Engine]:
    engine = internals.create_engine(uri)
    try:
        yield engine
    finally:
        engine.dispose()


def _follow_moved_storage(storage: Location, uri: str, embedded: bool) -> None:
    """Rewrites the addresses that lead to where the storage was before it was moved or copied."""
    here = storage.local / ARTIFACTS
    with _engine(uri) as engine, engine.begin() as connection:
        for old in _past_locations(connection, storage, embedded):
            for table, name in _RUN_ADDRESSES + _MODEL_ADDRESSES:
                _replace_folder(connection, table, name, f"{old}/{ARTIFACTS}", here.as_uri())
            ours = sql.column("key").in_(PATH_TAGS)
            _replace_folder(connection, "tags", "value", str(_path(old)), str(storage.local), ours)
    # MLflow caches addresses, and keeps files open that may have been moved or replaced since.
    internals.clear_caches(uri)


def _past_locations(connection: sql.Connection, storage: Location, embedded: bool) -> set[str]:
    """Returns the other addresses under which the database knows this storage."""
    locations = set()
    for table, name in _RUN_ADDRESSES:
        column = sql.table(table, sql.column(name, sql.Text)).c[name]
        for address in connection.scalars(sql.select(column).where(column.contains(ARTIFACTS))):
            # A database may serve many storages. An address is ours if its run is in our storage,
            # or if the database is our own and the address no longer exists.
            if (found := _IN_A_STORAGE.fullmatch(address)) and (
                _holds_run(storage, found["run"])
                or (embedded and not _path(found["storage"]).exists())
            ):
                locations.add(found["storage"])
    return locations - {storage.local.as_uri()}


def _holds_run(storage: Location, run_id: str | None) -> bool:
    return any(
        (storage.local / folder / run_id).exists() for folder in (ARTIFACTS, INDEX) if run_id
    )


def _path(address: str) -> Path:
    return local_path(address) or Path(address)


def _replace_folder(
    connection: sql.Connection, table: str, name: str, old: str, new: str, *where: Any
) -> None:
    """Moves the paths in the column `name` from the folder `old` to the folder `new`."""
    rows = sql.table(table, sql.column(name, sql.Text))
    column = rows.c[name]
    found = sql.select(column).where(column.startswith(old, autoescape=True), *where).distinct()
    for value in connection.scalars(found).all():
        moved = relocate(value, old, new)
        # A file that was added to the old folder after the copy was made keeps its address.
        only_in_old = value != old and _path(value).exists() and not _path(moved).exists()
        if moved != value and not only_in_old:
            connection.execute(rows.update().where(column == value, *where).values({name: moved}))
