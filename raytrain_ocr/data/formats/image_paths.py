"""Finds the images that a label file names."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from pyarrow.fs import FileType

from raytrain_ocr.data.formats.folder_files import folders_in, images_by_name, names_in
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.source import Source, is_image, stem_of
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_TRIED_NAMES = 50
# A folder with only such words in its name belongs to no split and no document.
_PLAIN_WORDS = {"image", "images", "img", "imgs", "crop", "crops", "media"}


class Trust(IntEnum):
    """What speaks for a rule, apart from files of the right names, which any split may have."""

    NONE = 0
    IF_ALONE = 1  # Nothing speaks against it, unless another rule finds such files too.
    NAMED = 2  # The label file's name or its paths confirm it.


class Rule(NamedTuple):
    """How a name in a label file becomes the location of an image."""

    folder: Location
    prefix: str = ""  # The leading folders that are removed from the name.
    trust: Trust = Trust.NONE


def locate_images(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    """Yields each sample cleaned and with its `image` set, whether or not that file exists.

    One rule is chosen from the first names and applied to the whole file. So a missing image is
    never replaced by a file of the same name in another folder.

    Raises:
        InputError: Files of these names exist only where they may be other images.
    """
    samples = clean_samples(samples, source)
    first = list(islice(samples, 1))
    if not first or first[0].image is not None:  # The reader has set the images itself.
        yield from chain(first, samples)
        return
    first += islice(samples, _TRIED_NAMES - 1)
    finder = _Finder(source)
    is_predicted = any(sample.labelled_by and not sample.review for sample in first)
    rule = finder.choose_rule([_normalize_path(sample.name) for sample in first], is_predicted)
    for sample in chain(first, samples):
        image = finder.apply(rule, _normalize_path(sample.name))
        yield replace(sample, image=image)


def count_nearby(source: Source, names: Sequence[str]) -> int:
    """Returns the largest number of these names that exist in one of the usual folders.

    That shows them to be names of images. It does not show that those are the right images.
    """
    finder, names = _Finder(source), list(map(_normalize_path, names))
    rules = [Rule(finder.base), *finder.nearby_rules(names)]
    return max(len(finder.existing_names(rule, names)) for rule in rules)


def first_spelling(source: Source, spellings: Sequence[Sequence[str]]) -> int:
    """Given the same spellings of each image's path, returns the first that finds a file, or 0."""
    columns = zip(*spellings[:_TRIED_NAMES], strict=True)
    return next((n for n, names in enumerate(columns) if count_nearby(source, names)), 0)


def fits_name(folder: str, own: str) -> bool:
    """Returns whether a folder's name says only what `own` does, as `val_images` for `val_gt`."""
    return _words(folder) <= _words(own)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", name.lower())) - _PLAIN_WORDS


class _Finder:
    def __init__(self, source: Source) -> None:
        self.source, self.base = source, source.root or source.place.parent
        self._files_in = cache(_files_by_name)

    def choose_rule(self, names: list[str], is_predicted: bool) -> Rule:
        """Returns the rule for a file that begins with these names."""
        plain = Rule(self.base)
        found = self.existing_names(plain, names)
        # An absolute path that exists says nothing about the relative paths in the same file.
        names = [name for name in names if name not in found]
        if not names or not all(map(posixpath.isabs, found)):
            return plain
        rules = [*self.nearby_rules(names, is_predicted), *([] if found else self._moved(names))]
        # Several rules may lead to the same file.
        best = {
            os.path.normpath(self.apply(rule, existing[0]).uri): (rule, existing[0])
            for rule in sorted(rules, key=lambda rule: rule.trust)
            if (existing := self.existing_names(rule, names))
        }
        if not best:
            return plain
        fitting = [fit for fit in best.values() if fit[0].trust == Trust.NAMED] or [*best.values()]
        rule, name = fitting[0]
        if len(fitting) > 1 or not rule.trust:
            folders = " or ".join(str(rule.folder) for rule, _ in fitting)
            raise InputError(
                f"The images of {self.source.place} are missing, such as {self.base / name}. They "
                f"could be in {folders}, but files of the same names may be other images. Set "
                "data.root, or this source's own `root`, to the folder of the right ones."
            )
        self.source.log_once(f"Found {name}, and the others like it, at {self.apply(rule, name)}.")
        return rule

    def nearby_rules(self, names: list[str], is_predicted: bool = False) -> Iterator[Rule]:
        """Yields rules for the subfolders, the parent folder and the working directory."""
        if self.source.root:
            return
        for folder in folders_in(self.base):
            trust = Trust.NAMED if _words(folder.name) else Trust.IF_ALONE
            fits = fits_name(folder.name, stem_of(self.source.place.name))
            yield Rule(folder, trust=trust if fits else Trust.NONE)
        here = Location.of(".")
        for folder in (self.base.parent, here):
            way_back = f"{self.base}/".removeprefix(f"{folder}/")
            leads_back = any(name.removeprefix("./").startswith(way_back) for name in names)
            yield Rule(folder, trust=Trust.NAMED if leads_back else Trust.NONE)
        if is_predicted:  # `predict` writes the paths as it was given them.
            yield Rule(here, trust=Trust.IF_ALONE)

    def _moved(self, names: list[str]) -> Iterator[Rule]:
        """Yields the rule for a folder that was moved or renamed with its label file, if any.

        Only folders that all names share are removed, so two names never become one.
        """
        shared, prefix, is_there = posixpath.commonprefix(names), "", False
        for slash in re.finditer("/", shared):
            # If the folder in the name is still there, its images are missing and have not moved.
            is_there |= _is(FileType.Directory, (self.base / names[0].removeprefix(prefix)).parent)
            prefix = shared[: slash.end()]
            is_own = f"/{prefix}".endswith(f"/{self.base.name}/")
            is_bare = "/" not in names[0][len(prefix) :] and not re.match(r"/|[A-Za-z]:/", prefix)
            if is_bare and not is_own and self.base != self.source.place.parent:
                return  # One root serves all sources, and `train` must not stand in for `val/`.
            trust = Trust.NONE if is_there and not self.source.root else Trust.IF_ALONE
            rule = Rule(self.base, prefix, Trust.NAMED if is_own else trust)
            if self.existing_names(rule, names):
                yield rule
                return

    def existing_names(self, rule: Rule, names: list[str]) -> list[str]:
        return [name for name in names if _is(FileType.File, self.apply(rule, name))]

    def apply(self, rule: Rule, name: str) -> Location:
        file = rule.folder / name.removeprefix(rule.prefix)
        if is_image(name):
            return file
        # PyLaia's lists, and many tables, leave out the suffix.
        full_name = self._files_in(file.parent).get(file.name, file.name)
        return file if full_name == file.name else file.parent / full_name


def _is(kind: FileType, place: Location) -> bool:
    try:
        return bool(place.info().type == kind)
    except (OSError, ValueError):
        return False


def _files_by_name(folder: Location) -> dict[str, str]:
    """A file that has exactly the name comes before an image that has it as its stem."""
    names = names_in(folder)
    return images_by_name(names) | {name: name for name in names}


def _normalize_path(name: str) -> str:
    return name.strip().replace("\\", "/")
