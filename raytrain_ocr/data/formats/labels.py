"""Cleans and checks every sample, whatever format it came from."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.images import BAD_NAME, is_valid_text, printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import S3, Location
from raytrain_ocr.files.uris import redact

MAX_LABEL_CHARACTERS = 10_000
_LABELS_AHEAD = 100

# A label may begin with leftovers of the file that it came from: byte-order marks and empty lines.
_LEADING_JUNK = re.compile(r"\ufeff*(?:\s*[\r\n])?")
_LINE_BREAK = re.compile(r"[\r\n]")
_CONTROL = re.compile(r"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufeff]")
_LATEX = re.compile(r"\\[a-z]{2}|_ ?\{|\^")


def clean_samples(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    """Yields every sample with a trimmed label, and raises InputError for an invalid label.

    Spaces and accents are not normalised here, because that depends on the model's vocabulary.
    """
    return _name_several_lines(_checked(samples, source))


def _checked(samples: Iterator[Sample], source: Source) -> Iterator[Sample]:
    with_controls = 0
    example = ""  # Describes the first label with a control character.
    for sample in map(_with_valid_name, samples):
        if sample.label.startswith(("[{", '"[{')) and '"points"' in sample.label:
            raise InputError(
                f"{_origin(sample, source)} has boxes on a page as its label. Give the Label.txt "
                "that PPOCRLabel wrote, with data.format=ppocrlabel."
            )
        if len(sample.label) > MAX_LABEL_CHARACTERS or not sample.label.isprintable():
            sample = replace(sample, label=_trim(sample.label))
            if problem := _find_problem(sample.label):
                raise InputError(f"{_origin(sample, source)} has a label {problem}.")
            if control := _CONTROL.search(sample.label):
                with_controls += 1
                example = example or f"{_origin(sample, source)} has U+{ord(control[0]):04X}"
        yield sample
    if with_controls:
        source.warn_once(
            f"{example} in its label. No image shows a control character, so a model cannot "
            f"recognise it. Labels that have one: {with_controls:,}."
        )


def _name_several_lines(samples: Iterator[Sample]) -> Iterator[Sample]:
    """Gives each label of several lines a fault, unless a tenth of the labels are LaTeX.

    In LaTeX, a line break is only a space. The labels up to shortly after the first one decide.
    """
    rows = formulas = 0
    for sample in samples:
        if "\n" in sample.label or "\r" in sample.label:
            ahead = [sample, *islice(samples, _LABELS_AHEAD)]
            formulas += sum(bool(_LATEX.search(other.label)) for other in ahead)
            rest = chain(ahead, samples)
            yield from rest if formulas >= (rows + len(ahead)) / 10 else map(_as_one_line, rest)
            return
        rows, formulas = rows + 1, formulas + bool(_LATEX.search(sample.label))
        yield sample


def _as_one_line(sample: Sample) -> Sample:
    if not _LINE_BREAK.search(sample.label):
        return sample
    fault = "has a label of several lines. Crop each line, or join them with a space"
    return replace(sample, label=" ".join(sample.label.split()), fault=sample.fault or fault)


def _trim(label: str) -> str:
    """Removes line breaks at both ends of a label, and byte-order marks at its start."""
    end = _LINE_BREAK.search(label, len(label.rstrip()))
    return _LEADING_JUNK.sub("", label[: end.start()] if end else label, count=1)


def _find_problem(label: str) -> str | None:
    if len(label) > MAX_LABEL_CHARACTERS:
        return f"over the limit of {MAX_LABEL_CHARACTERS:,} characters"
    if not is_valid_text(label):
        return "that is not valid Unicode"
    if "\0" in label:
        return "with a NUL character. Remove it or, if the text is UTF-16, set data.encoding"
    return None


def _with_valid_name(sample: Sample) -> Sample:
    """Returns the sample with a name that is safe to store and to print.

    Arrow can neither open nor store a name that is not valid text. Such a sample is marked as
    unreadable, and keeps an escaped name for the audit to show.
    """
    if "://" in sample.name and not sample.name.startswith(S3):  # `Location` rejects such URLs.
        sample = replace(sample, name=redact(sample.name))  # A signed URL holds a secret.
    if sample.name.isprintable() or (is_valid_text(sample.name) and "\0" not in sample.name):
        return sample
    image = sample.image
    return replace(
        sample,
        name=printable(sample.name),
        label=sample.label if is_valid_text(sample.label) else "",  # It may come from the name.
        image=Location(printable(image.uri)) if isinstance(image, Location) else image,
        fault=BAD_NAME,
    )


def _origin(sample: Sample, source: Source) -> str:
    line = f", line {sample.line}" if sample.line else ""
    return f"{source.place}{line}: {sample.name[:200]!r}"
