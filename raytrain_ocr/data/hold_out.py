"""Splits the data, and holds out validation samples if the config has no `data.val`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain_ocr.data.formats.predictions import PREDICTED
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.runs.checkpoint import Checkpoint

HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT = 5000
# Small data gives up to this fraction, so that its score does not rest on a handful of lines.
ENOUGH_HELD_OUT, LARGEST_FRACTION = 50, 0.2
# A run of rows shares a page with the training data only at its ends. So it is several pages long,
# and longer still once there are enough runs to stand for the whole data.
RUN, LONG_RUN, FEWEST_LONG_RUNS = 100, 300, 5
MOST_VARIANTS = 6  # More files with one common name are a series, such as `book.p1.png`.
# `0001.png`, `0001.jpg` and `0001.dewarp.bin.png` are variants of one line. Removing these suffixes
# gives their common name, `0001`.
_SUFFIXES = r"(\.[A-Za-z]\w*)+$"
_FOLDER = r".*[/\\]"
WHY_EXCLUDED = "are checked elsewhere, or are validation lines, variants of them or on their pages"


class HoldOut(NamedTuple):
    """Says how a run without `data.val` is split."""

    rule: str = "runs"  # `data.hold_out`.
    images: tuple[int, ...] = ()  # If set, the fingerprints of the lines to take instead.

    @classmethod
    def kept_by(cls, saved: Checkpoint, rule: str) -> "HoldOut":
        """Returns the split of the run that saved this checkpoint."""
        return cls(rule, tuple(SeenImages.of(saved).held_out.tolist()) if rule == "runs" else ())

    @classmethod
    def new_to(cls, base: Checkpoint, dataset: Dataset, rule: str) -> "HoldOut":
        """Avoids the base's training lines, on which no later checkpoint could fairly beat it.

        It takes the base's own validation lines, and the usual share of the lines that are new.
        """
        seen, images = SeenImages.of(base), dataset.column("fingerprint")
        trained_on = np.isin(images, seen.trained_on, kind="sort")
        if rule != "runs" or not trained_on.any():
            return cls(rule)
        copies = _own_copies(dataset)
        unseen = _has_own_label(dataset) & ~np.isin(copies, copies[trained_on])
        validated = seen.held_out if len(seen.held_out) else seen.checked
        is_old = unseen & np.isin(images, validated, kind="sort")
        # A large `data.val` that has joined the training data is there to be trained on.
        kept = is_old & (is_old.cumsum() <= 2 * hold_out(dataset, rule, copies).sum())
        chosen = kept | _in_runs(dataset, copies, unseen & ~is_old)
        return cls(rule, tuple(images[unseen & np.isin(copies, copies[chosen])].tolist()))

    def rows_of(self, dataset: Dataset) -> NDArray[np.bool_]:
        """Returns (len(dataset),), True for the validation rows."""
        images = np.array(self.images, np.uint64)
        named = _has_own_label(dataset) & np.isin(dataset.column("fingerprint"), images)
        return named if named.any() else hold_out(dataset, self.rule)


def open_splits(
    train_packs: list[Pack], val_packs: list[Pack], how: HoldOut
) -> tuple[Split, Split]:
    """Returns the training and validation splits. Without `val_packs`, samples are held out.

    A model's label is in neither if `excluded_from_teaching` says so.
    """
    dataset = Dataset(train_packs)
    held_out = np.zeros(len(dataset), bool) if val_packs else how.rows_of(dataset)
    val = Dataset(val_packs).whole() if val_packs else Split(dataset, np.flatnonzero(held_out))
    train, by_model = Split(dataset, np.flatnonzero(~held_out)), _by_model(dataset, how.rule)
    if by_model.any():
        excluded = by_model & excluded_from_teaching(dataset, train, val)
        train = Split(dataset, np.flatnonzero(~held_out & ~excluded))
    return train, val


def _has_own_label(dataset: Dataset) -> NDArray[np.bool_]:
    has_text = np.asarray(pc.not_equal(pc.utf8_trim_whitespace(dataset.texts("label")), ""))
    return dataset.readable & dataset.own() & ~dataset.by_model() & has_text


def _by_model(dataset: Dataset, rule: str) -> NDArray[np.bool_]:
    """The releases that had the earlier rules took the output of `predict` for a person's."""
    if rule == "runs":
        return dataset.by_model()
    return ~np.asarray(pc.ends_with(dataset.texts("labelled_by"), PREDICTED).fill_null(True))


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


def hold_out(
    dataset: Dataset, rule: str = "runs", copies: NDArray[np.intp] | None = None
) -> NDArray[np.bool_]:
    """Returns (len(dataset),), True for the validation rows.

    They have a person's label. The choice is made on the data as it is without `data.corrections`,
    so these move no line. `copies` are the dataset's `_own_copies`, if they are known.
    """
    if rule != "runs":
        return _scattered(dataset, rule)
    checked = _has_own_label(dataset)
    given = dataset
    if any(pack.corrections for pack in dataset.packs):
        given = Dataset([replace(pack, corrections={}) for pack in dataset.packs])
    if copies is None or given is not dataset:
        copies = _own_copies(given)
    images, counted = given.column("fingerprint"), _has_own_label(given)
    if 2 * counted.sum() < checked.sum():  # The corrections themselves are most of the labels.
        counted = given.own() & np.isin(images, dataset.column("fingerprint")[checked], kind="sort")
    chosen = images[_in_runs(given, copies, counted)]
    return checked & np.isin(dataset.column("fingerprint"), chosen, kind="sort")


