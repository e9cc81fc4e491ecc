"""Former names, until their last users have moved."""

from typing import Any

from raytrain_ocr.orchestration.tracking.destination import *  # noqa: F403


def mlflow_client(uri: Any, storage: Any) -> Any:
    from raytrain_ocr.orchestration.tracking.store.database import connect

    return connect(uri, storage)
