"""Cleans and checks every sample, whatever format it came from."""

import re
from collections.abc import Iterator
from dataclasses import replace

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.images import BAD_NAME, is_valid_text, printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import S3, Location
from raytrain_ocr.uris import redact

MAX_LABEL_CHARACTERS = 10_000

# What a label keeps of the file that it was cut from: a byte-order mark, and empty lines.
_BEFORE = re.compile(r"\ufeff*(?:\s*[\r\n])?")
_LINE_BREAK = re.compile(r"[\r\n]")
_CONTROL = re.compile(r"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufeff]")
_LATEX = re.compile(r"\\[a-z]{2}|_ ?\{|\^")


def clean_samples(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    """One sample for each. Spaces and accents are left to the model's vocabulary."""
    rows, formulas, with_controls, example, broken = 0, 0, 0, "", None
    for sample in map(_with_valid_name, samples):
        rows, formulas = rows + 1, formulas + bool(_LATEX.search(sample.label))
        if len(sample.label) > MAX_LABEL_CHARACTERS or not sample.label.isprintable():
            sample = replace(sample, label=_trimmed(sample.label))
            if problem := _problem(sample.label):
                raise InputError(f"{_origin(sample, source)} has a label {problem}.")
            broken = broken or (sample if _LINE_BREAK.search(sample.label) else None)
            if control := _CONTROL.search(sample.label):
                with_controls += 1
                example = example or f"{_origin(sample, source)} has U+{ord(control[0]):04X}"
        yield sample
    if broken and formulas < rows / 10:  # In LaTeX, a line break is only a space.
        raise InputError(
            f"{_origin(broken, source)} has a label of several lines. Crop each line to an image "
            "of its own, or join them with a space."
        )
    if with_controls:
        source.warn(
            f"{example} in its label. No image shows a control character, so a model cannot read "
            f"it. Labels that have one: {with_controls:,}."
        )


def _trimmed(label: str) -> str:
    end = _LINE_BREAK.search(label, len(label.rstrip()))
    return _BEFORE.sub("", label[: end.start()] if end else label, count=1)


def _problem(label: str) -> str | None:
    if len(label) > MAX_LABEL_CHARACTERS:
        return f"over the limit of {MAX_LABEL_CHARACTERS:,} characters"
    if not is_valid_text(label):
        return "that is not valid Unicode"
    if "\0" in label:
        return "with a NUL character. Remove it or, if the text is UTF-16, set data.encoding"
    return None


def _with_valid_name(sample: Sample) -> Sample:
    """Arrow can neither open nor store a name that is not text, so its sample is only named."""
    if "://" in sample.name and not sample.name.startswith(S3):  # `Location` refuses those.
        sample = replace(sample, name=redact(sample.name))  # A signed URL holds a secret.
    if sample.name.isprintable() or (is_valid_text(sample.name) and "\0" not in sample.name):
        return sample
    image = sample.image
    return Sample(
        printable(sample.name),
        sample.label if is_valid_text(sample.label) else "",  # It may be a part of the name.
        sample.line,
        Location(printable(image.uri)) if isinstance(image, Location) else image,
        BAD_NAME,
    )


def _origin(sample: Sample, source: Source) -> str:
    line = f", line {sample.line}" if sample.line else ""
    return f"{source.place}{line}: {sample.name[:200]!r}"
