"""The validation split: what it keeps together, how large it is, and that it never changes."""

import re
import shutil
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from support import (
    STORED,
    draw,
    fitting,
    folder_of,
    packed,
    small_config,
    write_lines,
)
from support.labels import plan_of

from raytrain_ocr.config import with_values
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.data.hold_out import hold_out
from raytrain_ocr.data.shards import SCHEMA, LeftOut, write_shards
from raytrain_ocr.data.splits import save_dataset
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.checkpoint import latest_valid_checkpoint
from raytrain_ocr.runs.identity import Resumption, claim, read_record
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.plan import make_plan

SCATTERED = [2, 3, 11, 13, 20, 92]


def made_up(folder, count, seed=0, **columns):
    """A pack without images, since a split needs only their hashes."""
    given = {
        "name": [f"{seed}-{row}.png" for row in range(count)],
        "label": ["a"] * count,
        "height": [14] * count,
        "width": [30] * count,
        "fingerprint": np.random.default_rng(seed).integers(1, 2**64, count, np.uint64),
    } | columns
    table = {name: given.get(name, [None] * count) for name in SCHEMA.names}
    place = Location.of(folder / f"{seed}-{count}")
    write_shards([pa.RecordBatch.from_pydict(table, SCHEMA)], place, "made up", LeftOut())
    return Pack("made up", place)


def held_out(*packs):
    dataset = Dataset(packs)
    return set(dataset.texts("name").filter(hold_out(dataset)).to_pylist())


@pytest.mark.parametrize(
    ("lines", "held"), [(1, 0), (2, 1), (100, 20), (400, 50), (4000, 200), (120_000, 5000)]
)
def test_small_data_holds_out_a_larger_share(tmp_path, lines, held):
    assert len(held_out(made_up(tmp_path, lines))) == held


@pytest.mark.parametrize(("lines", "page"), [(2000, 10), (6000, 30), (40_000, 50)])
def test_most_validation_crops_are_from_pages_that_are_not_trained_on(tmp_path, lines, page):
    pages = (np.arange(lines) + 7) // page
    for seed in range(3):
        held = hold_out(Dataset([made_up(tmp_path, lines, seed)]))
        assert np.isin(pages[held], pages[~held]).mean() < 0.45


def test_each_source_gives_its_share_and_keeps_it_when_another_is_added(tmp_path):
    large, small = made_up(tmp_path, 3000), made_up(tmp_path, 200, seed=1)
    both = held_out(large, small)
    assert (both > held_out(large), len(both - held_out(large))) == (True, 10)


@pytest.mark.parametrize(
    ("sizes", "held"), [([200, 5], [36, 5]), ([200, 50], [0, 50]), ([200], [40])]
)
def test_the_page_with_most_lines_is_divided_only_if_the_others_are_too_small(
    tmp_path, sizes, held
):
    pages = np.repeat(np.arange(len(sizes)), sizes)
    dataset = Dataset([made_up(tmp_path, len(pages), page=pages + 1)])
    assert np.bincount(pages, hold_out(dataset)).tolist() == held


@pytest.mark.parametrize("seed", range(3))
def test_no_correction_moves_a_line(tmp_path, seed):
    names = [f"{line}.{view}.png" for line, view in product(range(300), ("bin", "nrm"))]
    models = [None, None, None, None, "a model", None] * 100
    pack = made_up(tmp_path, 600, seed, name=names, labelled_by=models)
    images = Dataset([pack]).column("fingerprint").tolist()
    decisions = np.random.default_rng(seed).choice(["new", None, "a", "", ""], 600).tolist()
    corrections = {image: new for image, new in zip(images, decisions, strict=True) if new != ""}
    lines = {name.split(".")[0] for name in held_out(pack)}
    assert held_out(replace(pack, corrections=corrections)) == {
        name
        for name, model, new in zip(names, models, decisions, strict=True)
        if name.split(".")[0] in lines and new is not None and (new or not model)
    }


def test_only_the_checked_lines_of_a_models_labels_are_held_out(tmp_path):
    pack = made_up(tmp_path, 500, labelled_by=["a model"] * 500)
    checked = dict.fromkeys(Dataset([pack]).column("fingerprint")[::5].tolist(), "a")
    rows = np.flatnonzero(hold_out(Dataset([replace(pack, corrections=checked)])))
    assert (held_out(pack), len(rows), set(rows % 5)) == (set(), 20, {0})


