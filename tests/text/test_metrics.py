"""The scores, and their intervals."""

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from raytrain_ocr.text.metrics import Tally, intervals_of, intervals_over_pages
from raytrain_ocr.text.vocab import Vocabulary


def tally_of(pairs, tokenizer):
    tally = Tally()
    for truth, prediction in pairs:
        tally.score(truth, prediction, Vocabulary((), tokenizer))
    return tally


def scores(pairs, tokenizer="characters"):
    return tally_of(pairs, tokenizer).rates()


def test_scoring_is_strict():
    rates = scores([("a b", "ab"), ("A", "a"), ("abcd", "abcd"), ("", None)])
    assert (rates["samples"], rates["accuracy"], rates["cer"]) == (4, 1 / 4, 2 / 8)
    assert rates["edit_distance"] == pytest.approx((1 / 3 + 1) / 4)
    assert rates["token_accuracy"] == 5 / 8


sentences = st.lists(st.sampled_from("abc"), max_size=15).map(" ".join)


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=8))
def test_bleu_is_that_of_the_whole_corpus(pairs):
    truths, predictions = zip(*pairs, strict=True)
    reference = sacrebleu.corpus_bleu(predictions, [truths], tokenize="none", smooth_method="none")
    assert scores(pairs, "words")["bleu"] == pytest.approx(reference.score / 100)


def test_only_formulas_get_the_share_that_render_the_same():
    pairs = [("x", "x"), ("x^2_i", "x_{i}^{2}"), ("x^{23}", "x^23"), ("", None)]
    rates = scores(pairs, "latex")
    assert (rates["accuracy"], rates["same_rendering"]) == (1 / 4, 2 / 4)
    assert "same_rendering" not in scores(pairs)

    groups = [tally_of([pair], "latex") for pair in pairs]
    wilson = binomtest(2, 4).proportion_ci(method="wilson")
    assert intervals_of(groups)["same_rendering"] == pytest.approx(wilson)
    low, high = intervals_over_pages(groups * 5)["same_rendering"]
    assert 0.2 < low < 0.3 and 0.7 < high < 0.8
