"""Prepares MLflow's SQL database before use: creates, checks, upgrades or replaces it.

The embedded database is the SQLite file in the storage. The journals can rebuild its runs, but not
what users add, so it has a backup. An external database is one that `tracking.uri` names.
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
from raytrain_ocr.files.location import PARTIAL, Location
from raytrain_ocr.orchestration.tracking import mlflow_internals as internals
from raytrain_ocr.orchestration.tracking.events import PATH_TAGS
from raytrain_ocr.orchestration.tracking.journal import BOOKMARK, relocate
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    ARTIFACTS,
    BACKUP,
    DATABASE,
    LOCK,
    REBUILDING,
    is_link,
    local_path,
    sqlite_uri,
)
from raytrain_ocr.runs.identity import SEARCH
from raytrain_ocr.runs.run_ids import INDEX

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
    if file.is_symlink() and not file.exists():
        raise InputError(f"{file} is a link to a file that is missing. Restore or delete it.")
    with FileLock(storage.local / LOCK):
        if not _make_current(file):
            _rebuild(storage)
        _follow_moved_storage(storage, sqlite_uri(file), embedded=True)
    back_up(storage)


def back_up(storage: Location) -> None:
    """Copies the embedded database, unless it is missing or damaged, or the disk is full."""
    with suppress(OSError, sqlite3.Error), FileLock(storage.local / LOCK):
        file, copy = storage.local / DATABASE, storage.local / f"{PARTIAL}{DATABASE}"
        try:
            if not _is_missing_or_empty(file) and _is_intact(_copy(file, copy)):
                copy.replace(storage.local / BACKUP)
        finally:
            copy.unlink(missing_ok=True)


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
        if not _is_current(engine):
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
    if is_file and not _is_intact(Path(url.database or "")):
        raise RunError("the database is damaged")
    with _engine(uri) as engine:
        if not _is_current(engine):
            raise RunError(f"the database does not have the schema of MLflow {mlflow_version}")
    internals.clear_caches(uri)


def _make_current(file: Path) -> bool:
    """Upgrades the embedded database if it is outdated. Returns False if it must be rebuilt."""
    if not file.exists() or not _is_intact(file):
        return False
    with _engine(sqlite_uri(file)) as engine:
        if _is_current(engine):
            return True
        version, used = internals.schema_version(engine), _has_experiments(engine)
    if not (version and used and (upgraded := _upgrade_copy(file, version))):
        return False
    Location.of(old := f"{file}.{version}").write(file.read_bytes())
    _install(upgraded, file)
    log.info(f"Upgraded {file} for MLflow {mlflow_version}. The old one is {old}.")
    return True


def _rebuild(storage: Location) -> None:
    """Makes a new database from the backup, and from the rows of the old one that can be read."""
    file, backup = storage.local / DATABASE, storage.local / BACKUP
    sources = [source for source in (backup, file) if source.exists()]
    with tempfile.TemporaryDirectory() as scratch:
        (new := Path(scratch, DATABASE)).write_bytes(_empty_database())
        for source in sources:
            _copy_rows(source, new)
        content = new.read_bytes()
    if sources:
        since = time.ctime(backup.stat().st_mtime) if backup.exists() else "it was made"
        log.warning(
            f"{file} is missing or damaged, and is being rebuilt. Check the notes and registered "
            f"models that you have added since {since}."
        )
        # The journals are sent again in full, since any of their records may be lost.
        for pattern in (f"*/{BOOKMARK}", f"*/{SEARCH}/{BOOKMARK}"):
            for bookmark in storage.local.glob(pattern):
                bookmark.unlink(missing_ok=True)
    if not storage.remote:  # For S3, it would download every run.
        (storage.local / REBUILDING).touch()
    if file.exists():
        renamed = f"{file}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{file.stat().st_ino}"
        Location.of(renamed).write(file.read_bytes())
        log.warning(f"The damaged file is kept as {renamed}.")
    _install(content, file)


def _copy_rows(source: Path, target: Path) -> None:
    """Adds each row of `source` that can be read to `target`, which has MLflow's tables."""
    # SQLite reads nothing of a file whose header is damaged, or has more pages than the file.
    header = _empty_database()[:28] + bytes(4) + _empty_database()[32:100]
    (readable := target.with_name("readable.db")).write_bytes(header + source.read_bytes()[100:])
    with closing(sqlite3.connect(readable)) as old, closing(sqlite3.connect(target)) as new, new:
        old.execute("PRAGMA writable_schema = ON")  # It then accepts a part of the list of tables.
        tables = new.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for (table,) in set(tables) - {("alembic_version",)}:
            for order in ("ASC", "DESC"):  # Reading stops at the damage, so it begins at both ends.
                with suppress(sqlite3.DatabaseError):
                    rows = old.execute(f'SELECT * FROM "{table}" ORDER BY rowid {order}')
                    names = [f'"{column[0]}"' for column in rows.description]
                    values = f"({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
                    new.executemany(f'REPLACE INTO "{table}" {values}', rows)
                    break
        # A run whose experiment is lost would join the next experiment that gets its number.
        while orphans := new.execute("PRAGMA foreign_key_check").fetchall():
            for table, row, *_ in orphans:
                new.execute(f'DELETE FROM "{table}" WHERE rowid = ?', [row])


def _upgrade_copy(file: Path, version: str) -> bytes | None:
    """Returns a copy of the database with the current schema, or None if it is too damaged."""
    if version not in internals.known_schema_versions():
        raise InputError(f"A newer MLflow than {mlflow_version} made {file}. Upgrade MLflow.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = _copy(file, Path(scratch, DATABASE))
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


def _copy(file: Path, copy: Path) -> Path:
    """Copies a database that another process may be writing."""
    with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return copy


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


def _is_current(engine: sql.Engine) -> bool:
    is_latest = internals.schema_version(engine) == internals.latest_schema_version()
    return is_latest and internals.has_all_tables(engine)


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
    is_linked = embedded and is_link(storage.local / DATABASE)
    with _engine(uri) as engine, engine.begin() as connection:
        for old in _past_locations(connection, storage, embedded):
            if is_linked and _path(old).exists():  # The database is that storage's.
                continue
            for table, name in _RUN_ADDRESSES + _MODEL_ADDRESSES:
                _replace_folder(connection, table, name, f"{old}/{ARTIFACTS}", here.as_uri())
            for table, name in _MODEL_ADDRESSES:  # Any path in the storage can be registered.
                _replace_folder(connection, table, name, old, storage.local.as_uri())
                _replace_folder(connection, table, name, str(_path(old)), str(storage.local))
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
