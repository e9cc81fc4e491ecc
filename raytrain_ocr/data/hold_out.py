"""Splits the data, and holds out validation samples if the config has no `data.val`."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.storage.packing import Pack

HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT = 5000
# `0001.png`, `0001.jpg` and `0001.dewarp.bin.png` are variants of one line. Removing these suffixes
# gives their common name, `0001`.
_SUFFIXES = r"(\.[A-Za-z]\w*)+$"


def open_splits(train_packs: list[Pack], val_packs: list[Pack]) -> tuple[Split, Split]:
    """Returns the training and validation splits. Without `val_packs`, samples are held out."""
    train = Dataset(train_packs)
    if val_packs:
        return train.whole(), Dataset(val_packs).whole()
    held_out = hold_out(train)
    return Split(train, np.flatnonzero(~held_out)), Split(train, np.flatnonzero(held_out))


def hold_out(dataset: Dataset) -> NDArray[np.bool_]:
    """Returns (len(dataset),), True for the validation rows.

    The choice depends on a hash of each line's pixels. So copies and variants of a line stay in one
    split, and the order of the rows does not matter. Lines of pages are held out a page at a time,
    unless there is only one page. A label that a model has made is never held out.
    """
    eligible = dataset.readable & dataset.real() & ~dataset.by_model()
    fingerprints, pages = line_fingerprints(dataset, eligible), dataset.pages()
    by_page = np.where(pages > 0, pages, fingerprints)
    if len(np.unique(by_page[eligible])) > 1:
        fingerprints = by_page
    distinct = np.unique(fingerprints[eligible])
    if len(distinct) < 2:
        return np.zeros(len(dataset), bool)
    limit = np.uint64(min(HELD_OUT_FRACTION, MAX_HELD_OUT / len(distinct)) * 2**64)
    return eligible & (fingerprints <= np.clip(limit, distinct[0], distinct[-2]))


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
