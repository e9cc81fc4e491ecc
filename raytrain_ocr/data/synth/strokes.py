"""Draws made-up characters from strokes, in the manner of Chinese ones. It needs no font."""

import random
from collections.abc import Iterator

import cv2
import numpy as np

from raytrain_ocr.data.synth.typesetting import BASELINE, EM, HEIGHT, Ink

Point = tuple[float, float]  # (x, y), from 0 to 1 within a component.
# Two points make a straight stroke, and three a curved one. The flag is True for a heavy stroke.
Stroke = tuple[list[Point], bool]
Box = tuple[
    float, float, float, float
]  # Left, top, width and height, with a character as the unit.

_ZOOM = 4  # Strokes are drawn this much larger and then shrunk, which smooths them.
_SPLIT_CHANCES = (0.85, 0.55)  # That a character has two components, and that a component has.


def draw_characters(count: int, rng: random.Random) -> Ink:
    """Returns a line of `count` characters, laid out as `typeset` does."""
    size, top = EM * _ZOOM, (BASELINE - 0.85 * EM) * _ZOOM
    advance, heavy = size * rng.uniform(1, 1.15), rng.uniform(1.6, 3) * _ZOOM
    light = heavy * rng.choice([1, 0.5, 0.5])  # Many typefaces have thin horizontal strokes.
    ink = np.zeros((HEIGHT * _ZOOM, int(advance * count) + 2 * size), np.uint8)
    for index in range(count):
        for left, upper, width, height in _components((0, 0, 1, 1), rng):
            for points, is_heavy in _strokes(width, height, rng):
                inner = _curve(points) * (0.84, 0.88) + (0.08, 0.06)
                path = (inner * (width, height) + (left, upper)) * size
                path += (size + index * advance, top)
                thickness = round(heavy if is_heavy else light)
                cv2.polylines(ink, [path.astype(np.int32)], False, 255, thickness)
    small = cv2.resize(ink, None, fx=1 / _ZOOM, fy=1 / _ZOOM, interpolation=cv2.INTER_AREA)
    return np.asarray(small, np.float32) / np.float32(255)


def _components(box: Box, rng: random.Random, depth: int = 0) -> Iterator[Box]:
    """Splits a box along its longer side, at most twice."""
    left, top, width, height = box
    if depth == len(_SPLIT_CHANCES) or rng.random() > _SPLIT_CHANCES[depth]:
        yield box
        return
    cut = rng.uniform(0.33, 0.6)
    halves = [
        (left, top, width, height * cut),
        (left, top + height * cut, width, height * (1 - cut)),
    ]
    if width > height * rng.uniform(0.8, 1.15):
        halves = [
            (left, top, width * cut, height),
            (left + width * cut, top, width * (1 - cut), height),
        ]
    for half in halves:
        yield from _components(half, rng, depth + 1)


def _strokes(width: float, height: float, rng: random.Random) -> Iterator[Stroke]:
    """Yields the strokes of one component: a box or some bars, and a few others across them."""
    bars, boxed = rng.randint(1, max(round(4.5 * height), 1)), rng.random() < 0.3
    if boxed:
        bottom = rng.choice([1, rng.uniform(0.4, 1)])
        yield from (([(x, 0), (x, bottom)], True) for x in (0.05, 0.95))
        yield from (
            ([(0.05, y), (0.95, y)], False) for y in np.linspace(0, 0.95 * bottom, bars + 1)
        )
    elif rng.random() < 0.75:
        for bar in range(bars):
            y, inset = (bar + rng.uniform(0.2, 0.7)) / bars, rng.choice([0, rng.uniform(0, 0.25)])
            yield [(inset, y), (1 - inset, y)], False
    for _ in range(rng.randint(0, 1) if boxed else rng.randint(2, 3)):
        yield from _crossing_strokes(width, height, rng)


def _crossing_strokes(width: float, height: float, rng: random.Random) -> list[Stroke]:
    x, y = rng.uniform(0.25, 0.75), rng.uniform(0, 0.5)
    end = rng.uniform(y + 0.3, 1)
    bend, dots = y + 0.7 * (end - y), rng.randint(1, 3)
    vertical = [(x, rng.choice([0, y])), (x, 1)]
    falling_left = [(x, y), (x - 0.1, bend), (0, end)]
    dot_starts = [
        ((n + 0.3) / dots, 1.6 * y) if width > height else (y, n / dots) for n in range(dots)
    ]
    kinds: list[list[list[Point]]] = [
        [vertical],
        [vertical, [(x, 1), (x - 0.2, 0.9)]],  # It ends in a hook.
        [falling_left],
        [falling_left, [(x, y + 0.1), (x + 0.15, bend), (1, end)]],
        [[(u, v), (u + 0.11 / width, v + 0.12 / height)] for u, v in dot_starts],
        [[(0.15, y), (0.85, y)], [(0.85, y), (rng.choice([0.85, 0.5]), 0.8), (x - 0.2, 1)]],
        [[(0.45, y), (0.35, 1.15), (1, 0.95)]],
    ]
    return [(points, True) for points in rng.choice(kinds)]


def _curve(points: list[Point]) -> np.ndarray:
    """Returns (count, 2) points along a line, or along a quadratic Bézier curve."""
    if len(points) == 2:
        return np.array(points)
    t = np.linspace(0, 1, 7)[:, None]
    return np.hstack([(1 - t) ** 2, 2 * t * (1 - t), t**2]) @ np.array(points)
