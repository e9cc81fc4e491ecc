"""Failures that are shown as one message, without a traceback."""

import os
import traceback

# Of the modules that MLflow imports only for some stores, those whose package has another name.
_PACKAGES = {
    "psycopg": "'psycopg[binary]'",
    "psycopg2": "psycopg2-binary",
    "mysqldb": "mysqlclient",
    "mysqlconnector": "mysql-connector-python",
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-identity",
}


class InputError(Exception):
    """A mistake in the config or the data. The message names the place and the fix."""


class RunError(Exception):
    """A run that could not go on, though its config and data are sound."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def missing_package(module: str) -> str:
    """The end of a sentence whose subject needs the module."""
    name = module.partition(".")[0]
    return f"needs a package that is not installed. Run: pip install {_PACKAGES.get(name, name)}"


def describe(error: BaseException) -> str:
    """An unexpected error in one line. CUDA's messages have their cause first, and then advice."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" ({os.path.basename(f.filename)}, line {f.lineno})" for f in frames)
    return f"{type(error).__name__}: {first_line(error)}{place}"
