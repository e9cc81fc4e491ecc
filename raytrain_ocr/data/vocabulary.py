"""Builds a model's vocabulary from the dictionary file, or else from the base and the labels."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from raytrain_ocr.config import Config
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.text_files import read_dictionary
from raytrain_ocr.errors import InputError
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)


def build_vocabulary(
    dataset: Dataset, config: Config, base: Vocabulary | None = None
) -> Vocabulary:
    """Returns the entries of `data.dictionary` in their order, or the labels' tokens sorted.

    Without a dictionary file, the labels' tokens are added to those of `base`, the vocabulary of
    `train.init_from`.
    """
    data, vocab = config.data, config.model.vocabulary()
    if config.model.OWN_VOCABULARY:
        return vocab
    label_tokens = vocab.tokens_in(dataset.labels())
    entries = Counter(read_dictionary(data) or label_tokens)
    if repeated := [token for token, count in entries.items() if count > 1]:
        log.warning(f"{data.dictionary} has duplicates, which count once: {repeated[:20]}")
    tokens = list(dict.fromkeys(map(vocab.clean, entries))) if data.dictionary else label_tokens
    if base and base.tokenizer == vocab.tokenizer and data.keep_dictionary and not data.dictionary:
        tokens = [*base.tokens, *(token for token in label_tokens if token not in base.ids)]
    if vocab.tokenizer == "characters":
        _check_single_characters(entries, data.dictionary)
        # Most dictionary files leave out the space, and expect the framework to add it.
        wants_space = " " in label_tokens if data.space == "auto" else data.space
        if wants_space and " " not in tokens:
            tokens.append(" ")
    return replace(vocab, tokens=tuple(tokens))


def _check_single_characters(entries: Collection[str], file: str | None) -> None:
    """Raises InputError if the dictionary is a list of words or a table.

    A few entries of several code points are accepted, because flags and grapheme clusters are such
    entries. Many of them mean a word list, and an entry with a space inside means a table.
    """
    long = [token for token in entries if len(token) > 1]
    spaced = [token for token in long if token.split() != [token]]
    if spaced or sum(map(str.isalnum, long)) > len(entries) / 2:
        raise InputError(
            f"{file}: the entry {(spaced or long)[0]!r} is more than one character. "
            "Write one character a line and nothing else, or set model.tokenizer=words."
        )
