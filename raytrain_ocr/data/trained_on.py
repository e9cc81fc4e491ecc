"""Records in a checkpoint which images it has trained on, so that `eval` can recognise them.

The record holds the smallest fingerprints. They are a uniform sample of the images, and show
exactly whether any image with a fingerprint in their range was trained on (a bottom-k sketch).
"""

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_ocr.checkpoint import TRAINED_ON, Checkpoint

Fingerprints = NDArray[np.uint64]

MOST_RECORDED = 100_000


def recorded_in(saved: Checkpoint | None) -> Fingerprints:
    """Returns the sorted record. It is empty for a pretrained model and for an old checkpoint."""
    if saved is None or TRAINED_ON not in saved.checksums:
        return np.zeros(0, np.uint64)
    return saved.tensors(TRAINED_ON)["fingerprints"].numpy().view(np.uint64)


def record_of(fingerprints: Fingerprints, earlier: Checkpoint | None) -> dict[str, torch.Tensor]:
    """Returns the TRAINED_ON file of a run that trains on these images, starting from `earlier`."""
    smallest = np.union1d(fingerprints, recorded_in(earlier))[:MOST_RECORDED]
    return {"fingerprints": torch.from_numpy(smallest.view(np.int64))}


def count_trained_on(record: Fingerprints, fingerprints: Fingerprints) -> int:
    """Returns how many of the images were trained on. With a full record, it is an estimate."""
    in_range = fingerprints[fingerprints <= record[-1]] if is_full(record) else fingerprints
    found = np.isin(in_range, record, kind="sort").sum()
    return round(int(found) * len(fingerprints) / max(len(in_range), 1))


def is_full(record: Fingerprints) -> bool:
    return len(record) == MOST_RECORDED
