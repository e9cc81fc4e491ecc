"""Applies the n-grams inside the graph, because PaddleOCR and RapidOCR decode greedily.

A beam search would need a slow loop over the frames. So this lists the likeliest CTC paths at once,
adds up those with the same text, and weighs each text as `decoding/prefix_search.py` does.
"""

import math

import numpy as np
from onnxscript import OpBuilder

from raytrain_ocr.decoding.ctc import CONFIDENT
from raytrain_ocr.decoding.language_model import Ngrams
from raytrain_ocr.exporting.paddleocr.operators import (
    Value,
    as_float,
    as_int,
    constant,
    indices,
    length,
    starts_token,
)

CHANGES = 8  # The most changes to the best path that are tried, in every combination.
PATHS = 64  # The most paths that are scored.
LEAST_PATH_ODDS = 0.01  # A path is ignored if it is less likely than this, against the best path.
# A text must be this likely against that of the best path, so a confident character always stays.
LEAST_TEXT_ODDS = (1 - CONFIDENT) / CONFIDENT
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2


def best_path(op: OpBuilder, probabilities: Value, ngrams: Ngrams, weight: float) -> Value:
    """Returns the class of each frame, (frames,), from (frames, classes)."""
    paths, odds = _likely_paths(op, probabilities, ngrams.classes)
    kept = as_int(op, starts_token(op, paths, 1))
    lengths = op.ReduceSum(kept, [1])
    # Each text has a blank before it, and at least one after it: (paths, longest + 2).
    shape = op.Concat(
        length(op, paths), op.Add(op.ReduceMax(lengths, [0, 1], keepdims=0), [2]), axis=0
    )
    columns = op.Mul(op.CumSum(kept, 1), kept)
    texts = op.ScatterElements(op.Expand(0, shape), columns, op.Mul(paths, kept), axis=1)

    agree = as_float(op, op.Equal(op.Unsqueeze(texts, [1]), texts))
    text_odds = op.MatMul(op.ReduceMin(agree, [2], keepdims=0), odds)
    gains = op.Mul(_log_gains(op, texts, lengths, ngrams), float(weight))
    allowed = op.Greater(text_odds, op.Mul(op.Gather(text_odds, 0), LEAST_TEXT_ODDS))
    scores = op.Where(allowed, op.Add(op.Log(text_odds), gains), -1e30)
    return op.Gather(paths, op.ArgMax(scores, keepdims=0))


def _likely_paths(op: OpBuilder, probabilities: Value, classes: int) -> tuple[Value, Value]:
    """Returns (paths, frames), with the best path first, and the odds of each against that one."""

    def likeliest(log_odds: Value, most: int) -> Value:
        count = op.ReduceSum(as_int(op, op.Greater(log_odds, math.log(LEAST_PATH_ODDS))))
        return op.TopK(log_odds, op.Clip(count, 1, most), _outputs=2)

    # A change takes a frame's second or third class. Both together add up to its fourth.
    if classes < 4:
        probabilities = op.Pad(probabilities, [0, 0, 0, 4 - classes])
    top, tokens = op.TopK(probabilities, [4], _outputs=2)
    log_odds = op.Log(op.Div(top, op.Slice(top, [0], [1], [1])))
    _, changes = likeliest(op.Reshape(op.Slice(log_odds, [1], [3], [1]), [-1]), CHANGES)
    changes, frames = op.Unsqueeze(changes, [1]), indices(op, top)
    steps = op.Mul(as_int(op, op.Equal(op.Div(changes, 2), frames)), op.Add(op.Mod(changes, 2), 1))
    bits = np.arange(2**CHANGES)[:, None] >> np.arange(CHANGES) & 1
    count = length(op, changes)
    subsets = op.Slice(constant(op, bits), [0, 0], op.Concat(op.Pow(2, count), count, axis=0))
    choices = op.Add(op.MatMul(subsets, steps), op.Mul(frames, 4))  # (subsets, frames)
    totals = op.ReduceSum(op.Gather(op.Reshape(log_odds, [-1]), choices), [1], keepdims=0)
    totals, best = likeliest(totals, PATHS)
    return op.Gather(op.Reshape(tokens, [-1]), op.Gather(choices, best)), op.Exp(totals)


def _log_gains(op: OpBuilder, texts: Value, lengths: Value, ngrams: Ngrams) -> Value:
    """Returns the log of each text's probability over its probability by unigrams, as (texts,)."""
    assert ngrams.symbols is not None
    # An n-gram's key is a sum with a random factor for each place, newest first. Padding adds 0.
    order = ngrams.grams.shape[1]
    factors = np.random.default_rng(0).integers(1, 2**62 // (order * ngrams.classes), order)
    terms = (ngrams.grams[:, ::-1] + 1) * factors
    contexts, index = np.unique(terms[:, 1:].sum(1), return_inverse=True)

    def look_up(wanted: Value, keys: np.ndarray, values: np.ndarray, default: float) -> Value:
        table = {"keys_int64s": keys.tolist(), "values_floats": values.tolist()}
        ml = op.builder.opset(ML_DOMAIN, ML_OPSET)
        return ml.LabelEncoder(wanted, default_float=default, **table)

    places = indices(op, texts, 1)
    windows = op.Max(op.Sub(op.Unsqueeze(places, [1]), list(range(order))), 0)
    symbols = op.Gather(constant(op, ngrams.symbols.astype(np.int64) + 1), texts)
    products = op.Mul(op.Gather(symbols, windows, axis=1), constant(op, factors))
    keys = op.CumSum(products, 2)  # (texts, places, order), from the shortest n-gram.
    shares = look_up(keys, terms.sum(1), ngrams.shares, 0.0)
    context_keys = op.Sub(keys, op.Slice(keys, [0], [1], [2]))
    backoffs = look_up(context_keys, contexts, 1 - np.bincount(index, ngrams.shares), 1.0)

    by_order: list[Value] = [1 / ngrams.classes]
    for n in range(order):
        share, backoff = (op.Gather(part, n, axis=2) for part in (shares, backoffs))
        by_order.append(op.Add(share, op.Mul(backoff, by_order[-1])))
    counts = op.And(op.Greater(places, 0), op.LessOrEqual(places, op.Add(lengths, 1)))
    gains = op.Where(counts, op.Log(op.Div(by_order[-1], by_order[1])), 0.0)
    return op.ReduceSum(gains, [1], keepdims=0)