def test_variants_with_other_labels_stay_together_but_a_series_is_divided(tmp_path):
    names = [f"{line}.{view}.png" for view, line in product(("bin", "nrm"), range(200))]
    held = held_out(made_up(tmp_path, 400, name=names, label=["old"] * 200 + ["new"] * 200))
    assert held == {name.replace("bin", "nrm") for name in held} | {
        name.replace("nrm", "bin") for name in held
    }
    series = [f"book.p{line}.png" for line in range(100)]
    assert len(held_out(made_up(tmp_path, 100, name=series, label=series))) == 20


# The code of those releases gave these rows.
@pytest.mark.parametrize(
    ("version", "rows"), [("v1", SCATTERED), ("v2", SCATTERED), ("v3", [26, 27, 28, 29])]
)
def test_an_earlier_run_resumes_with_its_own_split(tmp_path, version, rows):
    names = [f"{line}.{view}.png" for line, view in product(range(50), ("bin", "nrm"))]
    source = made_up(tmp_path, 100, name=names).folder.uri
    run = shutil.copytree(STORED / version / "runs/svtr", tmp_path / "r")
    changes = {
        "data.train": [source],
        "data.val": None,
        "data.lexicon": None,
        "storage": str(tmp_path),
    }
    for _ in range(2):  # The second time, this release has written the record.
        config = with_values(stored_config(read_record(Location.of(run))["config"]), changes)
        packs = packed(config)
        assert packs.open()[1].rows.tolist() == rows
        claim(Location.of(run), config, packs.digests(), Resumption(begun=False))


def test_a_run_of_release_2_keeps_validating_on_the_synthetic_lines_that_it_lists(tmp_path, lines):
    data = {"train": [str(lines), "synthetic"], "val": None, "synthetic_style": "plain"}
    config = small_config(tmp_path, lines, data=data, data__synthetic_samples=100)
    dataset, rows = packed(with_values(config, {"data.hold_out": "images"})).open()[1]
    assert rows.tolist() == np.flatnonzero(dataset.column("fingerprint") < 0.05 * 2**64).tolist()


def test_what_predict_wrote_is_never_validated_on_silently(tmp_path, caplog):
    own, more = write_lines(tmp_path, 40), write_lines(tmp_path / "more", ["b2", "ca"] * 50)
    more.write_text(more.read_text().replace("\n", "\t0.987\n"))
    config = small_config(tmp_path, own, data__train=[str(more), str(own)], data__val=None)
    assert packed(config).open()[1].rows.min() >= 100 and "a model's" not in caplog.text
    hashes = Dataset(packed(config).train).column("fingerprint")
    # A run that 0.3.0 began on them keeps its split.
    earlier = packed(with_values(config, {"data.hold_out": "lines"})).open()[1].rows
    assert earlier.tolist() == np.flatnonzero(hashes < 0.05 * 2**64).tolist()
    assert f"of the {len(earlier)} validation labels are a model's" in caplog.text
    packed(with_values(config, {"data.val": [str(more)]}))
    assert "100 of the 100 validation labels are a model's" in caplog.text


def test_a_run_says_if_its_base_has_trained_on_its_validation_lines(tmp_path):
    first, new = write_lines(tmp_path, 20), write_lines(tmp_path / "new", ["b2", "ca"])
    config = small_config(tmp_path, first, train__steps=1)
    list(fitting(config))
    for val, count in (first, 1), (new, 0):
        changes = {"train.init_from": str(folder_of(config)), "data.val": [str(val)], "name": "b"}
        child = with_base(with_values(config, changes))
        notes = " ".join(make_plan(child, packed(child)).notes)
        assert notes.count("has trained on") == notes.count("20 of the 20 validation") == count


