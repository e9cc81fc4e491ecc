"""What is known of a text before its image is seen: an n-gram model and a lexicon."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from raytrain_ocr.config import ModelConfig, SvtrConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.ctc.redaction import HIDDEN, Redactor
from raytrain_ocr.vocab import BLANK, Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.models.ctc.prefix_search import Prior

Ids = tuple[int, ...]

DISCOUNT = 0.75
MAX_TOKENS = 500_000  # Counted for the n-grams.
# A rarer fragment is not kept, so that a rare name cannot be read back, however often one line
# repeats it. Five wordings would lose the set phrases of forms, and a sixth of the gain.
FEWEST_LINES, FEWEST_WORDINGS = 5, 3
_NONE = -1  # Pads a short gram.


@dataclass(frozen=True, eq=False)
class Ngrams:
    """Interpolated Kneser-Ney. BLANK stands for a line's start and its end."""

    grams: Tensor  # (count, order)
    shares: Tensor  # Of what follows a gram's context. What is left goes by the shorter context.
    classes: int
    # What stands for each class in `grams`. The n-grams of earlier releases have none: they tell
    # digits apart, and may overrule a sure character.
    symbols: Tensor | None = None

    @classmethod
    def count(cls, texts: list[str], order: int, vocab: Vocabulary) -> "Ngrams":
        redactor = Redactor(vocab)
        groups = _lines_by_wording(texts, order, vocab, redactor)
        grams = [gram for group in groups for line in group for gram in _grams(line, order)]
        counts, tokens = Counter(grams), Counter(gram[-1:] for gram in grams)
        shares: dict[Ids, float] = {}
        for padding in range(order):
            # The search measures a context's gain against a token's plain frequency.
            counts = tokens if padding == order - 1 else counts
            totals, common = _totals(counts), _common_grams(groups, order - padding, order)
            shares |= {
                (_NONE,) * padding + gram: (count - DISCOUNT) / totals[gram[:-1]]
                for gram, count in counts.items()
                if gram in common and HIDDEN not in gram
            }
            # A shorter gram counts once for each stored gram that ends in it, and in full for
            # each other one, since it stands in for those.
            longer, counts = counts, Counter()
            for gram, count in longer.items():
                counts[gram[1:]] += 1 if (_NONE,) * padding + gram in shares else count
        return cls._of(shares, order, redactor)

    def redacted(self, vocab: Vocabulary) -> "Ngrams":
        """Those of an earlier release, with digits merged and fragments of codes left out."""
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
        return self._of(shares, self.grams.shape[1], redactor)

    @classmethod
    def _of(cls, shares: dict[Ids, float], order: int, redactor: Redactor) -> "Ngrams":
        kept = sorted(shares)  # The order of counting would spell out the texts.
        table = torch.tensor(kept, dtype=torch.int32).view(-1, order)
        symbols = torch.tensor(redactor.symbols, dtype=torch.int32)
        return cls(table, torch.tensor([shares[gram] for gram in kept]), len(symbols), symbols)


def _lines_by_wording(
    texts: list[str], order: int, vocab: Vocabulary, redactor: Redactor
) -> list[Counter[Ids]]:
    """Lines with the same letters, whatever their case and all else in them, are one group."""
    letters = {n: "".join(filter(str.isalpha, t)).casefold() for t, n in vocab.ids.items()}
    for n, symbol in enumerate(redactor.symbols):
        if n != symbol:  # Chinese numerals are letters too.
            letters[n] = letters[symbol] = ""
    groups: dict[str | Ids, Counter[Ids]] = defaultdict(Counter)
    distinct, left = list(Counter(texts).items()), MAX_TOKENS
    random.Random(0).shuffle(distinct)  # What is counted is a fair sample.
    for text, copies in distinct:
        for ids in _encoded([text], vocab):
            line = (BLANK,) * (order - 1) + redactor.redact(ids[:left]) + (BLANK,)
            wording = "".join(letters.get(symbol, "") for symbol in line)
            # A line without letters shows only a shape, so each one may count.
            groups[wording or ids][line] += copies
            left -= len(ids) + 1
        if left <= 0:
            break
    return list(groups.values())


def _grams(line: Ids, length: int) -> Iterator[Ids]:
    return zip(*(line[start:] for start in range(length)), strict=False)


