"""`Location`: one interface to files and folders on a disk and in S3."""

import errno
import os
import re
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from pyarrow import fs

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.uris import reject_credentials

T = TypeVar("T")
Place = str | os.PathLike[str]  # A path or a URI, as a caller gives it.
R = TypeVar("R")

S3 = "s3://"
OUTAGE_SECONDS = 600  # How long an S3 call is retried.
S3_THREADS = 32  # How many small requests are sent at once, since each is mostly waiting.
PARTIAL = ".partial-"  # The prefix of a file or folder that is still being written.
_DISK = fs.LocalFileSystem()
# Arrow gives the cause of an error only as text. For a HEAD request, that has only the status.
_TRANSIENT_ERROR = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING"
    r"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status (408|429|500|502|503|504)\))"
)
# A read is two requests, and Arrow raises FileNotFoundError only for the first.
_DELETED_MEANWHILE = re.compile(r"AWS Error (RESOURCE_NOT_FOUND|NO_SUCH_KEY) during GetObject")
_IN_HIDDEN_FOLDER = re.compile(r"(^|/)\.[^/]*/")
_OTHER_REGION = re.compile(r"the bucket is located in '([\w-]+)'")
# The active `guard_writes` blocks, as (folder, check). This is process-wide because any code can
# make a Location from a string, and a lost lease must stop the writes of all of them.
_guards: list[tuple[str, Callable[[], None]]] = []


class FileStat(NamedTuple):
    size: int
    modified: float  # Seconds since the Unix epoch.


@dataclass(frozen=True)
class Location:
    """An absolute path or an `s3://` URI. A file that it writes appears atomically."""

    uri: str

    @classmethod
    def of(cls, place: str | os.PathLike[str]) -> "Location":
        """Returns the location of a path or URI. A relative path and `~` are expanded."""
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
        """The path itself or, for S3, the path of its mirror on this machine."""
        if not self.remote:
            return Path(self.uri)
        return Path.home() / ".raytrain_ocr" / "s3" / self._key

    @property
    def mirror(self) -> "Location":
        """`local`, as a location."""
        return Location(str(self.local))

    @property
    def filesystem(self) -> tuple[fs.FileSystem, str]:
        """Arrow's file system, and the path within it."""
        return _bucket(self._key.split("/")[0]) if self.remote else _DISK, self._key

    @property
    def _key(self) -> str:
        return self.uri.removeprefix(S3)

    @property
    def real(self) -> "Location":
        """The same place, without symbolic links."""
        return self if self.remote else Location(os.path.realpath(self.uri))

    def is_within(self, folder: "Location") -> bool:
        return os.path.join(self.real.uri, "").startswith(os.path.join(folder.real.uri, ""))

    def info(self) -> fs.FileInfo:
        return self._with_retries(lambda filesystem: filesystem.get_file_info(self._key))

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def names(self) -> list[str]:
        """Returns the sorted names in this folder. There are none if it is no folder."""
        if self.remote:
            return [entry.base_name for entry in self._objects()]
        return sorted(entry.name for entry in _entries(self.uri))

    def children(self) -> list["Location"]:
        return [self / name for name in self.names()]

    def folders(self) -> list["Location"]:
        if self.remote:
            return [self / entry.base_name for entry in self._objects() if not entry.is_file]
        return [self / name for name in sorted(e.name for e in _entries(self.uri) if e.is_dir())]

    def files(self) -> dict[str, FileStat]:
        """Returns every file in and below this folder, by its relative path.

        A symbolic link inside the folder counts as a file, and is not followed.
        """
        if self.remote:
            return {
                entry.path.removeprefix(f"{self._key}/"): FileStat(entry.size, entry.mtime_ns / 1e9)
                for entry in self._objects(recursive=True)
                if entry.is_file
            }
        found = {}
        for name, entry in _walk(self.uri, hidden_folders=True):
            with suppress(FileNotFoundError):
                stat = entry.stat(follow_symlinks=False)
                found[name] = FileStat(stat.st_size, stat.st_mtime)
        return found

    def walk(self) -> list[str]:
        """Returns the sorted relative paths of a user's files, outside any hidden folder.

        A link to a folder is followed. If that would repeat a folder, the link counts as a file.
        """
        if self.remote:
            return sorted(name for name in self.files() if not _IN_HIDDEN_FOLDER.search(name))
        try:
            return sorted(_walk_with_links(self.uri))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Returns `function` of each item, for work that mostly waits for files in this place."""
        if not self.remote:  # On a disk, threads would be slower.
            return list(map(function, items))
        with ThreadPoolExecutor(S3_THREADS) as threads:
            return list(threads.map(function, items))

    def read_range(self, start: int, end: int) -> bytes:
        return self._with_retries(
            lambda filesystem: filesystem.open_input_file(self._key).read_at(end - start, start)
        )

    def read(self) -> bytes:
        if not self.remote:
            return self.local.read_bytes()
        return self._with_retries(lambda filesystem: filesystem.open_input_file(self._key).read())

    def fetch(self) -> Path:
        """Returns a local path for a file that never changes. It is downloaded only once."""
        if self.remote and not self.local.exists():
            self.mirror.write(self.read())
        return self.local

    def write(self, data: bytes) -> None:
        """Writes the file atomically, and creates its parent folders."""
        if self.remote:
            self._modify(lambda filesystem: _upload(filesystem, self._key, data))
            return
        partial = self._temporary().local
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.local)
        except OSError as error:  # A full disk gives no name, and other errors the temporary one.
            raise OSError(error.errno, error.strerror, self.uri) from None
        finally:
            partial.unlink(missing_ok=True)

    def write_folder(self, files: Mapping[str, bytes]) -> None:
        """Writes a folder of files, by name. On a disk, the folder appears all at once.

        S3 cannot rename, so there the last of `files` marks the folder as complete.
        """
        target = self if self.remote else self._temporary()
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
            self._modify(lambda filesystem: filesystem.delete_dir(self._key))
        elif self.is_folder():
            shutil.rmtree(self.local, ignore_errors=True)
        elif self.exists():
            self._modify(lambda filesystem: filesystem.delete_file(self._key))

    def delete_files(self, names: Iterable[str]) -> None:
        """Deletes files by their relative paths. A symbolic link goes, and its target stays."""

        def delete(name: str) -> None:
            file = self / name
            with suppress(FileNotFoundError):
                if self.remote:
                    file._modify(lambda filesystem: filesystem.delete_file(file._key))
                else:
                    file.local.unlink()

        self.map(delete, names)

    def delete_empty_folders(self) -> None:
        """Deletes the folders that hold no file, this one included."""
        if not self.remote:
            for folder, _, _ in () if self.local.is_symlink() else os.walk(self.uri, False):
                with suppress(OSError):
                    os.rmdir(folder)
        elif not self.files():
            self.delete()
        else:
            for child in self.folders():
                child.delete_empty_folders()

    def _objects(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self._key, allow_not_found=True, recursive=recursive)
        found = self._with_retries(lambda filesystem: filesystem.get_file_info(selector))
        return sorted(found, key=lambda entry: entry.path)

    def _temporary(self) -> "Location":
        return self.parent / f"{PARTIAL}{uuid.uuid4().hex}"

    def _modify(self, action: Callable[[fs.FileSystem], None]) -> None:
        """Runs a write or a delete, after the checks of `guard_writes`."""

        def checked(filesystem: fs.FileSystem) -> None:
            # Every retry checks again, because a lease may expire during an outage.
            for folder, check in _guards.copy():
                if f"{self.uri}/".startswith(f"{folder}/"):
                    check()
            action(filesystem)

        self._with_retries(checked)

    def _with_retries(self, action: Callable[[fs.FileSystem], T]) -> T:
        """Runs `action`, and retries it during an S3 outage.

        The first connection to a bucket is not retried, so a wrong address fails immediately.
        Arrow's own retries cannot be interrupted, and would not check the lease between attempts.
        """
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            filesystem, _ = self.filesystem
            try:
                return action(filesystem)
            except OSError as error:
                if _DELETED_MEANWHILE.search(str(error)):
                    raise FileNotFoundError(errno.ENOENT, "No such file", self.uri) from None
                if not (self.remote and is_outage(error)) or time.monotonic() > deadline:
                    raise
                time.sleep(2)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """Lists a folder on a disk. Arrow would fail if one of its names is not UTF-8."""
    # A run that is training deletes files and folders while they are being listed.
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from entries


def _walk(
    folder: str, hidden_folders: bool, prefix: str = ""
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yields each file and link below a folder on a disk, with `prefix` and its relative path."""
    for entry in _entries(folder):
        if not hidden_folders and entry.name.startswith(".") and entry.is_dir():
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, hidden_folders, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


