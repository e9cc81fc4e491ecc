from raytrain_ocr.evaluation.with_loss import batch_pixels  # noqa: F401
from raytrain_ocr.evaluation.with_loss import score_with_loss as evaluate  # noqa: F401
