"""`predict --out` and `label --cluster`: every image gets one row, whatever happens on the way."""

import json
import os
import shutil
import socket
import time
from pathlib import Path

import pandas
import pytest
from support import small_config, write_lines
from support.cluster import assert_cluster_becomes_idle
from support.command_line import run
from support.labelling import EXPORT, KNOWN, RUN, STORED, contents, records_in, shown_on

from raytrain_ocr import RunError
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.files import location
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk import parts
from raytrain_ocr.inference.bulk.part_folder import PartFolder
from raytrain_ocr.inference.bulk.part_predictor import PortableModel, prediction_layout
from raytrain_ocr.labelling import labeller
from raytrain_ocr.orchestration import bulk
from raytrain_ocr.orchestration.cluster import prediction
from raytrain_ocr.runs.lock import locked

ONLY_HERE = Path("/proc/self/cwd")  # Ray's workers have another working directory.


@pytest.fixture
def images(tmp_path):
    return write_lines(tmp_path, KNOWN * 12).parent / "images"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predicted(monkeypatch):
    """The names of the images that this process predicts. A function in `before` runs first."""

    class Names(list):
        before = None

    def predict_part(engine, layout, part):
        if names.before:
            names.before()
        names.extend(sample.name for sample in part.samples)
        return real(engine, layout, part)

    names, real = Names(), bulk.predict_part
    monkeypatch.setattr(bulk, "predict_part", predict_part)
    monkeypatch.setattr(parts, "MOST", parts.FEWEST)
    return names


def texts_in(folder):
    table = pandas.read_parquet(folder)
    return sorted(zip(table["image"], table["text"], strict=True))


def printed(*arguments, status=0):
    return json.loads(run("predict", *arguments, "--json", status=status).stdout)


def texts_of(*arguments):
    return sorted((row["image"], row["text"]) for row in printed(*arguments)["predictions"])


def test_the_table_has_what_predict_prints(images, out):
    (images / "3.png").write_bytes(b"")
    summary = printed(EXPORT, images, "--characters", "--out", out, status=2)
    assert (summary["images"], summary["unreadable"]) == (60, 1)
    rows = printed(EXPORT, images, "--characters", status=2)["predictions"]
    table = json.loads(pandas.read_parquet(out).sort_values("image").to_json(orient="records"))
    for stored, row in zip(table, rows, strict=True):
        assert stored["confidence"] == pytest.approx(row["confidence"], abs=1e-5)
        for key in ("image", "text", "error", "box"):
            assert stored[key] == row.get(key)
        for key in ("characters", "words"):
            found, wanted = (
                [(p["text"], p["box"]) for p in r.get(key) or ()] for r in (stored, row)
            )
            assert found == wanted
    assert (
        "3.png is an empty file"
        in run("predict", EXPORT, images, "--characters", "--out", out, status=2).stderr
    )


def test_every_kind_of_source_resumes(tmp_path, images, pages, out):
    files = [file.read_bytes() for file in images.iterdir()]
    pandas.DataFrame({"image": files, "text": "x"}).to_parquet(tmp_path / "lines.parquet")
    sources = [
        images,
        tmp_path / "labels.txt",
        pages,
        STORED / "shards",
        tmp_path / "lines.parquet",
    ]
    run("predict", EXPORT, *sources, "--out", out)
    assert texts_in(out) == texts_of(EXPORT, *sources)
    again = printed(EXPORT, *sources, "--out", out)
    assert again["resumed"] == again["images"] == len(texts_in(out))


