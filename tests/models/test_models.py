"""The presets."""

import pytest
import torch
from support import SMALL_SVTR, SMALL_VIT
from support.networks import build

from raytrain_ocr.config.registry import preset_of, presets
from raytrain_ocr.inference.torch_engine import PIXELS_PER_GIB, batch_pixels
from raytrain_ocr.networks.plugin_faults import try_out


def count(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "encoder", "head"),
    [
        ("svtr-tiny", 4_160_608, None),
        ("svtr-small", 8_464_784, None),
        ("svtr-base", 22_721_472, None),
        ("svtr-large", 38_897_056, None),
        ("svtrv2-tiny", 4_183_008, 945_247),
        ("svtrv2-small", 9_145_296, 2_105_951),
        ("svtrv2-base", 17_649_600, 2_105_951),
    ],
)
def test_svtr_has_as_many_parameters_as_openocrs(name, encoder, head):
    with torch.device("meta"):
        model = build({"name": name}, map(chr, range(94)))
    if head is None:  # OpenOCR counts SVTR's last projection as part of the encoder.
        assert count(model.encoder, model.head) == encoder
    else:
        assert (count(model.encoder), count(model.head, model.classifier)) == (encoder, head)


def test_vit_has_the_size_of_pix2tex():
    # pix2tex has a class token, with a position. We have one more position in the decoder.
    model = build({"name": "vit", "ctc_weight": 0}, map(chr, range(7999)))
    assert count(model) == 17_044_032 - 2 * 256 + 256


@pytest.mark.slow
@pytest.mark.parametrize("name", list(filter(preset_of, presets())))
def test_every_preset_predicts_and_has_a_gradient_for_each_weight(name):
    try_out(build({"name": name}))


def test_a_gpus_batch_shrinks_with_the_canvas_and_the_beam():
    h100, svtr = 80 * PIXELS_PER_GIB, build(SMALL_SVTR)
    assert [svtr.batch_size((32, width), h100) for width in (64, 1024)] == [1024, 320]
    assert svtr.batch_size((32, 64), batch_pixels(torch.device("cpu"))) == 64
    formulas = [build(SMALL_VIT | {"max_tokens": 512, "beam": beam}) for beam in (1, 5)]
    assert [model.batch_size((32, 96), h100) for model in formulas] == [538, 123]
