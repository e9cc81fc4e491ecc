"""Detects the conventions that all of a user's labels follow, to apply them to a model's texts."""

from collections.abc import Callable, Sequence
from functools import reduce

# A convention is assumed only if the labels had this many chances to break it.
MIN_EVIDENCE = 200


def conventions_of(labels: Sequence[str]) -> dict[str, Callable[[str], str]]:
    """Returns the function that applies each convention, by its description."""
    text, found = "".join(labels), dict[str, Callable[[str], str]]()
    upper, lower = sum(map(str.isupper, text)), sum(map(str.islower, text))
    if upper >= MIN_EVIDENCE and not lower:
        found["all capitals"] = str.upper
    if lower >= MIN_EVIDENCE and not upper:
        found["no capitals"] = str.lower
    if len(text) >= MIN_EVIDENCE and " " not in text:
        found["no spaces"] = lambda label: label.replace(" ", "")
    return found


def follow(conventions: dict[str, Callable[[str], str]], text: str) -> str:
    return reduce(lambda result, convention: convention(result), conventions.values(), text)