@pytest.mark.parametrize("rule_of_base", ["runs", "lines"])
def test_a_second_round_validates_on_no_line_that_its_base_trained_on(tmp_path, rule_of_base):
    def split_of(config, resumed=None):
        dataset, rows = packed(config, resumed).open()[1]
        return {dataset.value("name", row) for row in rows}

    labels = write_lines(tmp_path, [f"{n:b}".translate({48: "a"})[:7] + "c" for n in range(130)])
    rows = labels.read_text().splitlines(keepends=True)
    labels.write_text("".join(rows[30:]))
    changes = {"data__val": None, "train__steps": 2}
    first = small_config(tmp_path, labels, data__hold_out=rule_of_base, **changes)
    list(fitting(first))
    before = split_of(first)

    labels.write_text("".join(rows))
    base = folder_of(first).uri
    second = with_base(small_config(tmp_path, labels, name="2", train__init_from=base, **changes))
    after = split_of(second)
    new = {row.split("\t")[0] for row in rows[:30]}
    assert before < after and after - before < new and len(after - before) == 6

    list(fitting(second))
    shutil.rmtree(base)
    assert split_of(second, latest_valid_checkpoint(folder_of(second))[0]) == after


def test_a_stable_share_is_held_out_and_the_user_is_told(tmp_path):
    lines = write_lines(tmp_path, 200)
    config = small_config(tmp_path, lines, data__val=None)

    def names():
        return [
            {split.dataset.value("name", row) for row in split.rows}
            for split in packed(config).open()
        ]

    train, val = names()
    assert (len(train | val), train & val) == (200, set())
    assert len(val) == 40
    assert f"{len(val)} samples are held out" in "".join(plan_of(config).notes)
    lines.write_text("\n".join(lines.read_text().splitlines()[:150]))
    assert names()[1] < val


def test_only_real_lines_are_held_out(tmp_path, lines):
    data = {"train": [str(lines), "synthetic"], "val": None, "synthetic_style": "plain"}
    config = small_config(tmp_path, lines, data=data, data__synthetic_samples=60)
    dataset, rows = packed(config).open()[1]
    assert len(rows)
    assert all(dataset.origin(row).startswith(str(lines)) for row in rows)


def test_synthetic_lines_are_known_after_they_were_written_out(tmp_path, lines):
    config = small_config(
        tmp_path, lines, data={"val": None, "synthetic_style": "plain", "synthetic_samples": 60}
    )
    written = str(tmp_path / "written")
    save_dataset("synthetic", config, Location.of(written))
    for sources, held_out in ([lines, written], lines), ([written], written):
        dataset, rows = packed(with_values(config, {"data.train": [*map(str, sources)]})).open()[1]
        assert {re.split(r",| \(", dataset.origin(row))[0] for row in rows} == {str(held_out)}


@pytest.mark.parametrize("views", [".png .jpg", ".png .bin.png", ".bin.png .dewarp.bin.png"])
def test_views_may_have_any_suffixes(tmp_path, views):
    rows = []
    for number, (shade, view) in product(range(100), enumerate(views.split())):
        draw(str(number), shade).save(tmp_path / f"book.p1.{number}{view}")
        rows.append(f"book.p1.{number}{view}\t{number}\n")
    (tmp_path / "labels.txt").write_text("".join(rows))
    config = small_config(tmp_path, tmp_path / "labels.txt", data__val=None)
    dataset, held_out = packed(config).open()[1]
    assert set(Counter(dataset.value("label", row) for row in held_out).values()) == {2}


def test_views_of_one_line_and_their_copies_stay_on_one_side(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.gt.txt").write_text(str(number % 100))
        # The lines n and n + 100 share one view, so all four images belong together.
        draw(str(number % 100)).save(tmp_path / f"{number}.bin.png")
        draw(str(number % 100), shade=1 + number // 100).save(tmp_path / f"{number}.nrm.png")
    config = small_config(tmp_path / ".runs", tmp_path, data__val=None)
    train, val = (
        {split.dataset.value("label", r) for r in split.rows} for split in packed(config).open()
    )
    assert len(val) == 20
    assert not train & val


def test_a_line_without_a_text_is_never_held_out(tmp_path):
    labels = write_lines(tmp_path, ["" if n % 2 else f"a{n}" for n in range(40)])
    dataset, rows = packed(small_config(tmp_path, labels, data__val=None)).open()[1]
    assert len(rows) == 4
    assert all(dataset.value("label", row) for row in rows)
