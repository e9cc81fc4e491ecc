"""Print as a scanner or a camera sees it: badly inked, loosely cropped, small and noisy."""

import math
import random

import cv2
import numpy as np
from PIL import Image

from raytrain_ocr.data.synth.typesetting import BASELINE, EM, Ink


def draw(line: Ink, rng: random.Random, scene: bool) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(64))
    ink = _cropped(line, rng, scene)
    ink = _resized(ink, ink.shape[0], ink.shape[1] * math.exp(rng.uniform(-0.55, 0.15)))
    if not scene and rng.random() < 0.25:
        ink = _dotted(ink, rng)
    elif rng.random() < 0.75:
        ink = _reweighted(ink, rng)
    if not scene and rng.random() < 0.4:
        ink = _eroded(ink, rng, noise)
    scale = rng.uniform(0.3 if scene else 0.45, 1.1)
    ink = _resized(ink, max(ink.shape[0] * scale, 8), max(ink.shape[1] * scale, 4))
    if rng.random() < (0.8 if scene else 0.4):
        ink = _blurred(ink, rng.uniform(0.3, (1.9 if scene else 1.1) * scale))
    return _coloured(ink, rng, noise, scene)


def _cropped(ink: Ink, rng: random.Random, scene: bool) -> Ink:
    """To the ink or to the line's height, a little askew, and perhaps into the next line."""
    left, top, width, height = cv2.boundingRect((ink > 0.2).astype(np.uint8))
    bottom = top + height
    if rng.random() < 0.6 or height < EM / 2:
        top, bottom = min(top, BASELINE - round(0.76 * EM)), max(bottom, BASELINE + EM // 8)
    loose = EM * (0.25 if scene else rng.choice([0.1, 0.25]))
    before, after, above, below = (rng.uniform(-0.02 * EM, loose) for _ in range(4))
    size = (max(round(width + before + after), 4), round(bottom - top + above + below))
    slant = rng.gauss(0, 0.15 if scene else 0.03)
    tilt = rng.gauss(0, 0.12 if scene else 0.04) * EM / max(width, EM)
    x, y = left - before - slant * size[1] / 2, top - above - tilt * size[0] / 2

    def seen(source: Ink, down: float) -> Ink:
        matrix = np.array([[1, slant, x], [tilt, 1, y + down]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.asarray(cv2.warpAffine(source, matrix, size, flags=flags), np.float32)

    if rng.random() < 0.2:
        leading = rng.choice([-1, 1]) * (bottom - top + rng.uniform(0, 0.1) * EM)
        return np.maximum(seen(ink, 0), seen(ink[:, ::-1], leading))
    return seen(ink, 0)


def _reweighted(ink: Ink, rng: random.Random) -> Ink:
    """Bolder or lighter: where a blurred edge is cut decides how thick the stroke is."""
    soft = _blurred(ink, rng.uniform(0.6, 1.2))
    cut = rng.uniform(0.28, 0.65) * soft.max()
    return np.clip((soft - cut) * rng.uniform(2, 5) + 0.5, 0, 1) * np.minimum(soft * 8, 1)


def _dotted(ink: Ink, rng: random.Random) -> Ink:
    """The square dots of a thermal head, or the parted ones of a needle printer."""
    height, width = ink.shape
    dot = rng.uniform(1.3, 2.1)
    dots = _resized(ink, height / dot, width / dot)
    dots = (dots > rng.uniform(0.3, 0.5) * dots.max()).astype(np.float32)
    ink = np.asarray(cv2.resize(dots, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))
    if rng.random() < 0.2:
        ink *= 0.65 + 0.35 * np.cos(np.arange(height) * rng.uniform(1.6, 2.4))[:, None]
    return _blurred(ink, 0.6)


def _eroded(ink: Ink, rng: random.Random, noise: np.random.Generator) -> Ink:
    """Dead columns of the print head, and patches where the ink has not taken."""
    height, width = ink.shape
    dead = noise.random(width) < rng.uniform(0, 0.06)
    grain = rng.choice([2, 3, 6, 20])
    patches = _resized(
        noise.random((height // grain + 2, width // grain + 2), np.float32), *ink.shape
    )
    return (ink * ~dead * np.clip(1 + (patches - 0.6) * rng.uniform(0.5, 2), 0.15, 1)).astype(
        np.float32
    )


def _coloured(ink: Ink, rng: random.Random, noise: np.random.Generator, scene: bool) -> Image.Image:
    pixels: np.ndarray
    if scene:
        dark, light = noise.uniform(0, 100, 3), noise.uniform(110, 255, 3)
        paper, pen = rng.sample([dark, light], 2)
        shading = _resized(noise.uniform(0.7, 1.2, (2, 4)).astype(np.float32), *ink.shape)
        pixels = (paper + ink[..., None] * (pen - paper)) * shading[..., None]
    else:
        white = rng.choice([255, rng.uniform(170, 255)])
        pixels = white * (1 - ink * rng.uniform(0.3, 1.3))
    grain = rng.uniform(0, 0.15) * pixels.std() * noise.standard_normal(pixels.shape, np.float32)
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def _blurred(ink: Ink, sigma: float) -> Ink:
    return np.asarray(cv2.GaussianBlur(ink, (0, 0), sigma), np.float32)


def _resized(ink: Ink, height: float, width: float) -> Ink:
    method = cv2.INTER_AREA if height < ink.shape[0] else cv2.INTER_LINEAR
    size = (max(round(width), 1), max(round(height), 1))
    return np.asarray(cv2.resize(ink, size, interpolation=method), np.float32)