def test_an_interrupted_job_resumes_and_takes_new_images(images, out, predicted):
    def interrupt():
        if len(predicted) == 32:
            raise KeyboardInterrupt

    predicted.before = interrupt
    run("predict", EXPORT, images, "--out", out, status=130)
    assert (out / "_UNFINISHED").exists() and len(texts_in(out)) == 32
    shutil.copy(images / "1.png", images / "0-first.png")
    predicted.before = None
    assert printed(EXPORT, images, images / "7.png", "--out", out)["resumed"] == 32
    assert sorted(predicted) == sorted(map(str, images.iterdir()))
    assert texts_in(out) == texts_of(EXPORT, images) and not (out / "_UNFINISHED").exists()

    damaged = min(out.glob("part-*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert f"{damaged} is damaged" in run("predict", EXPORT, images, "--out", out, status=2).stderr
    damaged.unlink()
    assert printed(EXPORT, images, "--out", out)["resumed"] == 61 - 16
    assert texts_in(out) == texts_of(EXPORT, images)


@pytest.mark.slow
def test_results_of_different_commands_are_never_mixed(tmp_path, images, out):
    run("predict", EXPORT, images, "--out", out)
    (tmp_path / "words.txt").write_text("abc\nbb\n")
    before = contents(out)
    for model, source, options, message in [
        (RUN, images, [], "differs in: the model"),
        (EXPORT, images, ["--beam", 7], "differs in: model.beam"),
        (EXPORT, images, ["--lexicon", tmp_path / "words.txt"], "differs in: the lexicon"),
        (EXPORT, images, ["--characters"], "differs in: command"),
        (EXPORT, images / "1.png", [], "results for 59 images that this command does not have"),
    ]:
        assert message in run("predict", model, source, *options, "--out", out, status=2).stderr
    with locked(Location.of(out / "_job")):
        assert "Another command" in run("predict", EXPORT, images, "--out", out, status=2).stderr
    assert contents(out) == before
    assert printed(shutil.copy(EXPORT, tmp_path), images, "--out", out)["resumed"] == 60


def test_nothing_is_written_among_the_users_files(tmp_path, images, out):
    (tmp_path / "gone.txt").write_text("a.png\nb.png\n")
    before = sorted(tmp_path.rglob("*"))
    for source, folder, message in [
        (images, tmp_path, "exists already"),
        (images, tmp_path / "labels.txt", "exists already"),
        (images, images / "out", "outside the images"),
        (tmp_path / "gone.txt", out, "nor any other image"),
    ]:
        assert message in run("predict", EXPORT, source, "--out", folder, status=2).stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_a_missing_file_is_a_result_but_a_lost_disk_is_not(tmp_path, images, out, predicted):
    listed = tmp_path / "labels.txt"
    (images / "1.png").unlink()
    predicted.before = lambda: predicted and images.rename(tmp_path / "unmounted")
    assert "can no longer be" in run("predict", EXPORT, listed, "--out", out, status=1).stderr
    predicted.before = None
    (tmp_path / "unmounted").rename(images)
    summary = printed(EXPORT, listed, "--out", out, status=2)
    assert (summary["images"], summary["resumed"], summary["unreadable"]) == (60, 15, 1)


def test_only_unreadable_images_are_tried_again(images, out, predicted):
    broken = [images / name for name in ("0.png", "1.png", "is missing.png")]  # The first is too.
    contents = broken[0].read_bytes()
    for file in broken:
        file.write_bytes(b"")
    assert printed(EXPORT, images, "--out", out, status=2)["unreadable"] == 3
    broken[0].write_bytes(contents)
    broken[1].unlink()
    predicted.clear()
    assert printed(EXPORT, images, "--out", out, status=2)["resumed"] == 58
    assert predicted == [str(broken[0]), str(broken[2])]
    broken[2].unlink()
    assert printed(EXPORT, images, "--out", out)["resumed"] == 59
    assert texts_in(out) == texts_of(EXPORT, images)


def test_two_lists_may_use_one_name(tmp_path, out, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")  # This is for `ray job submit`.
    lists = [write_lines(tmp_path / text, [text]) for text in KNOWN[:2]]
    run("predict", EXPORT, *lists, "--out", out)
    assert pandas.read_parquet(out)[["location", "text"]].to_numpy().tolist() == [
        [str(tmp_path / text / "images/0.png"), text] for text in KNOWN[:2]
    ]


def test_a_stored_folder_resumes(out, predicted):
    shutil.copytree(STORED / "results", out)
    summary = printed(EXPORT, STORED / "shards", "--out", out)
    assert (summary["resumed"], predicted) == (summary["images"], [])
    assert texts_in(out) == texts_of(EXPORT, STORED / "shards")


@pytest.mark.parametrize("status", [503, 403])
def test_a_failure_of_s3_is_not_stored_as_a_result(
    s3,
    monkeypatch,
    images,
    out,
    predicted,
    status,
):
    monkeypatch.setattr(location, "OUTAGE_SECONDS", -1)
    s3.objects |= {f"in/{file.name}": file.read_bytes() for file in images.iterdir()}
    predicted.before = lambda: predicted and s3.statuses.extend([status] * 10_000)
    run("predict", EXPORT, "s3://bucket/in", "--out", out, status=1)
    assert len(texts_in(out)) == 16 and not pandas.read_parquet(out)["error"].any()
    predicted.before = s3.statuses.clear()
    run("predict", EXPORT, "s3://bucket/in", "--out", out)
    assert [text for _, text in texts_in(out)] == [text for _, text in texts_of(EXPORT, images)]


def test_a_folder_on_s3_resumes_and_stops_if_its_lease_is_taken(s3, images, predicted):
    lease, command = "out/_job/lease.json", [EXPORT, images, "--out", "s3://bucket/out"]
    taken = json.dumps({"holder": "another", "until": time.time() + 600}).encode()
    predicted.before = lambda: predicted and s3.objects.update({lease: taken})
    assert "has taken over" in run("predict", *command, status=1).stderr
    assert "Another command" in run("predict", *command, status=2).stderr
    predicted.before = None
    del s3.objects[lease]
    assert printed(*command)["resumed"] == 16
    filesystem, path = Location("s3://bucket/out").filesystem
    assert len(pandas.read_parquet(path, filesystem=filesystem)) == 60


def test_parts_follow_the_speed_of_the_model_and_the_size_of_their_files():
    samples = [Sample(str(number), "") for number in range(3000)]

    def lengths(seconds_each, bytes_each):
        backlog = parts.Backlog(samples, parts.Survey.of(samples).keys)
        for part in backlog.parts(workers=1):
            n = len(part.samples)
            done = parts.FinishedPart(
                "", range(n * bytes_each), None, [], n, n * seconds_each, "", ()
            )
            backlog.adapt(done, 1)
            yield n

    assert list(lengths(0.001, 1)) == [16, 128, 1024, 1832]
    assert max(lengths(0.25, 1)) == 40
    assert max(lengths(0.001, 2**18)) == 64


def test_a_wrong_address_is_refused_at_once(images, out):
    command = ["predict", EXPORT, images, "--out", out, "--cluster"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "Cannot reach" in run(*command, address, status=1).stderr
        assert "HOST:PORT" in run(*command, f"ray://{address}", status=2).stderr


@pytest.fixture
def frees_its_cpus(cluster):
    """Jobs must end their actors themselves."""
    yield
    assert_cluster_becomes_idle(30)


def test_workers_need_no_file_of_the_model_but_must_see_the_images(
    frees_its_cpus, monkeypatch, tmp_path, images, out
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXPORT, tmp_path)
    (tmp_path / "words.txt").write_text("abc\nbb\n")
    model, options = ONLY_HERE / EXPORT.name, ["--lexicon", ONLY_HERE / "words.txt"]
    command = ["predict", model, *options, "--out", out, "--cluster", "auto"]
    assert "does not see" in run(*command, ONLY_HERE / "images", status=2).stderr

    # One file among many escapes the check at the start.
    monkeypatch.setattr(parts, "PROBES", 1)
    failed = run(*command, images, ONLY_HERE / "images/1.png", status=2)
    assert "although this process can" in failed.stderr
    run(*command, images)
    assert texts_in(out) == texts_of(model, images, *options) != texts_of(model, images)


def test_a_killed_workers_parts_are_retried_and_lost_nodes_are_reported(
    frees_its_cpus, monkeypatch, tmp_path, images, out
):
    layout, marker = prediction_layout(characters=False), tmp_path / "killed"

    def run_with(rows, folder):
        folder = PartFolder(Location.of(folder), Location.of(folder))
        model, engine = PortableModel.open(str(EXPORT), [])
        job = bulk.BulkJob(model, engine, layout._replace(rows=rows), folder, "auto")
        with job.run([str(images)]):
            pass

    def dying_once(engine, samples):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return layout.rows(engine, samples)

    run_with(dying_once, out)
    assert marker.exists() and texts_in(out) == texts_of(EXPORT, images)

    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", "cluster.max_failures=1")
    with pytest.raises(RunError, match="The workers failed"):
        run_with(lambda *_: os._exit(1), tmp_path / "hopeless")

    answers = iter([prediction.node_resources()])
    monkeypatch.setattr(prediction, "node_resources", lambda: next(answers, []))
    with pytest.raises(RunError, match="lost every node"):
        run_with(lambda *_: time.sleep(3), tmp_path / "other")


def test_label_on_a_cluster_agrees_with_label_in_one_process(cluster, monkeypatch, tmp_path, out):
    images = write_lines(tmp_path, 60).parent / "images"
    (images / "2.png").write_bytes(b"")
    monkeypatch.setattr(labeller, "MAX_REVIEWED", 9)
    for number, options in enumerate([[], ["--pick", 5]]):
        done = run("label", RUN, images, out, *options, "--cluster", "auto", "--json")
        assert [json.loads(done.stdout)[key] for key in ("labelled", "unreadable")] == [59, 1]
        assert ("59 of 60 images are done" in done.stderr) == (number == 1)
        run("label", RUN, images, tmp_path / f"alone-{number}", *options)
        assert shown_on(out) == shown_on(tmp_path / f"alone-{number}")
    with open_dataset(str(out), small_config(tmp_path, out)) as dataset:
        records = records_in(tmp_path / "alone-0/labels.jsonl")
        assert list(dataset.labels()) == [record["text"] for record in records]
        assert dataset.by_model().all() and dataset.readable.all()


def test_lines_of_pages_keep_their_page_in_parquet(cluster, tmp_path, pages, out):
    run("label", EXPORT, pages, out, "--cluster", "auto")
    config = small_config(tmp_path, pages)
    with open_dataset(str(pages), config) as cut, open_dataset(str(out), config) as new:
        assert len(new) == 2 and set(new.pages()) == set(cut.pages()) != {0}
        assert Path(shown_on(out)[0][0]["image"]).read_bytes() == cut.value("image", 0)
