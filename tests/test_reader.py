"""What the Reader and `predict` take, and what they do not import."""

import csv
import io
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import (
    STORED,
    draw,
    write_lines,
)
from support.command_line import run

from raytrain_ocr import InputError, Reader
from raytrain_ocr.api.result_rows import as_csv
from raytrain_ocr.inference.prediction import ImageResult

EXPORT, TEXTS = STORED / "v3/svtr.onnx", ["abc", "c1", "21a", "bb", "a2c1"]
RUN = STORED / "v1/runs/svtr"
both_engines = pytest.mark.parametrize("model", [EXPORT, RUN], ids=["onnx", "torch"])


def without(modules, *commands):
    """Returns what each command prints as JSON, in a process that cannot import these modules."""
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
        "from raytrain_ocr.cli.commands import app\n"
        f"for command in {[[*map(str, command), '--json'] for command in commands]}:\n"
        "    app(command, standalone_mode=False)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    return list(map(json.loads, printed.splitlines()))


@pytest.mark.slow
def test_an_export_needs_no_pytorch_for_any_command(tmp_path):
    labels, images = write_lines(tmp_path, TEXTS), tmp_path / "images"
    (tmp_path / "list.txt").write_text("images/1.png\nimages/0.png\n")
    predicted, scores, compared, labelled = without(
        ["torch", "ray", "mlflow", "onnx"],
        ["predict", EXPORT, images, tmp_path / "list.txt", "--characters"],
        ["eval", EXPORT, labels, "--report", tmp_path / "eval.html"],
        ["compare", EXPORT, EXPORT, labels, "--report", tmp_path / "compare.html"],
        ["label", EXPORT, images, tmp_path / "labelled"],
    )
    assert [row["text"] for row in predicted["predictions"]] == [*TEXTS, "c1", "abc"]
    assert (scores["accuracy"], compared["scores"]) == (1, [1, 1])
    assert labelled["labelled"] == 5
    as_on_windows = ["torch", "ray", "mlflow", "fcntl"]
    (bulk,) = without(as_on_windows, ["predict", EXPORT, images, "--out", tmp_path / "table"])
    assert bulk["images"] == 5


@both_engines
def test_read_stops_at_an_unreadable_image_and_takes_an_empty_list(model):
    reader, threads = Reader(model), set(threading.enumerate())
    with pytest.raises(InputError, match="at index 70 is an empty file") as raised:
        reader.read([draw("abc")] * 70 + [b""] + [draw("abc")] * 500)
    assert (raised.type, reader.read([])) == (InputError, [])
    assert set(threading.enumerate()) <= threads


def test_json_is_whole_after_an_unreadable_image(tmp_path):
    write_lines(tmp_path, TEXTS)
    (tmp_path / "images/2.png").write_bytes(b"")
    result = run("predict", EXPORT, tmp_path / "images", "--json", status=2)
    assert [row["text"] for row in json.loads(result.stdout)["predictions"]][1:4] == [
        "c1",
        None,
        "bb",
    ]
    assert "2.png is an empty file" in result.stderr


def test_predict_takes_overrides_and_follows_no_link_to_a_folder(tmp_path):
    write_lines(tmp_path / "far/away", TEXTS)
    (tmp_path / "list.txt").write_bytes("images/1.png\tcafé\n".encode("cp1252"))
    settings = f"data.root={tmp_path}/far/away", "data.encoding=cp1252"
    assert "\tc1\t" in run("predict", EXPORT, tmp_path / "list.txt", *settings).stdout
    assert "at least one" in run("predict", EXPORT, *settings, status=2).stderr
    (tmp_path / "far/away/images/self").symlink_to(".")
    assert len(run("predict", EXPORT, tmp_path / "far/away/images").stdout.splitlines()) == 5


@pytest.mark.slow
def test_a_checkpoint_needs_neither_ray_nor_mlflow_nor_onnx(tmp_path):
    labels = write_lines(tmp_path, TEXTS)
    predicted, scores = without(
        ["ray", "mlflow", "onnx", "onnxruntime"],
        ["predict", RUN, labels],
        ["eval", RUN, labels, "--report", tmp_path / "eval.html", "--no-record"],
    )
    assert [row["text"] for row in predicted["predictions"]] == TEXTS
    assert scores["accuracy"] == 1


def test_predict_reads_every_source_in_turn(tmp_path):
    labels = write_lines(tmp_path, TEXTS)
    np.save(tmp_path / "line.npy", np.asarray(draw("abc")))
    results = Reader(EXPORT).predict(tmp_path / "images", tmp_path / "line.npy", labels)
    assert [result.text for result in results] == [*TEXTS, "abc", *TEXTS]


def test_a_stack_of_arrays_is_read_with_progress_and_a_pickle_is_not(tmp_path):
    stack, told = np.stack([np.asarray(draw("abc").convert("RGB"))] * 70), []
    read = Reader(RUN).read(stack, lambda *progress: told.append(progress))
    assert ({found.text for found in read}, told) == ({"abc"}, [(64, 70), (70, 70)])
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(InputError, match=r"objects\.npy is not a whole NumPy array"):
        Reader(RUN).read([tmp_path / "objects.npy"])


def test_csv_keeps_text_from_being_run_or_converted():
    guarded = [
        "=1+1",
        " +A1",
        "-x",
        "@SUM(A1)",
        "\tx",
        "007",
        "1e3",
        "1/2",
        "March 5",
        "TRUE",
        "'a",
    ]
    plain = ['a,"b";=1', "x\r=1", "MARKET 5", "RM 3.50", "发票", ""]
    results = [ImageResult(text, 0.5, image="=x.png") for text in guarded + plain]
    printed = as_csv(results)
    header, *cells = csv.reader(io.StringIO(printed.removeprefix("\ufeff"), newline=""))
    assert (printed[0], header) == ("\ufeff", ["image", "text", "confidence"])
    assert cells == [["'=x.png", text, "0.5"] for text in ["'" + t for t in guarded] + plain]


def test_shards_can_be_predicted():
    printed = json.loads(run("predict", RUN, STORED / "v3/shards-2", "--json").stdout)
    assert [row["text"] for row in printed["predictions"]] == TEXTS[:2]
