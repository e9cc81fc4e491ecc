"""Whether formulas render the same, against matplotlib's layout of them."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.mathtext import MathTextParser

from raytrain_ocr.text import latex
from raytrain_ocr.text.rendering import MAX_DEPTH, renders_same


def same(first, second):
    return renders_same(latex.split(first), latex.split(second))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x^2_i", "x_{i}^{2}"),
        (r"\frac12", r"\frac{1}{2}"),
        (r"{a \over b}", r"{\frac{a}{b}}"),
        ("{ab}c", "abc"),
        ("f'+g''", r"f^{\prime}+g^{\prime\prime}"),
        (r"{\cal L}\le\ln x", r"\mathcal{L}\leq\operatorname{ln}x"),
        (r"\operatorname{ln}{\cal Z}", r"\ln\mathcal{Z}"),
        (r"\Big{(}x\sp2\Big{\rangle}", r"\Big(x^2\Big\rangle"),
        (r"\begin{array}{c}{a}\\{b}\\\end{array}", r"\begin{array}{c}a\\b\end{array}"),
        (r"\[x\]", "$$x$$"),
        (r"\delta*x^2", r"\delta*x^{2}"),
        (r"\unknown x^2", r"\unknown x^{2}"),
        ("x^{", "x ^ {"),
    ],
)
def test_two_spellings_of_a_formula_are_the_same(first, second):
    assert same(first, second) and same(second, first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x^{23}", "x^23"),
        ("x^{ab}", "x^ab"),
        (r"\frac{ab}{c}", r"\frac{a}{bc}"),
        (r"\sqrt{ab}", r"\sqrt ab"),
        ("{x_1}^2", "x_1^2"),
        ("a{+}b", "a+b"),
        (r"a\,b", "ab"),
        (r"{\bf a}b", r"\bf ab"),
        (r"\left(\frac12\right)", r"(\frac12)"),
        (r"\epsilon", r"\varepsilon"),
        (r"\unknown{ab}", r"\unknown ab"),
        (r"\sqrt[3]{x}", r"\sqrt{[3]x}"),
        (r"\one", r"\other"),
        ("5%+1", "5%+2"),
        (r"\(a\)b\(c\)", r"a\)b\(c"),
        ("x^{", "y^{"),
    ],
)
def test_formulas_that_look_different_are_not_the_same(first, second):
    assert not same(first, second) and not same(second, first)


@pytest.mark.parametrize("level", ["{", "x^{", r"\sqrt", r"\frac1", r"\sqrt[", r"\over ", "("])
@pytest.mark.parametrize("depth", [MAX_DEPTH // 2, 100 * MAX_DEPTH])
def test_deep_nesting_does_not_crash(level, depth):
    closing = "}" * depth * level.endswith("{")
    assert not same(f"{level * depth} x{closing}", f"{level * depth} y{closing}")


PIECES = [
    *"{}^_&$%#'[]~1.é漢\\",
    *[r"\left", r"\right", r"\frac", r"\not", r"\text", r"\over", r"\\", r"\big", r"\begin{array}"],
]


@given(st.lists(st.sampled_from([*PIECES, "\ud800"])))
def test_broken_latex_raises_nothing(pieces):
    assert not same("".join(pieces), "z")


GROUP = r"\{ [^{}]* \}"
REWRITES = [
    (r"([_^]) \{ (\w) \}", r"\1 \2"),
    (rf"(_ {GROUP}) (\^ {GROUP})", r"\2 \1"),
    (r"\\mathrm \{ ([^{}]*) \}", r"{ \\rm \1 }"),
    (r"([_^]) \{ (\w \w[^{}]*) \}", r"\1 \2"),
    (rf"\\frac ({GROUP}) ({GROUP})", r"\\frac \2 \1"),
    (" _ ", " ^ "),
    (r" \\[,;] ", " "),
]


def laid_out(label):
    """Returns the place, the font and the size of each glyph and rule."""
    found = MathTextParser("path").parse(f"${latex.join(latex.split(label))}$")
    glyphs = [(glyph[0].fname, *glyph[1:]) for glyph in found.glyphs]
    return sorted(glyphs), sorted(found.rects)


@pytest.mark.slow
def test_it_agrees_with_a_layout_of_real_labels(formula_labels):
    verdicts = Counter()
    for label in [label for label in formula_labels if len(label) < 90][:25]:
        for rewritten in {re.sub(*rewrite, label, count=1) for rewrite in REWRITES} - {label}:
            try:
                expected = laid_out(label) == laid_out(rewritten)
            except ValueError:  # matplotlib knows only a part of LaTeX.
                continue
            verdicts[expected, same(label, rewritten)] += 1
    assert verdicts[True, True] > 15 and verdicts[False, False] > 15
    assert verdicts[False, True] == verdicts[True, False] == 0
