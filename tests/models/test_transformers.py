"""The encoder-decoders of `transformers`, against that library."""

import json
import re
import shutil
import string
import sys
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pytest
import torch
from PIL import Image
from support import draw
from support.tiny_pretrained import change_json, placed, write_small_trocr, write_trocr

from raytrain_ocr import InputError, Reader
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.models.transformers import resizing
from raytrain_ocr.models.transformers.family import Processor
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.runs.checkpoint import WEIGHTS
from raytrain_ocr.text.unicode import normalize

pytestmark = pytest.mark.slow  # Importing `transformers` takes seconds.

LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT = LAYERS | {"hidden_size": 24, "image_size": 32, "patch_size": 8, "initializer_range": 0.5}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4, "patch_size": 4}
SWIN |= {"initializer_range": 0.5}
BERT = LAYERS | {"hidden_size": 16, "max_position_embeddings": 16, "initializer_range": 0.5}
BART = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
BART |= {"max_position_embeddings": 16, "init_std": 0.5}
GPT = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.5}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SQUARE, WIDE = {"height": 32, "width": 32}, {"height": 32, "width": 64}

# The encoder, the decoder, the processor, and the settings of `generate`.
MODELS = {
    "vit-trocr": (("vit", VIT), ("trocr", BART), ("ViT", {"size": SQUARE}), {}),
    "grey-vit-bert": (
        ("vit", VIT | {"num_channels": 1}),
        ("bert", BERT),
        ("ViT", {"size": SQUARE, "image_mean": [0.9], "image_std": [0.2]}),
        {"decoder_start_token_id": 0, "no_repeat_ngram_size": 2},
    ),
    "cropped-deit-roberta": (
        ("deit", VIT),
        ("roberta", BERT),
        ("DeiT", IMAGENET | {"size": {"height": 37, "width": 40}, "crop_size": SQUARE}),
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
    ),
    "swin-gpt2": (
        ("swin", SWIN | {"image_size": 32}),
        ("gpt2", GPT),
        ("ViT", {"size": WIDE, "resample": 3, "do_normalize": False}),
        {"eos_token_id": [2, 40]},
    ),
    "dinov2-gpt2": (
        ("dinov2", VIT | {"image_size": 64}),
        ("gpt2", GPT),
        ("Bit", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}),
        {},
    ),
    "donut-mbart": (
        ("donut-swin", SWIN | {"image_size": [32, 64]}),
        ("mbart", BART),
        ("Donut", {"size": WIDE, "do_align_long_axis": True}),
        {"forced_bos_token_id": 0, "bad_words_ids": [[3]]},
    ),
    "nougat-mbart": (
        ("donut-swin", SWIN | {"image_size": [32, 64]}),
        ("mbart", BART),
        ("Nougat", {"size": WIDE}),
        {"decoder_start_token_id": None, "bos_token_id": 0, "forced_eos_token_id": 2},
    ),
}


