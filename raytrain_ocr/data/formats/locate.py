"""Finds the images that a label file names."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, islice

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)

_TRIED_NAMES = 50
# A folder, and how many leading parts to drop from a name before looking in it.
Rule = tuple[Location, int]


def locate_images(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    """One rule serves the whole file, so a missing image is never replaced by a namesake."""
    first = list(islice(samples, _TRIED_NAMES))
    if first and source.format == "names":
        log.info(f"Taking the labels from the names: {first[0].name} is {first[0].label!r}.")
    rule = _find_rule([_tidy(sample.name) for sample in first if sample.image is None], source)
    for sample in chain(first, samples):
        image = _apply(rule, _tidy(sample.name)) if sample.image is None else sample.image
        yield Sample(sample.name, sample.label, sample.line, image)


def _find_rule(names: list[str], source: Source) -> Rule:
    base = source.root or source.place.parent
    if not names or _found((base, 0), names):
        return base, 0
    # Written on another computer: the end of each path may still be right.
    depth = min(name.count("/") for name in names)
    foreign = all(re.match(r"/|[A-Za-z]:/", name) for name in names)
    attempts = [[(base, dropped)] for dropped in range(1, depth + foreign)]
    if not source.root:
        nearby = [*base.folders(), base.parent, Location.of(".")]
        attempts.insert(0, [(folder, 0) for folder in dict.fromkeys(nearby)])
    for rules in attempts:
        best = [rule for rule in rules if _found(rule, names)]
        if len(best) > 1:
            folders = " and ".join(str(folder) for folder, _ in best)
            raise InputError(f"The images of {source.place} could be in {folders}. Set data.root.")
        if best:
            log.info(f"Found {names[0]}, and the others like it, at {_apply(best[0], names[0])}.")
            return best[0]
    return base, 0


def _found(rule: Rule, names: list[str]) -> int:
    def is_there(name: str) -> bool:
        try:
            return bool(_apply(rule, name).info().is_file)
        except OSError:
            return False

    return sum(map(is_there, names))


def _apply(rule: Rule, name: str) -> Location:
    folder, dropped = rule
    return folder / name.split("/", dropped)[-1]


def _tidy(name: str) -> str:
    return name.strip().replace("\\", "/")
