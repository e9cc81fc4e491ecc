"""Batched beam search over a decoder with a key-value cache. A width of 1 is greedy decoding."""

import logging
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.decoding.decoded import Decoded, Hypothesis, Outputs, generated, until_end
from raytrain_ocr.errors import first_line
from raytrain_ocr.models.vit.decoder import Decoder
from raytrain_ocr.models.vit.family import VitConfig
from raytrain_ocr.networks.cuda_graph import CudaRecorder, Recorder, Work
from raytrain_ocr.text.vocab import BLANK, Vocabulary

log = logging.getLogger(__name__)

# Checking which images are done makes the host wait for the device, so not every step checks.
CHECK_EVERY = 8
FIRST_CAPACITY = 32  # The positions in the key-value cache at first. It doubles when it is full.
IMPOSSIBLE = -1e30  # Stands for log(0). It is finite, so that arithmetic on it gives no NaN.


class BeamStep(NamedTuple):
    """The hypotheses that survive one step, best first. Each tensor is (images, width)."""

    scores: Tensor  # The log-probability of the whole hypothesis.
    tokens: Tensor  # The token that it gains.
    # The hypothesis that it continues, as an index into (images * width). Greedy search has none.
    parents: Tensor | None


class GraphError(Exception):
    """The step could not be recorded as a CUDA graph, or its replay differs from the eager step."""


def beam_step(logits: Tensor, scores: Tensor, ended: Tensor, end_log_probs: Tensor) -> BeamStep:
    """Extends each hypothesis by every token, and keeps the best `width` for each image.

    Both `beam_search` and the exported ONNX graph run this function, so it must not branch on the
    number of images or read a value on the host.

    Args:
        logits: (images, width, classes), for the next token of each hypothesis.
        scores: (images, width), the log-probability of each hypothesis so far.
        ended: (images, width), whether a hypothesis already has its end token.
        end_log_probs: (classes,), from `end_only_log_probs`.
    """
    images, width, classes = logits.shape
    log_probs = logits.float().log_softmax(2)
    # The NaN of a diverged model ends the text at once, with probability 0.
    log_probs = torch.where(log_probs.isnan(), end_log_probs - 1e9, log_probs)
    log_probs = torch.where(ended[:, :, None], end_log_probs, log_probs)
    scores, choices = (scores[:, :, None] + log_probs).flatten(1).topk(width)
    parents = None
    if width > 1:
        parents = width * torch.arange(images, device=scores.device)[:, None] + choices // classes
    return BeamStep(scores, choices % classes, parents)


def initial_scores(images: int, width: int, device: torch.device) -> Tensor:
    """Returns (images, width). Only one hypothesis is possible, or all would be the same."""
    scores = torch.where(torch.arange(width, device=device) == 0, 0.0, IMPOSSIBLE)
    return scores + torch.zeros(images, 1, device=device)


def end_only_log_probs(classes: int, device: torch.device) -> Tensor:
    """Returns (classes,) log-probabilities that allow only the end token, BLANK."""
    return torch.where(torch.arange(classes, device=device) == BLANK, 0.0, IMPOSSIBLE)


class BeamSearchDecoder:
    """The ViT's text decoder. On a GPU it uses CUDA graphs, until one of them fails."""

    def __init__(self, decoder: Decoder, config: VitConfig, vocab: Vocabulary) -> None:
        self.decoder, self.vocab = decoder, vocab
        self.width, self.max_tokens = config.beam, config.max_tokens
        self._use_graphs = True

    @torch.no_grad()
    def __call__(self, outputs: Outputs, with_tokens: bool = False) -> list[Decoded]:
        """Decodes patches of (batch, patches, dim) with their mask of (batch, patches)."""
        patches, attention_mask = outputs
        record = CudaRecorder() if patches.is_cuda and self._use_graphs else None
        try:
            best = beam_search(
                self.decoder, patches, attention_mask, self.width, self.max_tokens, record
            )
        except GraphError as error:
            log.warning(f"Decoding without CUDA graphs, and so slower: {error}.")
            self._use_graphs = False
            return self(outputs, with_tokens)
        ids, probabilities = zip(*best, strict=True)
        of_tokens = self._token_probabilities(ids, outputs) if with_tokens else repeat(())
        return list(map(generated, repeat(self.vocab), ids, probabilities, of_tokens))

    def _token_probabilities(
        self, texts: Sequence[list[int]], outputs: Outputs
    ) -> list[list[float]]:
        """The search keeps only each hypothesis's total, so one more pass scores its tokens."""
        ids = Labels.of(texts, [True] * len(texts)).ids.to(outputs[0].device)
        logits = self.decoder(F.pad(ids, (1, 0), value=BLANK)[:, :-1], *outputs)
        each = logits.float().softmax(2).gather(2, ids[..., None])[..., 0]
        return list(each.nan_to_num(0).tolist())


