"""Copies the weights of `train.init_from` into a model with another dictionary or input size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.config import RecognizerConfig, flatten
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.network import PER_CLASS
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint
from raytrain_ocr.text.vocab import BLANK, Vocabulary

# These keys do not change what the network computes.
_NOT_SHAPING = ("model.beam", "model.ngram", "model.freeze_encoder", "model.rehearsal")


def initialize_from(model: Recognizer, config: RecognizerConfig, source: Checkpoint) -> list[str]:
    """Copies every weight that fits, class rows by their token. Returns notes about the rest."""
    stored, own = source.tensors(WEIGHTS), model.state_dict()
    missed = []
    for name, tensor in own.items():
        old = stored.get(name)
        if old is None:
            missed.append(name)
        elif name.endswith(PER_CLASS) and old.shape == (source.vocab.classes, *tensor.shape[1:]):
            tensor.copy_(_rows_by_token(old, source.vocab, model.vocab))
        elif name.endswith("positions") and old.shape[-1] == tensor.shape[-1]:
            _adapt_positions(tensor, old.to(tensor), stretch=len(model.image.sizes) == 1)
        elif old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            missed.append(name)
    if len(missed) > len(own) / 2:
        raise InputError(
            f"train.init_from: most weights of {source.folder} do not fit this model. It is a "
            f"{source.config.model.name}; to take its network, set model.name=auto."
        )

    notes = []
    before, after = (flatten(c.model_dump(), "model.") for c in (source.config.model, config))
    # A family may train on fewer sizes than it predicts with, which is not worth a note.
    before["model.image.sizes"] = source.config.model.for_fine_tuning()["image"]["sizes"]
    shaping = {key: value for key, value in before.items() if not key.startswith(_NOT_SHAPING)}
    differing = {key: value for key, value in shaping.items() if after.get(key) != value}
    if changed := [f"{key}={value}" for key, value in differing.items() if value != "auto"]:
        notes.append(f"Unlike this model, it was trained with {', '.join(changed)}.")
    if new := [token for token in model.vocab.tokens if token not in source.vocab.ids]:
        notes.append(f"{len(new):,} tokens are new to it: {' '.join(map(repr, new[:40]))}")
    if lost := [token for token in source.vocab.tokens if token not in model.vocab.ids]:
        notes.append(
            f"{len(lost):,} of its tokens are left behind: {' '.join(map(repr, lost[:40]))}"
        )
    if missed:
        notes.append(f"Not loaded, being absent or of another shape: {', '.join(missed)}")
    if unused := [name for name in stored if name not in own]:
        notes.append(f"Not used: {', '.join(unused)}")
    return notes


def _rows_by_token(old: Tensor, source: Vocabulary, target: Vocabulary) -> Tensor:
    """Returns a row of `old` for each class of `target`.

    A new token gets the mean row, which never wins. A random row would, now and then.
    """
    mean = len(old)
    rows = [BLANK, *(source.ids.get(token, mean) for token in target.tokens)]
    if target.tokens[: len(source.tokens)] == source.tokens:  # A token may have several rows.
        rows[:mean] = range(mean)
    return torch.cat([old, old.mean(0, keepdim=True)])[rows]


def _adapt_positions(table: Tensor, old: Tensor, stretch: bool) -> None:
    """Copies position embeddings of (rows, columns, dim) or (length, dim) into another size.

    With one input size, the table spans the image, so it is resized. With several sizes, each entry
    stands for a fixed place, so the common part is copied.
    """
    if stretch and old.ndim == 3:
        resized = F.interpolate(old.permute(2, 0, 1)[None], table.shape[:2], mode="bicubic")
        table.copy_(resized[0].permute(1, 2, 0))
    else:
        common = tuple(slice(n) for n in torch.Size(map(min, table.shape, old.shape)))
        table[common] = old[common]