def _walk_with_links(root: str) -> Iterator[str]:
    pending, walked, above = deque([""]), set[Path](), set[Path]()
    while pending:
        prefix, links = pending.popleft(), []
        real = Path(root, prefix).resolve()
        if real in above or not walked.isdisjoint([real, *real.parents]):
            yield prefix.removesuffix("/")
            continue
        walked.add(real)
        above.update(real.parents)
        for name, entry in _walk(os.path.join(root, prefix), False, prefix):
            if entry.is_dir():
                links.append(f"{name}/")
            else:
                yield name
        pending.extend(sorted(links))


def is_outage(error: Exception) -> bool:
    """Returns whether S3 is down or overloaded, which says nothing about the file."""
    return bool(_TRANSIENT_ERROR.search(str(error)))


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
    """Connects to a bucket in its own region."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint:
        with suppress(OSError):  # A private network may only reach its own region.
            region = fs.resolve_s3_region(name)
    # With a delayed open, a small file is one request, and not a multipart upload of three.
    options = {"endpoint_override": endpoint, "allow_delayed_open": True}
    filesystem = fs.S3FileSystem(region=region, **options)
    try:
        if filesystem.get_file_info(name).type == fs.FileType.NotFound:
            raise InputError(f"The bucket {S3}{name} does not exist. Create it, or fix its name.")
    except OSError as error:
        if other := _OTHER_REGION.search(str(error)):
            return fs.S3FileSystem(region=other[1], **options)
        if "ACCESS_DENIED" not in str(error):  # A policy for one prefix denies this request.
            raise
    return filesystem


def _upload(filesystem: fs.FileSystem, key: str, data: bytes) -> None:
    with filesystem.open_output_stream(key, compression=None) as stream:
        stream.write(data)


def read_text(file: Location, encoding: str = "utf-8", setting: str | None = None) -> str:
    """Returns the text of a user's file without any byte-order mark, or raises InputError.

    `setting` is the config key that sets the encoding, which the error names.
    """
    try:
        text = file.read().decode(encoding)
        if "\0" in text:  # No text has it, but UTF-16 that is decoded as UTF-8 does.
            raise UnicodeError
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from None
    except UnicodeError:
        other = f", or set {setting} (such as gbk, utf-16 or cp1252)" if setting else ""
        raise InputError(f"{file} is not {encoding} text. Save it as UTF-8{other}.") from None
    return text.removeprefix("\ufeff")
