"""CTC's prefix beam search, compiled by Numba.

Hannun et al., 2014: https://arxiv.org/abs/1408.2873

A sequence of tokens is identified by a 64-bit hash, so that n-grams and words fit in flat arrays.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.text.vocab import BLANK

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

NONE = -1  # Pads a short n-gram. After a context, it stands for all tokens that are not stored.
_MULTIPLIER = 0x5851F42D4C957F2D
# Separates a context from its next token. Without it, they would hash like a longer context.
_FOLLOWED_BY = -2


class Table(NamedTuple):
    """A hash table. Its keys are grouped by their high bits, and `starts` indexes the groups."""

    keys: Integers
    values: Floats
    starts: Integers


# `_nrt=False` turns off reference counting for the arrays, which takes longer than these functions
# do. It is a private option of Numba, used only here, and every test of the search compiles it.
_inlined: Any = numba.njit(forceinline=True, _nrt=False)  # type: ignore[call-overload]


def _compile(function: Callable[..., Any]) -> Any:
    """Compiles a function with Numba, and caches the code on disk if it can."""
    compiled: Any = numba.njit(function, nogil=True)
    with suppress(RuntimeError):  # Without a writable folder, each process compiles it again.
        compiled.enable_caching()
    return compiled


@numba.extending.register_jitable
def _extend_hash(hashed: Any, token: Any) -> Any:
    """Returns the hash of a sequence with one more token. The empty sequence has hash 0."""
    return (hashed + token + 3) * _MULTIPLIER


@numba.extending.register_jitable
def _group(key: Any, groups: int) -> Any:
    """Returns the group of a `Table` that holds this key."""
    return ((key >> 32) & 0x7FFFFFFF) * groups >> 31


def build_table(keys: Integers, values: Floats) -> Table:
    count = len(keys) + 1
    groups = _group(keys, count)
    order = np.argsort(groups)
    return Table(keys[order], values[order], np.searchsorted(groups[order], np.arange(count + 1)))


EMPTY = build_table(np.zeros(0, np.int64), np.zeros(0))


def ngram_table(grams: Integers, shares: Floats) -> Table:
    """Builds the table of `Ngrams.grams`, (count, order), and `Ngrams.shares`, (count,).

    A context followed by a token gives that n-gram's discounted probability. A context followed by
    NONE gives its back-off weight, which is the probability left for the shorter context.
    """
    contexts = np.zeros(len(grams), np.int64)
    for column in grams.T[-2::-1]:  # Newest token first, the order that the search uses.
        contexts = np.where(column == NONE, contexts, _extend_hash(contexts, column))
    contexts = _extend_hash(contexts, _FOLLOWED_BY)
    distinct, index = np.unique(contexts, return_inverse=True)
    keys = np.concatenate([_extend_hash(contexts, grams[:, -1]), _extend_hash(distinct, NONE)])
    return build_table(keys, np.concatenate([shares, 1 - np.bincount(index, shares)]))


def word_table(ids: Integers) -> Table:
    """Builds the table of every prefix of every word. In `ids`, a BLANK ends each word."""
    positions = np.flatnonzero(np.append(BLANK, ids[:-1]) == BLANK)
    hashes, keys = np.zeros(len(positions), np.int64), []
    while len(positions):
        hashes = _extend_hash(hashes, ids[positions])
        keys.append(np.unique(hashes))
        unfinished = ids[positions] != BLANK
        positions, hashes = positions[unfinished] + 1, hashes[unfinished]
    prefixes = np.concatenate(keys)
    return build_table(prefixes, np.ones(len(prefixes)))


@_inlined
def _look_up(table: Table, key: int, default: float) -> float:
    group = _group(key, len(table.starts) - 1)
    for index in range(table.starts[group], table.starts[group + 1]):
        if table.keys[index] == key:
            return float(table.values[index])
    return default


# The prefixes of a line form a tree, stored as one row per prefix with these columns. The root is
# row 0, and is its own parent.
_PARENT, _TOKEN, _HASH, _WORD_HASH = range(4)


class Prior(NamedTuple):
    """A language model as arrays. An order of 0 means no n-grams, and EMPTY words no lexicon."""

    ngrams: Table = EMPTY
    order: int = 0
    symbols: Integers = np.zeros(0, np.int64)  # The symbol of each class in the n-grams.
    weight: float = 0.0
    words: Table = EMPTY
    space: int = NONE


@_inlined
def ngram_probabilities(prior: Prior, tree: Integers, node: int, token: int) -> tuple[float, float]:
    """Returns the token's probability after the prefix at `node`, and its unigram probability."""
    ngrams, symbols = prior.ngrams, prior.symbols
    context, probability = 0, 1 / max(len(symbols), 1)
    unigram = probability
    for length in range(prior.order):
        followed = _extend_hash(context, _FOLLOWED_BY)
        backoff = _look_up(ngrams, _extend_hash(followed, NONE), np.nan)
        if np.isnan(backoff):  # No longer context is stored either.
            break
        share = _look_up(ngrams, _extend_hash(followed, symbols[token]), 0.0)
        probability = share + backoff * probability
        if not length:
            unigram = probability
        context, node = _extend_hash(context, symbols[tree[node, _TOKEN]]), tree[node, _PARENT]
    return probability, unigram


@_inlined
def _factor(prior: Prior, tree: Integers, node: int, token: int) -> float:
    """Returns the language model's factor for a token after a prefix. BLANK ends the line."""
    word = _extend_hash(tree[node, _WORD_HASH], BLANK if token == prior.space else token)
    if len(prior.words.keys) and not _look_up(prior.words, word, 0.0):
        return 0.0
    # Only the gain from the context counts, so the n-grams do not change text that has no patterns.
    after, unigram = ngram_probabilities(prior, tree, node, token)
    return float((after / unigram) ** prior.weight)


