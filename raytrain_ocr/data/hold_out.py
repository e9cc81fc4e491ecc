"""Splits the data, and holds out validation samples if the config has no `data.val`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.storage.packing import Pack

HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT = 5000
# `0001.png`, `0001.jpg` and `0001.dewarp.bin.png` are variants of one line. Removing these suffixes
# gives their common name, `0001`.
_SUFFIXES = r"(\.[A-Za-z]\w*)+$"
_FOLDER = r".*[/\\]"
WHY_EXCLUDED = "are checked elsewhere, or are validation lines, variants of them or on their pages"


def open_splits(train_packs: list[Pack], val_packs: list[Pack]) -> tuple[Split, Split]:
    """Returns the training and validation splits. Without `val_packs`, samples are held out.

    A model's label is in neither if `excluded_from_teaching` says so.
    """
    dataset = Dataset(train_packs)
    held_out = np.zeros(len(dataset), bool) if val_packs else hold_out(dataset)
    val = Dataset(val_packs).whole() if val_packs else Split(dataset, np.flatnonzero(held_out))
    train, by_model = Split(dataset, np.flatnonzero(~held_out)), dataset.by_model()
    if by_model.any():
        excluded = by_model & excluded_from_teaching(dataset, train, val)
        train = Split(dataset, np.flatnonzero(~held_out & ~excluded))
    return train, val


def excluded_from_teaching(lines: Dataset, train: Split, val: Split) -> NDArray[np.bool_]:
    """Returns (len(lines),), True for the images that must not be trained on with a model's label.

    A person has decided on these, or they are so close to a validation line that they would
    inflate its score.
    """
    checked = np.concatenate([train.dataset.checked_images(), val.dataset.checked_images()])
    validated = val.dataset.column("fingerprint")[val.rows]
    # A page whose own labels are in both splits, as a single page's are, is no validation page.
    own_rows = train.rows[~train.dataset.by_model()[train.rows]]
    pages = np.setdiff1d(val.dataset.pages()[val.rows], train.dataset.pages()[own_rows])
    return (
        np.isin(lines.column("fingerprint"), np.concatenate([checked, validated]), kind="sort")
        | np.isin(lines.pages(), pages[pages > 0], kind="sort")
        | _are_variants(lines, val)
    )


def _are_variants(lines: Dataset, of: Split) -> NDArray[np.bool_]:
    """Returns (len(lines),), True for a file such as `7.nrm.png` if `of` has `7.bin.png`.

    The sources may give their folders in different ways, so the sizes must agree instead. A file of
    the very same name and other pixels is another folder's line.
    """

    def keys(dataset: Dataset, ignored: str) -> pa.ChunkedArray:
        names = pc.replace_substring_regex(dataset.texts("name"), ignored, "")
        sides = (pa.array(dataset.column(side)).cast(pa.string()) for side in ("height", "width"))
        return pc.binary_join_element_wise(names, *sides, " ")

    same_stem, same_name = (
        np.asarray(pc.is_in(keys(lines, ignored), keys(of.dataset, ignored).take(of.rows)))
        for ignored in (f"{_FOLDER}|{_SUFFIXES}", _FOLDER)
    )
    return same_stem & ~same_name


def hold_out(dataset: Dataset) -> NDArray[np.bool_]:
    """Returns (len(dataset),), True for the validation rows.

    The choice depends on a hash of each line's pixels. So copies and variants of a line stay in one
    split, and the order of the rows does not matter. Lines of pages are held out a page at a time,
    unless there is only one page. A page that has most of the lines is never held out, and neither
    is a label that a model has made.
    """
    eligible = dataset.readable & dataset.real() & ~dataset.by_model()
    fingerprints, pages = line_fingerprints(dataset, eligible), dataset.pages()
    by_page = np.where(pages > 0, pages, fingerprints)
    if len(np.unique(by_page[eligible])) > 1:
        fingerprints = by_page
    distinct, sizes = np.unique(fingerprints[eligible], return_counts=True)
    if len(distinct) < 2:
        return np.zeros(len(dataset), bool)
    limit = np.uint64(min(HELD_OUT_FRACTION, MAX_HELD_OUT / len(distinct)) * 2**64)
    spare = distinct[(2 * sizes <= sizes.sum()) | ~np.isin(distinct, pages, kind="sort")]
    chosen = spare[spare <= max(min(limit, distinct[-2]), spare[0])]
    return eligible & np.isin(fingerprints, chosen, kind="sort")


def line_fingerprints(dataset: Dataset, eligible: NDArray[np.bool_]) -> NDArray[np.uint64]:
    """Returns (len(dataset),) hashes that are equal for all copies and variants of a line."""
    fingerprints = dataset.column("fingerprint")
    stems = pc.replace_substring_regex(dataset.texts("name"), _SUFFIXES, "")
    lines = pc.binary_join_element_wise(stems, dataset.texts("label"), "\n").filter(eligible)
    if len(distinct := pc.unique(lines)) == len(lines):
        return fingerprints
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    line_index = pc.index_in(lines, distinct).to_numpy()
    images, image_index = np.unique(fingerprints[eligible], return_inverse=True)
    # In this graph the nodes are the images, followed by the lines. Each row is an edge from its
    # image to its line, so a connected component is a group that must stay together.
    nodes = len(images) + len(line_index)
    edges = (image_index, len(images) + line_index)
    graph = coo_array((np.ones(len(line_index)), edges), (nodes, nodes))
    groups = csgraph.connected_components(graph, directed=False)[1][: len(images)]
    # The XOR of a group's hashes is uniform. Their minimum would be held out too often.
    combined = np.zeros(nodes, np.uint64)
    np.bitwise_xor.at(combined, groups, images)
    fingerprints = fingerprints.copy()
    fingerprints[eligible] = combined[groups[image_index]]
    return fingerprints
