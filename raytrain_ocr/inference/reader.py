from raytrain_ocr.inference.prediction import MAX_ERROR, Messages, ProgressCallback  # noqa: F401
from raytrain_ocr.reader import Reader  # noqa: F401
