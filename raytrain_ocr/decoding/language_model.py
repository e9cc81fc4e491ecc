"""The language model that guides CTC decoding: token n-grams and a lexicon."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import RecognizerConfig
from raytrain_ocr.decoding.redaction import HIDDEN, Redactor
from raytrain_ocr.errors import InputError
from raytrain_ocr.runs.checkpoint import LANGUAGE, Arrays, Checkpoint
from raytrain_ocr.text.vocab import BLANK, Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.decoding.prefix_search import Prior

Ids = tuple[int, ...]

DISCOUNT = 0.75
MAX_TOKENS = 500_000  # The most tokens that are counted for the n-grams.
# An n-gram is stored only if it occurs in this many lines, with this many different wordings. So a
# rare name cannot be recovered from the model, however often one line is repeated. Requiring five
# wordings would lose the fixed phrases of forms, and a sixth of the gain in accuracy.
MIN_LINES, MIN_WORDINGS = 5, 3
_NONE = -1  # Pads a short n-gram on the left.


@dataclass(frozen=True, eq=False)
class Ngrams:
    """An n-gram model with interpolated Kneser-Ney smoothing. BLANK starts and ends a line.

    Kneser and Ney, 1995: https://doi.org/10.1109/ICASSP.1995.479394
    """

    grams: NDArray[np.int32]  # (count, order)
    # (count,): each n-gram's discounted probability, given its context. The rest of a context's
    # probability is divided according to the next shorter context.
    shares: NDArray[np.float32]
    classes: int
    # (classes,): the symbol of each class in `grams`. The n-grams of earlier releases have none.
    # They distinguish digits, and they may overrule a confident character.
    symbols: NDArray[np.int32] | None = None

    @classmethod
    def count(cls, texts: list[str], order: int, vocab: Vocabulary) -> "Ngrams":
        """Counts the n-grams of `texts` up to length `order`, without identifiers and rare ones."""
        redactor = Redactor(vocab)
        groups = _group_by_wording(texts, order, vocab, redactor)
        grams = [gram for group in groups for line in group for gram in _grams(line, order)]
        counts, tokens = Counter(grams), Counter(gram[-1:] for gram in grams)
        shares: dict[Ids, float] = {}
        for padding in range(order):
            # The search measures a context's gain against a token's raw frequency.
            counts = tokens if padding == order - 1 else counts
            totals, common = _context_totals(counts), _common_grams(groups, order - padding, order)
            shares |= {
                (_NONE,) * padding + gram: (count - DISCOUNT) / totals[gram[:-1]]
                for gram, count in counts.items()
                if gram in common and HIDDEN not in gram
            }
            # A shorter n-gram counts once for each stored n-gram that ends in it. It takes the full
            # count of each n-gram that is not stored, because it replaces those.
            longer, counts = counts, Counter()
            for gram, count in longer.items():
                counts[gram[1:]] += 1 if (_NONE,) * padding + gram in shares else count
        return cls._from_shares(shares, order, redactor)

    def redact(self, vocab: Vocabulary) -> "Ngrams":
        """Returns an earlier release's n-grams with digits merged and parts of codes removed."""
        redactor = Redactor(vocab)
        sums: dict[Ids, float] = defaultdict(float)
        merged: dict[Ids, set[Ids]] = defaultdict(set)  # The contexts that become each new one.
        for old, share in zip(self.grams.tolist(), self.shares.tolist(), strict=True):
            padding = old.count(_NONE)
            gram = (_NONE,) * padding + redactor.redact(old[padding:])
            if HIDDEN not in gram:
                sums[gram] += share
                merged[gram[:-1]].add(tuple(old[:-1]))
        shares = {gram: total / len(merged[gram[:-1]]) for gram, total in sums.items()}
        return self._from_shares(shares, self.grams.shape[1], redactor)

    @classmethod
    def _from_shares(cls, shares: dict[Ids, float], order: int, redactor: Redactor) -> "Ngrams":
        kept = sorted(shares)  # The order of counting would reveal the texts.
        table = np.array(kept, np.int32).reshape(-1, order)
        symbols = np.array(redactor.symbols, np.int32)
        values = np.array([shares[gram] for gram in kept], np.float32)
        return cls(table, values, len(symbols), symbols)


def _group_by_wording(
    texts: list[str], order: int, vocab: Vocabulary, redactor: Redactor
) -> list[Counter[Ids]]:
    """Groups the redacted lines by wording, and counts the copies of each line.

    Lines have the same wording if they have the same letters, ignoring case and other characters.
    """
    letters = {n: "".join(filter(str.isalpha, t)).casefold() for t, n in vocab.ids.items()}
    for n, symbol in enumerate(redactor.symbols):
        if n != symbol:  # Chinese numerals are letters too.
            letters[n] = letters[symbol] = ""
    groups: dict[str | Ids, Counter[Ids]] = defaultdict(Counter)
    distinct, left = list(Counter(texts).items()), MAX_TOKENS
    random.Random(0).shuffle(distinct)  # If MAX_TOKENS is reached, a random sample is counted.
    for text, copies in distinct:
        for ids in _encode_known([text], vocab):
            line = (BLANK,) * (order - 1) + redactor.redact(ids[:left]) + (BLANK,)
            wording = "".join(letters.get(symbol, "") for symbol in line)
            # A line without letters reveals only its shape, so each counts as its own wording.
            groups[wording or ids][line] += copies
            left -= len(ids) + 1
        if left <= 0:
            break
    return list(groups.values())


