"""Renders synthetic lines, each from a seed of its own."""

import io
import logging
import random
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.parallel import in_parallel
from raytrain_ocr.data.sample import RENDERED, Sample
from raytrain_ocr.data.synth import fonts, plain, worn
from raytrain_ocr.data.synth.texts import TextGenerator
from raytrain_ocr.data.synth.typesetting import typeset
from raytrain_ocr.errors import InputError
from raytrain_ocr.text.unicode import is_visible
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)

MAX_TRIES = 200
CHUNK = 250


def render_lines(
    count: int,
    seed: int,
    data: DataConfig,
    dictionary: Sequence[str] | None,
    texts: Sequence[str],
    vocab: Vocabulary,
) -> Iterator[Sample]:
    """Renders synthetic lines on all cores.

    Args:
        count: The number of lines.
        seed: Decides every line.
        data: The `data` section, which gives the style and the fonts.
        dictionary: The characters that may appear, or None for those of `texts`.
        texts: The lines to vary. Without any, the lines are random strings of the dictionary's
            entries, or English if there is no dictionary.
        vocab: Gives the direction of each line.

    Returns:
        Samples whose images are JPEG bytes.
    """
    available = fonts.find(["bundled"] if data.synthetic_style == "plain" else data.synthetic_fonts)
    generator = TextGenerator(dictionary, texts, space=data.space is not False or not dictionary)
    _check_coverage(generator.alphabet, available, data)
    log.info(f"Rendering {count:,} lines of text in {len(available):,} fonts.")
    files = [font.file for font in available]
    render = partial(_render_chunk, seed, data.synthetic_style, vocab, generator, files)
    chunks = (range(count)[start : start + CHUNK] for start in range(0, count, CHUNK))
    for samples in in_parallel(render, chunks):
        yield from samples


def _render_chunk(
    seed: int,
    style: str,
    vocab: Vocabulary,
    generator: TextGenerator,
    files: list[Path],
    indices: range,
) -> list[Sample]:
    """Renders lines, each from its own seed, so that the number of processes changes nothing."""
    available, samples = [font for file in files if (font := fonts.load(file))], []
    for index in indices:
        rng = random.Random(f"{seed}/{index}")
        label, shown, usable_fonts = _sample_drawable_line(generator, available, rng)
        direction = vocab.direction_of(shown)
        if style == "plain":
            image = plain.draw(shown, rng.choice(usable_fonts), direction, rng)
            quality = rng.randint(50, 95)
        else:
            font, scene = fonts.choose(usable_fonts, rng), style == "scene"
            image = worn.draw(typeset(shown, font, direction, rng), rng, scene)
            quality = rng.randint(30, 90)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality, comment=RENDERED)
        samples.append(Sample(f"images/{index:07d}.jpg", label, image=file.getvalue()))
    return samples


def _sample_drawable_line(
    generator: TextGenerator, available: list[fonts.Font], rng: random.Random
) -> tuple[str, str, list[fonts.Font]]:
    """Returns a label, the text that its image shows, and the fonts that can draw that text."""
    for _ in range(MAX_TRIES):
        label, shown = generator.line(rng)
        if is_visible(shown) and (usable_fonts := fonts.fonts_for_text(shown, available)):
            return label, shown, usable_fonts
    raise InputError(
        f"No one font has all the characters of lines such as {label[:40]!r}. Add a folder of "
        "fonts that do to data.synthetic_fonts."
    )


def _check_coverage(alphabet: list[str], available: list[fonts.Font], data: DataConfig) -> None:
    """Warns or raises InputError if there are characters that no font can draw."""
    missing = [token for token in alphabet if not fonts.fonts_for_text(token, available)]
    if not missing:
        return
    fact = f"No font can draw {len(missing):,} of the characters, such as {' '.join(missing[:5])}."
    if data.synthetic_style == "plain":
        raise InputError(f"{fact} Set data.synthetic_style=document, which takes more fonts.")
    if len(missing) > len(alphabet) / 2:
        raise InputError(f"{fact} Install one that can, or add its folder to data.synthetic_fonts.")
    log.warning(f"{fact} Synthetic lines will not contain them.")
