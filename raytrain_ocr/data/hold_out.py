"""Chooses the lines to validate on, where the user has named none."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.storage.packing import Pack

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 5000
# Without these, `0001.png`, `0001.jpg` and `0001.dewarp.bin.png` are views of the line `0001`.
_SUFFIXES = r"(\.[A-Za-z]\w*)+$"


def open_splits(train_packs: list[Pack], val_packs: list[Pack]) -> tuple[Split, Split]:
    """Returns the training and validation splits. Without `val_packs`, samples are held out."""
    train = Dataset(train_packs)
    if val_packs:
        return train.whole(), Dataset(val_packs).whole()
    held_out = hold_out(train)
    return Split(train, np.flatnonzero(~held_out)), Split(train, np.flatnonzero(held_out))


def hold_out(dataset: Dataset) -> NDArray[np.bool_]:
    """Chosen by each line's pixels: copies and views stay together, and order does not matter."""
    eligible = dataset.readable & dataset.real()
    fingerprints = _line_fingerprints(dataset, eligible)
    distinct = np.unique(fingerprints[eligible])
    if len(distinct) < 2:
        return np.zeros(len(dataset), bool)
    limit = np.uint64(min(HELD_OUT_SHARE, MAX_HELD_OUT / len(distinct)) * 2**64)
    return eligible & (fingerprints <= np.clip(limit, distinct[0], distinct[-2]))


def _line_fingerprints(dataset: Dataset, eligible: NDArray[np.bool_]) -> NDArray[np.uint64]:
    """One fingerprint for all the views of a line, and for all their copies."""
    fingerprints = dataset.column("fingerprint")
    stems = pc.replace_substring_regex(dataset.texts("name"), _SUFFIXES, "")
    lines = pc.binary_join_element_wise(stems, dataset.texts("label"), "\n").filter(eligible)
    if len(distinct := pc.unique(lines)) == len(lines):
        return fingerprints
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    line_of = pc.index_in(lines, distinct).to_numpy()
    images, image_of = np.unique(fingerprints[eligible], return_inverse=True)
    # A graph of the images and then the lines, in which each row joins its image to its line.
    nodes = len(images) + len(line_of)
    graph = coo_array((np.ones(len(line_of)), (image_of, len(images) + line_of)), (nodes, nodes))
    groups = csgraph.connected_components(graph, directed=False)[1][: len(images)]
    # The smallest of several would be held out too often. Their XOR is as likely as any.
    combined = np.zeros(nodes, np.uint64)
    np.bitwise_xor.at(combined, groups, images)
    fingerprints = fingerprints.copy()
    fingerprints[eligible] = combined[groups[image_of]]
    return fingerprints
