"""From samples to a plan: dictionaries, the audit, shards and mixing."""

import json
import os
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CPU, SMALL_VIT, draw, fitting, packed, small_config, write_lines

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.cli.data_inspection import check_data, preview_data
from raytrain_ocr.config import DataConfig, with_values
from raytrain_ocr.data import shards
from raytrain_ocr.data.audit import audit
from raytrain_ocr.data.storage import scan
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.data.text_files import read_dictionary
from raytrain_ocr.files.location import Location
from raytrain_ocr.text.vocab import Vocabulary
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan


def plan_of(config):
    return make_plan(config, packed(config))


def dictionary(folder, text):
    (folder / "dictionary.txt").write_bytes(text.encode())
    return str(folder / "dictionary.txt")


def test_dictionary_entries_are_never_stripped_and_a_duplicate_is_reported(tmp_path, lines, caplog):
    def entries(text):
        return read_dictionary(DataConfig(dictionary=dictionary(tmp_path, text)))

    assert entries("\ufeff \r\na\r\n\r\n\u3000\r\n\u2028") == [" ", "a", "\u3000", "\u2028"]
    config = small_config(tmp_path, lines, data__dictionary=dictionary(tmp_path, "a\nb\na\n"))
    assert packed(config).vocab.tokens == ("a", "b")
    assert "has duplicates, which count once: ['a']" in caplog.text


@pytest.mark.parametrize(
    ("name", "count"),
    [("ppocr_keys_v1", 6623), ("en_dict", 95), ("latin_dict", 185), ("japan_dict", 4399)],
)
def test_real_dictionaries(real_data, name, count):
    file = str(real_data / f"dictionaries/{name}.txt")
    assert len(read_dictionary(DataConfig(dictionary=file))) == count


def test_the_class_count_follows_from_the_dictionary_and_the_labels_spaces(tmp_path):
    lines = write_lines(tmp_path, ["a b", "b"])
    config = small_config(tmp_path, lines, data__dictionary=dictionary(tmp_path, "b\na\n"))
    assert plan_of(config).model.classifier.out_features == 4
    assert packed(with_values(config, {"data.space": False})).vocab.tokens == ("b", "a")


def test_the_audit_counts_and_names_every_problem(tmp_path):
    # 16 frames: eight equal letters need 15, one more letter just fits, and nine need 17.
    labels = ["aaaaaaaab", "aaaaaaaaa", "", "ab?", "?!?", "a", "b", "ab"]
    lines = write_lines(tmp_path, labels)
    (tmp_path / "images/5.png").unlink()
    (tmp_path / "images/6.png").write_bytes(b"")
    config = small_config(tmp_path, lines, data__dictionary=dictionary(tmp_path, "a\nb"))
    found, words = check_data(str(lines), config)
    assert (found["samples"], found["usable"], found["alphabet"]) == (8, 2, list("!?ab"))
    assert found["problems"] == {
        "label_too_long": 1, "empty_label": 1, "unknown_character": 2, "unreadable_image": 2,
        "in_both_splits": 6,
    }  # fmt: skip
    for part in [
        "labels.txt, line 2 (images/1.png): CTC needs 17 frames for it and has 16",
        "model.image.sizes",
        "'?' ×3, '!' ×1",
        f"is missing (tried {tmp_path}/images/5.png)",
        "6 validation images are in the training data too",
    ]:
        assert part in words

    with pytest.raises(InputError, match=r"(?s)Over 5% .* data\.root.*line 6"):
        plan_of(config)
    tolerant = with_values(config, {"data.max_unreadable": 0.75})
    assert "2 samples to train on and 8 to validate" in plan_of(tolerant).notes[0]
    list(fitting(tolerant))
    scores = Reader(tmp_path / "run").evaluate(lines)
    assert (scores["samples"], scores["unreadable"]) == (8, 2)
    assert scores["accuracy"] <= 4 / 8


def test_a_label_exactly_at_the_limit_is_fine_and_nothing_usable_is_refused(tmp_path):
    lines = write_lines(tmp_path, ["a" * 12, "a" * 13])
    config = small_config(tmp_path, lines, SMALL_VIT, data__max_unreadable=0.5)
    assert "raise model.max_tokens from 12" in plan_of(config).notes[1]
    assert list(fitting(config))[-1].status == "finished"
    with pytest.raises(InputError, match="No training sample is usable"):
        plan_of(with_values(config, {"model.max_tokens": 11}))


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


def test_sources_mix_by_weight(tmp_path):
    big, small = (
        write_lines(tmp_path / "big", ["a"] * 40),
        write_lines(tmp_path / "small", ["b"] * 5),
    )
    sources = [{"path": str(big), "weight": 0.5}, {"path": str(small), "weight": 3}]
    sampler = plan_of(small_config(tmp_path, big, data__train=sources)).sampler

    def epoch(number):
        steps = range(number * sampler.steps_per_epoch, (number + 1) * sampler.steps_per_epoch)
        return Counter(np.concatenate([sampler.batch(step)[1] for step in steps]).tolist())

    assert [epoch(0)[row] for row in range(40, 45)] == [3] * 5
    assert sorted(epoch(0)[row] for row in range(40)) == [0] * 20 + [1] * 20
    assert set(epoch(0)) != set(epoch(1))


