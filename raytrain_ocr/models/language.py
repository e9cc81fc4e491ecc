"""What is known of a text before its image is seen: an n-gram model and a lexicon."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from raytrain_ocr.config import ModelConfig, SvtrConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.vocab import BLANK, Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.models.prefix_search import Prior

Ids = tuple[int, ...]

DISCOUNT = 0.75
MAX_TOKENS = 500_000  # Counted for the n-grams.
# A rarer fragment is not kept, so that no one's name or number can be read out of a checkpoint.
FEWEST_SIGHTINGS = 3
_NONE = -1  # Pads a short gram.


@dataclass(frozen=True, eq=False)
class Ngrams:
    """Interpolated Kneser-Ney. BLANK stands for a line's start and its end."""

    grams: Tensor  # (count, order)
    shares: Tensor  # Of what follows a gram's context. What is left goes by the shorter context.
    classes: int

    @classmethod
    def count(cls, texts: list[str], order: int, vocab: Vocabulary) -> "Ngrams":
        texts = random.Random(0).sample(texts, len(texts))  # What is counted is a fair sample.
        lines = ((BLANK,) * (order - 1) + ids + (BLANK,) for ids in _encoded(texts, vocab))
        grams = (line[i : i + order] for line in lines for i in range(len(line) - order + 1))
        counts = sightings = Counter(islice(grams, MAX_TOKENS))
        shares: dict[Ids, float] = {}
        for padding in range(order):
            totals = _summed(counts, slice(-1))
            shares |= {
                (_NONE,) * padding + gram: (count - DISCOUNT) / totals[gram[:-1]]
                for gram, count in counts.items()
                if sightings[gram] >= FEWEST_SIGHTINGS
            }
            # A shorter gram counts once for each token that it has followed.
            counts, sightings = Counter(g[1:] for g in counts), _summed(sightings, slice(1, None))
        kept = sorted(shares)  # The order of counting would spell out the texts.
        table = torch.tensor(kept, dtype=torch.int32).view(-1, order)
        return cls(table, torch.tensor([shares[gram] for gram in kept]), vocab.classes)


def _summed(counts: Counter[Ids], part: slice) -> Counter[Ids]:
    sums: Counter[Ids] = Counter()
    for gram, count in counts.items():
        sums[gram[part]] += count
    return sums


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
class Language:
    ngrams: Ngrams | None = None
    lexicon: Lexicon | None = None

    @classmethod
    def stored(cls, tensors: dict[str, Tensor], vocab: Vocabulary) -> "Language":
        grams, shares, words = map(tensors.get, ("grams", "shares", "lexicon"))
        return cls(
            None if grams is None or shares is None else Ngrams(grams, shares, vocab.classes),
            None if words is None else Lexicon(words, vocab.ids.get(" ")),
        )

    def tensors(self) -> dict[str, Tensor]:
        stored = {"grams": self.ngrams.grams, "shares": self.ngrams.shares} if self.ngrams else {}
        return stored | ({"lexicon": self.lexicon.ids} if self.lexicon else {})

    def taught(
        self, config: ModelConfig, texts: list[str], words: list[str], vocab: Vocabulary
    ) -> "Language":
        """With n-grams of `texts` and a lexicon of `words`, each in place of its own if given."""
        order = config.ngram if isinstance(config, SvtrConfig) else 0
        ngrams = Ngrams.count(texts, order, vocab) if texts and order else self.ngrams
        return Language(
            ngrams if order else None, Lexicon.of(words, vocab) if words else self.lexicon
        )

    @cached_property
    def prior(self) -> "Prior":
        """In the form that the search takes."""
        from raytrain_ocr.models.prefix_search import Prior, ngram_table, word_table

        prior = Prior()
        if self.ngrams:
            grams, shares = self.ngrams.grams.long().numpy(), self.ngrams.shares.double().numpy()
            prior = Prior(ngram_table(grams, shares), grams.shape[1], self.ngrams.classes)
        if self.lexicon:
            words = word_table(self.lexicon.ids.long().numpy())
            prior = prior._replace(words=words, space=self.lexicon.space or _NONE)
        return prior

    def __deepcopy__(self, memo: object) -> "Language":
        return self  # It is large, and never changes.


def _encoded(texts: Iterable[str], vocab: Vocabulary) -> Iterator[Ids]:
    for text in texts:
        with suppress(KeyError):  # The model could never write it.
            yield tuple(vocab.encode(text))
