"""Whether two formulas render the same, as `x^2_i` and `x_{i}^{2}` do.

Each is parsed into atoms, as TeX does (The TeXbook, chapter 17). What is not known here stays as it
is written, so a doubt counts as a difference. Converters to MathML do not serve: latex2mathml keeps
the spelling, and math-core takes exponential time on unmatched brackets.
"""

import re
from typing import NamedTuple

from raytrain_ocr.text import latex

MAX_DEPTH = 50

# fmt: off
_SYNONYMS = {
    r"\le": r"\leq", r"\ge": r"\geq", r"\ne": r"\neq", r"\to": r"\rightarrow", r"\ast": "*",
    r"\gets": r"\leftarrow", r"\land": r"\wedge", r"\lor": r"\vee", r"\lnot": r"\neg",
    r"\vert": "|", r"\Vert": r"\|", r"\lbrace": r"\{", r"\rbrace": r"\}", r"\lbrack": "[",
    r"\rbrack": "]", r"\sp": "^", r"\sb": "_", "~": "\\", r"\thinspace": r"\,",
    r"\bm": r"\boldsymbol", r"\mbox": r"\text",
}
# fmt: on
_FONTS = (r"\rm", r"\bf", r"\it", r"\sf", r"\tt", r"\cal")  # `{\bf x}` is `\mathbf{x}`.
_FONT_COMMANDS = {rf"\math{font[1:]}": font for font in _FONTS}
_NAMED_OPERATOR = re.compile(
    r"\\operatorname(?:\{((?:arc)?(?:sin|cos|tan)|(?:sin|cos|tan|cot)h|cot|sec|csc|exp|log|ln|lg|"
    r"arg|deg|dim|hom|ker)|\*\{(lim|liminf|limsup|max|min|sup|inf|det|gcd|Pr))\}"
)
_TWO_ARGUMENTS = re.compile(r"\\(?:[dt]?frac|[dt]?binom|stackrel|overset|underset)")
_ONE_ARGUMENT = re.compile(
    r"\\(?:sqrt|(?:wide)?(?:hat|tilde)|bar|vec|d{1,3}ot|check|breve|acute|grave|(?:over|under)line|"
    r"math(?:bb|frak|scr)|boldsymbol|text(?:rm|bf|it)?|[bB]igg?[lrm]?|begin\{array\})"
)
# Braces make anything an ordinary atom, which has no space around it. These are so already.
_ORDINARY = re.compile(
    r"[^\W_]|[|/.]|\\(?:(?i:(?:var)?(?:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|"
    r"lambda|mu|nu|xi|pi|rho|sigma|tau|upsilon|phi|chi|psi|omega))|partial|nabla|infty|ell|hbar|"
    r"[dt]?frac|[dt]?binom|(?![bB]igg?[lrm]|begin)" + _ONE_ARGUMENT.pattern[2:] + ")"
)
_ENDS_CELL = re.compile(r"&|\\\\|\\end\{.*")
_GROUP = "{}"


class Atom(NamedTuple):
    name: str  # A symbol, a command or _GROUP.
    font: str = ""
    arguments: tuple["Row", ...] = ()
    subscript: "Row | None" = None
    superscript: "Row | None" = None

    @property
    def has_scripts(self) -> bool:
        return self.subscript is not None or self.superscript is not None


Row = list[Atom]


def renders_same(first: list[str], second: list[str]) -> bool:
    """Compares formulas, given as tokens. A broken or very deep one is the same only as itself."""
    first, second = latex.without_delimiters(first), latex.without_delimiters(second)
    try:
        return first == second or _Parser(first).row("", "", 0) == _Parser(second).row("", "", 0)
    except ValueError:
        return False


