"""What is known of a text before its image is seen: an n-gram model and a lexicon."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise

import torch
from torch import Tensor

from raytrain_ocr.errors import InputError
from raytrain_ocr.vocab import BLANK, Vocabulary

Ids = tuple[int, ...]

DISCOUNT = 0.75
MAX_TOKENS = 1_000_000  # Counted for the n-grams.


class Ngrams:
    """Interpolated Kneser-Ney. BLANK stands for a line's start and its end."""

    def __init__(self, grams: Tensor, counts: Tensor, classes: int) -> None:
        self.grams, self.counts, self.classes = grams, counts, classes
        self._log_prob = lru_cache(2**18)(lambda *gram: math.log(self._probability(*gram)))

    @classmethod
    def count(cls, texts: Iterable[str], order: int, vocab: Vocabulary) -> "Ngrams":
        lines = (((BLANK,) * (order - 1) + ids + (BLANK,)) for ids in _encoded(texts, vocab))
        grams = (line[i : i + order] for line in lines for i in range(len(line) - order + 1))
        counts = Counter(islice(grams, MAX_TOKENS))
        if not counts:
            raise InputError(
                "model.ngram needs text in the model's characters. Name a file in data.corpus."
            )
        seen = sorted(counts)  # Their order would spell out the texts.
        totals = torch.tensor([counts[gram] for gram in seen])
        return cls(torch.tensor(seen).int(), totals.int(), vocab.classes)

    def log_prob(self, before: Ids, token: int) -> float:
        reach = self.grams.shape[1] - 1
        context = (BLANK,) * (reach - len(before)) + before[max(len(before) - reach, 0) :]
        return self._log_prob(context, token)

    def _probability(self, context: Ids, token: int) -> float:
        shorter = self._probability(context[1:], token) if context else 1 / self.classes
        if not (after := self._followers.get(context)):
            return shorter
        kept = max(after.get(token, 0) - DISCOUNT, 0)
        return (kept + DISCOUNT * len(after) * shorter) / sum(after.values())

    @cached_property
    def _followers(self) -> dict[Ids, dict[int, int]]:
        followers: dict[Ids, dict[int, int]] = defaultdict(dict)
        counts = dict(zip(map(tuple, self.grams.tolist()), self.counts.tolist(), strict=True))
        while counts:
            for gram, count in counts.items():
                followers[gram[:-1]][gram[-1]] = count
            # A shorter gram counts once for each token that it has followed.
            counts = Counter(gram[1:] for gram in counts if len(gram) > 1)
        return followers


class Lexicon:
    """The words that a line may be made of."""

    def __init__(self, ids: Tensor, space: int | None) -> None:
        self.ids, self.space = ids, space  # The words in order, each followed by BLANK.
        flat = ids.tolist()
        ends = [-1, *(index for index, token in enumerate(flat) if token == BLANK)]
        self._words = [tuple(flat[start + 1 : end + 1]) for start, end in pairwise(ends)]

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

    def allows(self, before: Ids, token: int) -> bool:
        start = len(before)
        while start and before[start - 1] != self.space:
            start -= 1
        begun = (*before[start:], BLANK if token == self.space else token)
        index = bisect_left(self._words, begun)
        return index < len(self._words) and self._words[index][: len(begun)] == begun


class Language:
    """Both, or neither. A checkpoint stores them as tensors."""

    def __init__(self) -> None:
        self.ngrams: Ngrams | None = None
        self.lexicon: Lexicon | None = None

    def __deepcopy__(self, memo: object) -> "Language":
        return self  # It is large, and training never changes it.

    def tensors(self) -> dict[str, Tensor]:
        stored = {"grams": self.ngrams.grams, "counts": self.ngrams.counts} if self.ngrams else {}
        return stored | ({"lexicon": self.lexicon.ids} if self.lexicon else {})

    def load(self, tensors: dict[str, Tensor], vocab: Vocabulary) -> None:
        if "grams" in tensors:
            self.ngrams = Ngrams(tensors["grams"], tensors["counts"], vocab.classes)
        if "lexicon" in tensors:
            self.lexicon = Lexicon(tensors["lexicon"], vocab.ids.get(" "))


def _encoded(texts: Iterable[str], vocab: Vocabulary) -> Iterator[Ids]:
    for text in texts:
        with suppress(KeyError):  # The model could never write it.
            yield tuple(vocab.encode(text))
