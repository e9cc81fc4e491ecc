"""Plants wrong labels in a list, and counts how many `data suspects` ranks near the top.

python benchmarks/suspects.py receipts/train.txt SEED [KEY=VALUE ...]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINES, PLANTED, TOP = 500, 25, 50


def with_one_mistake(label: str, alphabet: list[str], rng: random.Random) -> str:
    """Replaces, removes or adds one character that is not a space."""
    at = rng.choice([index for index, character in enumerate(label) if character != " "])
    new = rng.choice([character for character in alphabet if character != label[at]])
    edits = [new, new + label[at], *([""] if len(label) > 1 else [])]
    return label[:at] + rng.choice(edits) + label[at + 1 :]


def main(labels: str, seed: str, *overrides: str) -> None:
    rng, file = random.Random(int(seed)), Path(labels).resolve()
    rows = rng.sample(file.read_text(encoding="utf-8").splitlines(), LINES)
    truth = dict(row.split("\t", 1) for row in rows)
    # Common characters are drawn more often, so that a mistake does not stand out by itself.
    alphabet = list("".join(truth.values()).replace(" ", ""))
    planted = {
        image: with_one_mistake(truth[image], alphabet, rng)
        for image in rng.sample(list(truth), PLANTED)
    }
    with tempfile.TemporaryDirectory() as scratch:
        noisy = Path(scratch, "labels.txt")
        text = "".join(f"{image}\t{label}\n" for image, label in (truth | planted).items())
        noisy.write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "raytrain_ocr", "data", "suspects", noisy, "--json"]
        began = time.monotonic()
        printed = subprocess.check_output([*command, f"data.root={file.parent}", *overrides])
    seconds, suspects = time.monotonic() - began, json.loads(printed)["suspects"]
    for rank, suspect in enumerate(suspects, start=1):
        mark = "planted" if suspect["image"] in planted else ""
        print(f"{rank:3} {mark:7} {suspect['score']:6.1f}", *map(repr, list(suspect.values())[:4]))
    found = sum(suspect["image"] in planted for suspect in suspects[:TOP])
    print(f"{found} of {PLANTED} are among the first {TOP} of {len(suspects)}, in {seconds:.0f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
