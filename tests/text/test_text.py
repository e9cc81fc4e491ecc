"""Tokens and scores."""

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from raytrain_ocr.text.metrics import Tally
from raytrain_ocr.text.vocab import Vocabulary

LATEX = Vocabulary((), "latex")


def scores(pairs, tokenizer="characters"):
    tally = Tally()
    for truth, prediction in pairs:
        tally.score(truth, prediction, Vocabulary((), tokenizer))
    return tally.rates()


@given(st.lists(st.text(), min_size=1))
def test_any_text_survives_the_round_trip(labels):
    vocab = Vocabulary(tuple(Vocabulary(()).tokens_in(labels)))
    assert [vocab.decode(vocab.encode(text)) for text in labels] == [t.strip(" \t") for t in labels]


@pytest.mark.parametrize(
    ("raw", "spaced"),
    [
        (r"\frac{a}{b}", r"\frac { a } { b }"),
        (r"\alpha x^{12}\,\ y", r"\alpha x ^ { 1 2 } \, \ y"),
        (r"\begin{array}{c}a\\b\end{array}", r"\begin{array} { c } a \\ b \end {array}"),
        (r"\mbox{\boldmath A}", r"\mbox { \boldmath A }"),
        (r"\left(\text{ab}\right\}", r"\left ( \text { a b } \right \}"),
    ],
)
def test_raw_and_spaced_latex_are_alike(raw, spaced):
    assert LATEX.split(raw) == LATEX.split(spaced)
    assert LATEX.join(LATEX.split(spaced)) == raw


def test_a_space_inside_text_is_kept():
    assert LATEX.join(LATEX.split(r"\text{if x} y")) == r"\text{if\ x}y"


@given(st.lists(st.sampled_from([*"ab{}^ \\,", r"\to", r"\text", r"\\", r"\begin{a}"])))
def test_joined_latex_splits_into_the_same_tokens(pieces):
    tokens = LATEX.split("".join(pieces))
    assert LATEX.split(LATEX.join(tokens)) == tokens


def test_real_formulas_lose_nothing_but_spaces(formula_labels):
    for label in formula_labels:
        joined = LATEX.join(LATEX.split(label))
        assert joined.replace(" ", "") == label.replace(" ", "")
        assert LATEX.split(joined) == LATEX.split(label)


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
