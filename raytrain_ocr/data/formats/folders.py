"""Reads the formats in which an image's file name says where its label is."""

import posixpath
import re
from collections.abc import Iterator

from raytrain_ocr.data.formats.folder_files import files_below, folders_in, names_in
from raytrain_ocr.data.formats.image_paths import fits_name
from raytrain_ocr.data.formats.source import Source, is_image, split_in, stem_of
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

MATCHING = ".matching.txt"


def read_pairs(source: Source) -> Iterator[Sample]:
    """Reads `X.gt.txt` or `X.txt` as the label of `X.png`, or of an image such as `X.nrm.png`."""
    files = files_below(source.place)
    suffix = ".gt.txt" if any(name.endswith(".gt.txt") for name in files) else ".txt"
    texts = {name.removesuffix(suffix): name for name in files if name.endswith(suffix)}
    unpaired = dict(texts)

    for image in filter(is_image, files):
        stem = posixpath.splitext(image)[0]
        stem = stem if stem in texts else posixpath.splitext(stem)[0]
        unpaired.pop(stem, None)
        # An image without a label still makes a sample, so that the audit counts and names it.
        label = source.text(source.place / texts[stem]) if stem in texts else ""
        yield Sample(image, label, image=source.place / image)
    # An image's type is detected from its bytes, so a file with any suffix, or none, is tried too.
    others = {posixpath.splitext(name)[0]: name for name in files if not name.endswith(".txt")}
    for stem, name in unpaired.items():
        file = source.place / others.get(stem, f"{stem}.png")
        yield Sample(name, source.text(source.place / name), image=file)


def read_numbered(source: Source) -> Iterator[Sample]:
    """Reads pix2tex's format, in which line N of the file, counted from 0, labels `N.png`.

    Lines without an image are left out, because they may belong to another split's folder.
    """
    folders = numbered_folders(source)
    own = stem_of(source.place.name)
    fitting = [
        folder
        for folder in folders
        # pix2tex's `math.txt` serves all splits. The file of one split labels no other's images.
        if folder in (source.root, source.place.parent)
        or fits_name(folder.name, own)
        or not split_in(own)
    ]
    if len(fitting) != 1:
        found = f". There are such images in {', '.join(f.name for f in folders)}" * bool(folders)
        raise InputError(
            f"Set data.root to the folder of numbered images that {source.place} labels{found}."
        )
    lines = source.text().removesuffix("\n").split("\n")
    numbers = {name: int(stem_of(name)) for name in filter(_is_numbered, names_in(fitting[0]))}
    # im2latex's `val.matching.txt`, beside `val.formulas.txt`, gives each image's line.
    matching = source.place.parent / f"{source.place.name.split('.')[0]}{MATCHING}"
    if matching.exists():
        listed = {name: int(n) for name, n in re.findall(r"(\S+) (\d+)", source.text(matching))}
        if unlisted := numbers.keys() - listed.keys():
            raise InputError(f"{fitting[0] / min(unlisted)} has no line in {matching}.")
        numbers = listed
    if unused := sorted({n for n, line in enumerate(lines) if line.strip()} - {*numbers.values()}):
        source.log_once(
            f"Leaving out the lines of {source.place} that have no image in {fitting[0]}: "
            f"{len(unused):,}, such as {', '.join(f'line {n + 1}' for n in unused[:5])}."
        )
    for name in sorted(numbers, key=numbers.__getitem__):
        number, image = numbers[name], fitting[0] / name
        if number >= len(lines):
            raise InputError(f"{image} has no line in {source.place}, which has {len(lines):,}.")
        yield Sample(image.name, lines[number], number + 1, image)


def numbered_folders(source: Source) -> list[Location]:
    """Returns the folders that hold numbered images: `data.root`, or those near the label file."""
    here = source.place.parent
    nearby = [source.root] if source.root else [here, *folders_in(here)]
    return [folder for folder in nearby if any(map(_is_numbered, names_in(folder)))]


def _is_numbered(name: str) -> bool:
    return is_image(name) and stem_of(name).isdecimal()
