"""Errors that the command line shows as one message, without a traceback."""

import os
import traceback

NODE_LOST = "a node has left the cluster."  # The end of a failure's reason.

# MLflow imports these modules only for some stores. Their pip packages have other names.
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
    """A mistake in the config or the data. The message says where it is and how to fix it."""


class RunError(Exception):
    """A run could not continue, although its config and data are valid."""


class CaptureFailed(RunError):
    """One of several ranks could not record a CUDA graph, so all must start again without them."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def missing_package(module: str) -> str:
    """Returns "needs a package ... Run: pip install X", for the caller to put a subject before."""
    name = module.partition(".")[0]
    return f"needs a package that is not installed. Run: pip install {_PACKAGES.get(name, name)}"


def describe(error: BaseException) -> str:
    """Returns an unexpected error as one line, with the place where it was raised.

    Only the message's first line is kept: CUDA's messages give the cause first, and then advice.
    """
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" ({os.path.basename(f.filename)}, line {f.lineno})" for f in frames)
    return f"{type(error).__name__}: {first_line(error)}{place}"
