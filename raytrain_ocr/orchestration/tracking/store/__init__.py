"""Reads and writes MLflow.

MLflow takes seconds to import. So the modules outside this package import it inside functions,
which training calls only on the tracker's thread.
"""

import os

ENVIRONMENT = {
    # With MLflow's own retries, one call to a server that is down blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_MODEL_CATALOG_URI": "",  # The server would fetch a list of language models.
    "MLFLOW_UV_AUTO_DETECT": "false",  # A logged model would include the user's uv.lock.
}

# MLflow reads some of these when it is imported, which is why they are set here.
for _name, _value in ENVIRONMENT.items():
    os.environ.setdefault(_name, _value)
