"""Batched beam search over a cached decoder. A width of 1 is greedy decoding."""

from itertools import takewhile

import torch
from torch import Tensor

from raytrain_ocr.models.decoder import Decoder
from raytrain_ocr.vocab import BLANK

# Asking which images are done makes the host wait for the device, so it is not asked every step.
CHECK_EVERY = 8
IMPOSSIBLE = -1e30


def beam_search(
    decoder: Decoder, patches: Tensor, visible: Tensor, width: int, max_tokens: int
) -> list[tuple[list[int], float]]:
    """Each image's likeliest tokens, at most `max_tokens` of them, and their probability."""
    device = patches.device
    caches = [layer.new_cache(patches, width) for layer in decoder.layers]
    images = torch.arange(len(patches), device=device)
    tokens = torch.full((len(images), width, 1), BLANK, device=device)
    scores = torch.full((len(images), width), IMPOSSIBLE, device=device)
    scores[:, 0] = 0
    ended = torch.zeros_like(scores, dtype=torch.bool)
    only_end = torch.full((decoder.classifier.out_features,), IMPOSSIBLE, device=device)
    only_end[BLANK] = 0
    found: dict[int, tuple[list[int], float]] = {}

    for position in range(max_tokens):
        logits = decoder.step(tokens[:, :, -1], position, caches, visible).float()
        # A diverged model's NaN ends the text at once, at probability 0.
        log_probs = logits.log_softmax(2)
        log_probs = torch.where(log_probs.isnan(), only_end - 1e9, log_probs)
        log_probs = torch.where(ended[:, :, None], only_end, log_probs)
        scores, choices = (scores[:, :, None] + log_probs).flatten(1).topk(width)
        following = choices % len(only_end)
        if width > 1:
            first_rows = width * torch.arange(len(images), device=device)[:, None]
            parents = (first_rows + choices // len(only_end)).flatten()
            tokens = tokens.flatten(0, 1)[parents].view(tokens.shape)
            for cache in caches:
                cache.keep_hypotheses(parents)
        tokens = torch.cat([tokens, following[:, :, None]], 2)
        ended = following == BLANK

        last = position == max_tokens - 1
        if (position + 1) % CHECK_EVERY and not last:
            continue
        # Scores only fall, so once the leader has ended nothing can overtake it.
        done = ended[:, 0] | last
        finished = (images[done], tokens[done, 0, 1:], scores[done, 0].exp())
        for image, ids, probability in zip(*(part.tolist() for part in finished), strict=True):
            found[image] = list(takewhile(lambda index: index != BLANK, ids)), probability
        if done.all():
            break
        if done.any():
            going = ~done
            images, tokens, scores, ended, visible = (
                part[going] for part in (images, tokens, scores, ended, visible)
            )
            for cache in caches:
                cache.keep_images(going)
                cache.keep_hypotheses(going.repeat_interleave(width))
    return [found[image] for image in range(len(patches))]
