"""TexTeller, on a tiny model of its configuration."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageOps
from support import draw, fitting, folder_of, write_lines
from support.tiny_pretrained import change_json, placed, write_texteller

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.text import latex
from raytrain_ocr.training.base_model import with_base

pytestmark = pytest.mark.slow  # Importing `transformers` takes seconds.

FINETUNE = Path(__file__).parents[2] / "experiments/finetune.yaml"
IMAGES = [
    ImageOps.expand(draw("x^2+1"), (3, 20, 40, 9), 255).convert("RGB"),
    ImageOps.colorize(draw("a_1", 30).resize((900, 500)), "navy", "wheat"),
    draw("abc").rotate(90, expand=True).convert("RGB"),
]


@pytest.fixture(scope="module")
def texteller(tmp_path_factory):
    return write_texteller(tmp_path_factory.mktemp("texteller"), [r"\[x^{2}+\frac{a}{b}\]"] * 3)


def prepared(image):
    """TexTeller's steps, with the library that it uses for them."""
    from torchvision.transforms.v2 import functional

    paper = Image.new("RGB", image.size, image.getpixel((0, 0)))
    red, green, blue = ImageChops.difference(image, paper).split()
    ink = Image.merge("RGB", (blue, green, red)).convert("L").point(lambda value: value > 15)
    grey = functional.rgb_to_grayscale(functional.to_image(image.crop(ink.getbbox())))
    resized = functional.resize(grey, [447], Image.Resampling.BICUBIC, max_size=448)
    values = (resized / 255 - 0.9545467) / 0.15394445
    return functional.pad(values, [0, 0, 448 - values.shape[2], 448 - values.shape[1]])


def test_its_pixels_are_those_of_torchvision_but_for_rounding(texteller):
    model = open_model(texteller).network()
    found = model.pixel_values(placed(IMAGES, model))
    levels = (found - torch.stack(list(map(prepared, IMAGES)))).abs() * 255 * 0.15394445
    assert levels.max() < 2.01 and levels.mean() < 0.01


@pytest.mark.parametrize("size", [(1, 1), (30, 30), (3000, 1)])
def test_a_blank_or_thin_image_fits(texteller, size):
    model = open_model(texteller).network()
    extents = placed([Image.new("RGB", size, "white")], model).extents
    assert extents.min() >= 1 and extents.max() in (447, 448)


def test_its_loss_and_text_are_those_of_transformers(texteller):
    from transformers import AutoTokenizer, VisionEncoderDecoderModel

    network = VisionEncoderDecoderModel.from_pretrained(texteller)
    tokenizer, saved = AutoTokenizer.from_pretrained(texteller), open_model(texteller)
    model = saved.network(saved.config.model.model_copy(update={"max_tokens": 15}))
    batch = placed(IMAGES, model)
    pixels = model.pixel_values(batch)

    ids = tokenizer([r"\[x^{2}+\alpha b\]"] * 3, return_tensors="pt").input_ids
    expected = network(pixels, decoder_input_ids=ids[:, :-1], labels=ids[:, 1:].contiguous()).loss
    labels = [r"x ^ { 2 } + \alpha b", r"\[x^{2}+\alpha b\]", r"$x^{2} + \alpha b$"]
    loss = model(batch, Labels.of(list(map(model.vocab.encode, labels)), [True] * 3))
    assert (loss.total / loss.num_targets).item() == pytest.approx(expected.item(), rel=1e-5)

    written = network.generate(pixels, max_new_tokens=16)
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    found = [latex.split(line.text) for line in model.generate(model.infer(batch))]
    assert found == [latex.split(model.vocab.clean(text)) for text in texts] and all(found)


def test_a_model_without_a_processor_is_not_taken_for_it(texteller, tmp_path):
    change_json(shutil.copytree(texteller, tmp_path / "copy") / "config.json", _name_or_path="")
    with pytest.raises(InputError, match="image processor"):
        open_model(tmp_path / "copy")


def test_finetune_yaml_takes_it_with_no_other_setting(tmp_path):
    labels = ["x ^ { 2 }", r"\alpha + 1"]
    base = write_texteller(tmp_path / "base", labels, init_std=0.1)
    lines = str(write_lines(tmp_path / "lines", labels))
    given = {"train.init_from": str(base), "data.train": lines, "storage": str(tmp_path)}
    config = with_base(load_config(FINETUNE, given))
    assert (config.model.name, config.model.max_tokens) == ("texteller", 1022)
    assert (config.model.tokenizer, config.data.augment) == ("latex", "formula")

    # Random weights need a higher rate, and the rest saves time.
    quick = {"optim.lr": 0.02, "train.steps": 60, "train.batch_size": 2, "model.max_tokens": 20}
    quick |= {"data.val": lines, "data.augment": "none", "cluster.device": "cpu"}
    config = with_base(load_config(FINETUNE, given | quick))
    *_, last = (report.metrics for report in fitting(config) if "val/bleu" in report.metrics)
    assert last["val/accuracy"] == last["val/same_rendering"] == 1
    images = [np.asarray(draw(label[:8], shade)) for shade, label in enumerate(labels)]
    assert [line.text for line in Reader(folder_of(config).uri).read(images)] == [
        "x^{2}",
        r"\alpha+1",
    ]
