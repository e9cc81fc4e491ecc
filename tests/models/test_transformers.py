"""The encoder-decoders of `transformers`, against that library."""

import json
import re
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from support import draw
from support.tiny_pretrained import write_small_trocr, write_trocr

from raytrain_ocr import InputError, Reader
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.runs.checkpoint import WEIGHTS


@pytest.fixture(scope="module")
def trocr(tmp_path_factory):
    return write_trocr(tmp_path_factory.mktemp("trocr"))


@pytest.mark.parametrize("beam", [1, 3])
def test_trocr_predicts_what_transformers_does(trocr, beam):
    from transformers import TrOCRProcessor, VisionEncoderDecoderModel

    images = [draw(text, shade).convert("RGB") for text, shade in [("ab", 0), ("c12 abc", 150)]]
    processor = TrOCRProcessor.from_pretrained(trocr)
    pixels = processor(images, return_tensors="pt").pixel_values
    network = VisionEncoderDecoderModel.from_pretrained(trocr)
    ids = network.generate(pixels, num_beams=beam, max_new_tokens=13)
    reader = Reader(trocr, [f"model.beam={beam}", "cluster.device=cpu"])
    expected = [text.strip(" \t") for text in processor.batch_decode(ids, skip_special_tokens=True)]
    assert [found.text for found in reader.read(images)] == expected
    assert all(expected)
    assert not any(found.warning for found in reader.read_each(images))


def test_a_small_trocr_opens_with_the_ids_of_its_sentencepiece_model(tmp_path):
    from sentencepiece import SentencePieceProcessor

    reader = Reader(write_small_trocr(tmp_path), ["cluster.device=cpu"])
    pieces = SentencePieceProcessor(str(tmp_path / "sentencepiece.bpe.model"))
    ids = [index + 1 for index in pieces.encode("Total 12 cab")]  # The padding token comes first.
    assert (reader.vocab.encode("Total 12 cab"), reader.vocab.decode(ids)) == (ids, "Total 12 cab")
    assert reader.read([draw("ab")])[0].text is not None


def test_without_sentencepiece_a_small_trocr_asks_for_it(tmp_path, monkeypatch):
    write_small_trocr(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(InputError, match=r"pip install sentencepiece$"):
        open_model(tmp_path)


def test_trocr_stores_its_weights_under_their_published_names(trocr):
    from safetensors.torch import load_file

    stored = open_model(trocr).tensors(WEIGHTS)
    for name, tensor in load_file(trocr / "model.safetensors").items():
        assert ".pooler." in name or torch.equal(stored[f"network.{name}"], tensor)


def test_subwords_spell_any_label_and_keep_commands_as_text(trocr):
    vocab = open_model(trocr).vocab
    for label in ["ab c", "漢字 ſ", "a</s>b <mask>"]:
        assert vocab.decode(vocab.encode(label)) == label
    assert len(vocab.encode("abab")) == 2

    definition = json.loads(vocab.definition)
    definition["tokenizer"] = re.sub(r'"z":', '"zz":', definition["tokenizer"])
    without_z = replace(vocab, definition=json.dumps(definition))
    with pytest.raises(KeyError):
        without_z.encode("a z")
    assert without_z.targets("a z") == ["z"]


def test_a_trocr_with_missing_weights_is_refused(trocr, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(trocr, tmp_path / "copy")
    weights = load_file(trocr / "model.safetensors")
    save_file({k: v for k, v in weights.items() if ".fc1." not in k}, folder / "model.safetensors")
    with pytest.raises(InputError, match="lacks 2 weights"):
        open_model(folder)
