"""Fetches files from the Hugging Face hub. They are kept in the hub's usual cache."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?:hf://|https://huggingface\.co/)(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?/?")


@dataclass(frozen=True)
class Repository:
    name: str  # ORG/NAME
    revision: str = "main"
    sha256: str | None = None  # That of its ONNX file, if it is known.

    @classmethod
    def named(cls, place: str) -> "Repository | None":
        """Returns the repository that `place` stands for, or None if it is a path."""
        if address := _ADDRESS.fullmatch(place):
            return cls(address[1], address[2] or "main")
        if place.startswith(SCHEME):
            raise InputError(f"{place} is not hf://ORG/NAME or hf://ORG/NAME@REVISION.")
        if os.path.exists(place) or not re.fullmatch(r"(?i)pp-?ocr[\w-]*", place):
            return None
        if repository := NAMED.get(place.lower().replace("_", "-").replace("pp-", "pp")):
            return repository
        raise InputError(
            f"{place} is not a folder, and not one of {', '.join(NAMED)}. Give any other PP-OCR "
            "recogniser as hf://ORG/NAME, or as its ONNX file."
        )

    def __str__(self) -> str:
        """Returns one spelling for all those that `named` accepts."""
        address = SCHEME + self.name + ("" if self.revision == "main" else f"@{self.revision}")
        return next((name for name, known in NAMED.items() if known == self), address)

    @property
    def location(self) -> Location:
        """Names the repository in messages. It cannot be read."""
        return Location(str(self))

    def cached(self, file: str) -> Location | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Location.of(path) if isinstance(path, str) else None

    def fetch(self, file: str) -> Location | None:
        """Downloads a file unless it is in the cache. Returns None if the repository lacks it."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_download

        if found := self.cached(file):
            return found
        try:
            # Without a network, this fails at once. The download would keep trying for 20 s.
            get_hf_file_metadata(self._url(file))
            log.info(f"Fetching {file} of {self.name}.")
            return Location.of(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # The hub's errors and its HTTP client's have no common base.
            if getattr(getattr(error, "response", None), "status_code", None) == 404:
                return None
            raise self._cannot_fetch(first_line(error)) from None

    def verify(self, file: Location) -> None:
        """Raises InputError if the ONNX file is not the one that was published."""
        if self.sha256 and hashlib.sha256(file.read()).hexdigest() != self.sha256:
            raise InputError(
                f"{file} is not the file that {self.name} published: its SHA-256 differs. Delete "
                f"{file.parent.parent.parent} to fetch it again."
            )

    def unusable(self) -> InputError:
        if self.sha256:
            return self._cannot_fetch("the hub does not have it")
        return InputError(
            f"{self.location} does not exist, or is neither a TrOCR nor a PP-OCR recogniser with "
            "inference.onnx and inference.yml. PaddlePaddle's repositories of those end in _onnx."
        )

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self.name, file, revision=self.revision))

    def _cannot_fetch(self, reason: str) -> InputError:
        files = f"{self._url('inference.onnx')} and {self._url('inference.yml')}"
        where = "a folder, and give that folder as the model"
        if str(self) in NAMED:
            where = f"the folder {os.path.abspath(str(self))}, and run the command again"
        elif "trocr" in self.name.lower():
            files = f"the files of {self._url('').partition('/resolve/')[0]}"
        return InputError(
            f"Cannot fetch {self.name} from the Hugging Face hub ({reason.rstrip('.')}). On a "
            f"machine that can, download {files}. Put them into {where}."
        )


NAMED = {
    "ppocrv6-tiny": Repository(
        "PaddlePaddle/PP-OCRv6_tiny_rec_onnx",
        "2612ab37152ae0a677521bae4e1e3d4fb4cf7c30",
        "9ef676d6ed3c88256a2d92c640c44f25b0c40947e111b14b8be8f594091563e6",
    ),
    "ppocrv6-small": Repository(
        "PaddlePaddle/PP-OCRv6_small_rec_onnx",
        "b8f84f0b80c529de40b4fbb3544b84fa7233a513",
        "5435fd747c9e0efe15a96d0b378d5bd157e9492ed8fd80edf08f30d02fa24634",
    ),
    # Its revision is not known, so only the checksum pins it.
    "ppocrv6-medium": Repository(
        "PaddlePaddle/PP-OCRv6_medium_rec_onnx",
        "main",
        "9c09abf0957f7968c7586464b7397b84ad2387a0497a351af40e9acc71b673ba",
    ),
}
