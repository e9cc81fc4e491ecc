"""Former names, until their last users have moved."""

from raytrain_ocr.orchestration.tracking.store.records import *  # noqa: F403
