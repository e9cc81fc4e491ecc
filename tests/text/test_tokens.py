"""Splitting texts and formulas into tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_ocr.text.vocab import Vocabulary

LATEX = Vocabulary((), "latex")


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
