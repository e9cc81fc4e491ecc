"""The ViT's beam search, plain and replayed."""

import itertools
import math

import pytest
import torch
from support import predict, random_images
from support.networks import untrained_vit
from support.tape import Tape, reading_the_loss

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.models.vit.beam_search import GraphError, beam_search
from raytrain_ocr.networks.cuda_graph import CudaRecorder
from raytrain_ocr.text.vocab import BLANK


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


def decoded(record, beam, device="cpu"):
    model = untrained_vit(max_tokens=70)
    model.decoder.classifier.bias[0] -= 0.5 if beam == 1 else 3
    features = model.to(device).encode(random_images(24, (16, 32)).to(device))
    return zip(*beam_search(model.decoder, *features, beam, 70, record), strict=True)


@pytest.mark.parametrize("beam", [1, 3])
def test_replayed_decoding_gives_the_plain_tokens(beam):
    recordings = []
    tokens, probabilities = decoded(lambda work: recordings.append(work) or Tape(work), beam)
    plain_tokens, plain_probabilities = decoded(None, beam)
    assert (tokens, probabilities) == (plain_tokens, pytest.approx(plain_probabilities, rel=1e-3))
    assert len(recordings) == 3  # At 0, 32 and 64 tokens.


@pytest.mark.parametrize(
    ("record", "fault"), [(reading_the_loss, "recording failed"), (lambda work: list, "differ")]
)
def test_a_faulty_decoding_graph_is_caught(record, fault):
    with pytest.raises(GraphError, match=fault):
        decoded(record, 1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("beam", [1, 3])
def test_a_cuda_graph_decodes_the_plain_tokens(beam):
    assert next(decoded(CudaRecorder(), beam, "cuda")) == next(decoded(None, beam, "cuda"))
