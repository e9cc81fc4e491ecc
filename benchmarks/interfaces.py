"""Times one line, one wide line and a folder through each interface that users call.

python benchmarks/interfaces.py FOLDER MODEL [MODEL ...] [--images N]

A checkpoint is also served by MLflow, on a free port of this machine.
"""

import argparse
import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from raytrain_ocr import Reader
from raytrain_ocr.orchestration.pyfunc import save_model
from raytrain_ocr.runs.checkpoint import Checkpoint

PER_REQUEST = 256  # The images in each request to the server.
PROGRAMS = Path(sys.executable).parent
Read = Callable[[Path], object]  # It takes an image, or a folder of them.


def command(model: str) -> Read:
    program = [PROGRAMS / "raytrain-ocr", "predict", model]
    return lambda place: subprocess.run([*program, place], check=True, capture_output=True)


def files_of(place: Path) -> list[Path]:
    return sorted(place.iterdir()) if place.is_dir() else [place]


@contextmanager
def served(model: str, scratch: Path) -> Iterator[Read]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = save_model(Checkpoint.find(model), Path(tempfile.mkdtemp(dir=scratch)))
    options = ["-m", folder, "--env-manager", "local", "--port", str(port)]
    server = psutil.Popen(
        [PROGRAMS / "mlflow", "models", "serve", *options],
        env=os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"},
        cwd=scratch,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def read(place: Path) -> None:
        files = iter(files_of(place))
        while some := list(islice(files, PER_REQUEST)):
            records = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in some]
            body, kind = json.dumps({"dataframe_records": records}), "application/json"
            address = f"http://127.0.0.1:{port}/invocations"
            request = urllib.request.Request(address, body.encode(), {"Content-Type": kind})
            assert len(json.load(urllib.request.urlopen(request))["predictions"]) == len(some)

    try:
        while not any(
            c.laddr.port == port for c in psutil.net_connections() if c.status == "LISTEN"
        ):
            assert server.poll() is None, "The server has ended."
            time.sleep(0.2)
        yield read
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()


def seconds(read: Read, place: Path, budget: float = 1.5) -> float:
    """The median of as many calls as fit in the budget."""
    times = list[float]()
    while sum(times) < budget:
        began = time.perf_counter()
        read(place)
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def compare(source: Path, models: list[str], images: int, scratch: Path) -> None:
    files, folder = files_of(source), scratch / "images"
    by_ratio = sorted(files[:2000], key=lambda file: np.divide(*Image.open(file).size))
    line, wide = by_ratio[len(by_ratio) // 2], by_ratio[-1]
    folder.mkdir()
    for number, file in enumerate(islice(cycle(files), images)):
        (folder / f"{number}{file.suffix}").symlink_to(file.resolve())

    def row(model: str, interface: str, read: Read) -> None:
        read(line), read(wide)  # A warm-up.
        times = (f"{1000 * seconds(read, file):,.1f} ms" for file in (line, wide))
        speed = f"{images / seconds(read, folder):,.1f}"
        print(f"| {' | '.join([Path(model).name, interface, *times, speed])} |", flush=True)

    sizes = ("×".join(map(str, Image.open(file).size)) for file in (line, wide))
    print(f"| Model | Interface | {' | '.join(sizes)} | {images:,} images, per second |")
    print("|---|---|---|---|---|")
    for model in models:
        reader = Reader(model)
        row(model, "`predict`", command(model))
        row(model, "`Reader`", lambda place, reader=reader: reader.read(files_of(place)))
        if os.path.isdir(model):
            with served(model, scratch) as read:
                row(model, "MLflow", read)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, default=20_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        compare(given.folder, given.models, given.images, Path(temporary))
