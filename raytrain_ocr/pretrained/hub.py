"""Fetches files from the Hugging Face hub. They are kept in the hub's usual cache."""

import hashlib
import logging
import os
import re
from contextlib import suppress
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
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download

        if found := self.cached(file):
            return found
        try:
            # Without a network, this fails at once, where the download would keep trying for 20 s.
            # Any answer is left to the download, which tries again if the hub is busy.
            with suppress(errors.HfHubHTTPError):
                get_hf_file_metadata(self._url(file))
                log.info(f"Fetching {file} of {self.name}.")
            return Location.of(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors and its HTTP client's have no common base.
            raise self._failure(error) from None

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
            f"{self.location} is neither a TrOCR nor a PP-OCR recogniser with "
            "inference.onnx and inference.yml. PaddlePaddle's repositories of those end in _onnx."
        )

    @property
    def _page(self) -> str:
        return self._url("").partition("/resolve/")[0]

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self.name, file, revision=self.revision))

    def _failure(self, error: BaseException) -> InputError:
        """Names the cause. Without a token, the hub answers 401 for a missing repository too."""
        from huggingface_hub import errors

        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return InputError(f"{self} is gated. Accept its terms at {self._page}, and {log_in}.")
        if isinstance(error, errors.RevisionNotFoundError) and not self.sha256:
            return InputError(f"{self.name} has no revision {self.revision}.")
        if status == 401 and "Invalid credentials" in str(error):
            return InputError(f"The hub refuses your token for {self}. To renew it, {log_in}.")
        if status in (401, 404) and not self.sha256:
            return InputError(
                f"{self} does not exist on the hub, or is private. Check its name at {self._page}. "
                f"If it is private, {log_in}."
            )
        return self._cannot_fetch(
            f"it answers with status {status}" if status else first_line(error)
        )

    def _cannot_fetch(self, reason: str) -> InputError:
        files = f"{self._url('inference.onnx')} and {self._url('inference.yml')}"
        where = "a folder, and give that folder as the model"
        if str(self) in NAMED:
            where = f"the folder {os.path.abspath(str(self))}, and run the command again"
        elif "trocr" in self.name.lower():
            files = f"the files of {self._page}"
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
    "ppocrv6-medium": Repository(
        "PaddlePaddle/PP-OCRv6_medium_rec_onnx",
        "50c7eacafc52fa7bcf4194e8cd08e46f8558504b",
        "9c09abf0957f7968c7586464b7397b84ad2387a0497a351af40e9acc71b673ba",
    ),
}
