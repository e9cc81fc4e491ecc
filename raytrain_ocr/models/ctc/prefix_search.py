"""CTC's prefix beam search (Hannun et al., 2014, arxiv.org/abs/1408.2873), compiled by Numba.

Sequences of tokens are known by a 64-bit hash, so that n-grams and words fit in flat arrays.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.vocab import BLANK

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

NONE = -1  # Pads a short gram. After a context, it stands for all the tokens that are not stored.
_MULTIPLIER = 0x5851F42D4C957F2D
_FOLLOWED_BY = -2  # Parts a context from its next token, or they would hash as a longer context.


class Table(NamedTuple):
    """A hash table. Its keys are grouped by their high bits, and `starts` indexes the groups."""

    keys: Integers
    values: Floats
    starts: Integers


# Without counting references to the arrays in each call, which takes longer than the work.
_inlined: Any = numba.njit(forceinline=True, _nrt=False)  # type: ignore[call-overload]


def _compiled(function: Callable[..., Any]) -> Any:
    compiled: Any = numba.njit(function, nogil=True)
    with suppress(RuntimeError):  # With no folder to write in, each process compiles it again.
        compiled.enable_caching()
    return compiled


@numba.extending.register_jitable
def _extended(hashed: Any, token: Any) -> Any:
    """The hash of a sequence with one more token. That of no tokens is 0."""
    return (hashed + token + 3) * _MULTIPLIER


@numba.extending.register_jitable
def _group(key: Any, groups: int) -> Any:
    return ((key >> 32) & 0x7FFFFFFF) * groups >> 31


def table_of(keys: Integers, values: Floats) -> Table:
    count = len(keys) + 1
    groups = _group(keys, count)
    order = np.argsort(groups)
    return Table(keys[order], values[order], np.searchsorted(groups[order], np.arange(count + 1)))


EMPTY = table_of(np.zeros(0, np.int64), np.zeros(0))


def ngram_table(grams: Integers, shares: Floats) -> Table:
    """Each gram's share, and under NONE the share that its context leaves to the shorter one."""
    contexts = np.zeros(len(grams), np.int64)
    for column in grams.T[-2::-1]:  # From the newest token back, as the search walks.
        contexts = np.where(column == NONE, contexts, _extended(contexts, column))
    contexts = _extended(contexts, _FOLLOWED_BY)
    distinct, index = np.unique(contexts, return_inverse=True)
    keys = np.concatenate([_extended(contexts, grams[:, -1]), _extended(distinct, NONE)])
    return table_of(keys, np.concatenate([shares, 1 - np.bincount(index, shares)]))


def word_table(ids: Integers) -> Table:
    """Every beginning of every word. In `ids`, a BLANK ends each word."""
    places = np.flatnonzero(np.append(BLANK, ids[:-1]) == BLANK)
    hashes, keys = np.zeros(len(places), np.int64), []
    while len(places):
        hashes = _extended(hashes, ids[places])
        keys.append(np.unique(hashes))
        going = ids[places] != BLANK
        places, hashes = places[going] + 1, hashes[going]
    beginnings = np.concatenate(keys)
    return table_of(beginnings, np.ones(len(beginnings)))


@_inlined
def _look_up(table: Table, key: int, default: float) -> float:
    group = _group(key, len(table.starts) - 1)
    for index in range(table.starts[group], table.starts[group + 1]):
        if table.keys[index] == key:
            return float(table.values[index])
    return default


# The prefixes of a line form a tree, with a row for each. The root, row 0, is its own parent.
_PARENT, _TOKEN, _HASH, _WORD_HASH = range(4)


class Prior(NamedTuple):
    """What steers the search. An order of 0 means no n-grams, and EMPTY words no lexicon."""

    ngrams: Table = EMPTY
    order: int = 0
    symbols: Integers = np.zeros(0, np.int64)  # What stands for each class in the n-grams.
    weight: float = 0.0
    words: Table = EMPTY
    space: int = NONE


@_inlined
def ngram_probabilities(prior: Prior, tree: Integers, node: int, token: int) -> tuple[float, float]:
    """The token's probability after the prefix at `node`, and with no context."""
    ngrams, symbols = prior.ngrams, prior.symbols
    context, probability = 0, 1 / max(len(symbols), 1)
    alone = probability
    for length in range(prior.order):
        followed = _extended(context, _FOLLOWED_BY)
        left = _look_up(ngrams, _extended(followed, NONE), np.nan)
        if np.isnan(left):  # No longer context is stored either.
            break
        share = _look_up(ngrams, _extended(followed, symbols[token]), 0.0)
        probability = share + left * probability
        if not length:
            alone = probability
        context, node = _extended(context, symbols[tree[node, _TOKEN]]), tree[node, _PARENT]
    return probability, alone


@_inlined
def _factor(prior: Prior, tree: Integers, node: int, token: int) -> float:
    """What a token multiplies the weight of its prefix by. BLANK is the end of the line."""
    word = _extended(tree[node, _WORD_HASH], BLANK if token == prior.space else token)
    if len(prior.words.keys) and not _look_up(prior.words, word, 0.0):
        return 0.0
    # Only the gain from the context counts, so text without patterns stays as the image has it.
    after, alone = ngram_probabilities(prior, tree, node, token)
    return float((after / alone) ** prior.weight)


