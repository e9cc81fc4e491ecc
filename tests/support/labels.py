"""Small label lists, and what the data pipeline makes of them."""

from raytrain_ocr.training.plan import make_plan
from support import draw, packed, small_config, write_lines


def plan_of(config):
    return make_plan(config, packed(config))


def dictionary(folder, text):
    (folder / "dictionary.txt").write_bytes(text.encode())
    return str(folder / "dictionary.txt")


def vertical(folder, labels):
    lines = write_lines(folder, labels)
    for number, label in enumerate(labels):
        draw(label).rotate(-90, expand=True).save(folder / f"images/{number}.png")
    return lines


def vocabulary(folder, labels, **changes):
    return packed(small_config(folder, write_lines(folder, labels), **changes)).vocab
