"""The `synthetic` source: lines of text that are rendered, not read."""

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
from raytrain_ocr.data.synth.texts import Writer
from raytrain_ocr.data.synth.typesetting import typeset
from raytrain_ocr.errors import InputError
from raytrain_ocr.unicode_text import is_visible
from raytrain_ocr.vocab import Vocabulary

log = logging.getLogger(__name__)

TRIES = 200
CHUNK = 250


def render_lines(
    count: int,
    seed: int,
    data: DataConfig,
    dictionary: Sequence[str] | None,
    texts: Sequence[str],
    vocab: Vocabulary,
) -> Iterator[Sample]:
    """Lines like `texts`; without any, strings of the dictionary's entries, or else English."""
    available = fonts.find(["bundled"] if data.synthetic_style == "plain" else data.synthetic_fonts)
    writer = Writer(dictionary, texts, space=data.space is not False or not dictionary)
    _check_coverage(writer.alphabet, available, data)
    log.info(f"Rendering {count:,} lines of text in {len(available):,} fonts.")
    files = [font.file for font in available]
    render = partial(_rendered, seed, data.synthetic_style, vocab, writer, files)
    chunks = (range(count)[start : start + CHUNK] for start in range(0, count, CHUNK))
    for samples in in_parallel(render, chunks):
        yield from samples


def _rendered(
    seed: int, style: str, vocab: Vocabulary, writer: Writer, files: list[Path], indices: range
) -> list[Sample]:
    """Each line has its own seed, so the result does not depend on the number of processes."""
    available, samples = [font for file in files if (font := fonts.load(file))], []
    for index in indices:
        rng = random.Random(f"{seed}/{index}")
        label, shown, able = _drawable_line(writer, available, rng)
        direction = vocab.direction_of(shown)
        if style == "plain":
            image = plain.draw(shown, rng.choice(able), direction, rng)
            quality = rng.randint(50, 95)
        else:
            font, scene = fonts.choose(able, rng), style == "scene"
            image = worn.draw(typeset(shown, font, direction, rng), rng, scene)
            quality = rng.randint(30, 90)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality, comment=RENDERED)
        samples.append(Sample(f"images/{index:07d}.jpg", label, image=file.getvalue()))
    return samples


def _drawable_line(
    writer: Writer, available: list[fonts.Font], rng: random.Random
) -> tuple[str, str, list[fonts.Font]]:
    for _ in range(TRIES):
        label, shown = writer.line(rng)
        if is_visible(shown) and (able := fonts.able_to_draw(shown, available)):
            return label, shown, able
    raise InputError(
        f"No one font has all the characters of lines such as {label[:40]!r}. Add a folder of "
        "fonts that do to data.synthetic_fonts."
    )


def _check_coverage(alphabet: list[str], available: list[fonts.Font], data: DataConfig) -> None:
    missing = [token for token in alphabet if not fonts.able_to_draw(token, available)]
    if not missing:
        return
    fact = f"No font can draw {len(missing):,} of the characters, such as {' '.join(missing[:5])}."
    if data.synthetic_style == "plain":
        raise InputError(f"{fact} Set data.synthetic_style=document, which takes more fonts.")
    if len(missing) > len(alphabet) / 2:
        raise InputError(f"{fact} Install one that can, or add its folder to data.synthetic_fonts.")
    log.warning(f"{fact} Synthetic lines go without them.")