def write_model(folder, name):
    import transformers
    from tokenizers import pre_tokenizers

    encoder, decoder, (processor, settings), generation = MODELS[name]
    if decoder[0] == "bert":
        letters = [prefix + c for c in string.ascii_lowercase + "12" for prefix in ("", "##")]
        tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters]
        tokenizer = transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)})
    else:
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *letters]
        vocab = {token: index for index, token in enumerate(tokens)}
        tokenizer = transformers.RobertaTokenizer(vocab=vocab, merges=[])
    tokenizer("a", padding="max_length", truncation=True, max_length=4)  # The saved file keeps it.
    tokenizer.save_pretrained(folder)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.AutoConfig.for_model(encoder[0], **encoder[1]),
        transformers.AutoConfig.for_model(decoder[0], vocab_size=len(tokens), **decoder[1]),
    )
    torch.manual_seed(0)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    usual = {"decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(usual | generation))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_the_pixels_loss_and_text_are_those_of_transformers(tmp_path, name, monkeypatch):
    from transformers import AutoImageProcessor, AutoTokenizer, VisionEncoderDecoderModel

    network = VisionEncoderDecoderModel.from_pretrained(write_model(tmp_path, name))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    processor = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    if find := getattr(processor, "python_bounding_rect", None):  # Pillow refuses NumPy's integers.
        monkeypatch.setattr(processor, "python_bounding_rect", lambda xy: map(int, find(xy)))
    noise = Image.fromarray(np.random.default_rng(1).integers(0, 256, (90, 41, 3), np.uint8))
    images = [draw("ab").convert("RGB"), draw("c12 abc abc", 150).convert("RGB"), noise]
    mode = "L" if name.startswith("grey") else "RGB"
    pixels = processor([image.convert(mode) for image in images], return_tensors="pt").pixel_values

    model = open_model(tmp_path).network()
    batch = placed(images, model)
    torch.testing.assert_close(model.pixel_values(batch), pixels)

    prompt = {"donut-mbart": [2, 0], "nougat-mbart": [0], "grey-vit-bert": [0]}.get(name, [2])
    texts, expected = ["ab", "c12 abc", "a"], 0
    for text, one in zip(texts, pixels, strict=True):
        ids = tokenizer(text, add_special_tokens=False).input_ids
        labels = torch.tensor([[-100] * (len(prompt) - 1) + ids + [2]])
        found = network(one[None], decoder_input_ids=torch.tensor([prompt + ids]), labels=labels)
        expected += found.loss.item() * (len(ids) + 1)
    loss = model(batch, Labels.of(list(map(model.vocab.encode, texts)), [True] * 3))
    assert loss.total.item() == pytest.approx(expected, rel=1e-4)
    loss.total.backward()
    assert all(weight.grad is not None for weight in model.trainable)

    ids = network.generate(pixels, max_new_tokens=model.config.max_tokens + len(prompt))
    ends = np.ravel(network.generation_config.eos_token_id)
    rows = [list(takewhile(lambda n: n not in ends, row)) for row in ids[:, len(prompt) :].tolist()]
    written = [text.strip(" \t") for text in tokenizer.batch_decode(rows, skip_special_tokens=True)]
    read = Reader(tmp_path, ["cluster.device=cpu"]).read(images)
    assert [found.text for found in read] == list(map(normalize, written))
    assert len(set(written)) > 1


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
    extra = {"encoder.embeddings.row_embeddings": torch.zeros(1)}
    save_file(weights | extra, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"no place for the weight \S+row_embeddings"):
        open_model(folder)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "never run: .* auto_map"),
        ("config.json", {"attn_implementation": "some/kernel"}, "has attn_implementation"),
        ("generation_config.json", {"do_sample": True}, "decodes with do_sample"),
        ("preprocessor_config.json", {"resample": 1}, "ViTImageProcessor .*: resample=1"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 32}}, "no fixed size"),
        ("preprocessor_config.json", {"image_mean": [0.5, 0.5]}, "image_mean"),
        ("preprocessor_config.json", {"size": {"height": 48, "width": 48}}, "48"),
        (
            "preprocessor_config.json",
            {"do_pad": True, "pad_size": {"height": 40, "width": 40}},
            "its pixels differ",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, file, changes, message):
    change_json(write_model(tmp_path, "vit-trocr") / file, **changes)
    with pytest.raises(InputError, match=message):
        open_model(tmp_path)


def test_a_thin_strip_is_not_enlarged_without_limit(monkeypatch):
    monkeypatch.setattr(resizing, "MAX_ENLARGED_PIXELS", 10**6)
    strip = np.zeros((1, 40_000, 3), np.uint8)  # It would be enlarged to 440 GB.
    resized = resizing.resize(strip, Processor(kind="donut"), (2560, 1920), "bilinear")
    assert resized.shape == (1, 1920, 3)
