"""Finds the images that a label file names."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice

from raytrain_ocr.data.formats.listing import folders_in, names_in
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.images import SUFFIXES, is_valid_text
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

_TRIED_NAMES = 50
# A folder, and how many leading parts to drop from a name before looking in it.
Rule = tuple[Location, int]


def locate_images(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    """One rule serves the whole file, so a missing image is never replaced by a namesake."""
    first = list(islice(samples, 1))
    if not first or first[0].image is not None:  # The format has found them itself.
        yield from chain(first, samples)
        return
    first += islice(samples, _TRIED_NAMES - 1)
    finder = _Finder(source)
    rule = finder.rule([_tidy(sample.name) for sample in first])
    for sample in chain(first, samples):
        image = finder.apply(rule, _tidy(sample.name))
        yield Sample(sample.name, sample.label, sample.line, image, sample.fault)


def count_nearby(source: Source, names: list[str]) -> int:
    """The most of these names that one of the usual folders holds."""
    finder, names = _Finder(source), list(map(_tidy, names))
    return max(len(finder.found(rule, names)) for rule in [(finder.base, 0), *finder.nearby()])


class _Finder:
    def __init__(self, source: Source) -> None:
        self.source, self.base = source, source.root or source.place.parent
        self._images_in = cache(_images_by_stem)

    def rule(self, names: list[str]) -> Rule:
        plain = self.base, 0
        found = self.found(plain, names)
        # An absolute path that is right says nothing about the relative ones beside it.
        names = [name for name in names if name not in found]
        if not names or not all(map(posixpath.isabs, found)):
            return plain
        # Written on another computer: the end of each path may still be right.
        depth = 0 if found else min(name.count("/") for name in names)
        foreign = all(re.match(r"/|[A-Za-z]:/", name) for name in names)
        ends = ([(self.base, dropped)] for dropped in range(1, depth + foreign))
        for rules in (self.nearby(), *ends):
            # Several folders may lead to one place, by way of `..`.
            best = {
                os.path.normpath(self.apply(rule, there[0]).uri): (rule, there[0])
                for rule in rules
                if (there := self.found(rule, names))
            }
            if len(best) > 1:
                folders = " and ".join(str(folder) for (folder, _), _ in best.values())
                raise InputError(
                    f"The images of {self.source.place} could be in {folders}. Set data.root."
                )
            for rule, name in best.values():
                self.source.tell(
                    f"Found {name}, and the others like it, at {self.apply(rule, name)}."
                )
                return rule
        return plain

    def nearby(self) -> list[Rule]:
        if self.source.root:
            return []
        folders = [*folders_in(self.base), self.base.parent, Location.of(".")]
        return [(folder, 0) for folder in dict.fromkeys(folders)]

    def found(self, rule: Rule, names: list[str]) -> list[str]:
        def is_there(name: str) -> bool:
            try:
                return bool(self.apply(rule, name).info().is_file)
            except (OSError, ValueError):
                return False

        return list(filter(is_there, names))

    def apply(self, rule: Rule, name: str) -> Location:
        folder, dropped = rule
        file = folder / name.split("/", dropped)[-1]
        if is_image(name):
            return file
        # PyLaia's lists, and many tables, leave out the suffix.
        whole = self._images_in(file.parent).get(file.name)
        return file.parent / whole if whole else file


def _images_by_stem(folder: Location) -> dict[str, str]:
    """Of two images with one stem, the one whose suffix comes first in SUFFIXES."""
    try:
        names = set(filter(is_valid_text, names_in(folder)))
    except OSError:
        return {}  # Reading the image says what is wrong.
    ranked = sorted(
        (SUFFIXES.index(suffix.lower()), stem, suffix)
        for stem, suffix in map(posixpath.splitext, names)
        if suffix.lower() in SUFFIXES and stem not in names
    )
    return {stem: stem + suffix for _, stem, suffix in reversed(ranked)}


def _tidy(name: str) -> str:
    return name.strip().replace("\\", "/")
