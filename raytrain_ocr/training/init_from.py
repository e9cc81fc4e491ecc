"""The former name of `base_model`."""

from raytrain_ocr.training.base_model import inherit_model, with_base

__all__ = ["inherit_model", "with_base"]