def test_a_run_shorter_than_a_batch_or_its_validation_still_ends_with_a_best(tmp_path):
    train = {"steps": 1, "batch_size": 256, "validate_every": 1000}
    *_, last = fitting(
        small_config(tmp_path, write_lines(tmp_path, 3), train=train, optim__warmup=0.9)
    )
    assert (last.status, last.saved.best_step) == ("finished", 1)
    assert "val/empty_share" in last.metrics


def test_right_to_left_text_is_learned_in_the_order_it_is_seen():
    vocab = Vocabulary(tuple("אבג 12.5xy"), direction="rtl")
    ids = vocab.encode("אב 12.5 ג xy")
    assert "".join(vocab.tokens[index - 1] for index in ids) == "xy ג 12.5 בא"


@given(st.text("אبa1٢.- (\u0301").map(str.strip))
def test_right_to_left_text_survives_the_round_trip(text):
    vocab = Vocabulary(tuple(set(text)), direction="rtl")
    assert vocab.decode(vocab.encode(text)) == text


def test_direction_and_rotation_are_stored_with_the_model(tmp_path, lines):
    settings = {"model__direction": "rtl", "model__image__rotate_tall": 1.5}
    list(fitting(small_config(tmp_path, lines, **settings)))
    reader, image = Reader(tmp_path / "run"), draw("abc12")
    assert reader.vocab.direction == "rtl"
    assert reader.read([image.rotate(-90, expand=True)]) == reader.read([image])


def test_the_preview_shows_the_augmented_canvas(tmp_path, lines):
    def sheet(augment):
        config = small_config(tmp_path, lines, data__augment=augment)
        preview_data(str(lines), config, 30, Location.of(tmp_path / "sheet.png"))
        return np.asarray(Image.open(tmp_path / "sheet.png"))

    plain, augmented = sheet("none"), sheet("strong")
    assert plain.shape == augmented.shape
    assert 0.02 < (plain != augmented).mean() < 0.5


def test_fine_tuning_adapts_the_position_table_and_lists_what_it_left(tmp_path, lines):
    config = small_config(tmp_path, lines, model__positions=True, model__image__sizes=[[16, 64]])
    list(fitting(config))
    changes = {
        "train.init_from": tmp_path / "run",
        "model.image.sizes": [[16, 128]],
        "model.out_dim": 8,
    }
    plan = plan_of(with_values(config, changes))
    old, new = Reader(tmp_path / "run").engine.model.encoder.positions, plan.model.encoder.positions
    assert new.shape == (4, 32, 8)
    assert np.corrcoef(new[:, ::2].detach().flatten(), old.detach().flatten())[0, 1] > 0.9
    assert any(note.endswith("head.project.weight, classifier.weight") for note in plan.notes)
    assert "it was trained with model.image.sizes=[(16, 64)], model.out_dim=16" in "".join(
        plan.notes
    )
    with pytest.raises(InputError, match="most weights"):
        plan_of(small_config(tmp_path, lines, SMALL_VIT, train__init_from=tmp_path / "run"))


def test_a_fine_tuning_run_resumes_without_its_source(tmp_path, lines):
    list(fitting(small_config(tmp_path, lines)))
    config = small_config(tmp_path, lines, name="tuned", train__init_from=tmp_path / "run")
    list(fitting(config))
    (tmp_path / "run").rename(tmp_path / "gone")
    assert list(fitting(with_values(config, {"train.steps": 9})))[-1].step == 9


def test_the_latex_tokenizer_refuses_to_drop_the_spaces_of_prose(tmp_path):
    config = small_config(tmp_path, write_lines(tmp_path, ["ab c", "ba"]), SMALL_VIT)
    with pytest.raises(InputError, match=r"model\.tokenizer=characters"):
        plan_of(with_values(config, {"model.tokenizer": "latex"}))


def test_processes_decode_the_batches_that_the_worker_would(tmp_path, lines):
    config = small_config(tmp_path, lines, data__cache_gib=1e-5)  # Room for a few of the images.
    loader = make_plan(config, packed(config)).loader(4, DistributedContext(CPU))
    apart = [batch.parts for batch in loader.batches(range(12), processes=2)]
    here = [loader.batch(step).parts for step in range(12)]
    torch.testing.assert_close(apart, here, rtol=0, atol=0)


def test_an_entity_left_in_a_label_is_a_doubt(tmp_path):
    texts = ["a &amp; b", "it&#39;s", "R&D; b", "a & b;"]
    for number in range(len(texts)):
        draw(str(number)).save(tmp_path / f"{number}.png")
    (tmp_path / "a.txt").write_text("".join(f"{n}.png\t{t}\n" for n, t in enumerate(texts)))
    pack = pack_into(str(tmp_path / "a.txt"), DataConfig(), Location.of(tmp_path / "pack"))
    vocab, image = Vocabulary(tuple(sorted({*"".join(texts)}))), load_config({}).model.image
    found = audit(Dataset([pack]).whole(), vocab, image, lambda ids, canvas: None)
    assert (found.doubts, len(found.usable)) == ({"escaped_label": 2}, 4)
    assert "not as '&'" in found.cases["escaped_label"][0]
