"""Tells from a dictionary which script its model is for."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

RIGHT_TO_LEFT = ("ARABIC", "HEBREW", "SYRIAC", "THAANA")


def main_script(tokens: Iterable[str]) -> str | None:
    """Returns the script of most letters as Unicode names it, such as ARABIC, HANGUL or CJK.

    Dictionaries of every script also hold Latin letters, and the unaccented Greek ones of
    mathematics. So those do not count, and nor do a few letters that serve as symbols.
    """
    names = (unicodedata.name(c, "LATIN").split() for c in set("".join(tokens)) if c.isalpha())
    scripts = Counter(name[0] for name in names if name[0] != "GREEK" or "WITH" in name)
    del scripts["LATIN"]
    return next((script for script, letters in scripts.most_common(1) if letters >= 7), None)
