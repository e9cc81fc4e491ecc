"""PaddleOCR's weights, against a forward pass written out in Paddle's own names and layout."""

import pytest
import torch
from PIL import Image
from support import random_images
from support.paddle_weights import NETWORKS, write_peer

from raytrain_ocr import Reader
from raytrain_ocr.interop.configs import import_weights


def imported(folder):
    files = (str(folder / name) for name in ("peer.yml", "best.pdparams", "out"))
    return import_weights(*files, None), Reader(folder / "out")


def logits(reader, images):
    with torch.no_grad():
        return reader.engine.model.classifier(reader.engine.model.encode(images)[0])


@pytest.mark.parametrize("network", NETWORKS)
def test_imported_weights_give_paddles_outputs(tmp_path, network):
    paddle, forward = write_peer(tmp_path, network)
    unused, reader = imported(tmp_path)
    assert unused == [name for name in paddle.state if "gtc_head" in name]
    images = random_images(2, (48, 64), channels=3)
    torch.testing.assert_close(logits(reader, images), forward(images.pixels.flip(3)))


@pytest.mark.parametrize(
    ("decode", "bgr"),
    [
        ({"DecodeImage": None}, False),
        ({"DecodeImage": {"img_mode": "RGB"}}, False),
        ({"DecodeImagePIL": None}, False),
        ({"DecodeImagePIL": {"img_mode": "BGR"}}, True),
    ],
)
def test_the_channel_order_is_the_decoders(tmp_path, decode, bgr):
    _, forward = write_peer(tmp_path, "svtr", decode)
    images = random_images(2, (48, 64), channels=3)
    expected = forward(images.pixels.flip(3) if bgr else images.pixels)
    torch.testing.assert_close(logits(imported(tmp_path)[1], images), expected)


ARABIC = "\u0627\u0628\u062a"


@pytest.mark.parametrize(
    ("dictionary", "letters", "order"),
    [("arabic_dict.txt", ARABIC, -1), ("dict.txt", ARABIC, 1), ("dict.txt", "e\u0301\u00a0", 1)],
    ids=["reversed", "not-reversed", "not-normalised"],
)
def test_the_text_is_the_one_that_the_peer_gives(tmp_path, dictionary, letters, order):
    paddle, forward = write_peer(tmp_path, "svtr", dictionary=dictionary, entries=letters)
    pixels = random_images(8, (48, 64), channels=3).pixels
    paddle.state["head.fc.bias"] -= forward(pixels.flip(3)).mean((0, 1)).numpy()  # No favourite.
    paddle.save(tmp_path / "best.pdparams")
    paths = (path.unique_consecutive() for path in forward(pixels.flip(3)).argmax(2))
    texts = ["".join(letters[index - 1] for index in path if index) for path in paths]
    assert any(text != text[::-1] for text in texts)
    read = imported(tmp_path)[1].read([Image.fromarray(image.numpy()) for image in pixels])
    assert [prediction.text for prediction in read] == [text[::order] for text in texts]


def test_a_checkpoint_depends_on_neither_data_nor_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", "model.image.channels=1")
    write_peer(tmp_path, "svtr")
    model = imported(tmp_path)[1].config.model
    assert (model.direction, model.image.rotate_tall, model.image.channels) == ("ltr", None, 3)
