"""CTC's search, its n-grams and lexicon, and the loss over its n-best list."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from rapidfuzz.distance import Levenshtein
from support import SMALL_SVTR

from raytrain_ocr import InputError, load_config
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.decoding.ctc import DEFAULT_PRUNING, LEXICON_PRUNING, CtcDecoder, n_best
from raytrain_ocr.decoding.language_model import LanguageModel, Lexicon, Ngrams
from raytrain_ocr.decoding.prefix_search import ngram_probabilities
from raytrain_ocr.networks.ctc import risk
from raytrain_ocr.text.vocab import BLANK, Vocabulary

VOCAB = Vocabulary(tuple(" 0ALOT"))


def every_reading(logits):
    """Each reading's probability, summed over all paths."""
    probabilities, totals = logits.softmax(1).tolist(), Counter()
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        reading = tuple(token for token, _ in itertools.groupby(path) if token != BLANK)
        totals[reading] += math.prod(p[t] for p, t in zip(probabilities, path, strict=True))
    return totals


def interpolated(ngrams, before, token):
    """Straight from the stored grams."""
    order, by_length = ngrams.grams.shape[1], [1 / ngrams.classes]
    *padded, token = ngrams.symbols[[BLANK] * order + [*before, token]].tolist()
    for length in range(order):
        context = [-1] * (order - 1 - length) + padded[len(padded) - length :]
        stored = (ngrams.grams[:, :-1] == context).all(1)
        own = ngrams.shares[stored & (ngrams.grams[:, -1] == token)].sum().item()
        by_length.append(own + (1 - ngrams.shares[stored].sum().item()) * by_length[-1])
    return by_length[-1], by_length[1]


def searched_probability(ngrams, before, token):
    prior, tree = LanguageModel(ngrams).prior, np.zeros((len(before) + 1, 4), np.int64)
    tree[1:, 0], tree[1:, 1] = range(len(before)), before
    return ngram_probabilities(prior, tree, len(before), token)


def read(frames, ngrams=None, lexicon=None, vocab=VOCAB, **settings):
    """Each frame gives its characters' probabilities; `_` is the blank."""
    rows = [[frame.get(token, 1e-12) for token in ("_", *vocab.tokens)] for frame in frames]
    stored = LanguageModel.stored(LanguageModel(ngrams, lexicon).arrays(), vocab)
    config = load_config({"model": SMALL_SVTR | settings}).model
    return CtcDecoder(config, vocab, stored)((torch.tensor([rows]).log(),))[0]


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_search_ranks_readings_as_the_sum_over_all_paths_does(seed):
    logits = torch.randn(5, 3, generator=torch.Generator().manual_seed(seed))
    (found,) = n_best(logits[None].softmax(2), 64, pruning=LEXICON_PRUNING)
    assert found == [reading for reading, _ in every_reading(logits).most_common()]


@pytest.mark.parametrize("seed", range(3))
def test_a_steered_search_ranks_as_the_sum_over_all_paths_times_the_prior(seed):
    rng, vocab = random.Random(seed), Vocabulary(tuple(" ab"))
    texts = ["".join(rng.choices("ab ", [5, 2, 1], k=6)) for _ in range(200)]
    words = ["a", "ab", "bab"]
    language = LanguageModel(Ngrams.count(texts, 3, vocab), Lexicon.of(words, vocab))
    logits = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))
    weights = {}
    for ids, p in every_reading(logits).items():
        if set("".join(vocab.tokens[n - 1] for n in ids).split(" ")) <= set(words):
            pairs = [interpolated(language.ngrams, ids[:n], t) for n, t in enumerate((*ids, BLANK))]
            weights[ids] = p * math.prod(after / alone for after, alone in pairs) ** 0.7
    (found,) = n_best(logits[None].softmax(2), 64, language, 0.7, LEXICON_PRUNING)
    assert found == sorted(weights, key=weights.get, reverse=True)
    assert len(found) > 8


def test_a_search_finds_what_the_best_path_misses():
    frames = [{"_": 0.6, "A": 0.4}] * 2
    assert read(frames)[:2] == ("", pytest.approx(0.36))
    assert read(frames, beam=4)[:2] == ("A", pytest.approx(0.64))


DOUBTFUL = [{"T": 1}, {"0": 0.6, "O": 0.4}, {"T": 1}, {"A": 1}, {"L": 1}]


def test_ngrams_settle_a_doubt_and_do_not_overrule_the_image():
    ngrams = Ngrams.count([f"TOTAL {'L' * n} 00" for n in range(1, 9)], 4, VOCAB)
    assert read(DOUBTFUL).text == read(DOUBTFUL, ngrams, beam=1).text == "T0TAL"
    assert read(DOUBTFUL, ngrams)[:3] == ("TOTAL", pytest.approx(0.4), pytest.approx(0.6))
    assert read([{"T": 1}, {"0": 0.98, "O": 0.02}, *DOUBTFUL[2:]], ngrams).text == "T0TAL"


PRICES = Vocabulary(tuple(" .0123456789ALOT"))


@pytest.fixture(scope="module")
def habits():
    """N-grams of lines in which a price has two digits and no cents."""
    texts = [f"TOTAL {'A' * (n % 9 + 1)} {n}.00" for n in range(10, 100)]
    return Ngrams.count([*texts, *(f"{n}.00" for n in range(10, 100))], 6, PRICES)


