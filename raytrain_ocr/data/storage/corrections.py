"""Applies `data.corrections`, the decisions that a person has saved from the review page.

A line is identified by its pixels. So a correction finds it in any format, under any path, and in
every copy.
"""

import logging
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.formats import Source
from raytrain_ocr.data.formats.json_records import read_json_lines
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

log = logging.getLogger(__name__)

# The right label of each image, by its fingerprint. It is None for an illegible line.
Corrections = Mapping[int, str | None]


def read_corrections(data: DataConfig) -> Corrections:
    """Returns the right label of each line that a person has checked."""
    return {image: _label_of(sample) for image, sample in read_decisions(data).items()}


def read_decisions(data: DataConfig) -> dict[int, Sample]:
    """Returns the checked lines of `data.corrections` by their fingerprints."""
    sources = (Source(Location.of(place)) for place in data.corrections or ())
    return last_decisions((source, line) for source in sources for line in _read_file(source))


def last_decisions(lines: Iterable[tuple[Source, Sample]]) -> dict[int, Sample]:
    """Returns the last checked line of each image, and warns of those that it overrules."""
    last, overruled = dict[int, tuple[Source, Sample]](), list[str]()
    for source, sample in lines:
        if sample.review and sample.review.checked:
            earlier = last.get(sample.review.fingerprint)
            if earlier and _label_of(earlier[1]) != _label_of(sample):
                overruled.append(f"{_describe(*earlier)}, but {_describe(source, sample)}.")
            last[sample.review.fingerprint] = source, sample
    if overruled:
        summary = (
            f"A later decision on the same image overrules an earlier one, in {len(overruled):,} "
            "of the saved lines. To choose for yourself, load each file on the review page."
        )
        log.warning("\n  ".join([summary, *overruled[:3]]))
    return {image: sample for image, (_, sample) in last.items()}


def _describe(source: Source, sample: Sample) -> str:
    decision = "it as illegible" if sample.left_out else repr(sample.label)
    return f"{source.place}, line {sample.line} has {decision}"


def _label_of(sample: Sample) -> str | None:
    return None if sample.left_out else sample.label


def _read_file(source: Source) -> list[Sample]:
    hint = "data.corrections takes a file that the review page has saved"
    try:
        samples = list(clean_samples(read_json_lines(source), source))
    except InputError as error:
        raise InputError(f"{error} ({hint}.)") from None
    for sample in samples:
        if not sample.review:
            raise source.error(sample.line or 1, f"it has no review or no fingerprint; {hint}.")
    if not any(sample.review and sample.review.checked for sample in samples):
        source.warn_once(f"No line of {source.place} has been checked, so it corrects nothing.")
    return samples


def corrections_for(table: pa.Table, corrections: Corrections, source: str) -> Corrections:
    """Returns the corrections of the images in a pack's table, and logs what they do."""
    lines = table.select(["fingerprint", "name", "label"]).filter(_is_corrected(table, corrections))
    rows = [row | {"new": corrections[row["fingerprint"]]} for row in lines.to_pylist()]
    if rows:
        illegible = [row["name"] for row in rows if row["new"] is None]
        if len(illegible) == len(table):
            raise InputError(f"data.corrections marks every line of {source} as illegible.")
        changed = sum(row["new"] not in (None, row["label"]) for row in rows)
        such_as = f", such as {', '.join(illegible[:3])}" if illegible else ""
        log.info(
            f"In {source}, data.corrections changes {changed:,} labels, confirms "
            f"{len(rows) - changed - len(illegible):,}, and leaves out {len(illegible):,} "
            f"illegible lines{such_as}."
        )
    return {row["fingerprint"]: row["new"] for row in rows}


def corrected(table: pa.Table, corrections: Corrections) -> pa.Table:
    """Returns a pack's table with the new labels and without the illegible rows. No image moves."""
    if not corrections:
        return table
    mask = _is_corrected(table, corrections)
    new = [corrections[key] for key in table["fingerprint"].filter(mask).to_pylist()]
    labels = pc.replace_with_mask(table["label"].combine_chunks(), mask, pa.array(new, pa.string()))
    models = pc.if_else(mask, pa.scalar(None, pa.string()), table["labelled_by"])
    for name, column in {"label": labels, "labelled_by": models}.items():
        table = table.set_column(table.column_names.index(name), name, column)
    gaps = np.flatnonzero(labels.is_null())
    spans = zip([0, *(gaps + 1)], [*gaps, len(table)], strict=True)
    return pa.concat_tables(table.slice(start, end - start) for start, end in spans)


def _is_corrected(table: pa.Table, corrections: Corrections) -> pa.BooleanArray:
    return pc.is_in(table["fingerprint"], pa.array(corrections, pa.uint64())).combine_chunks()