@_compiled
def keep_sure(tokens: Integers, probabilities: Floats, sure: float) -> None:
    """Sets to 0 each probability by which a search could overrule a sure token or blank.

    Both arrays are as `search` takes them. A token of the best path may be spread over its frames
    and the two beside them, so it is sure if they together are that likely to emit it.
    """
    frames, offered = tokens.shape
    given, start = probabilities.copy(), 0
    for frame in range(frames):
        if given[frame, 0] >= sure:
            probabilities[frame, 1:] = 0
        token = tokens[frame, 0]
        if frame + 1 < frames and tokens[frame + 1, 0] == token:
            continue
        first, last, peak = max(start - 1, 0), min(frame + 1, frames - 1), start
        for other in range(start, frame + 1):
            peak = other if given[other, 0] > given[peak, 0] else peak
        start, missed = frame + 1, 1.0
        for other in range(first, last + 1):
            for rank in range(offered):
                missed *= 1 - given[other, rank] if tokens[other, rank] == token else 1
        if token == BLANK or 1 - missed < sure:
            continue
        probabilities[peak, 1:] = 0
        # Around its peak, a frame may doubt only whether it is this token or a blank.
        for other in range(first, last + 1):
            harmless = 0.0
            for rank in range(offered):
                harmless += given[other, rank] if tokens[other, rank] in (token, BLANK) else 0
            for rank in range(1, offered):
                if harmless >= sure and tokens[other, rank] not in (token, BLANK):
                    probabilities[other, rank] = 0


@_compiled
def search(
    tokens: Integers,
    probabilities: Floats,
    floor: float,
    prior: Prior,
    readings: Integers,
    weights: Floats,
) -> None:
    """Searches one line.

    Args:
        tokens, probabilities: (frames, offered), each frame's likeliest first.
        floor: Less likely tokens are ignored, and so are prefixes this far behind the best one.
        readings: (width, frames) of BLANK. Receives the final prefixes, from last token to first.
        weights: (width,) of 0. Receives their weights.
    """
    (frames, offered), width = tokens.shape, len(weights)
    tree, nodes = np.zeros((frames * width + 1, 4), np.int64), 1
    # Each prefix's node, and its weight with a blank last and with its own last token last.
    beam, ends, size = np.zeros(width, np.int64), np.zeros((width, 2)), 1
    ends[0, 0] = 1
    # The same for each candidate, with the token that it would add to its node.
    room = width * (offered + 1)
    candidates, grown = np.zeros((room, 2), np.int64), np.zeros((room, 2))

    for frame in range(frames):
        count = size
        for entry in range(size):
            candidates[entry, 0], candidates[entry, 1] = beam[entry], BLANK
            grown[entry, 0] = grown[entry, 1] = 0
        for entry in range(size):
            node, closed, unclosed = beam[entry], ends[entry, 0], ends[entry, 1]
            for rank in range(offered):
                token, p = tokens[frame, rank], probabilities[frame, rank]
                if not p > floor:
                    break
                if token == BLANK:
                    grown[entry, 0] += (closed + unclosed) * p
                    continue
                repeats = token == tree[node, _TOKEN]
                if repeats:
                    grown[entry, 1] += unclosed * p
                longer, target = _extended(tree[node, _HASH], token), 0
                while target < size and tree[beam[target], _HASH] != longer:
                    target += 1
                if target == size:  # The longer prefix is not in the beam yet.
                    target, count = count, count + 1
                    candidates[target, 0], candidates[target, 1] = node, token
                    grown[target, 0] = grown[target, 1] = 0
                weight = (closed if repeats else closed + unclosed) * p
                grown[target, 1] += weight * _factor(prior, tree, node, token)

        size, best = 0, 0.0
        while size < width:
            leader, top = -1, best * floor
            for index in range(count):
                if grown[index, 0] + grown[index, 1] > top:
                    leader, top = index, grown[index, 0] + grown[index, 1]
            if leader < 0:
                break
            node, token, best = candidates[leader, 0], candidates[leader, 1], max(best, top)
            if token != BLANK:
                word = 0 if token == prior.space else _extended(tree[node, _WORD_HASH], token)
                tree[nodes, _PARENT], tree[nodes, _TOKEN] = node, token
                tree[nodes, _HASH] = _extended(tree[node, _HASH], token)
                tree[nodes, _WORD_HASH] = word
                node, nodes = nodes, nodes + 1
            # Relative to the best, or the weights of a long line would underflow.
            ends[size, 0], ends[size, 1] = grown[leader, 0] / best, grown[leader, 1] / best
            grown[leader, 0] = grown[leader, 1] = 0
            beam[size], size = node, size + 1

    for entry in range(size):
        node, length = beam[entry], 0
        weights[entry] = (ends[entry, 0] + ends[entry, 1]) * _factor(prior, tree, node, BLANK)
        while node:
            readings[entry, length] = tree[node, _TOKEN]
            node, length = tree[node, _PARENT], length + 1
