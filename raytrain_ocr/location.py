"""A file or folder, on a disk or on S3."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from pyarrow import fs

from raytrain_ocr.errors import InputError
from raytrain_ocr.uris import reject_credentials

T = TypeVar("T")

S3 = "s3://"
OUTAGE_SECONDS = 600
PARTIAL = ".partial-"
_DISK = fs.LocalFileSystem()
# Every read begins with a HEAD, whose answer has no body: Arrow then gives only the status.
_PASSING_ERROR = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING"
    r"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status (408|429|500|502|503|504)\))"
)
_OTHER_REGION = re.compile(r"the bucket is located in '([\w-]+)'")
_guards: list[tuple[str, Callable[[], None]]] = []


@dataclass(frozen=True)
class Location:
    """An absolute path or an `s3://` URI. What is written through it appears whole or never."""

    uri: str

    @classmethod
    def of(cls, place: str | os.PathLike[str]) -> "Location":
        text = reject_credentials(os.fspath(place))
        if text.startswith(S3):
            return cls(text.rstrip("/"))
        if "://" in text:
            scheme = text.split("://")[0]
            raise InputError(f"{scheme}:// is not supported; use a folder or s3://bucket/folder.")
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        if name.startswith(S3):
            return Location(reject_credentials(name))
        return Location(os.path.join(self.uri, name))

    @property
    def remote(self) -> bool:
        return self.uri.startswith(S3)

    @property
    def name(self) -> str:
        return os.path.basename(self.uri)

    @property
    def parent(self) -> "Location":
        return Location(os.path.dirname(self.uri))

    @property
    def local(self) -> Path:
        """The path itself or, for S3, the place that stands for it on this machine."""
        if not self.remote:
            return Path(self.uri)
        return Path.home() / ".raytrain_ocr" / "s3" / self._key

    @property
    def filesystem(self) -> tuple[fs.FileSystem, str]:
        return _bucket(self._key.split("/")[0]) if self.remote else _DISK, self._key

    @property
    def _key(self) -> str:
        return self.uri.removeprefix(S3)

    def info(self) -> fs.FileInfo:
        return self._call(lambda system: system.get_file_info(self._key))

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def children(self) -> list["Location"]:
        return [self / entry.base_name for entry in self._entries()]

    def folders(self) -> list["Location"]:
        return [self / entry.base_name for entry in self._entries() if not entry.is_file]

    def walk(self) -> list[str]:
        """The relative path of every file in and below this folder."""
        files = (entry.path for entry in self._entries(recursive=True) if entry.is_file)
        return [os.path.relpath(path, self._key) for path in files]

    def read(self) -> bytes:
        if not self.remote:
            return self.local.read_bytes()
        return self._call(lambda system: system.open_input_file(self._key).read())

    def fetch(self) -> Path:
        """A path on this machine for a file that never changes; S3 is asked only once."""
        if self.remote and not self.local.exists():
            Location.of(self.local).write(self.read())
        return self.local

    def write(self, data: bytes) -> None:
        if self.remote:
            self._change(lambda system: _upload(system, self._key, data))
            return
        partial = self._partial().local
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.local)
        finally:
            partial.unlink(missing_ok=True)

    def write_folder(self, files: Mapping[str, bytes]) -> None:
        """S3 cannot rename, so there the last of `files` is what marks the folder as whole."""
        target = self if self.remote else self._partial()
        try:
            for name, data in files.items():
                (target / name).write(data)
        except OSError:
            if not self.remote:
                target.delete()
            raise
        if not self.remote:
            self.delete()
            target.local.rename(self.local)

    def delete(self) -> None:
        if self.is_folder() and self.remote:
            self._change(lambda system: system.delete_dir(self._key))
        elif self.is_folder():
            shutil.rmtree(self.local, ignore_errors=True)
        elif self.exists():
            self._change(lambda system: system.delete_file(self._key))

    def _entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self._key, allow_not_found=True, recursive=recursive)
        found = self._call(lambda system: system.get_file_info(selector))
        return sorted(found, key=lambda entry: entry.path)

    def _partial(self) -> "Location":
        return self.parent / f"{PARTIAL}{uuid.uuid4().hex}"

    def _change(self, action: Callable[[fs.FileSystem], None]) -> None:
        def checked(system: fs.FileSystem) -> None:
            """Each attempt checks anew, since an outage may outlast a lease."""
            for folder, check in _guards.copy():
                if f"{self.uri}/".startswith(f"{folder}/"):
                    check()
            action(system)

        self._call(checked)

    def _call(self, action: Callable[[fs.FileSystem], T]) -> T:
        """Waits out an S3 outage, but only once S3 has answered: a wrong address fails at once."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            system, _ = self.filesystem
            try:
                return action(system)
            except OSError as error:
                passing = _PASSING_ERROR.search(str(error))
                if not (self.remote and passing) or time.monotonic() > deadline:
                    raise
                time.sleep(2)


@contextmanager
def guard_writes(folder: Location, check: Callable[[], None]) -> Iterator[None]:
    """Calls `check`, which may raise, before this process changes anything in a folder on S3."""
    _guards.append(guard := (folder.uri, check))
    try:
        yield
    finally:
        _guards.remove(guard)


@cache
def _bucket(name: str) -> fs.FileSystem:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint:
        with suppress(OSError):  # A private network may reach no region but its own.
            region = fs.resolve_s3_region(name)
    system = fs.S3FileSystem(region=region, endpoint_override=endpoint)
    try:
        if system.get_file_info(name).type == fs.FileType.NotFound:
            raise InputError(f"The bucket {S3}{name} does not exist. Create it, or fix its name.")
    except OSError as error:
        if other := _OTHER_REGION.search(str(error)):
            return fs.S3FileSystem(region=other[1], endpoint_override=endpoint)
        if "ACCESS_DENIED" not in str(error):  # A policy for one prefix denies this question.
            raise
    return system


def _upload(system: fs.FileSystem, key: str, data: bytes) -> None:
    with system.open_output_stream(key, compression=None) as stream:
        stream.write(data)


def read_text(file: Location, encoding: str = "utf-8", setting: str | None = None) -> str:
    """The text of a user's file, less any byte-order mark. `setting` names its encoding."""
    try:
        text = file.read().decode(encoding)
        if "\0" in text:  # UTF-16 without a mark is valid UTF-8 too.
            raise UnicodeError
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from None
    except UnicodeError:
        other = f", or set {setting} (such as gbk, utf-16 or cp1252)" if setting else ""
        raise InputError(f"{file} is not {encoding} text. Save it as UTF-8{other}.") from None
    return text.removeprefix("\ufeff")
