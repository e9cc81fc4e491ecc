"""What `runs rm` and `runs clean` share: the files to delete, and their sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from raytrain_ocr.data import shards
from raytrain_ocr.files.location import FileStat, Location
from raytrain_ocr.orchestration.managing.folders import is_inside
from raytrain_ocr.runs.checkpoint import MANIFEST


@dataclass(frozen=True)
class Item:
    """One thing that goes."""

    what: str
    place: str
    bytes: int


@dataclass(frozen=True)
class Removal:
    """What `remove_run` or `clean_storage` is about to delete, or has deleted."""

    items: list[Item]
    bytes: int
    notes: list[str]  # What stays, and why.
    done: bool = False


# It is shown what will go, and returns whether to go on.
Confirm = Callable[[Removal], bool]


@dataclass(frozen=True)
class Deletion:
    """Files of one folder. `Location.files` lists them, so no link leads to any of them."""

    what: str
    folder: Location
    files: Mapping[str, FileStat] = field(compare=False)

    def run(self) -> None:
        # Without its manifest, what a killed command leaves is not taken for a whole pack or base.
        for names in ({MANIFEST, shards.MANIFEST} & self.files.keys(), self.files):
            self.folder.delete_files(names)
        self.folder.delete_empty_folders()
        if self.folder.remote:
            self.folder.mirror.delete()


@dataclass
class Plan:
    """All deleting of files goes through a plan, which takes only folders inside its storage."""

    storage: Location
    deletions: list[Deletion] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, *deletions: Deletion) -> None:
        for deletion in deletions:
            if not deletion.files or deletion in self.deletions:
                continue
            if is_inside(self.storage, deletion.folder):
                self.deletions.append(deletion)
            else:
                self.notes.append(f"{deletion.folder} will stay, because a link leads to it.")

    def describe(self, done: bool = False) -> Removal:
        items = [
            Item(each.what, str(each.folder), sum(file.size for file in each.files.values()))
            for each in self.deletions
        ]
        return Removal(items, sum(item.bytes for item in items), self.notes, done)
