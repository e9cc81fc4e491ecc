"""Handles the formats that have one annotation file for each page, and finds those pages."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.folder_files import files_below, folders_in, images_by_name, names_in
from raytrain_ocr.data.formats.image_paths import fits_name
from raytrain_ocr.data.formats.pages.lines import PageLine
from raytrain_ocr.data.formats.source import Source, stem_of
from raytrain_ocr.data.images import (
    MAX_PAGE_BYTES,
    MAX_PAGE_PIXELS,
    UnreadableImage,
    frames_of,
    opened,
    read_image_file,
)
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_ANNOTATIONS = (".xml", ".hocr", ".html", ".htm", ".xhtml", ".txt", ".csv", ".tsv", ".json")
_KIND_OF_PAGE = re.compile(r"scans?|pages?|photos?|jpe?gs?|pngs?|tiff?s?|jp2s?", re.IGNORECASE)


class Page(NamedTuple):
    file: Location  # The annotations.
    lines: list[PageLine]
    image_name: str = ""  # As the file declares it.
    document: Element | None = None  # The root of an XML file.
    is_fallback: bool = False  # If True, it is skipped if an earlier file annotates its image.
    paths: tuple[str, ...] = ()  # Where its image is first looked for, from the file's folder.
    may_be_copy: bool = False  # Whether its source has both ALTO and PAGE files.
    is_one_of_many: bool = False  # If True, its image is not looked for by a bare or similar name.

    @property
    def frame(self) -> int | None:
        return self.lines[0].region.frame if self.lines else None


def annotation_files(source: Source, suffixes: tuple[str, ...]) -> list[Location]:
    """Returns the source itself or, for a folder, the files below it with these suffixes."""
    if not source.place.is_folder():
        return [source.place]
    names = files_below(source.place)
    return [source.place / name for name in names if name.lower().endswith(suffixes)]


def by_folder(files: Iterable[Location]) -> list[list[Location]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return list(folders.values())


def with_images(source: Source, pages: Iterable[Page]) -> Iterator[tuple[str, Location, Page]]:
    """Yields each page with a name of its own, and its image, which may not exist."""
    finder = ImageFinder(source)
    annotated_by: dict[Location, dict[int | None, Location]] = {}  # By image, and by frame.
    names, without_image = set[str](), []
    for page in pages:
        found = finder.find_page(page)
        if not found and page.may_be_copy and not page.image_name.strip():
            without_image.append(page.file.name)
            continue
        image = found or finder.expected(page.file, page.image_name)
        earlier = annotated_by.setdefault(image, {}) if found else {}
        if earlier and page.is_fallback and not _is_another_frame(image, page.frame, earlier):
            source.log_once(
                f"Pages of {source.place} that are annotated in two formats are read as "
                f"{source.format}. To choose, set data.format."
            )
            continue
        if earlier and not _is_another_frame(image, page.frame, earlier):
            other = earlier.get(page.frame) or next(iter(earlier.values()))
            if other == page.file:
                raise InputError(f"Two pages of {other} annotate {image}. Name each page's image.")
            raise InputError(
                f"{other} and {page.file} both annotate {image}. Give a folder that holds only "
                "one of them."
            )
        name = finder.short_name(image) + (f" (page {page.frame})" if earlier else "")
        name = f"{name} ({page.file})" if name in names else name
        names.add(name)
        earlier[page.frame] = page.file
        yield name, image, page
    source.warn_of(
        f"{source.place} has both ALTO and PAGE files. Those that name no image, and have none of "
        "their own name, are left out",
        without_image,
    )


def _is_another_frame(image: Location, frame: int | None, taken: Collection[int | None]) -> bool:
    """Returns whether the image has several frames, and no earlier page can be for this one."""
    if frame is None or None in taken or frame in taken:
        return False
    return len(taken) > 1 or _has_several_frames(image)


def _has_several_frames(file: Location) -> bool:
    try:
        with opened(read_image_file(file, MAX_PAGE_BYTES), MAX_PAGE_PIXELS) as image:
            return len(frames_of(image)) > 1
    except UnreadableImage:
        return True  # Its lines are reported as unreadable, with the reason.


class ImageFinder:
    """Finds a page's image by the name that its annotations declare, or else by their own name."""

    def __init__(self, source: Source) -> None:
        self.root = source.root
        self.base = source.place if source.place.is_folder() else source.place.parent
        self._images_in = lru_cache(1024)(lambda folder: images_by_name(names_in(folder)))
        self._folders_near = lru_cache(16)(self._list_folders_near)

    def find_page(self, page: Page) -> Location | None:
        """Works like `find`, but first tries the exact paths that the page's format gives."""
        start = self.root or page.file.parent
        paths = page.paths if page.is_one_of_many or not self.root else ()
        for path in filter(None, paths):
            folder, name = posixpath.split(path)
            place = _resolved(start / folder)
            if name in self._images_in(place):
                return place / self._images_in(place)[name]
        return None if page.is_one_of_many else self.find(page.file, page.image_name)

    def find(self, file: Location, declared: str = "") -> Location | None:
        declared = declared.strip().replace("\\", "/")
        folder, name = posixpath.split(declared)
        # An absolute path is from another computer, and a URL is never followed.
        if folder and not re.match(r"/|\w+:", folder):
            starts = (file.parent, file.parent.parent, file.parent.parent.parent)
            for start in [self.root] if self.root else starts:
                place = _resolved(start / folder)
                if found := self._images_in(place).get(name):
                    return place / found
        own = stem_of(file.name)
        keys = [name, stem_of(name), own, own.removeprefix("gt_"), re.sub(r"\.\D+$", "", own)]
        *trusted, others = self._folders_near(file.parent)
        for folders in (*trusted, others):
            for key in filter(None, keys):
                images = [f / self._images_in(f)[key] for f in folders if key in self._images_in(f)]
                if len(images) == 1 and folders is not others:
                    return images[0]
                if images:
                    raise InputError(
                        f"The page of {file} could be {' or '.join(map(str, images[:2]))}. Set "
                        "data.root to the folder of the images."
                    )
        return None

    def expected(self, file: Location, declared: str) -> Location:
        """Returns the path to show for an image that was not found."""
        name = re.split(r"[/\\]", declared.strip())[-1]
        name = (
            name
            if re.fullmatch(r"[^?]+\.[A-Za-z]\w*", name)
            else f"{stem_of(file.name).removeprefix('gt_')}.jpg"
        )
        return (self.root or file.parent) / name

    def short_name(self, image: Location) -> str:
        prefix = f"{self.root or self.base}/"
        return image.uri.removeprefix(prefix) if image.uri.startswith(prefix) else image.name

    def _list_folders_near(self, here: Location) -> list[list[Location]]:
        """Returns groups of folders in which to look, the likeliest first.

        The names of the last group do not fit. They may hold another split, with the same names.
        """
        if self.root:
            mirrored = _normalized(self.root / os.path.relpath(here.uri, self.base.uri))
            return [[mirrored], [mirrored.parent] * (mirrored != self.root), [self.root], []]
        if self._is_document(here):
            return [[here], []]
        own = set(_annotations_in(here))

        def may_hold_pages(folder: Location) -> bool:
            if not self._images_in(folder) or self._is_document(folder):
                return False
            return own.isdisjoint(_annotations_in(folder))

        children, siblings, uncles = map(folders_in, (here, here.parent, here.parent.parent))
        groups = (
            [folder for folder in children if _fits(folder, here)],
            [folder for folder in siblings if _fits(folder, here)],
            [folder / here.name for folder in uncles if _fits(folder, here.parent)],
            [*children, *siblings, *(folder / here.name for folder in uncles)],
        )
        return [[here], [here.parent], *(list(filter(may_hold_pages, group)) for group in groups)]

    def _is_document(self, folder: Location) -> bool:
        """Returns whether pages lie beside their annotations here.

        Page names such as `0001.jpg` recur, so one document never lends an image to another.
        """
        stems = (stem_of(name).removeprefix("gt_") for name in _annotations_in(folder))
        return any(stem in self._images_in(folder) for stem in stems)


def _fits(folder: Location, own: Location) -> bool:
    return fits_name(_KIND_OF_PAGE.sub("", folder.name), own.name)


def _annotations_in(folder: Location) -> list[str]:
    return [name for name in names_in(folder) if name.lower().endswith(_ANNOTATIONS)]


def _resolved(folder: Location) -> Location:
    """Removes each `..` from a path. After a link, it leads to the parent of the link's target."""
    plain = _normalized(folder)
    return plain if folder.remote or plain.real == folder.real else folder.real


def _normalized(place: Location) -> Location:
    scheme, separator, path = place.uri.rpartition("://")
    return Location(scheme + separator + posixpath.normpath(path))
