"""Formats in which the images' own names say what their labels are."""

import posixpath
import re
from collections.abc import Iterator

from raytrain_ocr.data.formats.source import Source, files_below, is_image
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

MATCHING = ".matching.txt"
# MJSynth's `12_LABEL_345`, `LABEL_345`, and the whole name.
_NAME_PATTERNS = (r"\d+_([^_]+)_\d+", r"(.+)_\d+", r"(.*)")


def read_pairs(source: Source) -> Iterator[Sample]:
    """`X.gt.txt` or `X.txt`, beside `X.png` or an image such as `X.nrm.png`."""
    files = files_below(source.place)
    suffix = ".gt.txt" if any(name.endswith(".gt.txt") for name in files) else ".txt"
    texts = {name.removesuffix(suffix): name for name in files if name.endswith(suffix)}
    unpaired = dict(texts)

    def label_in(name: str) -> str:
        label = source.text(source.place / name).strip("\r\n")
        if "\n" in label:
            raise InputError(f"{source.place / name} holds several lines; a label is one.")
        return label

    for image in filter(is_image, files):
        stem = posixpath.splitext(image)[0]
        stem = stem if stem in texts else posixpath.splitext(stem)[0]
        unpaired.pop(stem, None)
        # Half a pair still makes a sample, so that the audit counts and names it.
        yield Sample(
            image, label_in(texts[stem]) if stem in texts else "", image=source.place / image
        )
    for stem, name in unpaired.items():
        yield Sample(name, label_in(name), image=source.place / f"{stem}.png")


def labels_in_names(images: list[str]) -> list[str]:
    """By the first pattern that fits every name."""
    for pattern in map(re.compile, _NAME_PATTERNS):
        if all(pattern.fullmatch(_stem(name)) for name in images):
            return [pattern.sub(r"\1", _stem(name), count=1) for name in images]
    return list(map(_stem, images))


def looks_labelled(images: list[str]) -> bool:
    """`cat_1.png` beside `dog_2.png` does; `img_1.png`, `7.png` and `page_3_crop_0.png` do not."""
    labels = labels_in_names(images)
    numbered = labels != list(map(_stem, images))
    return numbered and len(set(labels)) > 1 and sum("_" in x for x in labels) < len(labels) / 2


def read_names(source: Source) -> Iterator[Sample]:
    images = list(filter(is_image, files_below(source.place)))
    for name, label in zip(images, labels_in_names(images), strict=True):
        yield Sample(name, label, image=source.place / name)


def read_numbered(source: Source) -> Iterator[Sample]:
    """Line N, from 0, labels N.png. Other lines may belong to another split's folder."""
    folders = numbered_folders(source)
    if len(folders) != 1:
        found = (
            f": {', '.join(folder.name for folder in folders)} could each be it" if folders else ""
        )
        raise InputError(
            f"Set data.root to the folder of numbered images that {source.place} labels{found}."
        )
    lines = source.text().removesuffix("\n").split("\n")
    numbers = {f.name: int(_stem(f.name)) for f in folders[0].children() if _is_numbered(f.name)}
    # im2latex's `val.matching.txt`, beside `val.formulas.txt`, gives each image's line.
    matching = source.place.parent / f"{source.place.name.split('.')[0]}{MATCHING}"
    if matching.exists():
        listed = {name: int(n) for name, n in re.findall(r"(\S+) (\d+)", source.text(matching))}
        if unlisted := numbers.keys() - listed.keys():
            raise InputError(f"{folders[0] / min(unlisted)} has no line in {matching}.")
        numbers = listed
    for name in sorted(numbers, key=numbers.__getitem__):
        number, image = numbers[name], folders[0] / name
        if number >= len(lines):
            raise InputError(f"{image} has no line in {source.place}, which has {len(lines):,}.")
        yield Sample(image.name, lines[number].rstrip("\r"), number + 1, image)


def numbered_folders(source: Source) -> list[Location]:
    here = source.place.parent
    nearby = [source.root] if source.root else [here, *here.folders()]
    return [folder for folder in nearby if any(_is_numbered(f.name) for f in folder.children())]


def _is_numbered(name: str) -> bool:
    return is_image(name) and _stem(name).isdecimal()


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]
