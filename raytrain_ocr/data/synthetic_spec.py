from raytrain_ocr.data.storage.dataset import MAX_LABEL_TEXTS  # noqa: F401
