"""The files that go beside an export in PaddleOCR's format."""

from contextlib import suppress

import onnx
from google.protobuf.message import DecodeError

from raytrain_ocr.exporting.paddleocr import dictionary
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind, check_file
from raytrain_ocr.interop.paddle_files import GRAPH, SETTINGS
from raytrain_ocr.text.vocab import Vocabulary


def companions(file: Location, vocab: Vocabulary) -> dict[str, tuple[Location, bytes]]:
    """Returns each file and its content, by its key in the report of `export`.

    Raises:
        InputError: If one of them would replace a file that no export wrote.
    """
    text = dictionary.Dictionary.of(vocab).text.encode()
    found = {"dictionary": (file.parent / f"{file.name.rpartition('.')[0]}.txt", text)}
    # A dictionary has no room for a mark. It is ours if the export that is replaced holds it too.
    kind = FileKind("export's dictionary", (".txt",), lambda old: old in (text, _held_by(file)))
    check_file(found["dictionary"][0], kind)
    if file.name == GRAPH:
        found["settings"] = file.parent / SETTINGS, dictionary.settings(vocab)
        kind = FileKind("export's dictionary", (".yml",), dictionary.is_our_settings)
        check_file(found["settings"][0], kind)
    return found


def _held_by(file: Location) -> bytes | None:
    with suppress(FileNotFoundError, DecodeError):
        for entry in onnx.load_from_string(file.read()).metadata_props:
            if entry.key == "character":
                return str(entry.value).encode()
    return None
