"""What `model.definition` holds."""

import json
import re
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any

from raytrain_ocr.errors import InputError, missing_package

# These keys of a config make `transformers` run code from a repository, or from another package.
_OTHER_CODE = re.compile(r'"(auto_map|quantization_config)": \{|"(\w*_implementation)\w*": "[^"]*/')


@dataclass(frozen=True)
class Definition:
    """The defaults are those of TrOCR."""

    network: dict[str, Any]  # A `VisionEncoderDecoderConfig`.
    tokenizer: str  # A tokenizer.json.
    start: int
    end: int
    generation: dict[str, Any] = field(default_factory=dict)  # Keys of a `GenerationConfig`.
    mean: list[float] | None = None  # For each channel, of pixels from 0 to 1. None is 0.5.
    std: list[float] | None = None
    size: list[int] | None = None  # The height and width, if they are not the encoder's own.
    enclosure: list[str] | None = None  # What the model writes before and after a formula.

    @classmethod
    def parse(cls, text: str) -> "Definition":
        definition = cls(**json.loads(text))
        refuse_other_code(definition.network, "This model")
        return definition

    def __str__(self) -> str:
        """Leaves out the defaults, so that releases which know only TrOCR open its checkpoints."""
        values = {key.name: getattr(self, key.name) for key in fields(self)}
        return json.dumps({key: value for key, value in values.items() if value not in (None, {})})

    @property
    def prompt(self) -> list[int]:
        """The tokens before each text."""
        forced = self.generation.get("forced_bos_token_id")
        return [self.start] if forced is None else [self.start, forced]


def input_size(network: Any) -> tuple[int, ...]:
    """Returns the height and width that a config's encoder declares."""
    side = getattr(network.encoder, "image_size", ())
    return (side, side) if isinstance(side, int) else tuple(side)


def most_tokens(network: Any, prompt: list[int]) -> int:
    """Returns the longest text for which a config's decoder has positions."""
    # RoBERTa and its like count their positions from 2.
    unused = 0 if network.decoder.model_type == "trocr" else 2
    return int(getattr(network.decoder, "max_position_embeddings", 8192)) - len(prompt) - 1 - unused


def refuse_other_code(network: dict[str, Any], subject: object) -> None:
    if found := _OTHER_CODE.search(json.dumps(network)):
        raise InputError(
            f"{subject} needs code from outside transformers, which is never run: its config has "
            f"{found[1] or found[2]}."
        )


def require_transformers() -> None:
    """Raises InputError if the optional packages are missing. Call it before importing them."""
    if not find_spec("transformers"):
        raise InputError(f"This model {missing_package('transformers')}")
