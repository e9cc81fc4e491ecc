"""Finds the images that a label file names."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from raytrain_ocr.data.formats.listing import folders_in, names_in
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.images import SUFFIXES, is_valid_text
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

_TRIED_NAMES = 50


class Rule(NamedTuple):
    """How a name in a label file becomes the location of an image."""

    folder: Location
    dropped: int = 0  # How many leading path components are removed from the name.


def locate_images(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    """Yields each sample with its `image` set, whether or not that file exists.

    One rule is chosen from the first names and applied to the whole file. So a missing image is
    never replaced by a file of the same name in another folder.
    """
    first = list(islice(samples, 1))
    if not first or first[0].image is not None:  # The reader has set the images itself.
        yield from chain(first, samples)
        return
    first += islice(samples, _TRIED_NAMES - 1)
    finder = _Finder(source)
    rule = finder.choose_rule([_normalize_path(sample.name) for sample in first])
    for sample in chain(first, samples):
        image = finder.apply(rule, _normalize_path(sample.name))
        yield replace(sample, image=image)


def count_nearby(source: Source, names: list[str]) -> int:
    """Returns the largest number of these names that exist in one of the usual folders."""
    finder, names = _Finder(source), list(map(_normalize_path, names))
    rules = [Rule(finder.base), *finder.nearby_rules()]
    return max(len(finder.existing_names(rule, names)) for rule in rules)


class _Finder:
    def __init__(self, source: Source) -> None:
        self.source, self.base = source, source.root or source.place.parent
        self._images_in = cache(_images_by_stem)

    def choose_rule(self, names: list[str]) -> Rule:
        """Returns the first rule that finds any of the images. Raises InputError on a tie."""
        plain = Rule(self.base)
        found = self.existing_names(plain, names)
        # An absolute path that exists says nothing about the relative paths in the same file.
        names = [name for name in names if name not in found]
        if not names or not all(map(posixpath.isabs, found)):
            return plain
        # If the file was written on another computer, the end of each path may still be right.
        depth = 0 if found else min(name.count("/") for name in names)
        absolute = all(re.match(r"/|[A-Za-z]:/", name) for name in names)
        shortened = ([Rule(self.base, dropped)] for dropped in range(1, depth + absolute))
        for rules in (self.nearby_rules(), *shortened):
            # Several folders may lead to the same file through `..`.
            best = {
                os.path.normpath(self.apply(rule, existing[0]).uri): (rule, existing[0])
                for rule in rules
                if (existing := self.existing_names(rule, names))
            }
            if len(best) > 1:
                folders = " and ".join(str(rule.folder) for rule, _ in best.values())
                raise InputError(
                    f"The images of {self.source.place} could be in {folders}. Set data.root."
                )
            for rule, name in best.values():
                self.source.log_once(
                    f"Found {name}, and the others like it, at {self.apply(rule, name)}."
                )
                return rule
        return plain

    def nearby_rules(self) -> list[Rule]:
        """Returns rules for the subfolders, the parent folder and the working directory."""
        if self.source.root:
            return []
        folders = [*folders_in(self.base), self.base.parent, Location.of(".")]
        return [Rule(folder) for folder in dict.fromkeys(folders)]

    def existing_names(self, rule: Rule, names: list[str]) -> list[str]:
        def exists(name: str) -> bool:
            try:
                return bool(self.apply(rule, name).info().is_file)
            except (OSError, ValueError):
                return False

        return list(filter(exists, names))

    def apply(self, rule: Rule, name: str) -> Location:
        file = rule.folder / name.split("/", rule.dropped)[-1]
        if is_image(name):
            return file
        # PyLaia's lists, and many tables, leave out the suffix.
        full_name = self._images_in(file.parent).get(file.name)
        return file.parent / full_name if full_name else file


def _images_by_stem(folder: Location) -> dict[str, str]:
    """Maps each stem to its file name. If images share a stem, the order of SUFFIXES decides."""
    try:
        names = set(filter(is_valid_text, names_in(folder)))
    except OSError:
        return {}  # The error is reported later, when the image is read.
    ranked = sorted(
        (SUFFIXES.index(suffix.lower()), stem, suffix)
        for stem, suffix in map(posixpath.splitext, names)
        if suffix.lower() in SUFFIXES and stem not in names
    )
    return {stem: stem + suffix for _, stem, suffix in reversed(ranked)}


def _normalize_path(name: str) -> str:
    return name.strip().replace("\\", "/")
