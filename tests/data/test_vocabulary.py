"""Dictionaries and other text files, and the tokens that they and the labels give."""

import unicodedata

import pytest
from support import SMALL_VIT, draw, fitting, packed, small_config, write_lines
from support.labels import dictionary, plan_of, vocabulary

from raytrain_ocr import InputError, Reader
from raytrain_ocr.config import DataConfig, with_values
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.text_files import read_dictionary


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


def test_the_latex_tokenizer_refuses_to_drop_the_spaces_of_prose(tmp_path):
    config = small_config(tmp_path, write_lines(tmp_path, ["ab c", "ba"]), SMALL_VIT)
    with pytest.raises(InputError, match=r"model\.tokenizer=characters"):
        plan_of(with_values(config, {"model.tokenizer": "latex"}))


def test_text_without_ink_is_named_and_never_rendered(tmp_path, caplog):
    (tmp_path / "corpus.txt").write_text("a\n\u200b\nb \u200b\n", "utf-8")
    data = {
        "train": "synthetic",
        "val": None,
        "synthetic_samples": 60,
        "synthetic_fonts": "bundled",
    }
    config = small_config(tmp_path, "", data=data, data__corpus=str(tmp_path / "corpus.txt"))
    assert all(label.strip(" \u200b") for label in Dataset(packed(config).train).labels())
    assert caplog.text.count("corpus.txt, line 2") == 1


@pytest.mark.slow
def test_accents_and_spaces_have_one_form_in_training_and_scoring(tmp_path):
    forms = ["é a", unicodedata.normalize("NFD", "é a"), "é\u00a0a", "é\u202fa"]
    lines = write_lines(tmp_path, forms)
    for number in range(4):
        draw("e a").save(tmp_path / f"images/{number}.png")
    list(fitting(small_config(tmp_path, lines, train__steps=60, optim__lr=0.02)))
    reader = Reader(tmp_path / "run")
    assert reader.vocab.tokens == (" ", "a", "é")
    assert reader.evaluate(lines)["accuracy"] == 1


@pytest.mark.parametrize(
    ("entries", "label", "tokens"),
    [
        (["a", "ก", "กิ", "🇩🇪", "b", "c"], "กิกa🇩🇪", ["กิ", "ก", "a", "🇩🇪"]),
        (["e", "\u0301", "a"], "aé", ["a", "e", "\u0301"]),  # It lists the accent by itself.
        (["\u0958", "a", "b"], "a\u0958", ["a", "\u0915\u093c"]),  # NFC takes this letter apart.
        (["א", "ב", "🇩🇪"], "אבא🇩🇪", ["🇩🇪", "א", "ב", "א"]),
    ],
)
def test_dictionary_entries_of_several_code_points(tmp_path, entries, label, tokens):
    (tmp_path / "entries.txt").write_text("\n".join(entries), "utf-8")
    vocab = vocabulary(tmp_path, [label], data__dictionary=str(tmp_path / "entries.txt"))
    assert [vocab.tokens[index - 1] for index in vocab.encode(label)] == tokens
    assert vocab.decode(vocab.encode(label)) == unicodedata.normalize("NFC", label)


@pytest.mark.parametrize("text", ["a 1\nb 2\nc", "one\ntwo\na"])
def test_a_table_or_a_list_of_words_is_no_dictionary(tmp_path, text):
    (tmp_path / "entries.txt").write_text(text)
    with pytest.raises(InputError, match="more than one character"):
        vocabulary(tmp_path, ["a"], data__dictionary=str(tmp_path / "entries.txt"))