@_compile
def protect_confident(tokens: Integers, probabilities: Floats, threshold: float) -> None:
    """Sets to 0 each probability with which a search could overrule a confident token or blank.

    Both arrays are (frames, top_k), as for `search`. A token of the best path can be spread over
    its own frames and the two next to them. It is confident if the probability that any of those
    frames emits it reaches `threshold`.
    """
    frames, top_k = tokens.shape
    original, start = probabilities.copy(), 0
    for frame in range(frames):
        if original[frame, 0] >= threshold:
            probabilities[frame, 1:] = 0
        token = tokens[frame, 0]
        if frame + 1 < frames and tokens[frame + 1, 0] == token:
            continue
        first, last, peak = max(start - 1, 0), min(frame + 1, frames - 1), start
        for other in range(start, frame + 1):
            peak = other if original[other, 0] > original[peak, 0] else peak
        start, missed = frame + 1, 1.0
        for other in range(first, last + 1):
            for rank in range(top_k):
                missed *= 1 - original[other, rank] if tokens[other, rank] == token else 1
        if token == BLANK or 1 - missed < threshold:
            continue
        probabilities[peak, 1:] = 0
        # If a frame near the peak is confidently this token or a blank, it may choose only those.
        for other in range(first, last + 1):
            token_or_blank = 0.0
            for rank in range(top_k):
                token_or_blank += (
                    original[other, rank] if tokens[other, rank] in (token, BLANK) else 0
                )
            for rank in range(1, top_k):
                if token_or_blank >= threshold and tokens[other, rank] not in (token, BLANK):
                    probabilities[other, rank] = 0


@_compile
def search(
    tokens: Integers,
    probabilities: Floats,
    floor: float,
    prior: Prior,
    prefixes: Integers,
    weights: Floats,
) -> None:
    """Searches one line, and writes the results to `prefixes` and `weights`.

    Args:
        tokens: (frames, top_k), each frame's most likely tokens, best first.
        probabilities: (frames, top_k), the probabilities of those tokens.
        floor: The least probability of a token, and of a prefix relative to the best prefix.
        prior: The language model.
        prefixes: (width, frames), filled with BLANK. Receives the final prefixes, last token first.
        weights: (width,), filled with 0. Receives their weights.
    """
    (frames, top_k), width = tokens.shape, len(weights)
    tree, nodes = np.zeros((frames * width + 1, 4), np.int64), 1
    # For each prefix: its node, and the weights of its paths that end in a blank and in a token.
    beam, ends, size = np.zeros(width, np.int64), np.zeros((width, 2)), 1
    ends[0, 0] = 1
    # The same for each candidate, with the token that it would add to its node.
    capacity = width * (top_k + 1)
    candidates, extended = np.zeros((capacity, 2), np.int64), np.zeros((capacity, 2))

    for frame in range(frames):
        count = size
        for entry in range(size):
            candidates[entry, 0], candidates[entry, 1] = beam[entry], BLANK
            extended[entry, 0] = extended[entry, 1] = 0
        for entry in range(size):
            node, p_blank, p_token = beam[entry], ends[entry, 0], ends[entry, 1]
            for rank in range(top_k):
                token, p = tokens[frame, rank], probabilities[frame, rank]
                if not p > floor:
                    break
                if token == BLANK:
                    extended[entry, 0] += (p_blank + p_token) * p
                    continue
                repeats = token == tree[node, _TOKEN]
                if repeats:
                    extended[entry, 1] += p_token * p
                longer, target = _extend_hash(tree[node, _HASH], token), 0
                while target < size and tree[beam[target], _HASH] != longer:
                    target += 1
                if target == size:  # The longer prefix is not in the beam yet.
                    target, count = count, count + 1
                    candidates[target, 0], candidates[target, 1] = node, token
                    extended[target, 0] = extended[target, 1] = 0
                weight = (p_blank if repeats else p_blank + p_token) * p
                extended[target, 1] += weight * _factor(prior, tree, node, token)

        size, best = 0, 0.0
        while size < width:
            chosen, top = -1, best * floor
            for index in range(count):
                if extended[index, 0] + extended[index, 1] > top:
                    chosen, top = index, extended[index, 0] + extended[index, 1]
            if chosen < 0:
                break
            node, token, best = candidates[chosen, 0], candidates[chosen, 1], max(best, top)
            if token != BLANK:
                word = 0 if token == prior.space else _extend_hash(tree[node, _WORD_HASH], token)
                tree[nodes, _PARENT], tree[nodes, _TOKEN] = node, token
                tree[nodes, _HASH] = _extend_hash(tree[node, _HASH], token)
                tree[nodes, _WORD_HASH] = word
                node, nodes = nodes, nodes + 1
            # Weights are relative to the best one. Otherwise those of a long line would underflow.
            ends[size, 0], ends[size, 1] = extended[chosen, 0] / best, extended[chosen, 1] / best
            extended[chosen, 0] = extended[chosen, 1] = 0
            beam[size], size = node, size + 1

    for entry in range(size):
        node, length = beam[entry], 0
        weights[entry] = (ends[entry, 0] + ends[entry, 1]) * _factor(prior, tree, node, BLANK)
        while node:
            prefixes[entry, length] = tree[node, _TOKEN]
            node, length = tree[node, _PARENT], length + 1
