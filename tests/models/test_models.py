import itertools
import math
from functools import partialmethod

import pytest
import torch
from support import SMALL_SVTR, SMALL_VIT, draw, encoded, predict, random_images, stack
from support.networks import build, untrained_vit

from raytrain_ocr import load_config
from raytrain_ocr.config.registry import preset_of, presets
from raytrain_ocr.config.schema import OptimConfig
from raytrain_ocr.data.images import decode
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import place
from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.inference.torch_engine import PIXELS_PER_GIB, batch_pixels
from raytrain_ocr.networks.ctc.loss import classified_losses, ctc_losses, frames_needed
from raytrain_ocr.networks.layers import Attention, LocalAttention, Repeated
from raytrain_ocr.text.vocab import BLANK
from raytrain_ocr.training.acceleration import compiling
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.muon import _NEWTON_SCHULZ, Muon
from raytrain_ocr.training.optim import build_optimizer
from raytrain_ocr.training.step import Step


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


@pytest.mark.parametrize("name", list(filter(preset_of, presets())))
def test_every_model_can_overfit_one_batch(name):
    model = build({"name": name, "image": {"sizes": [[16, 32]]}})
    texts = ["abc", "cca"]
    pixels = [decode(encoded(draw(text)), model.image.channels) for text in texts]
    images = stack([place(image, (16, 32), model.image) for image in pixels])
    labels = Labels.of([model.vocab.encode(text) for text in texts], [True, True])
    # On two samples, Muon's own work would be most of each step.
    optimizer = build_optimizer(model, OptimConfig(name="adamw"), torch.tensor(2e-4), "fp32")
    for step in range(1, 301):
        model.train()(images, labels).total.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            learned = step % 5 == 0 and model.eval()(images, labels).total < 0.6
        if learned:
            break
    with torch.no_grad():
        assert [prediction.text for prediction in predict(model.eval(), images)] == texts


@pytest.mark.parametrize(("width", "reach"), [(5, 2), (25, 2), (40, 2), (43, 5), (57, 9)])
def test_local_attention_equals_attention_under_a_full_mask(width, reach):
    torch.manual_seed(0)
    local = LocalAttention(16, 2, (3, 2 * reach + 1))
    x = torch.randn(2, 4, width, 16, requires_grad=True)
    places = list(itertools.product(range(4), range(width)))
    mask = torch.tensor(
        [[abs(a - c) <= 1 and abs(b - d) <= reach for c, d in places] for a, b in places]
    )
    ours, reference = local(x), Attention.forward(local, x, mask)
    torch.testing.assert_close(ours, reference)
    gradients = [torch.autograd.grad(output.square().sum(), x) for output in (ours, reference)]
    torch.testing.assert_close(*gradients)


def test_ctc_equals_the_sum_over_every_path():
    logits = torch.randn(1, 4, 3, generator=torch.Generator().manual_seed(0))
    probabilities = {}
    for path in itertools.product(range(3), repeat=4):
        label = tuple(index for index, _ in itertools.groupby(path) if index != BLANK)
        probability = math.prod(logits[0].softmax(1)[range(4), path].tolist())
        probabilities[label] = probabilities.get(label, 0) + probability
    for label in itertools.chain(*(itertools.product((1, 2), repeat=n) for n in range(5))):
        loss = ctc_losses(logits, Labels.of([list(label)], [True]))
        assert math.exp(-loss) == pytest.approx(probabilities.get(label, 0), rel=1e-4)
        assert (frames_needed(list(label)) <= 4) == (label in probabilities)


@pytest.mark.parametrize("texts", [[[], [7, 7, 1000], [3] * 4], [[1, 2]] * 3, [[9] * 5] * 3])
def test_the_loss_over_many_classes_equals_that_of_their_full_logits(texts):
    torch.manual_seed(0)
    classifier, frames = torch.nn.Linear(8, 1001), (4 * torch.randn(3, 7, 8)).requires_grad_()
    labels, inputs = Labels.of(texts, [True] * 3), [frames, *classifier.parameters()]
    both = (
        classified_losses(frames, classifier, labels, skip_unalignable=True),
        ctc_losses(classifier(frames), labels, skip_unalignable=True),
    )
    results = [(losses, *torch.autograd.grad(losses.sum(), inputs)) for losses in both]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def uncached_log_probs(model, features, ids):
    return model.decoder(torch.tensor([[BLANK, *ids]]), *features)[0].log_softmax(1)


def test_cached_decoding_gives_the_tokens_of_uncached_decoding():
    model, images = untrained_vit(max_tokens=40), random_images(24, (16, 32))
    model.decoder.classifier.bias[BLANK] -= 0.5
    expected = []
    for features in zip(*(part[:, None] for part in model.encode(images)), strict=True):
        ids = []
        while len(ids) < 40 and (
            token := int(uncached_log_probs(model, features, ids)[-1].argmax())
        ):
            ids.append(token)
        expected.append(model.vocab.decode(ids))
    assert [prediction.text for prediction in predict(model, images)] == expected
    assert min(map(len, expected)) < 8 and max(map(len, expected)) > 32