def _common_grams(groups: list[Counter[Ids]], length: int, order: int) -> set[Ids]:
    """Those that stand in enough lines, of enough wordings."""
    lines, wordings = Counter[Ids](), Counter[Ids]()
    for group in groups:
        grams = {line: set(_grams(line[order - length :], length)) for line in group}
        wordings.update(set().union(*grams.values()))
        for line, copies in group.items():
            lines.update([*grams[line]] * min(copies, FEWEST_LINES))
    return {g for g, n in wordings.items() if n >= FEWEST_WORDINGS and lines[g] >= FEWEST_LINES}


def _totals(counts: Counter[Ids]) -> Counter[Ids]:
    """Of each context."""
    totals: Counter[Ids] = Counter()
    for gram, count in counts.items():
        totals[gram[:-1]] += count
    return totals


@dataclass(frozen=True, eq=False)
class Lexicon:
    """The words that a line may be made of."""

    ids: Tensor  # The words in order, each followed by BLANK.
    space: int | None

    @classmethod
    def of(cls, words: list[str], vocab: Vocabulary) -> "Lexicon":
        encoded = sorted((*ids, BLANK) for ids in _encoded(words, vocab))
        if len(encoded) < len(words) / 2:
            unknown = sorted(set("".join(words)) - set(vocab.tokens))
            raise InputError(
                f"The model cannot write most words of data.lexicon, since it has no "
                f"{' '.join(unknown[:10])}. Give them as its labels would."
            )
        return cls(torch.tensor([*chain(*encoded)], dtype=torch.int32), vocab.ids.get(" "))


@dataclass(frozen=True)
class LanguageModel:
    ngrams: Ngrams | None = None
    lexicon: Lexicon | None = None

    @classmethod
    def stored(cls, tensors: dict[str, Tensor], vocab: Vocabulary) -> "LanguageModel":
        grams, shares, symbols, words = map(tensors.get, ("grams", "shares", "symbols", "lexicon"))
        ngrams = None
        if grams is not None and shares is not None:
            ngrams = Ngrams(grams, shares, vocab.classes, symbols)
        return cls(ngrams, None if words is None else Lexicon(words, vocab.ids.get(" ")))

    def tensors(self) -> dict[str, Tensor]:
        stored = {"lexicon": self.lexicon.ids} if self.lexicon else {}
        if ngrams := self.ngrams:
            stored |= {"grams": ngrams.grams, "shares": ngrams.shares}
            stored |= {} if ngrams.symbols is None else {"symbols": ngrams.symbols}
        return stored

    def fit(
        self, config: ModelConfig, texts: list[str], words: list[str], vocab: Vocabulary
    ) -> "LanguageModel":
        """With n-grams of `texts` and a lexicon of `words`, each in place of its own if given."""
        order = config.ngram if isinstance(config, SvtrConfig) else 0
        ngrams = Ngrams.count(texts, order, vocab) if texts and order else self.ngrams
        return LanguageModel(
            ngrams if order else None, Lexicon.of(words, vocab) if words else self.lexicon
        )

    def for_export(self, vocab: Vocabulary) -> "LanguageModel":
        """Without the numbers that the n-grams of an earlier release hold."""
        if self.ngrams and not self.guarded:
            return LanguageModel(self.ngrams.redacted(vocab), self.lexicon)
        return self

    @property
    def guarded(self) -> bool:
        """Whether it has n-grams that must leave sure characters alone."""
        return self.ngrams is not None and self.ngrams.symbols is not None

    @cached_property
    def without_ngrams(self) -> "LanguageModel":
        return LanguageModel(None, self.lexicon)

    @cached_property
    def prior(self) -> "Prior":
        """In the form that the search takes."""
        from raytrain_ocr.models.ctc.prefix_search import Prior, ngram_table, word_table

        prior = Prior()
        if ngrams := self.ngrams:
            table = ngram_table(ngrams.grams.long().numpy(), ngrams.shares.double().numpy())
            symbols = torch.arange(ngrams.classes) if ngrams.symbols is None else ngrams.symbols
            prior = Prior(table, ngrams.grams.shape[1], symbols.long().numpy())
        if self.lexicon:
            words = word_table(self.lexicon.ids.long().numpy())
            prior = prior._replace(words=words, space=self.lexicon.space or _NONE)
        return prior


def _encoded(texts: Iterable[str], vocab: Vocabulary) -> Iterator[Ids]:
    for text in texts:
        with suppress(KeyError):  # The model could never write it.
            yield tuple(vocab.encode(text))
