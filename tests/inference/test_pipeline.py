"""The stream of results: its order, its memory and its processes."""

import io
import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image
from support import STORED, draw, encoded

from raytrain_ocr import Reader
from raytrain_ocr.data.parallel import in_a_process
from raytrain_ocr.inference import pipeline

EXPORT, TEXTS = STORED / "v3/svtr.onnx", ["abc", "c1", "21a", "bb", "a2c1"]
both_engines = pytest.mark.parametrize(
    "model", [EXPORT, STORED / "v1/runs/svtr"], ids=["onnx", "torch"]
)


@both_engines
def test_results_come_in_order_long_before_the_images_end(model):
    files, taken = [*(encoded(draw(text)) for text in TEXTS), b"broken"], itertools.count()
    threads = threading.active_count()
    stream = Reader(model).stream(files[next(taken) % 6] for _ in itertools.count())
    assert [found.text for found in itertools.islice(stream, 3000)] == [*TEXTS, None] * 500
    assert next(taken) < 3000 + 256 * (2 * pipeline.usable_cores() + 4)
    stream.close()
    assert threading.active_count() == threads


def test_large_images_wait_only_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(pipeline, "usable_cores", lambda: 2)
    taken, image = itertools.count(), np.asarray(draw("abc").resize((90, 42)))
    stream = Reader(STORED / "v1/runs/svtr").stream(image for _ in taken)
    assert next(stream).text == "abc"
    assert next(taken) <= 3


@both_engines
def test_a_generator_may_reuse_close_or_delete_what_it_has_yielded(model, tmp_path):
    def images():
        buffer, file = np.zeros((14, 30), np.uint8), tmp_path / "line.png"
        for text in ["abc", "21a"] * 20:
            buffer[:] = draw(text)
            yield buffer
            draw(text).save(file)
            yield file
            with Image.open(file) as opened:
                yield opened
            file.unlink()

    assert [found.text for found in Reader(model).read(images())] == (
        ["abc"] * 3 + ["21a"] * 3
    ) * 20


@both_engines
def test_no_result_is_lost_to_a_damaged_pillow_image_or_a_failing_source(model):
    def images():
        yield Image.open(io.BytesIO(encoded(draw("abc"), "JPEG")[:-30]))
        yield from [draw("c1")] * 30
        raise ConnectionError

    found = []
    with pytest.raises(ConnectionError):
        found.extend(Reader(model).stream(images()))
    assert "is damaged" in found[0].error
    assert [result.text for result in found[1:]] == ["c1"] * 30


@pytest.mark.parametrize("family", ["svtr", "vit"])
@pytest.mark.slow
def test_feeding_from_processes_as_for_a_gpu_gives_the_same_results(family, tmp_path, monkeypatch):
    reader = Reader(STORED / "v1/runs" / family)
    reader.engine.chunk_size, apart = 4, []
    monkeypatch.setattr(pipeline, "IMAGES_BEFORE_PROCESSES", 4)
    monkeypatch.setattr(pipeline, "in_a_process", lambda *a: apart.append(1) or in_a_process(*a))
    for text in TEXTS[:2]:  # The processes outlive a call, and must follow to the second folder.
        (tmp_path / text).mkdir()
        monkeypatch.chdir(tmp_path / text)
        draw(text).save("here.png")
        images = [*map(draw, TEXTS), b"broken", "missing.png", "here.png", encoded(draw("c1"))] * 2
        reader.engine.on_gpu = False
        plain, reader.engine.on_gpu = reader.read_each(images, characters=True), True
        assert reader.read_each(images, characters=True) == plain
    assert len(apart) == 8


@pytest.mark.slow
def test_threads_share_one_pool_and_do_without_it_where_they_must(tmp_path, monkeypatch):
    def processes(calls):
        ask = partial(in_a_process, lambda _: (time.sleep(0.2), os.getpid())[1], processes=2)
        with ThreadPoolExecutor(calls) as threads:
            return set(threads.map(ask, range(calls)))

    children = processes(6)
    assert len(children) <= 2 and os.getpid() not in children
    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing.current_process(), "daemon", True)
        assert processes(1) == {os.getpid()}
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert processes(1) == {os.getpid()}