def _own_copies(dataset: Dataset) -> NDArray[np.intp]:
    return first_copies(dataset, dataset.readable & dataset.own())


def _in_runs(
    dataset: Dataset, copies: NDArray[np.intp], counted: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Chooses whole pages, and runs of the rows that have none, until enough are `counted`.

    Neighbouring rows are often crops of one page, and a model that has trained on the rest of a
    page scores too well on it. Hashes of the pixels decide, and each source gives its share.
    """
    lines = np.unique(copies[counted])
    if len(lines) < 2:
        return np.zeros(len(dataset), bool)
    wanted = max(
        HELD_OUT_FRACTION * len(lines), min(LARGEST_FRACTION * len(lines), ENOUGH_HELD_OUT)
    )
    wanted = max(min(round(wanted), MAX_HELD_OUT), 1)
    run = LONG_RUN if wanted >= FEWEST_LONG_RUNS * LONG_RUN else RUN

    # A page that has most of the lines cannot be spared. It is divided if the rest is too small.
    pages = dataset.pages()
    names, sizes = np.unique(pages[lines], return_counts=True)
    on_main_page = np.isin(pages, names[(2 * sizes > len(lines)) & (names > 0)])
    pages = np.where(on_main_page, 0, pages)
    groups = page_groups(pages, copies)
    firsts, sizes = np.unique(groups[lines], return_counts=True)  # The first row of each group.
    hashes, sources = dataset.column("fingerprint")[firsts], dataset.sources()[firsts]

    places = np.zeros(len(firsts))  # How far down its source's order of choice each group is.
    for own in np.split(np.arange(len(firsts)), np.flatnonzero(np.diff(sources)) + 1):
        of_runs = np.minimum.reduceat(hashes[own], np.arange(0, len(own), run)).repeat(run)
        lots = np.where(pages[firsts[own]] > 0, hashes[own], of_runs[: len(own)])
        own = own[np.lexsort((lots, on_main_page[firsts[own]]))]
        places[own] = (sizes[own].cumsum() - sizes[own] / 2) / sizes[own].sum()
    order = np.lexsort((hashes, places))
    return np.isin(groups, firsts[order][sizes[order].cumsum() - sizes[order] < wanted])


def _scattered(dataset: Dataset, rule: str) -> NDArray[np.bool_]:
    """Chooses each line or page by its own hash. It cannot change: earlier runs resume by it."""
    eligible = dataset.readable & dataset.real() & ~_by_model(dataset, rule)
    fingerprints, pages = dataset.column("fingerprint"), dataset.pages()
    if rule == "lines":
        fingerprints = line_fingerprints(dataset, eligible, same_label=True)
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


def page_groups(pages: NDArray[np.uint64], copies: NDArray[np.intp]) -> NDArray[np.intp]:
    """Returns for each row the first row of its page, or of its `first_copies` if it has no page.

    A copy joins the group of the first one. If it joined their pages too, a heading that is on
    every page would leave a single group.
    """
    return np.where(pages > 0, _first_equal(pages), np.arange(len(pages)))[copies]


def first_copies(dataset: Dataset, eligible: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Returns for each row the first one that is a copy or a variant of it, or else itself."""
    firsts = _first_equal(line_fingerprints(dataset, eligible))
    return np.where(eligible, firsts, np.arange(len(dataset)))


def _first_equal(values: NDArray[np.uint64]) -> NDArray[np.intp]:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def line_fingerprints(
    dataset: Dataset, eligible: NDArray[np.bool_], same_label: bool = False
) -> NDArray[np.uint64]:
    """Returns (len(dataset),) hashes that are equal for all copies and variants of a line.

    Variants have a common name. Unless `same_label`, a few of one source need no common label,
    because a person may have corrected only one of them.
    """
    fingerprints = dataset.column("fingerprint")
    stems = pc.replace_substring_regex(dataset.texts("name"), _SUFFIXES, "").filter(eligible)
    if len(pc.unique(stems)) == len(stems):
        return fingerprints
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    def numbered(others: pa.Array | pa.ChunkedArray) -> NDArray[np.intp]:
        keys = pc.binary_join_element_wise(stems, others.filter(eligible), "\n")
        return np.asarray(pc.index_in(keys, pc.unique(keys)), np.intp)

    images, image_index = np.unique(fingerprints[eligible], return_inverse=True)
    # In this graph the nodes are the images, followed by the lines. Each row is an edge from its
    # image to its line, so a connected component is a group that must stay together.
    edges = np.stack([image_index, len(images) + numbered(dataset.texts("label"))])
    if not same_label:
        names = numbered(pa.array(dataset.sources()).cast(pa.string()))
        by_name = np.stack([image_index, len(images) + len(stems) + names])
        edges = np.hstack([edges, by_name[:, np.bincount(names)[names] <= MOST_VARIANTS]])
    nodes = edges.max() + 1
    graph = coo_array((np.ones(edges.shape[1]), edges), (nodes, nodes))
    groups = csgraph.connected_components(graph, directed=False)[1][: len(images)]
    # The XOR of a group's hashes is uniform. Their minimum would be held out too often.
    combined = np.zeros(nodes, np.uint64)
    np.bitwise_xor.at(combined, groups, images)
    fingerprints = fingerprints.copy()
    fingerprints[eligible] = combined[groups[image_index]]
    return fingerprints
