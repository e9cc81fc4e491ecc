import itertools
import math

import pytest
import torch

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.networks.ctc.loss import classified_losses, ctc_losses, frames_needed
from raytrain_ocr.text.vocab import BLANK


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


def test_a_loss_for_few_trained_classes_has_their_gradients_and_that_of_the_frames():
    torch.manual_seed(0)
    classifier, frames = torch.nn.Linear(8, 1200), torch.randn(2, 9, 8, requires_grad=True)
    labels, trained = Labels.of([[900, 5, 5], [77]], [True] * 2), torch.tensor([0, 1100, 5, 900])

    def results(losses):
        of_frames, *rows = torch.autograd.grad(losses.sum(), [frames, *classifier.parameters()])
        return losses, of_frames, *(gradient[trained] for gradient in rows)

    ours = classified_losses(frames, classifier, labels, trained=trained)
    torch.testing.assert_close(results(ours), results(ctc_losses(classifier(frames), labels)))
