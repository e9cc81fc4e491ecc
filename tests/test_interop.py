"""Peers' configs and weights. OpenOCR's own code is the reference, where it is installed."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import draw, fitting, small_config

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.data.batch import stack
from raytrain_ocr.data.canvas import buckets_of, place
from raytrain_ocr.interop.configs import import_config
from raytrain_ocr.interop.unpickle import read_tensors
from raytrain_ocr.interop.weights import import_weights
from raytrain_ocr.location import Location
from raytrain_ocr.models import build_model
from raytrain_ocr.vocab import Vocabulary

PADDLE = """
Global: {epoch_num: 10, character_dict_path: gone.txt, use_space_char: yes, use_visualdl: true}
Optimizer: {name: AdamW, epsilon: 8.e-8, lr: {name: Cosine, learning_rate: 5e-4, warmup_epoch: 20}}
Architecture:
  algorithm: SVTR_LCNet
  Backbone: {name: SVTRNet, img_size: [32, 64], prenorm: True, out_char_num: 8}
  Head: {name: CTCHead}
Train:
  dataset:
    data_dir: images
    label_file_list: [a.txt, b.txt]
    ratio_list: [1, 0.25]
    transforms:
      - RecAug:
      - RecConAug: {image_shape: [48, 320, 3]}
      - RecResizeImg: {image_shape: [3, 32, 64]}
  loader: {batch_size_per_card: 64}
