"""What a run may add to plain training: averaging, refining and augmentation."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    draw,
    encoded,
    fitting,
    folder_of,
    random_images,
    set_up_here,
    small_config,
    weights_at,
)

from raytrain_ocr import Reader
from raytrain_ocr.config import with_values
from raytrain_ocr.config.augmentation import STRENGTHS
from raytrain_ocr.data.loading import augment
from raytrain_ocr.data.loading.batch import Images


def test_the_average_warms_up_and_ignores_a_skipped_step(tmp_path, lines):
    setup = set_up_here(small_config(tmp_path, lines, train__ema=0.3))
    weight = setup.plain_step.model.classifier.weight
    mean, updates = weight.detach().clone(), 0
    for step in range(8):
        batch = setup.loader.batch(step)
        batch.parts[0].labels.weights[0] = np.nan if step == 2 else 1
        if not setup.plain_step(batch, step, 0.01)[2]:
            updates += 1
            decay = min(0.3, updates / (updates + 9))
            mean = decay * mean + (1 - decay) * weight.detach()
    live = weight.detach().clone()
    with setup.plain_step.ema.applied():
        torch.testing.assert_close(weight, mean)
    assert updates == 7
    assert torch.equal(weight, live)


def test_a_run_with_every_technique_resumes_exactly_and_saves_what_it_scored(tmp_path, lines):
    settings = {"ema": 0.9, "refine": 0.25, "validate_every": 4}
    data = {"augment": "document"}
    whole = small_config(tmp_path, lines, train=settings, data=data, optim__lr=0.02)
    *_, last = fitting(whole)
    cut = with_values(whole, {"name": "cut"})
    assert list(fitting(cut, should_stop=lambda: True))[-1].step == 4
    list(fitting(cut))
    torch.testing.assert_close(weights_at(cut, 8), weights_at(whole, 8), rtol=0, atol=0)
    scores = Reader(str(folder_of(whole) / "checkpoints/step-00000008")).evaluate(lines)
    assert (scores["loss"], scores["cer"]) == pytest.approx(
        (last.metrics["val/loss"], last.metrics["val/cer"])
    )

    unrefined = with_values(whole, {"name": "unrefined", "train.refine": 0})
    list(fitting(unrefined))
    same = [
        torch.equal(*(weights_at(c, step)["classifier.weight"] for c in (whole, unrefined)))
        for step in (4, 8)
    ]
    assert same == [True, False]


@pytest.mark.parametrize("preset", [name for name in STRENGTHS if name != "none"])
def test_a_samples_augmentation_depends_on_its_own_draws_alone(preset):
    images = random_images(16, (20, 44), channels=3)
    draws = torch.rand(16, augment.DRAWS, generator=torch.Generator().manual_seed(0))
    together = augment.augment(images, draws, STRENGTHS[preset]).pixels
    alone = augment.augment(
        Images(*(part[5:6] for part in images)), draws[5:6], STRENGTHS[preset]
    ).pixels
    torch.testing.assert_close(alone[0], together[5], rtol=0, atol=0.01)
    assert ((together - images.pixels).abs().flatten(1).mean(1) > 0.5).sum() >= 14


def test_compression_rounds_as_jpeg_does():
    image = draw("Compressed").crop((0, 0, 80, 16))
    jpeg = np.asarray(Image.open(io.BytesIO(encoded(image, "JPEG", qtables=[[64] * 64]))))
    pixels = torch.tensor(np.asarray(image)).float()[None, None]
    step, basis = torch.full((1, 1, 1, 1), 64.0), augment._cosine_basis(pixels.device)
    ours = augment._compress(pixels, step, basis).clamp(0, 255)[0, 0].numpy()
    assert np.abs(ours - jpeg).mean() < 0.1 * np.abs(pixels[0, 0].numpy() - jpeg).mean()
