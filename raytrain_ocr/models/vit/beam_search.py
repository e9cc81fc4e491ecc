"""Batched beam search over a cached decoder. A width of 1 is greedy decoding."""

import logging
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.config import VitConfig
from raytrain_ocr.errors import first_line
from raytrain_ocr.models.cuda_graph import CudaRecorder, Recorder, Work
from raytrain_ocr.models.recognizer import Outputs, Prediction
from raytrain_ocr.models.vit.decoder import Decoder
from raytrain_ocr.vocab import BLANK, Vocabulary

log = logging.getLogger(__name__)

# Asking which images are done makes the host wait for the device, so it is not asked every step.
CHECK_EVERY = 8
FIRST_CAPACITY = 32
IMPOSSIBLE = -1e30

Found = tuple[list[int], float]


class GraphFault(Exception):
    """The step could not be recorded, or its replay differs from the plain step."""


class BeamSearchDecoder:
    """The ViT's text decoder. On a GPU it uses CUDA graphs, until one of them fails."""

    def __init__(self, decoder: Decoder, config: VitConfig, vocab: Vocabulary) -> None:
        self.decoder, self.vocab = decoder, vocab
        self.width, self.max_tokens = config.beam, config.max_tokens
        self._use_graphs = True

    def __call__(self, outputs: Outputs) -> list[Prediction]:
        """Decodes patches of (batch, patches, dim) with their mask of (batch, patches)."""
        patches, attention_mask = outputs
        record = CudaRecorder() if patches.is_cuda and self._use_graphs else None
        try:
            best = beam_search(
                self.decoder, patches, attention_mask, self.width, self.max_tokens, record
            )
        except GraphFault as error:
            log.warning(f"Decoding without CUDA graphs, and so slower: {error}.")
            self._use_graphs = False
            return self(outputs)
        return [Prediction(self.vocab.decode(ids), probability) for ids, probability in best]


def beam_search(
    decoder: Decoder,
    patches: Tensor,
    attention_mask: Tensor,
    width: int,
    max_tokens: int,
    record: Recorder | None = None,
) -> list[Found]:
    """Each image's likeliest tokens, at most `max_tokens` of them, and their probability.

    With `record`, a token costs one replay. The step is recorded again whenever the cache grows.
    """
    beams = _Beams(decoder, patches, attention_mask, width)
    found: dict[int, Found] = {}
    advance: Work = beams.advance
    for length in range(1, max_tokens + 1):
        if length > beams.capacity:
            beams.grow(min(max(2 * beams.capacity, FIRST_CAPACITY), max_tokens))
            advance = _recorded(beams, record) if record else beams.advance
        advance()
        if length % CHECK_EVERY and length < max_tokens:
            continue
        # Scores only fall, so once the leader has ended nothing can overtake it.
        done = beams.ended[:, 0] | (length == max_tokens)
        # A graph needs its shapes, so images that are done leave only when it is replaced anyway.
        if not record or length == beams.capacity or done.all():
            found |= beams.take(done)
        if len(found) == len(patches):
            break
    return [found[image] for image in range(len(patches))]


class _Beams:
    """The hypotheses of the images that are left. `advance` changes them in place."""

    def __init__(
        self, decoder: Decoder, patches: Tensor, attention_mask: Tensor, width: int
    ) -> None:
        device, count = patches.device, len(patches)
        self.decoder, self.attention_mask, self.width, self.capacity = (
            decoder,
            attention_mask,
            width,
            0,
        )
        self.caches = [layer.new_cache(patches, width) for layer in decoder.layers]
        self.images = torch.arange(count, device=device)
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.tokens = torch.full((count, width, 1), BLANK, device=device)  # From the start token.
        self.scores = torch.full((count, width), IMPOSSIBLE, device=device)
        self.scores[:, 0] = 0
        self.ended = torch.zeros_like(self.scores, dtype=torch.bool)
        self.only_end = torch.full((decoder.classifier.out_features,), IMPOSSIBLE, device=device)
        self.only_end[BLANK] = 0

    def advance(self) -> Tensor:
        """Adds one token to each hypothesis, and returns the scores."""
        newest, classes = self.tokens.index_select(2, self.position)[:, :, 0], len(self.only_end)
        logits = self.decoder.step(newest, self.position, self.caches, self.attention_mask).float()
        # A diverged model's NaN ends the text at once, at probability 0.
        log_probs = logits.log_softmax(2)
        log_probs = torch.where(log_probs.isnan(), self.only_end - 1e9, log_probs)
        log_probs = torch.where(self.ended[:, :, None], self.only_end, log_probs)
        scores, choices = (self.scores[:, :, None] + log_probs).flatten(1).topk(self.width)
        if self.width > 1:
            first_rows = self.width * torch.arange(len(scores), device=scores.device)[:, None]
            parents = (first_rows + choices // classes).flatten()
            for rows in self._by_hypothesis():
                rows.copy_(rows.index_select(0, parents))
        following = choices % classes
        self.tokens.index_copy_(2, self.position.add_(1), following[:, :, None])
        self.ended.copy_(following == BLANK)
        self.scores.copy_(scores)
        return scores

    def grow(self, capacity: int) -> None:
        more, self.capacity = capacity - self.capacity, capacity
        self.tokens = F.pad(self.tokens, (0, more), value=BLANK)
        for cache in self.caches:
            cache.grow(more)

    def take(self, done: Tensor) -> dict[int, Found]:
        """Removes these images, and returns the leader of each."""
        leaders = (self.images[done], self.tokens[done, 0, 1:], self.scores[done, 0].exp())
        found = {
            image: (list(takewhile(lambda index: index != BLANK, ids)), probability)
            for image, ids, probability in zip(*(part.tolist() for part in leaders), strict=True)
        }
        if found:
            going = ~done
            self.images, self.tokens, self.scores, self.ended, self.attention_mask = (
                part[going]
                for part in (self.images, self.tokens, self.scores, self.ended, self.attention_mask)
            )
            for cache in self.caches:
                cache.keep_images(going)
                cache.keep_hypotheses(going.repeat_interleave(self.width))
        return found

    def state(self) -> list[Tensor]:
        return [self.position, self.scores, self.ended, *self._by_hypothesis()]

    def _by_hypothesis(self) -> list[Tensor]:
        cached = (part for cache in self.caches for part in (cache.keys, cache.values))
        return [self.tokens.flatten(0, 1), *cached]


def _recorded(beams: _Beams, record: Recorder) -> Work:
    """The next step is made both ways and compared. The beams are left as they were."""
    state = beams.state()
    before = [tensor.clone() for tensor in state]

    def rewind() -> None:
        for tensor, saved in zip(state, before, strict=True):
            tensor.copy_(saved)

    expected = beams.advance()
    rewind()
    try:
        replay = record(beams.advance)
    except Exception as error:  # No memory, or an old driver.
        raise GraphFault(f"recording failed ({first_line(error)})") from None
    rewind()
    replay()
    if not torch.allclose(beams.scores, expected, rtol=1e-2, atol=1e-2):
        raise GraphFault("the replayed scores differ from the plain ones")
    rewind()
    return replay