"""


def test_every_key_is_translated_or_listed(tmp_path):
    (tmp_path / "peer.yml").write_text(PADDLE)
    imported = import_config(str(tmp_path / "peer.yml"))
    (tmp_path / "ours.yaml").write_text(imported.as_yaml())
    config = load_config(tmp_path / "ours.yaml")
    assert config == imported.config
    assert (config.model.norm, config.model.frames, config.model.image.fit) == ("post", 8, "pad")
    assert (config.optim.lr, config.optim.warmup, config.data.space) == (5e-4, 0.1, True)
    assert [(s.path, s.root, s.weight) for s in config.data.train] == [
        ("a.txt", "images", 1), ("b.txt", "images", 0.25)
    ]  # fmt: skip
    assert set(imported.peer.absent) == {"a.txt", "b.txt", "images", "gone.txt"}
    assert imported.peer.not_carried_over() == [
        "Global.use_visualdl",
        "Optimizer.epsilon",
        "Architecture.algorithm",
        "Train.dataset.transforms.RecConAug.image_shape",
    ]
    assert "outlasts the run" in imported.as_yaml()


def test_real_configs_import_or_name_their_fault(real_data):
    faults = {
        "vit_ctc2d.yml": "ViT, is not SVTR",
        "resnet45_3en_ctc2d.yml": "ResNet45, is not SVTR",
        "reported-openocr.yml": "undefined alias 'ignore_space'",
        "reported-mindocr.yml": "6,624 classes contradict its dictionary",
    }
    dictionary, sizes = str(real_data / "dictionaries/ppocr_keys_v1.txt"), {}
    for file in (real_data / "peer-configs").rglob("*.y*ml"):
        if file.name in faults:
            with pytest.raises(InputError, match=faults.pop(file.name)):
                import_config(str(file), dictionary)
            continue
        assert import_config(str(file)).peer.absent
        imported = import_config(str(file), dictionary)
        model = build_model(imported.config.model, Vocabulary(tuple(imported.tokens or "a")))
        sizes[file.name] = sum(parameter.numel() for parameter in model.parameters())
    assert (faults, len(sizes)) == ({}, 12)
    assert round(sizes["reported-paddleocr.yml"] / 1e6, 1) == 41.3


class RunsCode:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def test_no_code_in_a_checkpoint_is_run(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"w": RunsCode(marker)}))
    torch.save({"state_dict": {"w": RunsCode(marker)}}, tmp_path / "a.pth")
    for name in ("a.pdparams", "a.pth"):
        with pytest.raises(InputError, match="not a usable"):
            read_tensors(Location.of(tmp_path / name))
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_paddles_arrays_are_read(tmp_path, protocol):
    stored = {"w": np.eye(2, dtype=np.float32), "StructuredToParameterName@@": {"w": "w_0"}}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(stored, protocol))
    torch.testing.assert_close(
        read_tensors(Location.of(tmp_path / "a.pdparams")), {"w": torch.eye(2)}
    )


@pytest.mark.parametrize("micro_batch_size", [1, 10])
def test_a_rectifier_trains(tmp_path, lines, micro_batch_size):
    config = small_config(
        tmp_path, lines, model__rectifier={"size": [16, 64], "points": 6},
        train={"steps": 2, "micro_batch_size": micro_batch_size},
    )  # fmt: skip
    assert list(fitting(config))[-1].status == "finished"
    assert Reader(tmp_path / "run").model.rectifier.points.weight.abs().sum() > 0


@pytest.fixture(scope="module")
def openocr():
    folder = os.environ.get("RAYTRAIN_OCR_TEST_PEERS")
    if not folder:
        pytest.skip("RAYTRAIN_OCR_TEST_PEERS is not set")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, f"{folder}/openocr"])
        yield


@pytest.mark.parametrize(
    ("name", "rectified"),
    [
        ("svtrnet_ctc.yml", False),
        ("svtrnet_ctc.yml", True),
        ("svtr_base_ctc.yml", False),
        ("svtrv2_tiny_rctc.yml", False),
        ("svtrv2_ch.yml", False),
    ],
)
def test_imported_weights_give_openocrs_outputs(tmp_path, real_data, openocr, name, rectified):
    from openrec.modeling import build_model as build_theirs
    from openrec.preprocess import resize

    settings = yaml.safe_load((real_data / "peer-configs/openocr" / name).read_text())
    transforms = {
        k: v for step in settings["Train"]["dataset"]["transforms"] for k, v in step.items()
    }
    if rectified:
        settings["Architecture"]["Transform"] = {"name": "Aster_TPS"}
        transforms["SVTRResize"].update(image_shape=[3, 64, 256], padding=True)
    (tmp_path / name).write_text(yaml.safe_dump(settings))
    dictionary = str(real_data / "dictionaries/en_dict.txt")
    classes = 96 + settings["Global"]["use_space_char"]
    settings["Architecture"]["Decoder"]["out_channels"] = classes

    torch.manual_seed(0)
    theirs = build_theirs(settings["Architecture"]).eval()
    for key, tensor in theirs.state_dict().items():  # So that no weight is a neutral 0 or 1.
        if tensor.is_floating_point() and "mask" not in key and ".tps." not in key:
            tensor += 0.02 * torch.randn_like(tensor)
    torch.save(
        {"state_dict": theirs.state_dict(), "metrics": {"acc": np.float64(1)}}, tmp_path / "a.pth"
    )
    assert not import_weights(
        str(tmp_path / name), str(tmp_path / "a.pth"), str(tmp_path / "out"), dictionary
    )
    ours = Reader(tmp_path / "out").model

    for width in (30, 97, 400):
        image = Image.merge(
            "RGB", [draw(text).resize((width, 40)) for text in ("abc", "12", "xyz")]
        )
        if "SVTRResize" in transforms:
            data = {"image": np.asarray(image)[..., ::-1]}
            pixels = torch.from_numpy(resize.SVTRResize(**transforms["SVTRResize"])(data)["image"])
        elif "RecTVResize" in transforms:
            pixels = resize.RecTVResize(**transforms["RecTVResize"])({"image": image})["image"]
        else:
            pixels = resize.RecTVResizeRatio(padding=False, max_ratio=4)({"image": image})["image"]
        canvas = ours.image.sizes[buckets_of([40], [width], ours.image)[0]]
        with torch.no_grad():
            frames, _ = ours.encode(stack([place(np.asarray(image), canvas, ours.image)]))
            logits = ours.classifier(frames)
            torch.testing.assert_close(
                logits.softmax(2), theirs(pixels[None]), rtol=2e-3, atol=1e-6
            )

    with pytest.raises(InputError, match=f"has {classes} classes, but the dictionary"):
        other = str(real_data / "dictionaries/EN_symbol_dict.txt")
        import_weights(
            str(tmp_path / name), str(tmp_path / "a.pth"), str(tmp_path / "other"), other
        )
