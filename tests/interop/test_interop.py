"""Peers' configs and weights. OpenOCR's own code is the reference, where it is installed."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import draw, fitting, random_images, small_config, stack

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.config import flatten
from raytrain_ocr.data.loading.canvas import assign_buckets, place
from raytrain_ocr.files.location import Location
from raytrain_ocr.interop.configs import import_config, import_weights
from raytrain_ocr.interop.unpickle import read_tensors
from raytrain_ocr.text.vocab import Vocabulary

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
    assert set(imported.peer.missing_files) == {"a.txt", "b.txt", "images", "gone.txt"}
    assert imported.peer.unused_keys() == [
        "Global.use_visualdl",
        "Optimizer.epsilon",
        "Architecture.algorithm",
        "Train.dataset.transforms.RecConAug.image_shape",
    ]
    assert "outlasts the run" in imported.as_yaml()


def import_changed(folder, *changes, dictionary=None):
    """Imports PADDLE with each (old, new) pair of texts replaced."""
    text = PADDLE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "peer.yml").write_text(text)
    return import_config(str(folder / "peer.yml"), dictionary and str(folder / dictionary))


@pytest.mark.parametrize(
    ("named", "given", "letter", "rtl"),
    [
        ("utils/arabic_dict.txt", None, "", True),
        ("arabic/dict.txt", "mine.txt", "\u0628", True),
        ("gone.txt", "arabic/mine.txt", "\u0628", True),
        ("gone.txt", "arabic/mine.txt", "b", False),
        ("gone.txt", "mine.txt", "\u0628", False),
    ],
)
def test_the_dictionarys_path_gives_the_direction(tmp_path, named, given, letter, rtl):
    if given:
        (tmp_path / given).parent.mkdir(exist_ok=True)
        (tmp_path / given).write_text(letter, encoding="utf-8")
    imported = import_changed(tmp_path, ("gone.txt", named), dictionary=given)
    assert ("direction: rtl" in imported.as_yaml()) == rtl


@pytest.mark.parametrize(
    ("transform", "key", "value"),
    [
        ("SVTRRecAug: {aug_type: 0}", "data.augment", "strong"),
        ("RecAug: {tia_prob: 0.2}", "data.augment", "strong"),
        ("BDA: {crop_prob: 0.2}", "data.augment", "strong"),
        ("KeepKeys: {aug: 1}", "data.augment", "none"),
        ("RecConAug:", "data.augment", "strong"),
        ("Rotate90IfVertical: {threshold: 2}", "model.image.rotate_tall", 2),
        ("Rotate90IfVertical: {direction: counterclockwise}", "model.image.rotate_tall", 1.5),
        ("Rotate90IfVertical:", "model.image.rotate_tall", 1.5),
        ("RecTVResize: {padding: true}", "model.image.sizes", [(32, 128)]),
    ],
)
def test_a_transform_counts_with_or_without_options(tmp_path, transform, key, value):
    both = "RecAug:\n      - RecConAug: {image_shape: [48, 320, 3]}"
    assert flatten(import_changed(tmp_path, (both, transform)).config.model_dump())[key] == value


def test_images_are_looked_for_where_their_list_was_found(tmp_path):
    (tmp_path / "a.txt").touch()
    found, absent = import_changed(tmp_path, ("data_dir: images", "data_dir: ./")).config.data.train
    assert (os.path.normpath(found.root), absent.root) == (str(tmp_path), "./")


@pytest.mark.parametrize(
    ("theirs", "ours"), [("Adam", "adamw"), ("Momentum", "sgd"), ("Adadelta", "adamw")]
)
def test_the_optimizer_is_never_left_to_our_default(tmp_path, theirs, ours):
    imported = import_changed(tmp_path, ("AdamW", theirs))
    assert imported.values["optim"]["name"] == ours
    assert ("AdamW takes its place" in imported.as_yaml()) == (theirs == "Adadelta")


def test_pix2tex_keeps_its_optimizer_and_loss(tmp_path):
    (tmp_path / "peer.yml").write_text("max_seq_len: 64")
    values = import_config(str(tmp_path / "peer.yml")).values
    assert (values["optim"]["name"], values["model"]["ctc_weight"]) == ("adamw", 0)


BACKBONE = "Backbone: {name: SVTRNet, img_size: [32, 64], prenorm: True, out_char_num: 8}"
HEAD = "{name: CTCHead}"


def multi_head(neck):
    return f"{{name: MultiHead, head_list: [CTCHead: {{Neck: {neck}}}, NRTRHead: {{}}]}}"


def test_svtrv2_without_mixers_has_the_published_ones(tmp_path):
    backbone = "Backbone: {name: SVTRv2, depths: [6, 6, 6], use_pool: True}"
    imported = import_changed(tmp_path, (BACKBONE, backbone), (HEAD, multi_head("{name: svtr}")))
    model = imported.config.model
    assert (model.mixers, model.head) == (["conv"] * 8 + ["global"] * 10, "context")
    assert "names no mixers" in imported.as_yaml()


@pytest.mark.parametrize(
    ("backbone", "head", "message"),
    [
        ("Backbone: {name: RepSVTR}", multi_head("{name: svtr}"), "RepSVTR, is not SVTR"),
        ("Encoder: {name: SVTRv2}", HEAD, "OpenOCR's SVTRv2 class has BatchNorm"),
        ("Models: {Student: {Backbone: {name: Net}}}", HEAD, "distillation config .Student: Net"),
        ("Backbone: {name: SVTRv2, depths: [1, 1, 1]}", HEAD, "need Architecture.Backbone.mixer"),
        ("Backbone: {name: SVTRv2}", multi_head("{name: rnn}"), "neck, rnn, is not"),
        ("Backbone: {name: SVTRv2}", multi_head("{name: svtr, num_heads: 4}"), "num_heads is 4"),
        ("Backbone: {name: SVTRv2}", multi_head("{name: svtr, kernel_size: [1, 7]}"), "width 3"),
        (BACKBONE, multi_head("{name: svtr}"), "an svtr neck and last_stage True"),
    ],
)
def test_another_network_is_refused_for_what_it_is(tmp_path, backbone, head, message):
    with pytest.raises(InputError, match=message):
        import_changed(tmp_path, (BACKBONE, backbone), (HEAD, head))


@pytest.mark.slow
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
        assert import_config(str(file)).peer.missing_files
        imported = import_config(str(file), dictionary)
        model = imported.config.model.build(Vocabulary(tuple(imported.tokens or "a")))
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
    assert Reader(tmp_path / "run").engine.model.rectifier.points.weight.abs().sum() > 0


@pytest.fixture(scope="module")
def openocr():
    folder = os.environ.get("RAYTRAIN_OCR_TEST_PEERS")
    if not folder:
        pytest.skip("RAYTRAIN_OCR_TEST_PEERS is not set")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, f"{folder}/openocr"])
        yield Path(folder, "openocr/configs/rec")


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
    ours = Reader(tmp_path / "out").engine.model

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
        canvas = ours.image.sizes[assign_buckets([40], [width], ours.image)[0]]
        with torch.no_grad():
            (frames,) = ours.encode(stack([place(np.asarray(image), canvas, ours.image)]))
            logits = ours.classifier(frames)
            torch.testing.assert_close(
                logits.softmax(2), theirs(pixels[None]), rtol=2e-3, atol=1e-6
            )

    with pytest.raises(InputError, match=f"has {classes} classes, but the dictionary"):
        other = str(real_data / "dictionaries/EN_symbol_dict.txt")
        import_weights(
            str(tmp_path / name), str(tmp_path / "a.pth"), str(tmp_path / "other"), other
        )


@pytest.mark.parametrize(
    "name",
    [
        "svtrv2/svtrv2_smtr_gtc_rctc.yml",
        "svtrv2/svtrv2_smtr_gtc_rctc_ch.yml",
        "svtrv2/svtrv2_smtr_gtc_rctc_infer.yml",
        "gtc/svtrv2_lnconv_nrtr_gtc.yml",
        "svtrs/svtr_base_rctc.yml",
    ],
)
def test_the_ctc_branch_gives_openocrs_outputs(tmp_path, openocr, name):
    from openrec.modeling import build_model as build_theirs

    settings = yaml.safe_load((openocr / name).read_text())
    encoder, decoder = (settings["Architecture"][part] for part in ("Encoder", "Decoder"))
    encoder |= {"dims" if "dims" in encoder else "embed_dim": [8, 16, 96], "num_heads": [1, 2, 4]}
    settings["Global"]["use_space_char"] = False
    (tmp_path / "peer.yml").write_text(yaml.safe_dump(settings))
    (tmp_path / "dict.txt").write_text("a\nb\nc\n")
    decoder["out_channels"] = [8, 4] if decoder.get("infer_gtc") else 4
    torch.manual_seed(0)
    theirs = build_theirs(settings["Architecture"]).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    torch.save({"state_dict": theirs.state_dict()}, tmp_path / "a.pth")

    unused = import_weights(*(str(tmp_path / f) for f in ("peer.yml", "a.pth", "out", "dict.txt")))
    assert unused == [key for key in theirs.state_dict() if key.startswith("decoder.gtc_decoder")]
    ours = Reader(tmp_path / "out").engine.model
    images = random_images(2, ours.image.sizes[-1], channels=3)
    (decoding,) = settings["Train"]["dataset"]["transforms"][0].values()
    pixels = images.pixels.flip(3) if decoding["img_mode"] == "BGR" else images.pixels
    theirs.decoder.infer_gtc = False
    with torch.no_grad():
        torch.testing.assert_close(
            ours.classifier(ours.encode(images)[0]).softmax(2),
            theirs(pixels.permute(0, 3, 1, 2) / 127.5 - 1),
        )
