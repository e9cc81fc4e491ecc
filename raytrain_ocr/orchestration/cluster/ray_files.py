"""Where Ray Train and Ray Tune keep their own files while a run lasts."""

from typing import Any

from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs

from raytrain_ocr.files.location import Location


def ray_storage(run: Location) -> tuple[fs.FileSystem, str]:
    filesystem, path = (run / "ray").filesystem
    if run.remote:
        filesystem = fs.PyFileSystem(_WithoutFolders(ArrowFSWrapper(filesystem)))
    return filesystem, path


class _WithoutFolders(fs.FSSpecHandler):
    def create_dir(self, path: str, recursive: Any) -> None:
        """Does nothing. S3 needs no folders, and a policy for one prefix denies Arrow's check."""
