"""Chooses the lines that are most worth labelling: uncertain ones that are unlike each other."""

import heapq
import re
from collections.abc import Iterable

import numpy as np
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from raytrain_ocr.labelling.readings import Reading

CANDIDATES_PER_PICK = 10  # Only the most uncertain lines compete, which bounds the time.


def pick(readings: Iterable[Reading], count: int) -> list[Reading]:
    """Returns up to `count` readings, the most useful first.

    Each is the line whose uncertainty, times its distance from the nearest pick, is largest.
    """
    candidates = heapq.nlargest(CANDIDATES_PER_PICK * count, readings, lambda r: r.uncertainty)
    # Two prices or two dates teach much the same, so all digits count as one.
    shapes = [re.sub(r"\d", "0", reading.text.casefold()) for reading in candidates]
    # The square root keeps a few unreadable images from outweighing every distance.
    uncertainties = np.sqrt([reading.uncertainty for reading in candidates])
    distances, picked = np.ones(len(candidates)), list[int]()
    for _ in range(min(count, len(candidates))):
        gains = uncertainties * distances
        gains[picked] = -1
        picked.append(best := int(gains.argmax()))
        (new,) = cdist([shapes[best]], shapes, scorer=Levenshtein.normalized_distance)
        distances = np.minimum(distances, new)
    return [candidates[index] for index in picked]
