"""The `document` and `scene` styles, which add the flaws of printers, scanners and cameras."""

import math
import random

import cv2
import numpy as np
from PIL import Image

from raytrain_ocr.data.synth.typesetting import BASELINE, EM, Ink


def draw(line: Ink, rng: random.Random, scene: bool) -> Image.Image:
    """Returns the line badly inked, loosely cropped, small and noisy. A scene is RGB."""
    noise = np.random.default_rng(rng.getrandbits(64))
    ink = _crop(line, rng, scene)
    ink = _resize(ink, ink.shape[0], ink.shape[1] * math.exp(rng.uniform(-0.55, 0.15)))
    if not scene and rng.random() < 0.25:
        ink = _dot_matrix(ink, rng)
    elif rng.random() < 0.75:
        ink = _change_weight(ink, rng)
    if not scene and rng.random() < 0.4:
        ink = _erode(ink, rng, noise)
    scale = rng.uniform(0.3 if scene else 0.45, 1.1)
    ink = _resize(ink, max(ink.shape[0] * scale, 8), max(ink.shape[1] * scale, 4))
    if rng.random() < (0.8 if scene else 0.4):
        ink = _blur(ink, rng.uniform(0.3, (1.9 if scene else 1.1) * scale))
    return _to_image(ink, rng, noise, scene)


def _crop(ink: Ink, rng: random.Random, scene: bool) -> Ink:
    """Crops to the ink or to the line's height, a little skewed, at times into the next line."""
    left, top, width, height = cv2.boundingRect((ink > 0.2).astype(np.uint8))
    bottom = top + height
    if rng.random() < 0.6 or height < EM / 2:
        top, bottom = min(top, BASELINE - round(0.76 * EM)), max(bottom, BASELINE + EM // 8)
    max_margin = EM * (0.25 if scene else rng.choice([0.1, 0.25]))
    before, after, above, below = (rng.uniform(-0.02 * EM, max_margin) for _ in range(4))
    size = (max(round(width + before + after), 4), round(bottom - top + above + below))
    slant = rng.gauss(0, 0.15 if scene else 0.03)
    tilt = rng.gauss(0, 0.12 if scene else 0.04) * EM / max(width, EM)
    x, y = left - before - slant * size[1] / 2, top - above - tilt * size[0] / 2

    def warp(source: Ink, down: float) -> Ink:
        matrix = np.array([[1, slant, x], [tilt, 1, y + down]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.asarray(cv2.warpAffine(source, matrix, size, flags=flags), np.float32)

    if rng.random() < 0.2:
        leading = rng.choice([-1, 1]) * (bottom - top + rng.uniform(0, 0.1) * EM)
        return np.maximum(warp(ink, 0), warp(ink[:, ::-1], leading))
    return warp(ink, 0)


def _change_weight(ink: Ink, rng: random.Random) -> Ink:
    """Makes the strokes bolder or lighter, by blurring them and applying a soft threshold."""
    soft = _blur(ink, rng.uniform(0.6, 1.2))
    cut = rng.uniform(0.28, 0.65) * soft.max()
    return np.clip((soft - cut) * rng.uniform(2, 5) + 0.5, 0, 1) * np.minimum(soft * 8, 1)


def _dot_matrix(ink: Ink, rng: random.Random) -> Ink:
    """Imitates the square dots of a thermal printer, or the separate dots of a needle printer."""
    height, width = ink.shape
    dot = rng.uniform(1.3, 2.1)
    dots = _resize(ink, height / dot, width / dot)
    dots = (dots > rng.uniform(0.3, 0.5) * dots.max()).astype(np.float32)
    ink = np.asarray(cv2.resize(dots, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))
    if rng.random() < 0.2:
        ink *= 0.65 + 0.35 * np.cos(np.arange(height) * rng.uniform(1.6, 2.4))[:, None]
    return _blur(ink, 0.6)


def _erode(ink: Ink, rng: random.Random, noise: np.random.Generator) -> Ink:
    """Adds dead columns of the print head, and patches of faint ink."""
    height, width = ink.shape
    dead = noise.random(width) < rng.uniform(0, 0.06)
    grain = rng.choice([2, 3, 6, 20])
    patches = _resize(
        noise.random((height // grain + 2, width // grain + 2), np.float32), *ink.shape
    )
    coverage = np.clip(1 + (patches - 0.6) * rng.uniform(0.5, 2), 0.15, 1)
    return (ink * ~dead * coverage).astype(np.float32)


def _to_image(ink: Ink, rng: random.Random, noise: np.random.Generator, scene: bool) -> Image.Image:
    """Gives the ink and the background their colours, and adds noise."""
    pixels: np.ndarray
    if scene:
        dark, light = noise.uniform(0, 100, 3), noise.uniform(110, 255, 3)
        paper, text_colour = rng.sample([dark, light], 2)
        shading = _resize(noise.uniform(0.7, 1.2, (2, 4)).astype(np.float32), *ink.shape)
        pixels = (paper + ink[..., None] * (text_colour - paper)) * shading[..., None]
    else:
        white = rng.choice([255, rng.uniform(170, 255)])
        pixels = white * (1 - ink * rng.uniform(0.3, 1.3))
    grain = rng.uniform(0, 0.15) * pixels.std() * noise.standard_normal(pixels.shape, np.float32)
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def _blur(ink: Ink, sigma: float) -> Ink:
    return np.asarray(cv2.GaussianBlur(ink, (0, 0), sigma), np.float32)


def _resize(ink: Ink, height: float, width: float) -> Ink:
    method = cv2.INTER_AREA if height < ink.shape[0] else cv2.INTER_LINEAR
    size = (max(round(width), 1), max(round(height), 1))
    return np.asarray(cv2.resize(ink, size, interpolation=method), np.float32)
