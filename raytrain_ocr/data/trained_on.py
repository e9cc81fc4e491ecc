"""Records in a checkpoint or an export which images its run has used, for `eval` and `label`.

A record holds the smallest fingerprints. They are a uniform sample of the images, and show exactly
whether any image with a fingerprint in their range was among them (a bottom-k sketch).
"""

import base64
from typing import NamedTuple

import numpy as np

from raytrain_ocr.data.storage.dataset import Fingerprints
from raytrain_ocr.runs.checkpoint import TRAINED_ON, Arrays, Checkpoint

MOST_RECORDED = 100_000


class SeenImages(NamedTuple):
    trained_on: Fingerprints = np.zeros(0, np.uint64)
    checked: Fingerprints = np.zeros(0, np.uint64)  # A person has labelled them, in any split.
    held_out: Fingerprints = np.zeros(0, np.uint64)  # By this run, if it has no `data.val`.

    @classmethod
    def of(cls, saved: Checkpoint | None) -> "SeenImages":
        """They are empty for a pretrained model and for an old checkpoint."""
        stored = saved.arrays(TRAINED_ON) if saved else {}
        return cls(**{name: array.view(np.uint64) for name, array in stored.items()})

    @classmethod
    def from_text(cls, text: str) -> "SeenImages":
        return cls(np.frombuffer(base64.b64decode(text), "<u8"))

    def as_text(self) -> str:
        """Returns the training images, for the metadata of an export."""
        return base64.b64encode(self.trained_on.astype("<u8").tobytes()).decode()

    def joined(self, other: "SeenImages") -> "SeenImages":
        """Adds the record of a base, or of an earlier part of the run."""
        return self._replace(
            trained_on=np.union1d(self.trained_on, other.trained_on)[:MOST_RECORDED],
            checked=np.union1d(self.checked, other.checked)[:MOST_RECORDED],
        )

    def arrays(self) -> Arrays:
        return {name: array.view(np.int64) for name, array in self._asdict().items()}

    @property
    def is_sample(self) -> bool:
        return len(self.trained_on) == MOST_RECORDED

    def count_trained_on(self, images: Fingerprints) -> int:
        """Returns how many of the images were trained on. From a sample, it is an estimate."""
        in_range = images[images <= self.trained_on[-1]] if self.is_sample else images
        found = np.isin(in_range, self.trained_on, kind="sort").sum()
        return round(int(found) * len(images) / max(len(in_range), 1))