def _grams(line: Ids, length: int) -> Iterator[Ids]:
    return zip(*(line[start:] for start in range(length)), strict=False)


def _common_grams(groups: list[Counter[Ids]], length: int, order: int) -> set[Ids]:
    """Returns the n-grams of this length that occur in enough lines and enough wordings."""
    lines, wordings = Counter[Ids](), Counter[Ids]()
    for group in groups:
        grams = {line: set(_grams(line[order - length :], length)) for line in group}
        wordings.update(set().union(*grams.values()))
        for line, copies in group.items():
            lines.update([*grams[line]] * min(copies, MIN_LINES))
    return {g for g, n in wordings.items() if n >= MIN_WORDINGS and lines[g] >= MIN_LINES}


def _context_totals(counts: Counter[Ids]) -> Counter[Ids]:
    """Returns the sum of the n-grams' counts for each context."""
    totals: Counter[Ids] = Counter()
    for gram, count in counts.items():
        totals[gram[:-1]] += count
    return totals


@dataclass(frozen=True, eq=False)
class Lexicon:
    """The words that a line may be made of."""

    ids: NDArray[np.int32]  # The words in order, each followed by BLANK.
    space: int | None

    @classmethod
    def of(cls, words: list[str], vocab: Vocabulary) -> "Lexicon":
        """Encodes the words. Raises InputError if the vocabulary cannot spell most of them."""
        encoded = sorted((*ids, BLANK) for ids in _encode_known(words, vocab))
        if len(encoded) < len(words) / 2:
            unknown = sorted(set("".join(words)) - set(vocab.tokens))
            raise InputError(
                f"The model cannot predict most words of data.lexicon, since it has no "
                f"{' '.join(unknown[:10])}. Spell the words as its training labels do."
            )
        return cls(np.array([*chain(*encoded)], np.int32), vocab.ids.get(" "))


@dataclass(frozen=True)
class LanguageModel:
    """The n-grams and the lexicon of a model. Either may be absent."""

    ngrams: Ngrams | None = None
    lexicon: Lexicon | None = None

    @classmethod
    def stored(cls, arrays: Arrays, vocab: Vocabulary) -> "LanguageModel":
        """Rebuilds a language model from the result of `arrays`."""
        grams, shares, symbols, words = map(arrays.get, ("grams", "shares", "symbols", "lexicon"))
        ngrams = None
        if grams is not None and shares is not None:
            ngrams = Ngrams(grams, shares, vocab.classes, symbols)
        return cls(ngrams, None if words is None else Lexicon(words, vocab.ids.get(" ")))

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint) -> "LanguageModel":
        """Returns the checkpoint's language model, which is empty if it stores none."""
        return cls.stored(saved.arrays(LANGUAGE), saved.vocab)

    def arrays(self) -> Arrays:
        """Returns the arrays that a checkpoint or an ONNX file stores."""
        stored: Arrays = {"lexicon": self.lexicon.ids} if self.lexicon else {}
        if ngrams := self.ngrams:
            stored |= {"grams": ngrams.grams, "shares": ngrams.shares}
            stored |= {} if ngrams.symbols is None else {"symbols": ngrams.symbols}
        return stored

    def fit(
        self, config: RecognizerConfig, texts: list[str], words: list[str], vocab: Vocabulary
    ) -> "LanguageModel":
        """Returns a new language model, with the n-grams of `texts` and a lexicon of `words`.

        Args:
            config: Gives the order of the n-grams. With order 0, there are none.
            texts: The lines to count. If there are none, the present n-grams are kept.
            words: The words of the lexicon. If there are none, the present lexicon is kept.
            vocab: Maps tokens to classes.
        """
        order = config.ngram_order
        ngrams = Ngrams.count(texts, order, vocab) if texts and order else self.ngrams
        return LanguageModel(
            ngrams if order else None, Lexicon.of(words, vocab) if words else self.lexicon
        )

    def for_export(self, vocab: Vocabulary) -> "LanguageModel":
        """Returns a redacted copy if the n-grams are from an earlier release, or else itself."""
        if self.ngrams and not self.protects_confident:
            return LanguageModel(self.ngrams.redact(vocab), self.lexicon)
        return self

    @property
    def protects_confident(self) -> bool:
        """Whether it has n-grams, and they must not overrule confident characters."""
        return self.ngrams is not None and self.ngrams.symbols is not None

    @cached_property
    def without_ngrams(self) -> "LanguageModel":
        return LanguageModel(None, self.lexicon)

    @cached_property
    def prior(self) -> "Prior":
        """This language model as the arrays that the prefix search takes."""
        from raytrain_ocr.decoding.prefix_search import Prior, ngram_table, word_table

        prior = Prior()
        if ngrams := self.ngrams:
            table = ngram_table(ngrams.grams.astype(np.int64), ngrams.shares.astype(np.float64))
            symbols = np.arange(ngrams.classes) if ngrams.symbols is None else ngrams.symbols
            prior = Prior(table, ngrams.grams.shape[1], symbols.astype(np.int64))
        if self.lexicon:
            words = word_table(self.lexicon.ids.astype(np.int64))
            prior = prior._replace(words=words, space=self.lexicon.space or _NONE)
        return prior


def _encode_known(texts: Iterable[str], vocab: Vocabulary) -> Iterator[Ids]:
    """Yields the ids of each text that the vocabulary can encode."""
    for text in texts:
        with suppress(KeyError):  # The text has a token that is not in the vocabulary.
            yield tuple(vocab.encode(text))
