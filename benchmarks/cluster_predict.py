"""Predicts many images on two Ray nodes, through an interrupted command and a killed node.

    .ci/sealed python benchmarks/cluster_predict.py MODEL FOLDER_OF_LINES [--images 200000]

Each node has one CPU. The command is killed at a quarter of the images and is repeated, and a node
is killed at half of them. Linux's inotify counts how often each file is opened.
"""

import argparse
import ctypes
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

import pandas
import psutil
import pyarrow.parquet as pq

from raytrain_ocr import Reader

ADDRESS, PORT = "127.0.0.1:6390", 6390
RAY = str(Path(sys.executable).with_name("ray"))
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
IN_OPEN, IN_QUEUE_OVERFLOW = 0x20, 0x4000


def make_images(lines, folder, count):
    """Returns the original of each new file."""
    originals = sorted(lines.iterdir())[:count]
    made = {
        str(folder / f"{number:08d}{original.suffix}"): original
        for number, original in zip(range(count), cycle(originals))
    }
    folder.mkdir()
    for file, original in made.items():
        shutil.copyfile(original, file)
    return made


def count_opens(folder):
    """Returns a counter of the names that any process opens from now on."""
    libc, opens = ctypes.CDLL(None), Counter()
    events = libc.inotify_init()
    assert libc.inotify_add_watch(events, bytes(folder), IN_OPEN) >= 0

    def listen():
        while data := os.read(events, 2**20):
            at = 0
            while at < len(data):
                _, mask, _, length = struct.unpack_from("iIII", data, at)
                name = data[at + 16 : at + 16 + length].rstrip(b"\0").decode()
                at += 16 + length
                if name or mask & IN_QUEUE_OVERFLOW:
                    opens[str(folder / name) if name else "overflow"] += 1
            time.sleep(0.05)

    threading.Thread(target=listen, daemon=True).start()
    return opens


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def node(log, *options):
    command = [RAY, "start", "--block", "--num-cpus=1", "--node-ip-address=127.0.0.1", *options]
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file, env=os.environ | UNBUFFERED)
    try:
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        yield process
    finally:
        kill_tree(process)


class Command:
    """A running `predict`, whose memory is sampled while it is waited for."""

    def __init__(self, model, images, out, *options, nodes=()):
        command = [sys.executable, "-m", "raytrain_ocr", "predict", model, images, *options]
        self.out, self.nodes, self.rows, self.memory = out, nodes, {}, []
        self.began = time.monotonic()
        self.process = psutil.Popen([*command, "--out", out, "--json"], stdout=subprocess.PIPE)

    def done(self):
        for file in set(self.out.glob("part-*")) - set(self.rows):
            self.rows[file] = pq.read_metadata(file).num_rows
        return sum(self.rows.values())

    def wait(self, until=float("inf")):
        while self.process.poll() is None and self.done() < until:
            with suppress(psutil.Error):
                below = (p for n in self.nodes if n.poll() is None for p in n.children(True))
                actors = [p for p in below if "_Actor" in " ".join(p.cmdline())]
                sizes = [p.memory_info().rss >> 20 for p in (self.process, *actors)]
                self.memory.append((self.done(), sizes[0], max(sizes[1:], default=0)))
            time.sleep(0.5)
        return time.monotonic() - self.began

    def finish(self):
        seconds = self.wait()
        assert self.process.returncode == 0
        return json.loads(self.process.stdout.read()), seconds

    def print_memory(self, total):
        print("  Done   Driver   Largest worker (peak MiB in each tenth)")
        for tenth in range(10):
            if rows := [row for row in self.memory if 10 * row[0] // total == tenth]:
                _, driver, worker = map(max, zip(*rows, strict=True))
                print(f"  {10 * tenth:>3}% {driver:>8} {worker:>8}")


def check(out, expected):
    table = pandas.read_parquet(out)
    counts = Counter(table["image"])
    repeated, lost = len(table) - len(counts), len(set(expected) - set(counts))
    wrong = sum(expected[i] != text for i, text in zip(table["image"], table["text"], strict=True))
    print(f"  {len(table):,} rows: {repeated} repeated, {lost} lost, {wrong} unlike Reader's text")
    assert not (repeated or lost or wrong or (out / "_UNFINISHED").exists())


def main(model, lines, total, scratch, failures_only):
    images = scratch / "images"
    made = make_images(lines, images, total)
    originals = sorted(set(made.values()))
    texts = dict(zip(originals, Reader(model).read(originals), strict=True))
    expected = {file: texts[original].text for file, original in made.items()}

    def speed(name, seconds):
        print(f"{name}: {seconds:.1f} s, {total / seconds:,.0f} images/s", flush=True)

    def unbroken(name, command):
        speed(name, command.finish()[1])
        check(command.out, expected)
        command.print_memory(total)

    if not failures_only:
        began = time.monotonic()
        plain = [sys.executable, "-m", "raytrain_ocr", "predict", model, images]
        subprocess.run(plain, stdout=subprocess.DEVNULL, check=True)
        speed("predict", time.monotonic() - began)
        unbroken("predict --out", Command(model, images, scratch / "alone"))

    subprocess.run([RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
    with ExitStack() as stack:
        head = ["--head", f"--port={PORT}", "--include-dashboard=false"]
        nodes = [
            stack.enter_context(node(scratch / "head.log", *head)),
            stack.enter_context(node(scratch / "other.log", f"--address={ADDRESS}")),
        ]

        def on_cluster(name):
            return Command(model, images, scratch / name, "--cluster", ADDRESS, nodes=nodes)

        if not failures_only:
            unbroken("predict --out --cluster", on_cluster("calm"))

        opens, first = count_opens(images), on_cluster("broken")
        seconds = first.wait(until=total / 4)
        assert first.process.poll() is None, "It ended too soon. Give more images."
        first.process.kill()
        time.sleep(2)
        saved, before = set(pandas.read_parquet(first.out)["image"]), opens.copy()
        second = on_cluster("broken")
        second.wait(until=max(total / 2, len(saved) + 1))
        assert second.process.poll() is None, "It ended too soon. Give more images."
        kill_tree(nodes[1])
        killed_at, (summary, rest) = second.done(), second.finish()
        speed("The same, with the command and then a node killed", seconds + rest)
        print(f"  They were killed after {len(saved):,} and {killed_at:,} images")
        assert summary["resumed"] == len(saved) and "overflow" not in opens
        check(second.out, expected)
        print(
            f"  Files opened more than once: {sum(n > 1 for n in opens.values()):,}. Of those that "
            f"were saved before the first kill: {sum(opens[f] > before[f] for f in saved)}, "
            "counting the up to 63 by which each command tests its access"
        )
        second.print_memory(total)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("lines", type=Path, help="A folder that has only images of lines.")
    parser.add_argument("--images", type=int, default=200_000)
    parser.add_argument("--failures-only", action="store_true", help="Skip the baselines.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        model, lines, total, failures_only = vars(arguments).values()
        main(model, lines, total, Path(temporary), failures_only)