def test_a_wide_beam_finds_the_likeliest_text():
    model, images = untrained_vit(max_tokens=3, beam=64), random_images(6, (16, 32))
    model.decoder.classifier.bias[BLANK] -= 2
    texts = [list(ids) for n in range(4) for ids in itertools.product((1, 2, 3), repeat=n)]
    features = zip(*(part[:, None] for part in model.encode(images)), strict=True)
    for one, read in zip(features, predict(model, images), strict=True):

        def probability(ids, one=one):
            targets = [*ids, BLANK][:3]
            return math.exp(uncached_log_probs(model, one, ids)[range(len(targets)), targets].sum())

        best = max(texts, key=probability)
        assert read.text == model.vocab.decode(best)
        assert read.probability == pytest.approx(probability(best), rel=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
def test_a_formula_reads_the_same_alone_and_whatever_its_padding_holds(beam):
    model, images = untrained_vit(beam=beam, stem=[]), random_images(8, (16, 64))
    images.extents[:, 1] = torch.arange(4, 36, 4)
    together = predict(model, images)
    for row, expected in enumerate(together):
        narrower = Images((images.pixels * images.mask())[[row], :, :32], images.extents[[row]])
        (alone,) = predict(model, narrower)
        assert alone.text == expected.text
        assert alone.probability == pytest.approx(expected.probability, rel=1e-3)
    assert len({prediction.text for prediction in together}) > 1


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize(("bias", "length"), [(-1e4, 12), (math.nan, 0)])
def test_decoding_a_diverged_model_is_bounded(beam, bias, length):
    model = untrained_vit(beam=beam)
    model.decoder.classifier.bias[BLANK] = bias
    assert [len(read.text) for read in predict(model, random_images(2, (16, 32)))] == [length] * 2


def test_muon_updates_weights_of_one_shape_as_it_would_each_alone():
    torch.manual_seed(0)
    starts = [torch.randn(6, 4, 3, 3), torch.randn(6, 4, 3, 3), torch.randn(9, 5)]
    starts[0] = starts[0].contiguous(memory_format=torch.channels_last)
    weights = [torch.nn.Parameter(start.clone()) for start in starts]
    gradients = [torch.randn(start.shape) * 10**index for index, start in enumerate(starts)]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    group = {"params": weights, "orthogonal": torch.float32, "weight_decay": 0}
    muon = Muon([group], torch.tensor(0.5), fused=True)
    muon.grad_scale, muon.found_inf = torch.tensor(1.0), torch.tensor(0.0)
    muon.step()
    for weight, start, gradient in zip(weights, starts, gradients, strict=True):
        x = gradient.flatten(1).double() / gradient.norm()
        for a, b, c in _NEWTON_SCHULZ:
            x = a * x + b * x @ x.T @ x + c * x @ x.T @ x @ x.T @ x
        expected = 0.5 * 0.2 * max(x.shape) ** 0.5 * x.float()
        torch.testing.assert_close((start - weight).flatten(1), expected, rtol=1e-3, atol=1e-4)


def test_a_second_model_of_one_config_is_neither_proven_nor_compiled_again(monkeypatch):
    graphs, proofs, prove, choices = [], [], compiling._choose, {}

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(Repeated, "compile", partialmethod(Repeated.compile, backend=backend))
    monkeypatch.setattr(compiling, "_choose", lambda *given: proofs.append(1) or prove(*given))
    shape = {"dims": [8, 8, 8], "depths": [1, 1, 1], "heads": [1, 1, 1], "mixers": ["local"] * 3}
    config = {"name": "svtr-tiny", **shape, "image": {"sizes": [[16, 160]], "channels": 1}}
    sample = MicroBatch(
        random_images(2, (16, 160)), Labels.of([[1], [2]], [True] * 2), torch.zeros(2)
    )
    for _ in range(2):
        model = build(config)
        step = Step(model, load_config(), "fp32", DistributedContext(model.device))
        assert compiling.compile_step(step, sample, choices, graphed=False).blocks
        model(sample.images, sample.labels).total.backward()
        assert (len(graphs), len(proofs)) == (3, 1)  # A whole graph for each block.


def test_a_gpus_batch_shrinks_with_the_canvas_and_the_beam():
    h100, svtr = 80 * PIXELS_PER_GIB, build(SMALL_SVTR)
    assert [svtr.batch_size((32, width), h100) for width in (64, 1024)] == [1024, 320]
    assert svtr.batch_size((32, 64), batch_pixels(torch.device("cpu"))) == 64
    formulas = [build(SMALL_VIT | {"max_tokens": 512, "beam": beam}) for beam in (1, 5)]
    assert [model.batch_size((32, 96), h100) for model in formulas] == [538, 123]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_the_private_function_that_cuda_graphs_need_still_exists():
    assert callable(torch._C._cuda_clearCublasWorkspaces)
