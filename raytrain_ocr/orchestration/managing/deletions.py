"""What `runs rm` and `runs clean` share: the things to delete, and the space that it frees."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from raytrain_ocr.location import FileStat, Location


@dataclass(frozen=True)
class Item:
    """One thing that goes."""

    what: str
    place: str
    bytes: int  # The space that it frees. A file counts once, and not if a link to it stays.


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
    what: str
    place: str
    files: Mapping[str, FileStat]  # By full path, so that two deletions may name the same file.
    run: Callable[[], None]


@dataclass
class Plan:
    deletions: list[Deletion] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def describe(self, done: bool = False) -> Removal:
        files = {path: stat for each in self.deletions for path, stat in each.files.items()}
        going = Counter(stat.identity for stat in files.values())
        items = []
        for each in self.deletions:
            stats = each.files.values()
            freed = sum(stat.size for stat in stats if going.pop(stat.identity, 0) >= stat.links)
            items.append(Item(each.what, each.place, freed))
        return Removal(items, sum(item.bytes for item in items), self.notes, done)

    def only(self, shown: "Plan") -> "Plan":
        """Returns this plan without the deletions that the user has not been shown."""
        agreed = {(each.what, each.place) for each in shown.deletions}
        kept = [each for each in self.deletions if (each.what, each.place) in agreed]
        return Plan(kept, self.notes)


def by_path(folder: Location, files: Mapping[str, FileStat]) -> dict[str, FileStat]:
    return {f"{folder}/{name}": stat for name, stat in files.items()}
