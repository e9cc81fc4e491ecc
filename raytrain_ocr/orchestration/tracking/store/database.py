"""Connects to MLflow. Before that, it creates, checks, upgrades or restores the database.

The embedded database is the SQLite file in the storage. The journals can rebuild its runs, but not
what users add, so it has a backup. An external database is one that `tracking.uri` names.

MLflow has no public way to handle its schema or its caches. Only this module uses the private ones.
"""

import logging
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import sqlalchemy as sql
from filelock import FileLock
from mlflow import MlflowClient
from mlflow import __version__ as mlflow_version
from mlflow.store.db import utils as schema
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as TrackingStore
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import PARTIAL, Location
from raytrain_ocr.files.uris import is_server, percent_encode
from raytrain_ocr.orchestration.tracking.destination import (
    BACKUP,
    DATABASE,
    LOCK,
    REBUILDING,
    embedded_uri,
)
from raytrain_ocr.orchestration.tracking.journal import BOOKMARK
from raytrain_ocr.orchestration.tracking.store.addresses import follow_moved_storage
from raytrain_ocr.orchestration.tracking.store.salvage import copy_rows
from raytrain_ocr.runs.identity import SEARCH

log = logging.getLogger(__name__)

logging.getLogger("alembic").setLevel(logging.WARNING)
# This logger prints a database driver's errors with their secrets. They are also raised to us.
logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)

_SQLITE_SIDE_FILES = ("-journal", "-wal", "-shm")


def connect(uri: str | None, storage: Location) -> MlflowClient:
    """Returns a client for `uri` or, if that is None, for the storage's embedded database.

    Raises:
        InputError: The database must not be written to.
    """
    address = percent_encode(uri) if uri else embedded_uri(storage)
    if is_server(address):
        return MlflowClient(address)
    if uri:
        _check_external(address)
    with FileLock(storage.local / LOCK):  # Two processes that set up one database would crash.
        if not uri:
            _repair_embedded(storage)
        _clear_caches(address)
        client = MlflowClient(address)
        with _engine(address) as engine, engine.begin() as connection:
            follow_moved_storage(connection, storage, embedded=not uri)
    if not uri:
        back_up(storage)
    return client


def connect_as_it_is(uri: str | None, storage: Location) -> MlflowClient:
    """Works like `connect`, but raises RunError if the database would have to be changed."""
    address = percent_encode(uri) if uri else embedded_uri(storage)
    if is_server(address):
        return MlflowClient(address)
    if (file := _sqlite_file(address)) and not _is_intact(file):
        missing = _is_missing_or_empty(file)
        raise RunError(f"there is no database at {file}" if missing else "the database is damaged")
    if not _is_current(address):
        raise RunError(f"the database does not have the schema of MLflow {mlflow_version}")
    _clear_caches(address)
    return MlflowClient(address)


def back_up(storage: Location) -> None:
    """Copies the embedded database, unless it is missing or damaged, or the disk is full."""
    with suppress(OSError, sqlite3.Error), FileLock(storage.local / LOCK):
        file, copy = storage.local / DATABASE, storage.local / f"{PARTIAL}{DATABASE}"
        try:
            if not _is_missing_or_empty(file) and _is_intact(_copy(file, copy)):
                copy.replace(storage.local / BACKUP)
        finally:
            copy.unlink(missing_ok=True)


def _check_external(uri: str) -> None:
    """Its schema is never changed, because others may use it with another version of MLflow."""
    if file := _sqlite_file(uri):
        if _is_missing_or_empty(file):
            with FileLock(file.parent / LOCK):
                if _is_missing_or_empty(file):
                    _install(_empty_database(), file)
        elif not _is_intact(file):
            raise InputError(f"{file}, in tracking.uri, is damaged or is not an SQLite database.")
    with _engine(uri) as engine:
        version = schema._get_schema_version(engine)
        if version is None and not _has_experiments(engine):
            return  # It is new, or its first set-up was interrupted. MLflow will set it up.
    if not _is_current(uri):
        raise InputError(
            f"The database in tracking.uri does not have the schema of MLflow {mlflow_version} "
            f"(its version is {version}, not {schema._get_latest_schema_revision()}), and was not "
            "changed. Set tracking.uri to its MLflow server, or to a new database. If it is "
            "older, and no older MLflow needs it, you can run `mlflow db upgrade` on it."
        )


def _repair_embedded(storage: Location) -> None:
    """Makes sure that the storage has an intact database with MLflow's current schema."""
    file = storage.local / DATABASE
    if file.is_symlink() and not file.exists():
        raise InputError(f"{file} is a link to a file that is missing. Restore or delete it.")
    if _is_intact(file) and _is_current(embedded_uri(storage)):
        return
    if upgraded := _upgraded(file):
        log.info(f"Upgrading {file} for MLflow {mlflow_version}.")
        _keep_a_copy(file, "old")
        _install(upgraded, file)
    else:
        _restore(storage)