def beam_search(
    decoder: Decoder,
    patches: Tensor,
    attention_mask: Tensor,
    width: int,
    max_tokens: int,
    record: Recorder | None = None,
) -> list[Hypothesis]:
    """Finds the most likely text of each image.

    Args:
        decoder: The transformer decoder.
        patches: (images, patches, dim), from the encoder.
        attention_mask: (images, patches), False for padding.
        width: The number of hypotheses kept for each image.
        max_tokens: The length at which a text is cut off.
        record: Records the step as a CUDA graph, so that a token costs one replay. The step is
            recorded again whenever the cache grows.

    Returns:
        The best hypothesis of each image.

    Raises:
        GraphError: If a graph cannot be used. The caller can try again without `record`.
    """
    beams = _Beams(decoder, patches, attention_mask, width)
    found: dict[int, Hypothesis] = {}
    advance: Work = beams.advance
    for length in range(1, max_tokens + 1):
        if length > beams.capacity:
            beams.grow(min(max(2 * beams.capacity, FIRST_CAPACITY), max_tokens))
            advance = _record_step(beams, record) if record else beams.advance
        advance()
        if length % CHECK_EVERY and length < max_tokens:
            continue
        # Scores only fall, so no hypothesis can overtake a best one that has ended.
        done = beams.ended[:, 0] | (length == max_tokens)
        # A graph has fixed shapes, so finished images leave only when it is replaced anyway.
        if not record or length == beams.capacity or done.all():
            found |= beams.pop(done)
        if len(found) == len(patches):
            break
    return [found[image] for image in range(len(patches))]


class _Beams:
    """The hypotheses of the unfinished images. `advance` works in place, as a graph requires."""

    def __init__(
        self, decoder: Decoder, patches: Tensor, attention_mask: Tensor, width: int
    ) -> None:
        device, count = patches.device, len(patches)
        self.decoder, self.attention_mask, self.width = decoder, attention_mask, width
        self.capacity = 0
        self.caches = [layer.new_cache(patches, width) for layer in decoder.layers]
        self.images = torch.arange(count, device=device)
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.tokens = torch.full((count, width, 1), BLANK, device=device)  # Only the start token.
        self.scores = initial_scores(count, width, device)
        self.ended = torch.zeros_like(self.scores, dtype=torch.bool)
        self.end_log_probs = end_only_log_probs(decoder.classifier.out_features, device)

    def advance(self) -> Tensor:
        """Adds one token to each hypothesis, and returns the scores, (images, width)."""
        newest = self.tokens.index_select(2, self.position)[:, :, 0]
        logits = self.decoder.step(newest, self.position, self.caches, self.attention_mask)
        step = beam_step(logits, self.scores, self.ended, self.end_log_probs)
        if step.parents is not None:
            for rows in self._by_hypothesis():
                rows.copy_(rows.index_select(0, step.parents.flatten()))
        self.tokens.index_copy_(2, self.position.add_(1), step.tokens[:, :, None])
        self.ended.copy_(step.tokens == BLANK)
        self.scores.copy_(step.scores)
        return step.scores

    def grow(self, capacity: int) -> None:
        """Makes room for `capacity` tokens in each hypothesis."""
        more, self.capacity = capacity - self.capacity, capacity
        self.tokens = F.pad(self.tokens, (0, more), value=BLANK)
        for cache in self.caches:
            cache.grow(more)

    def pop(self, done: Tensor) -> dict[int, Hypothesis]:
        """Removes the images where `done`, (images,), is set. Returns their best hypotheses."""
        best = (self.images[done], self.tokens[done, 0, 1:], self.scores[done, 0].exp())
        found = {
            image: Hypothesis(until_end(ids), probability)
            for image, ids, probability in zip(*(part.tolist() for part in best), strict=True)
        }
        if found:
            unfinished = ~done
            self.images, self.tokens, self.scores, self.ended, self.attention_mask = (
                part[unfinished]
                for part in (self.images, self.tokens, self.scores, self.ended, self.attention_mask)
            )
            for cache in self.caches:
                cache.keep_images(unfinished)
                cache.keep_hypotheses(unfinished.repeat_interleave(self.width))
        return found

    def state(self) -> list[Tensor]:
        """Returns every tensor that `advance` changes."""
        return [self.position, self.scores, self.ended, *self._by_hypothesis()]

    def _by_hypothesis(self) -> list[Tensor]:
        """Returns the tensors whose first dimension is images * width."""
        cached = (part for cache in self.caches for part in (cache.keys, cache.values))
        return [self.tokens.flatten(0, 1), *cached]


def _record_step(beams: _Beams, record: Recorder) -> Work:
    """Records `advance`, and checks one replay against the eager step. Restores the beams."""
    state = beams.state()
    before = [tensor.clone() for tensor in state]

    def restore() -> None:
        for tensor, saved in zip(state, before, strict=True):
            tensor.copy_(saved)

    expected = beams.advance()
    restore()
    try:
        replay = record(beams.advance)
    except Exception as error:  # For example, too little memory or an old driver.
        raise GraphError(f"recording failed ({first_line(error)})") from None
    restore()
    replay()
    if not torch.allclose(beams.scores, expected, rtol=1e-2, atol=1e-2):
        raise GraphError("the replayed scores differ from the plain ones")
    restore()
    return replay
