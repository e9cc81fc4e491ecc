"""Every use of MLflow's private APIs. MLflow has no public way to do these things.

If a new MLflow version changes one of them, tests/test_mlflow.py fails.
"""

import sqlalchemy as sql
from mlflow.store.db import utils as schema
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as TrackingStore
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache


def create_engine(uri: str) -> sql.Engine:
    """Returns an engine with MLflow's own connection settings."""
    engine: sql.Engine = schema.create_sqlalchemy_engine(uri)
    return engine


def schema_version(engine: sql.Engine) -> str | None:
    """Returns the Alembic revision of the database, or None if it has none yet."""
    version: str | None = schema._get_schema_version(engine)
    return version


def latest_schema_version() -> str:
    """Returns the Alembic revision that the installed MLflow needs."""
    return str(schema._get_latest_schema_revision())


def known_schema_versions() -> set[str]:
    """Returns the Alembic revisions that the installed MLflow can upgrade from."""
    scripts = schema.ScriptDirectory.from_config(schema._get_alembic_config(""))
    return {script.revision for script in scripts.walk_revisions()}


def has_all_tables(engine: sql.Engine) -> bool:
    return bool(schema._all_tables_exist(engine))


def create_tables(engine: sql.Engine) -> None:
    schema._initialize_tables(engine)


def upgrade_schema(engine: sql.Engine) -> None:
    schema._upgrade_db(engine)


def clear_caches(uri: str) -> None:
    """Makes MLflow forget the artifact addresses that it has seen, and reconnect to `uri`."""
    _artifact_repos_cache.clear()
    for store in (TrackingStore, RegistryStore):
        if uri in store._engine_map:
            store._engine_map[uri].dispose()
