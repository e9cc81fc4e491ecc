"""The vocabulary of a pretrained model that spells text in subwords."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raytrain_ocr.models.transformers.definition import Definition, require_transformers
from raytrain_ocr.text.latex import without_delimiters
from raytrain_ocr.text.vocab import Vocabulary


@dataclass(frozen=True)
class SubwordVocabulary(Vocabulary):
    """Class ids are those of the model's own tokenizer. Metrics count what `split` returns."""

    definition: str = field(default="", repr=False)

    @property
    def classes(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def split(self, text: str) -> list[str]:
        tokens = super().split(text)
        return without_delimiters(tokens) if self.tokenizer == "latex" else tokens

    def targets(self, text: str) -> list[str]:
        """Returns only the tokens that the tokenizer cannot spell."""
        return [token for token in self.split(text) if self._ids_of(token) is None]

    def encode(self, text: str) -> list[int]:
        """Raises KeyError if the ids would stand for another text, as with an unknown token."""
        if (ids := self._ids_of(text)) is None:
            raise KeyError(text)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.join(self.split(self._tokenizer.decode(list(ids))))

    def shown(self, index: int) -> str:
        return str(self._tokenizer.decode([index]))

    def _ids_of(self, text: str) -> list[int] | None:
        text = self.join(self.split(text))
        before, after = (self.tokenizer == "latex" and self._definition.enclosure) or ("", "")
        ids = self._tokenizer.encode(before + text + after, add_special_tokens=False).ids
        # A tokenizer may have more tokens than its decoder.
        is_known = max(ids, default=0) < self._definition.network["decoder"]["vocab_size"]
        return ids if is_known and self.decode(ids).split() == text.split() else None

    @cached_property
    def _definition(self) -> Definition:
        return Definition.parse(self.definition)

    @cached_property
    def _tokenizer(self) -> Any:
        require_transformers()
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self._definition.tokenizer)
        tokenizer.encode_special_tokens = True  # A label such as `<s>` is text, and not a command.
        tokenizer.no_padding()  # A saved tokenizer keeps the settings of its last use.
        tokenizer.no_truncation()
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is cached. A copy of the tokenizer would lose its settings."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}
