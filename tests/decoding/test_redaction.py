"""What can be chained back out of stored n-grams, and how those of an earlier release read."""

import json
import random

import pytest
import safetensors.numpy
import torch
from support import ROOT, SMALL_SVTR, packed, small_config, write_lines

from raytrain_ocr import load_config
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.text.vocab import Vocabulary
from raytrain_ocr.training.plan import make_plan

CONFIG = load_config({"model": SMALL_SVTR}).model
WORDS = "total cash change item price receipt thank you please come again store sale".split()  # noqa: SIM905
STORED = ROOT / "tests/stored/v2/ngrams"


def ordinary_lines(count, seed=0):
    rng = random.Random(seed)
    return [f"{' '.join(rng.sample(WORDS, 3))} {rng.randint(1, 99)}.00" for _ in range(count)]


def stored_grams(texts, vocab):
    return LanguageModel().fit(CONFIG, texts, [], vocab).arrays()["grams"]


def chains(grams, vocab, secret):
    """Whether a walk along the longest grams, each overlapping the one before, can spell it."""
    ids, longest = tuple(vocab.encode(secret)), [gram for gram in grams.tolist() if gram[0] >= 0]
    order = grams.shape[1]
    walks = {tuple(g) for g in longest if tuple(g[-len(ids) :]) == ids[:order]}
    for length in range(order + 1, len(ids) + 1):
        grown = ((*w, g[-1]) for w in walks for g in longest if tuple(g[:-1]) == w[1 - order :])
        walks = {walk for walk in grown if walk == ids[:length]}
    return bool(walks)


IDENTIFIERS = {
    "phone": ("0173829465", "0946152837"),
    "card": ("4929 1765 3801 2248", "5310 9982 4476 0153"),
    "separators": ("+60 (3) 8941-7253", "+44 (2) 7305-1698"),
    "arabic": ("٠١٧٣٨٢٩٤٦٥", "٩٤٦١٥٢٨٣٧٠"),
    "devanagari": ("९८७१२३४०५६", "७०१९८२६३५४"),
    "chinese": ("一三八二六五九四七〇", "一五九〇七二八三六四"),
    "code": ("XKQ7-ZWVJ", "JVZ2-QKXW"),
    "email": ("jo.kwiz@fyxq.org", "xu.vobz@qjwk.net"),
    "full_width_email": ("jokwiz\uff20fyxq", "xuvobz\uff20qjwk"),
    "url": ("https://fyxq.io/kwiz", "https://qjwk.de/vobz"),
    "host": ("www.fyxq.org", "www.qjwk.net"),
}


@pytest.mark.parametrize(("labels", "direction"), [(3, "ltr"), (60, "rtl")])
@pytest.mark.parametrize(("secret", "other"), IDENTIFIERS.values(), ids=IDENTIFIERS)
def test_no_identifier_can_be_chained_however_many_labels_hold_it(secret, other, labels, direction):
    plain = ordinary_lines(60)
    vocab = Vocabulary(tuple(sorted(set("".join(plain) + secret + other))), direction=direction)
    one, another = (
        [*plain, *(f"{line} {planted}" for line in ordinary_lines(labels, seed=1))]
        for planted in (secret, other)
    )
    first, second = (LanguageModel().fit(CONFIG, t, [], vocab).arrays() for t in (one, another))
    assert chains(first["grams"], vocab, "receipt")
    assert not chains(first["grams"], vocab, secret)
    # Nor by a cleverer search: another identifier of the same shape leaves the very same tensors.
    assert safetensors.numpy.save(first) == safetensors.numpy.save(second)


