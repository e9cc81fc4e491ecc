"""Collects the text that synthetic lines are made from: dictionary, corpus and real labels."""

from raytrain_ocr.config import Config, RecognizerConfig
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.hold_out import HoldOut, open_splits
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.storage.packing import Pack, SyntheticTextSpec
from raytrain_ocr.data.text_files import read_corpus, read_dictionary

# The most training labels that are used as text, for synthetic lines and for n-grams.
MAX_LABEL_TEXTS = 100_000


def build_synthetic_spec(
    model: RecognizerConfig, dictionary: list[str] | None, corpus: list[str]
) -> SyntheticTextSpec:
    """Returns a spec of the dictionary and the corpus, normalised like the model's labels."""
    vocab = model.vocabulary()
    entries = dictionary and list(map(vocab.clean, dictionary))
    return SyntheticTextSpec(vocab, entries, list(map(vocab.clean, corpus)))


def synthetic_spec_for(path: str, config: Config) -> SyntheticTextSpec:
    """Returns the spec for a source that is opened alone. It is empty unless it is `synthetic`."""
    if path != SYNTHETIC:
        return SyntheticTextSpec()
    dictionary, corpus = read_dictionary(config.data), read_corpus(config.data)
    layout = find_layout(None, corpus or dictionary or [], config.model.tokenizer)
    return build_synthetic_spec(with_layout(config, layout).model, dictionary, corpus)


def add_training_labels(
    spec: SyntheticTextSpec, train: list[Pack], val: list[Pack], config: Config, hold_out: HoldOut
) -> SyntheticTextSpec:
    """Returns `spec` with the labels of the real training data added to its texts.

    Held-out labels are never added, because the model would then train on the validation text.
    """
    is_plain = config.data.synthetic_style == "plain"
    if not train or is_plain or config.model.tokenizer != "characters":
        return spec
    train_split, _ = open_splits(train, val, hold_out)
    labels = map(spec.vocab.clean, train_split.distinct_labels(MAX_LABEL_TEXTS))
    return spec._replace(texts=[*labels, *spec.texts], packs=train)
