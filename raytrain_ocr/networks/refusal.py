"""Turns whatever goes wrong with a user's ONNX graph into one message that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import Location


class UnsupportedGraph(Exception):
    """Its message completes a sentence that begins with the file's name."""


@contextmanager
def running(model: Location) -> Iterator[None]:
    """Blames the model for any error, such as an unknown attribute of an operator."""
    try:
        yield
    except UnsupportedGraph as error:
        raise InputError(f"{model} {error}.") from None
    except Exception as error:
        raise InputError(f"{model} cannot be run as a recogniser: {first_line(error)}") from None