def _restore(storage: Location) -> None:
    """Begins from the backup and the rows that can still be read. The journals bring the runs."""
    file, backup = storage.local / DATABASE, storage.local / BACKUP
    saved = _upgraded(backup)
    if file.exists() or backup.exists():
        since = time.ctime(backup.stat().st_mtime) if saved else "it was made"
        log.warning(
            f"{file} is missing or damaged, and is being rebuilt. Check the notes and "
            f"registered models that you have added since {since}."
        )
        # The journals are sent again in full, since any of their records may be lost.
        for pattern in (f"*/{BOOKMARK}", f"*/{SEARCH}/{BOOKMARK}"):
            for bookmark in storage.local.glob(pattern):
                bookmark.unlink(missing_ok=True)
    if not storage.remote:  # For S3, it would download every run.
        (storage.local / REBUILDING).touch()
    with tempfile.TemporaryDirectory() as scratch:
        (new := Path(scratch, DATABASE)).write_bytes(saved or _empty_database())
        if file.exists():
            copy_rows(file, new)
            _keep_a_copy(file, "damaged")
        _install(new.read_bytes(), file)


def _keep_a_copy(file: Path, kind: str) -> None:
    copy = f"{file}.{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{file.stat().st_ino}"
    Location.of(copy).write(file.read_bytes())
    log.warning(f"The {kind} file is kept as {copy}.")


def _upgraded(file: Path) -> bytes | None:
    """Returns a copy of a database with the current schema, or None if it is missing or damaged."""
    if not _is_intact(file):
        return None
    with _scratch_database() as (copy, engine):
        _copy(file, copy)
        if not ((version := schema._get_schema_version(engine)) and _has_experiments(engine)):
            return None
        scripts = schema.ScriptDirectory.from_config(schema._get_alembic_config(""))
        if version not in {script.revision for script in scripts.walk_revisions()}:
            raise InputError(f"A newer MLflow than {mlflow_version} made {file}. Upgrade MLflow.")
        try:
            schema._upgrade_db(engine)
        except sql.exc.SQLAlchemyError as error:
            if "disk" in str(error):  # The disk is full or failing, so the database may be fine.
                raise
            return None
        return copy.read_bytes() if schema._all_tables_exist(engine) else None


@cache
def _empty_database() -> bytes:
    """Creating MLflow's tables takes seconds, in which no other process may see the file."""
    with _scratch_database() as (file, engine):
        schema._initialize_tables(engine)
        return file.read_bytes()


@contextmanager
def _scratch_database() -> Iterator[tuple[Path, sql.Engine]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        _engine(embedded_uri(Location.of(scratch))) as engine,
    ):
        yield Path(scratch, DATABASE), engine


def _copy(file: Path, copy: Path) -> Path:
    """Copies a database that another process may be writing."""
    with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return copy


def _install(content: bytes, file: Path) -> None:
    for suffix in _SQLITE_SIDE_FILES:  # SQLite would apply the old ones to the new file.
        Path(f"{file}{suffix}").unlink(missing_ok=True)
    Location.of(file).write(content)


def _sqlite_file(uri: str) -> Path | None:
    url = sql.make_url(uri)
    is_file = url.get_backend_name() == "sqlite" and "uri" not in url.query
    return Path(url.database).resolve() if is_file and url.database else None


def _is_missing_or_empty(file: Path) -> bool:
    return not file.exists() or not file.stat().st_size


def _is_intact(file: Path) -> bool:
    if _is_missing_or_empty(file):
        return False
    try:
        with closing(sqlite3.connect(file, timeout=20)) as connection:
            return connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise


def _is_current(uri: str) -> bool:
    with _engine(uri) as engine:
        is_latest = schema._get_schema_version(engine) == schema._get_latest_schema_revision()
        return bool(is_latest and schema._all_tables_exist(engine))


def _has_experiments(engine: sql.Engine) -> bool:
    """Returns whether the set-up was completed: MLflow adds its default experiment last."""
    if not sql.inspect(engine).has_table("experiments"):
        return False
    with engine.connect() as connection:
        return bool(connection.scalar(sql.text("SELECT COUNT(*) FROM experiments")))


@contextmanager
def _engine(uri: str) -> Iterator[sql.Engine]:
    engine = schema.create_sqlalchemy_engine(uri)
    try:
        yield engine
    finally:
        engine.dispose()


def _clear_caches(uri: str) -> None:
    """MLflow caches addresses, and keeps files open that may have been moved or replaced since."""
    _artifact_repos_cache.clear()
    for store in (TrackingStore, RegistryStore):
        if uri in store._engine_map:
            store._engine_map[uri].dispose()
