"""MLflow's database: made whole or not at all, checked before use, and pointed at its files."""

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
from urllib.parse import unquote

import sqlalchemy as sql
from filelock import FileLock
from mlflow import __version__ as mlflow_version
from mlflow.store.db import utils as schema  # MLflow has no public form of what we ask these.
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as TrackingStore
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.tracking.journal import PATH_TAGS, relocated
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    ARTIFACTS,
    DATABASE,
    LOCK,
    REBUILDING,
    sqlite_uri,
)
from raytrain_ocr.run_ids import INDEX

log = logging.getLogger(__name__)

# Each table and column in which MLflow keeps the absolute address of artifacts.
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_IN_A_STORAGE = re.compile(rf"(?P<storage>(file://)?/.*)/{ARTIFACTS}(/(?P<run>\w+)/artifacts)?")


def prepare_embedded(storage: Location) -> None:
    """Leaves a whole database of MLflow's current schema in the storage."""
    file = storage.local / DATABASE
    with FileLock(storage.local / LOCK):
        content = _replacement(file)
        if content is not None:
            if not file.exists() and not storage.remote:  # On S3 it would download every run.
                (storage.local / REBUILDING).touch()
            _install(content, file)
        _point_at(storage, sqlite_uri(file), embedded=True)


def prepare_external(uri: str, storage: Location) -> None:
    """Others may use this database with another MLflow, so its schema is never changed."""
    url = sql.make_url(uri)
    if url.get_backend_name() == "sqlite" and url.database and "uri" not in url.query:
        file = Path(url.database).resolve()
        if _is_blank(file):
            with FileLock(file.parent / LOCK):
                if _is_blank(file):
                    _install(_empty_database(), file)
        elif not _is_sound(file):
            raise InputError(f"{file}, in tracking.uri, is damaged or is no SQLite database.")
    with _engine(uri) as engine:
        found = schema._get_schema_version(engine)
        if found is None and not _has_experiments(engine):
            return  # It is new, or its first set-up was cut off. MLflow will set it up.
        if found != schema._get_latest_schema_revision() or not schema._all_tables_exist(engine):
            raise InputError(
                f"The database in tracking.uri does not have the schema of MLflow {mlflow_version} "
                f"(its version is {found}, not {schema._get_latest_schema_revision()}), and was "
                "left as it is. Set tracking.uri to its MLflow server, or to a new database. If "
                "it is older, and no older MLflow needs it, you can run `mlflow db upgrade` on it."
            )
    _point_at(storage, uri, embedded=False)


def _replacement(file: Path) -> bytes | None:
    """What the embedded database must be replaced with, if anything."""
    if not file.exists():
        return _empty_database()
    if _is_sound(file):
        with _engine(sqlite_uri(file)) as engine:
            found, used = schema._get_schema_version(engine), _has_experiments(engine)
            current = found == schema._get_latest_schema_revision()
            if current and schema._all_tables_exist(engine):
                return None
        if found and used and not current and (upgraded := _upgraded(file, found)):
            Location.of(f"{file}.{found}").write(file.read_bytes())
            log.info(f"Upgraded {file} for MLflow {mlflow_version}. The old one is {file}.{found}.")
            return upgraded
    aside = f"{file}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{file.stat().st_ino}"
    for suffix in ("", "-journal", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            Path(f"{file}{suffix}").rename(aside + suffix)
    log.warning(f"{file} was half made or damaged, and is now {aside}. Rebuilding it.")
    return _empty_database()


def _upgraded(file: Path, version: str) -> bytes | None:
    """The database in the current schema, or None if it is too damaged for that."""
    known = schema.ScriptDirectory.from_config(schema._get_alembic_config("")).walk_revisions()
    if version not in (script.revision for script in known):
        raise InputError(f"A newer MLflow than {mlflow_version} made {file}. Upgrade MLflow.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, DATABASE)
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        try:
            with _engine(sqlite_uri(copy)) as engine:
                schema._upgrade_db(engine)
                whole = schema._all_tables_exist(engine)
        except sql.exc.SQLAlchemyError as error:
            if "disk" in str(error):  # It is full or failing, which is no fault of the database.
                raise
            return None
        return copy.read_bytes() if whole else None


@cache
def _empty_database() -> bytes:
    """Setting one up takes seconds and many commits, so it is done where no one else looks."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, DATABASE)
        with _engine(sqlite_uri(file)) as engine:
            schema._initialize_tables(engine)
        return file.read_bytes()


def _install(content: bytes, file: Path) -> None:
    for suffix in ("-journal", "-wal", "-shm"):  # SQLite would apply them to the new file.
        Path(f"{file}{suffix}").unlink(missing_ok=True)
    Location.of(file).write(content)


def _is_blank(file: Path) -> bool:
    return not file.exists() or not file.stat().st_size


def _is_sound(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(file, timeout=20)) as connection:
            return connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise


def _has_experiments(engine: sql.Engine) -> bool:
    """MLflow adds its default experiment only after the last step of the set-up."""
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


def _point_at(storage: Location, uri: str, embedded: bool) -> None:
    """After the storage was moved or copied, rewrites the addresses that lead to its old place."""
    here = storage.local / ARTIFACTS
    with _engine(uri) as engine, engine.begin() as connection:
        earlier = set()
        for table, name in _ADDRESSES[:2]:
            column = sql.table(table, sql.column(name, sql.Text)).c[name]
            for address in connection.scalars(sql.select(column).where(column.contains(ARTIFACTS))):
                # A database may serve many storages. Ours is the one whose runs came along.
                if (found := _IN_A_STORAGE.fullmatch(address)) and (
                    _holds_run(storage, found["run"])
                    or (embedded and not _path(found["storage"]).exists())
                ):
                    earlier.add(found["storage"])
        for old in earlier - {storage.local.as_uri()}:
            for table, name in _ADDRESSES:
                _replace_folder(connection, table, name, f"{old}/{ARTIFACTS}", here.as_uri())
            ours = sql.column("key").in_(PATH_TAGS)
            _replace_folder(connection, "tags", "value", str(_path(old)), str(storage.local), ours)
    # MLflow remembers addresses, and keeps files open that may since have been moved or replaced.
    _artifact_repos_cache.clear()
    for store in (TrackingStore, RegistryStore):
        if uri in store._engine_map:
            store._engine_map[uri].dispose()


def _holds_run(storage: Location, run_id: str | None) -> bool:
    return any(
        (storage.local / folder / run_id).exists() for folder in (ARTIFACTS, INDEX) if run_id
    )


def _path(address: str) -> Path:
    is_uri = address.startswith("file://")
    return Path(unquote(address.removeprefix("file://")) if is_uri else address)


def _replace_folder(
    connection: sql.Connection, table: str, name: str, old: str, new: str, *where: Any
) -> None:
    rows = sql.table(table, sql.column(name, sql.Text))
    column = rows.c[name]
    found = sql.select(column).where(column.startswith(old, autoescape=True), *where).distinct()
    for value in connection.scalars(found).all():
        moved = relocated(value, old, new)
        # What was added to the old place since it was copied is only there.
        only_there = value != old and _path(value).exists() and not _path(moved).exists()
        if moved != value and not only_there:
            connection.execute(rows.update().where(column == value, *where).values({name: moved}))
