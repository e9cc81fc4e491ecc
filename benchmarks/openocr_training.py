"""OpenOCR's own trainer and its SVTRv2-tiny recipe, set up for the receipts.

    python benchmarks/openocr_training.py ROOT TRAIN.txt VAL.txt EPOCHS BATCH

It works in the current folder, where scores.txt gets each epoch's time and accuracy.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import numpy as np
from peers import DEVICE, FOLDER

RECIPE = FOLDER / "openocr/configs/rec/svtrv2/svtrv2_tiny_rctc.yml"
NEVER = 10**9


def train(root: str, train_list: str, val_list: str, epochs: int, batch: int) -> None:
    from tools.engine.config import Config
    from tools.engine.trainer import Trainer

    # Its formula metric is not used here, and imports several large packages.
    sys.modules["openrec.metrics.rec_metric_cmer"] = Mock()
    # imgaug, which its augmentation needs, reads this table that NumPy 2 has dropped.
    np.sctypes = {"float": [np.float32, np.float64], "int": [np.int32], "uint": [np.uint8]}
    rows = Path(train_list).read_text(encoding="utf-8").splitlines()
    alphabet = {character for row in rows for character in row.split("\t")[1]} - {" "}
    Path("alphabet.txt").write_text("\n".join(sorted(alphabet)), encoding="utf-8")

    config = Config(str(RECIPE))
    config.cfg["Global"] |= {
        "character_dict_path": "alphabet.txt",
        "use_space_char": True,
        "max_text_length": 80,
        "epoch_num": epochs,
        "eval_batch_step": [0, NEVER],
        "save_epoch_step": [NEVER, 1],
        "use_amp": DEVICE.type == "cuda",
        "cal_metric_during_train": False,
        "output_dir": "output",
    }
    config.cfg["LRScheduler"]["warmup_epoch"] *= epochs / 20
    config.cfg["Metric"] |= {"is_filter": False, "is_lower": False, "ignore_space": False}
    config.cfg["Train"] = _data(root, train_list, batch, training=True)
    config.cfg["Eval"] = _data(root, val_list, batch, training=False)

    class Scored(Trainer):
        def eval(self) -> dict[str, float]:
            scores = super().eval()
            with open("scores.txt", "a") as file:
                print(time.time(), scores["acc"], file=file)
            return scores

    Scored(config, mode="train_eval").train()


def _data(root: str, labels: str, batch: int, training: bool) -> dict[str, Any]:
    transforms = [
        {"DecodeImage": {"img_mode": "RGB"}},
        *[{"PARSeqAug": None}] * training,
        {"CTCLabelEncode": None},
        {"SVTRResize": {"image_shape": [3, 32, 384], "padding": True}},
        {"KeepKeys": {"keep_keys": ["image", "label", "length"]}},
    ]
    source = {"name": "SimpleDataSet", "data_dir": root, "label_file_list": [labels]}
    loader = {"batch_size_per_card": batch, "shuffle": training, "drop_last": training}
    loader |= {"num_workers": min(len(os.sched_getaffinity(0)), 16)}
    return {
        "dataset": source | {"transforms": transforms},
        "loader": loader | {"pin_memory": DEVICE.type == "cuda"},
    }


if __name__ == "__main__":
    train(*sys.argv[1:4], *map(int, sys.argv[4:]))