def frames_of(*parts):
    """A text is certain, with a blank after each character. A dict is one frame."""
    spelled = ([p] if isinstance(p, dict) else [{c: 1} for c in "_".join(p) + "_"] for p in parts)
    return list(itertools.chain(*spelled))


@pytest.mark.parametrize("weight", [0.35, 10])
@pytest.mark.parametrize("doubt", [(), ({"_": 0.5, "0": 0.3, "1": 0.2},)], ids=["alone", "doubt"])
@pytest.mark.parametrize(
    ("parts", "text"),
    [
        (("413.0", {"9": 0.95, "0": 0.05}), "413.09"),
        (({"6": 0.95, "_": 0.05}, "72.84"), "672.84"),
        (({"6": 0.78, "_": 0.22}, {"6": 0.78, "_": 0.22}, "72.84"), "672.84"),
        (({"6": 0.86, "_": 0.14}, {"_": 0.55, "6": 0.45}, "72.84"), "672.84"),
        (("T", {"0": 0.91, "O": 0.09}, "TAL"), "T0TAL"),
        (("72", {"_": 0.95, ".": 0.05}, "84"), "7284"),
        (("7", {"2": 1}, {"_": 0.5, "2": 0.46, ".": 0.04}, "84"), "7284"),
    ],
)
def test_ngrams_never_overrule_a_sure_character(habits, parts, text, doubt, weight):
    """A doubt at the end of the line gets it searched, however sure the rest is."""
    found = read(frames_of(*parts, "", *doubt), habits, vocab=PRICES, ngram_weight=weight)
    assert found.text in ({text, text + "0", text + "1"} if doubt else {text})


def test_ngrams_know_the_shape_of_a_number_and_prefer_no_digit(habits):
    point = frames_of("72", {"_": 0.6, ".": 0.4}, "84")
    assert read(point, habits, vocab=PRICES).text == "72.84"
    cents = frames_of("41.0", {"9": 0.51, "0": 0.49})
    assert read(cents, habits, vocab=PRICES).text == "41.09"


def test_ngrams_choose_among_the_words_of_a_lexicon_only_in_doubt(habits):
    lexicon = Lexicon.of(["TOTAL", "T0TAL"], PRICES)
    for sure, text in (0.6, "TOTAL"), (0.95, "T0TAL"):
        # The lexicon overrules the last character, however sure that is.
        frames = frames_of("T", {"0": sure, "O": 1 - sure}, "TA", {"1": 0.99, "L": 0.01})
        assert read(frames, habits, lexicon, PRICES, ngram_weight=3).text == text


@pytest.mark.parametrize("order", [1, 2, 6])
def test_ngrams_are_a_distribution_in_any_context(order):
    rng = random.Random(0)
    texts = [
        "".join(rng.choices("0ALT ", [1, 4, 4, 4, 3], k=rng.randint(1, 9))) for _ in range(300)
    ]
    ngrams = Ngrams.count([*texts, "not writable"], order, VOCAB)
    for text in ["", "A", "OOO", *texts[:20]]:
        ids = VOCAB.encode(text)
        found = [searched_probability(ngrams, ids, token) for token in range(VOCAB.classes)]
        expected = [interpolated(ngrams, ids, token) for token in range(VOCAB.classes)]
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        shares = [share for share, _ in found]
        assert min(shares) > 0
        assert sum(shares) == pytest.approx(1)


def test_a_lexicon_allows_only_its_words():
    lexicon = Lexicon.of(["TOTAL", "TO", "LOT", "unwritable"], VOCAB)
    sure = [{"T": 1}, {"0": 0.9999, "O": 0.0001}, {" ": 1}, {"L": 1}, {"O": 1}]
    assert read([*sure, {"_": 0.9, "T": 0.1}], lexicon=lexicon).text == "TO LOT"
    assert read(DOUBTFUL, lexicon=lexicon, beam=1).text == "TOTAL"
    assert read([{"A": 1}], lexicon=lexicon).text == "A"  # No word is possible at all.
    with pytest.raises(InputError, match=r"most words of data\.lexicon, since it has no a l"):
        Lexicon.of(["total", "lot"], VOCAB)


def test_the_search_is_bounded_when_a_model_has_diverged():
    flat = torch.zeros(1, 200, 3000)
    flat[..., :100] = 10
    (found,) = n_best(flat.softmax(2), 4)
    assert len(found) == 4
    assert len({token for ids in found for token in ids}) <= DEFAULT_PRUNING.tokens
    assert n_best(flat * math.nan, 4) == [[]]
    assert risk.risk_losses(flat[:, :9] * math.nan, Labels.of([[1]], [True])).isnan().all()


def test_the_risk_is_the_expected_edit_distance_over_the_list():
    logits = torch.tensor([[0.0, 3, 1], [2, 0, 1.5], [0, 1, 2.5]], requires_grad=True)
    chances, truth = every_reading(logits), (2, 1)
    listed = [truth, *(reading for reading, _ in chances.most_common(3))]
    expected = sum(chances[r] * Levenshtein.distance(r, truth) for r in listed)
    expected = expected / sum(chances[r] for r in listed) - 0.1 * math.log(chances[truth])
    loss = risk.risk_losses(logits[None], Labels.of([list(truth)], [True]))
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    loss.backward()
    assert every_reading(logits - logits.grad)[truth] > chances[truth]
