"""The vocabulary of a pretrained model that spells text in subwords."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raytrain_ocr.models.transformers.extra import require_trocr
from raytrain_ocr.text.vocab import Vocabulary


@dataclass(frozen=True)
class SubwordVocabulary(Vocabulary):
    """Class ids are those of the model's own tokenizer. Metrics still count characters."""

    definition: str = field(default="", repr=False)  # JSON, whose `tokenizer` is a tokenizer.json.

    @property
    def classes(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def targets(self, text: str) -> list[str]:
        """Returns only the characters that the tokenizer cannot spell."""
        return [c for c in self.split(text) if c != " " and self._round_trip(c)[1] != c]

    def encode(self, text: str) -> list[int]:
        """Raises KeyError if the ids would stand for another text, as with an unknown token."""
        text = self.join(self.split(text))
        ids, spelled = self._round_trip(text)
        if spelled.split() != text.split():
            raise KeyError(text)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.join(self.split(self._tokenizer.decode(list(ids))))

    def shown(self, index: int) -> str:
        return str(self._tokenizer.decode([index]))

    def _round_trip(self, text: str) -> tuple[list[int], str]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids, self.decode(ids)

    @cached_property
    def _tokenizer(self) -> Any:
        require_trocr()
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(json.loads(self.definition)["tokenizer"])
        tokenizer.encode_special_tokens = True  # A label such as `<s>` is text, and not a command.
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the tokenizer, whose copy would lose `encode_special_tokens`."""
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}
