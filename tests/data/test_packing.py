"""Sources become shards, which are cached until the source changes."""

import json
import os
from contextlib import nullcontext

import pytest
from support import draw, packed, small_config, write_lines

from raytrain_ocr import InputError, train
from raytrain_ocr.config import DataConfig, with_values
from raytrain_ocr.data import shards
from raytrain_ocr.data.storage import scan
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.driver import open_run
from raytrain_ocr.runs.lock import locked
from raytrain_ocr.runtime import progress


def test_a_huge_label_is_refused_and_leaves_no_pack(tmp_path):
    lines = write_lines(tmp_path, ["a", "b" * 1_000_000])
    with pytest.raises(InputError, match=r"line 2: .* over the limit of 10,000"):
        pack_into(str(lines), DataConfig(), Location.of(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_shards_hold_every_sample_in_order_and_train_like_their_source(
    tmp_path, lines, monkeypatch
):
    config = small_config(tmp_path, lines)
    expected = packed(config)
    monkeypatch.setattr(scan, "CHUNK", 4)  # Enough chunks to be shared among processes.
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    pack = pack_into(str(lines), DataConfig(), Location.of(tmp_path / "shards"))
    assert len(list((tmp_path / "shards").glob("*.arrow"))) > 2
    dataset = Dataset([pack])
    for row, line in enumerate(lines.read_text().splitlines()):
        name, label = line.split("\t")
        assert dataset.value("label", row) == label
        assert dataset.value("image", row) == (lines.parent / name).read_bytes()
    assert (
        packed(with_values(config, {"data.train": tmp_path / "shards"})).digests()
        == expected.digests()
    )
    with pytest.raises(InputError, match="exists already"):
        pack_into(str(lines), DataConfig(), Location.of(tmp_path))

    manifest = tmp_path / "shards/shards.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer release"):
        Dataset([pack])


def test_a_source_is_packed_once_and_again_when_an_image_changes(tmp_path):
    config = small_config(tmp_path, write_lines(tmp_path, 3))
    first = packed(config)
    manifest = (first.train[0].folder / shards.MANIFEST).local
    written = manifest.stat().st_mtime_ns
    assert (packed(config), manifest.stat().st_mtime_ns) == (first, written)
    os.utime(tmp_path / "images/1.png", (1, 1))
    assert packed(config).digests() == first.digests()
    draw("other").save(tmp_path / "images/1.png")
    assert packed(config).digests() != first.digests()


@pytest.mark.parametrize(("busy", "packs"), [(False, 3), (True, 5)])
def test_the_packs_of_earlier_labels_go_unless_a_run_may_be_using_them(
    tmp_path, lines, busy, packs
):
    own, storage = write_lines(tmp_path / "own", 40), Location.of(tmp_path / "runs")
    synthetic = {"synthetic_share": 0.2, "synthetic_samples": 4, "synthetic_fonts": "bundled"}

    def prepare(name, **changes):
        with open_run(small_config(storage, own, name=name, **changes), storage / name, train):
            pass

    prepare("other", data={"train": str(lines), "val": str(lines)})
    prepare("first", data=synthetic)
    own.write_text(own.read_text().replace("\ta", "\tx"))
    with locked(storage / "first") if busy else nullcontext():
        prepare("second", data=synthetic)
    assert len((storage / ".packs").children()) == packs


def test_packing_counts_its_images_up_to_their_total(tmp_path, lines, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 0)
    caplog.set_level("INFO", "raytrain_ocr")
    packed(small_config(tmp_path, lines))
    assert "Packing  40 of 40 images" in caplog.messages


@pytest.mark.parametrize("file", [shards.MANIFEST, "*.arrow"])
def test_a_damaged_pack_is_named(tmp_path, lines, file):
    pack_into(str(lines), DataConfig(), Location.of(tmp_path / "pack"))
    next((tmp_path / "pack").glob(file)).write_text("{")
    with pytest.raises(InputError, match="pack is damaged"):
        packed(small_config(tmp_path, tmp_path / "pack"))
