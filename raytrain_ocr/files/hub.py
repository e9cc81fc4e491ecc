"""Fetches files from the Hugging Face hub. They are kept in the hub's usual cache."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import Location

log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"(?:hf://|https://huggingface\.co/)(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?/?")


@dataclass(frozen=True)
class Repository:
    name: str  # ORG/NAME
    revision: str = "main"
    sha256: str | None = None  # That of its weights, if it is known.
    short_name: str | None = None
    files: tuple[str, ...] = ()  # What to download by hand, if not all of it.

    @classmethod
    def at(cls, place: str) -> "Repository | None":
        """Returns the repository at this address, or None if `place` is no address."""
        if address := _ADDRESS.fullmatch(place):
            return cls(address[1], address[2] or "main")
        if place.startswith("hf://"):
            raise InputError(f"{place} is not hf://ORG/NAME or hf://ORG/NAME@REVISION.")
        return None

    def __str__(self) -> str:
        """Returns one spelling for all those that mean this repository."""
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return self.short_name or f"hf://{self.name}{revision}"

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
        """Raises InputError if the file of weights is not the one that was published."""
        if self.sha256 and hashlib.sha256(file.read()).hexdigest() != self.sha256:
            raise InputError(
                f"{file} is not the file that {self.name} published: its SHA-256 differs. Delete "
                f"{file.parent.parent.parent} to fetch it again."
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
        if isinstance(error, errors.RevisionNotFoundError) and not self.short_name:
            return InputError(f"{self.name} has no revision {self.revision}.")
        if status == 401 and "Invalid credentials" in str(error):
            return InputError(f"The hub refuses your token for {self}. To renew it, {log_in}.")
        if status in (401, 404) and not self.short_name:
            return InputError(
                f"{self} does not exist on the hub, or is private. Check its name at {self._page}. "
                f"If it is private, {log_in}."
            )
        return self.cannot_fetch(
            f"it answers with status {status}" if status else first_line(error)
        )

    def cannot_fetch(self, reason: str) -> InputError:
        files = " and ".join(map(self._url, self.files)) or f"the files of {self._page}"
        where = "a folder, and give that folder as the model"
        if self.short_name:
            where = f"the folder {os.path.abspath(self.short_name)}, and run the command again"
        return InputError(
            f"Cannot fetch {self.name} from the Hugging Face hub ({reason.rstrip('.')}). On a "
            f"machine that can, download {files}. Put them into {where}."
        )
