"""Parses YAML but keeps scalars as strings, so the schema decides what `1e-3` or `no` means."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from raytrain_ocr.errors import InputError

MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000

Path = tuple[str, ...]


@dataclass
class Document:
    """A parsed YAML text, with the line number of each key for error messages."""

    source: str
    value: Any = None
    lines: dict[Path, int] = field(default_factory=dict)
    _num_values: int = 0

    @classmethod
    def parse(cls, text: str, source: str) -> "Document":
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{source} is over the limit of {MAX_CHARACTERS:,} characters.")
        document = cls(source)
        try:
            node = yaml.compose(text, yaml.SafeLoader)
        except RecursionError:
            raise document._too_deep() from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{source}, line {line}: not valid YAML: {error.problem}.") from None
        except yaml.YAMLError as error:
            raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
        document.value = node and document._convert(node, ())
        return document

    def _convert(self, node: yaml.Node, path: Path) -> Any:
        self._num_values += 1  # Aliases can expand a short file into a huge one.
        if self._num_values > MAX_VALUES:
            raise InputError(f"{self.source} is over the limit of {MAX_VALUES:,} values.")
        if len(path) > MAX_DEPTH:
            raise self._too_deep()
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*path, str(n))) for n, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, path: Path) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise InputError(f"{self.source}, line {line}: a key must be plain text.")
            if key in own:
                raise InputError(f"{self.source}, line {line}: `{key}` is given twice; keep one.")
            self.lines[*path, key] = line
            value = self._convert(value_node, (*path, key))
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            else:
                own[key] = value
        return inherited | own

    def _too_deep(self) -> InputError:
        return InputError(f"{self.source} is nested deeper than the limit of {MAX_DEPTH} levels.")
