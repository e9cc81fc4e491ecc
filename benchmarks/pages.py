"""What many pages cost. A folder of annotated pages is repeated to each size, as links.

python benchmarks/pages.py FOLDER [PAGES ...]
"""

import resource
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from data import measure

from raytrain_ocr.data.formats.source import is_image


def repeat(folder: Path, count: int, target: Path) -> None:
    """Links each page, and the files with its stem, into a folder of their own."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    pages = [file.stem for file in files if is_image(file.name)]
    for number, stem in enumerate(islice(cycle(pages), count)):
        for file in (file for file in files if file.stem == stem):
            link = target / f"{number:05d}" / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def cost(*arguments: object) -> str:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    time_and_memory = measure("-m", "raytrain_ocr", "data", *arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{time_and_memory}, {seconds:.0f} CPU s"


def main(folder: Path, sizes: list[int]) -> None:
    print("| Pages | `data pack` | Size of the pack |\n|---|---|---|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            pages, shards = Path(scratch, "pages"), Path(scratch, "shards")
            repeat(folder, size, pages)
            pack = cost("pack", pages, shards)
            num_bytes = sum(file.stat().st_size for file in shards.iterdir())
            print(f"| {size:,} | {pack} | {num_bytes >> 20} MiB |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), [int(size) for size in sys.argv[2:]] or [100, 1000])
