"""Fine-tunes on the lines that `label --pick` chooses, and on as many random ones.

python benchmarks/picking.py MODEL receipts/train.txt receipts/val.txt SEED

The seed draws the pool, and seeds both runs. The list's own labels stand in for a person's.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

POOL, PICKED = 3000, 200
RECIPE = Path(__file__).resolve().parent.parent / "experiments/finetune.yaml"


def command(*arguments: object) -> dict:
    program = [sys.executable, "-m", "raytrain_ocr", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(program))


def main(model: str, labels: str, val: str, seed: str) -> None:
    file = Path(labels).resolve()
    rows = random.Random(int(seed)).sample(file.read_text(encoding="utf-8").splitlines(), POOL)
    truth = {str(file.parent / image): label for image, label in (r.split("\t", 1) for r in rows)}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "pool.txt").write_text("\n".join(truth), encoding="utf-8")
        command("label", model, scratch / "pool.txt", scratch / "out", "--pick", PICKED)
        records = (scratch / "out/labels.jsonl").read_text(encoding="utf-8").splitlines()
        sides = {"picked": [json.loads(r)["image"] for r in records], "random": [*truth][:PICKED]}
        for side, images in sides.items():
            listed = scratch / f"{side}.txt"
            listed.write_text("".join(f"{i}\t{truth[i]}\n" for i in images), encoding="utf-8")
            keys = {"data.train": listed, "data.val": val, "train.init_from": model, "seed": seed}
            keys |= {"storage": scratch / "runs", "name": side}
            scores = command("train", RECIPE, *(f"{k}={v}" for k, v in keys.items()))["metrics"]
            characters = sum(len(truth[image]) for image in images)
            print(
                f"Seed {seed}, {side}: {scores['accuracy']:.1%} exact, CER {scores['cer']:.2%}, "
                f"from {characters:,} characters.",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