@pytest.mark.parametrize("name", ["Zofia Kwiq", "欧阳娜娜"])
def test_a_name_is_stored_only_from_five_lines_in_three_wordings(name):
    def found(lines):
        texts = [*ordinary_lines(20), *lines]
        vocab = Vocabulary(tuple(sorted(set("".join(texts)))))
        return chains(stored_grams(texts, vocab), vocab, name)

    four = [f"{word} paid to {name}" for word in WORDS[:4]]
    assert not found(four)
    assert not found(four[:2] * 50)
    assert not found([f"{'TOTAL'[:n]}{'total'[n:]} paid to {name}" for n in range(6)])
    assert not found([f"total{' ' * n}paid to {name}" for n in range(9)])
    assert not found([f"{line} {n**n}, K{chr(65 + n)}7" for line in four[:2] for n in range(9)])
    assert found([*four[:3], *four[:2]])


def test_copies_of_an_image_and_a_corpus_do_not_make_a_name_common(tmp_path):
    def found(texts):
        folder = tmp_path / str(len(texts))
        folder.mkdir()
        labels, corpus = write_lines(folder, texts), folder / "corpus.txt"
        labels.write_text(labels.read_text() * 3)
        corpus.write_text("\n".join(texts * 3))
        config = small_config(folder, labels, data__corpus=str(corpus), model__ngram=3)
        data = packed(config)
        grams = make_plan(config, data, False).data.language.ngrams.grams
        return chains(grams, data.vocab, "cba")

    texts = ["cba", "acba", "bcba", "cbaa", "cbab"]
    assert (found(texts[:4]), found(texts)) == (False, True)


def test_a_digit_does_not_hide_a_line_that_has_no_spaces():
    texts = [f"{first}号店的营业时间是9点" for first in "东南西北中"]
    vocab = Vocabulary(tuple(sorted(set("".join(texts)))))
    assert chains(stored_grams(texts, vocab), vocab, "号店的营业时间是")


def test_tokens_that_are_whole_identifiers_are_one_symbol():
    texts = [f"{line} 0173829465 jo@fyxq.org" for line in ordinary_lines(200)]
    vocab = Vocabulary(tuple(sorted(set(" ".join(texts).split()))), "words")
    stored = {vocab.tokens[n - 1] for n in stored_grams(texts, vocab).ravel().tolist() if n > 0}
    assert len(stored - set(WORDS)) == 1
    assert stored > set(WORDS)


@pytest.fixture(scope="module")
def earlier():
    """N-grams as release 0.2.0 stored them, and what it read with them from `noisy_logits`."""
    about = json.loads((STORED / "readings.json").read_text())
    vocab = Vocabulary(tuple(about["tokens"]))
    tensors = safetensors.numpy.load_file(STORED / "language.safetensors")
    return LanguageModel.stored(tensors, vocab), vocab, about


def noisy_logits(vocab):
    rng, lines = random.Random(0), []
    for text in ordinary_lines(30, seed=2):
        path = [n for token in vocab.encode(text)[-12:] for n in (token, 0)]
        lines.append(
            [
                [rng.uniform(0, 7) ** 3 / 49 + 6.5 * (c == n) for c in range(vocab.classes)]
                for n in path
            ]
        )
    return 2 * torch.tensor(lines)


@pytest.mark.parametrize("words", [[], [*WORDS, "1.00", "12.00", "21.00"]], ids=["free", "lexicon"])
def test_earlier_ngrams_read_as_they_did(earlier, words):
    language, vocab, about = earlier
    found = CtcDecoder(CONFIG, vocab, language.fit(CONFIG, [], words, vocab))(
        (noisy_logits(vocab),)
    )
    assert [line.text for line in found] == about["lexicon" if words else "free"]


def test_an_export_of_earlier_ngrams_holds_no_number(earlier):
    language, vocab, _ = earlier
    exported = LanguageModel.stored(language.for_export(vocab).arrays(), vocab)
    for secret in "0173829465", "xkq7-zwvj", "jo@fyxq.org":
        assert chains(language.ngrams.grams, vocab, secret)
        assert not chains(exported.ngrams.grams, vocab, secret)
    assert chains(exported.ngrams.grams, vocab, "receipt")
    assert not set(exported.ngrams.grams.ravel().tolist()) & set(vocab.encode("123456789"))
    assert exported.prior.ngrams.values.min() > 0  # Each context is still a distribution.
    assert exported.for_export(vocab) is exported