class _Parser:
    """Its methods raise ValueError for a formula that TeX would refuse."""

    def __init__(self, tokens: list[str]) -> None:
        if r"\operatorname" in tokens:
            tokens = latex.split(_NAMED_OPERATOR.sub(r"\\\1\2 ", latex.join(tokens)))
        self._left = ["", *(_SYNONYMS.get(token, token) for token in reversed(tokens))]

    def row(self, end: str, font: str, depth: int) -> Row:
        """Reads up to the token `end`. The empty token ends the formula."""
        atoms: Row = []
        outer_font = font
        while (token := self._left.pop()) != end:
            if token in _FONTS:
                font = token
            elif token == r"\over" and depth < MAX_DEPTH:
                return [Atom(r"\frac", "", (_ungrouped(atoms), self.row(end, font, depth + 1)))]
            elif token in ("_", "^", "'"):
                base = atoms.pop() if atoms else Atom(_GROUP, "", ([],))
                atoms.append(self._with_script(base, token, font, depth))
            else:
                if token.startswith(r"\end{") and atoms[-1:] == [Atom(r"\\")]:
                    atoms.pop()
                font = outer_font if _ENDS_CELL.fullmatch(token) else font
                atoms.append(self._atom(token, font, depth))
        return _ungrouped(atoms)

    def _atom(self, token: str, font: str, depth: int) -> Atom:
        if token in ("", "}", "_", "^") or depth > MAX_DEPTH:
            raise ValueError(token)
        if token == "{":
            return Atom(_GROUP, "", (self.row("}", font, depth + 1),))
        if token in _FONT_COMMANDS:
            return Atom(_GROUP, "", (self._argument(_FONT_COMMANDS[token], depth),))
        if token == r"\sqrt" and self._take("["):
            return Atom(token, "", (self.row("]", font, depth + 1), self._argument(font, depth)))
        if count := 2 if _TWO_ARGUMENTS.fullmatch(token) else bool(_ONE_ARGUMENT.fullmatch(token)):
            return Atom(token, "", tuple(self._argument(font, depth) for _ in range(count)))
        # A font changes Latin letters. Digits and Greek capitals are upright without it.
        is_upright = token.isdigit() or token[1:2].isupper()
        return Atom(token, font if token.isalpha() or (is_upright and font != r"\rm") else "")

    def _argument(self, font: str, depth: int) -> Row:
        return _ungrouped([self._atom(self._left.pop(), font, depth + 1)])

    def _with_script(self, base: Atom, token: str, font: str, depth: int) -> Atom:
        if (base.subscript if token == "_" else base.superscript) is not None:
            raise ValueError(token)
        if token == "_":
            return base._replace(subscript=self._argument(font, depth))
        if token == "^":
            return base._replace(superscript=self._argument(font, depth))
        primes = [Atom(r"\prime")]
        while self._take("'"):
            primes.append(Atom(r"\prime"))
        rest = self._argument(font, depth) if self._take("^") else []
        return base._replace(superscript=primes + rest)

    def _take(self, token: str) -> bool:
        return self._left[-1] == token and bool(self._left.pop())


def _ungrouped(atoms: Row) -> Row:
    """Removes the braces that move nothing."""
    row: Row = []
    names = ["&", *(atom.name for atom in atoms), "&"]
    for before, atom, after in zip(names, atoms, names[2:], strict=False):
        if atom.name != _GROUP:
            row.append(atom)
            continue
        (inner,) = atom.arguments
        is_ordinary = inner and all(_ORDINARY.fullmatch(part.name) for part in inner)
        if atom.has_scripts:
            if is_ordinary and len(inner) == 1 and not inner[0].has_scripts:
                atom = inner[0]._replace(subscript=atom.subscript, superscript=atom.superscript)
            row.append(atom)
            continue
        starts_cell = _ENDS_CELL.fullmatch(before) or before.startswith(r"\begin{")
        # After an unknown command, the braces may hold its argument.
        is_free = len(inner) == 1 or not before[1:].isalpha() or _ORDINARY.fullmatch(before)
        is_needless = (starts_cell and _ENDS_CELL.fullmatch(after)) or (is_ordinary and is_free)
        row += inner if is_needless else [atom]
    return row
