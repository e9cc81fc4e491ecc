"""Training from a base: its network, its dictionary, what it remembers, and its score to beat."""

import math
import shutil
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CPU,
    SMALL_SVTR,
    SMALL_VIT,
    fitting,
    folder_of,
    packed,
    random_images,
    set_up_here,
    small_config,
    weights_at,
    write_lines,
)
from support.tiny_pretrained import CHARACTERS, write_ppocr, write_trocr
from support.tracking import without_ray  # noqa: F401

from raytrain_ocr import InputError, Reader, load_config, train, tune
from raytrain_ocr.config import with_values
from raytrain_ocr.data.loading import loader
from raytrain_ocr.data.synth.rehearsal import RehearsalLines
from raytrain_ocr.exporting.export import export
from raytrain_ocr.models.ppocr.family import V6_TRAINING_WIDTHS
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint, saved_steps
from raytrain_ocr.training import rehearsal
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.trainer import fit

NARROW = {"image": {"sizes": [[48, 128]]}}
# The random weights of a tiny base must change.
LEARNING = {"freeze_encoder": 0, "rehearsal": 0.01}


@pytest.fixture(scope="module")
def ppocr(tmp_path_factory):
    return write_ppocr(tmp_path_factory.mktemp("ppocr"))


@pytest.fixture(scope="module")
def trocr(tmp_path_factory):
    return write_trocr(tmp_path_factory.mktemp("trocr"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, lines):
    """A checkpoint of our own that has learned something."""
    config = small_config(tmp_path_factory.mktemp("own"), lines, train__steps=200, optim__lr=0.02)
    *_, last = fitting(config)
    assert last.saved.best_metrics["cer"] < 0.5
    return folder_of(config).uri


def from_base(storage, lines, base, model=NARROW, **changes):
    return with_base(small_config(storage, lines, model, train__init_from=base, **changes))


@pytest.mark.slow
def test_a_config_without_a_model_takes_that_of_its_base(tmp_path, lines, trained):
    model = from_base(tmp_path, lines, trained, {"ngram": 3}).model
    assert (model.name, model.dims, model.ngram) == ("svtrv2-nano", [8, 16], 3)
    assert from_base(tmp_path, lines, trained, SMALL_SVTR | {"out_dim": 24}).model.out_dim == 24
    with pytest.raises(InputError, match=r"unknown key `model\.patch`"):
        from_base(tmp_path, lines, trained, {"patch": 4})


def test_a_named_network_and_a_pretrained_base_conflict(tmp_path, lines, ppocr):
    with pytest.raises(InputError, match=r"is a ppocr model.*set model\.name=auto"):
        from_base(tmp_path, lines, ppocr, SMALL_VIT)
    config = from_base(tmp_path, lines, ppocr, SMALL_VIT, model__name="auto")
    assert config.model.name == "ppocr"
    with pytest.raises(InputError, match=r"takes its network from train\.init_from"):
        load_config(None, ["model.name=ppocr"])


def test_the_optimizer_suits_the_family_unless_it_is_given(tmp_path, lines, ppocr, trocr, trained):
    def optim(base, **changes):
        found = from_base(tmp_path, lines, base, {}, **changes).optim
        return found.name, found.lr, found.weight_decay

    assert optim(trained) == ("muon", 1e-3, "auto")
    assert optim(ppocr) == ("muon", 1.2e-3, 0)
    assert optim(trocr) == ("adamw", 2e-5, 0)
    assert optim(trocr, optim__lr=0.5, optim__name="sgd") == ("sgd", 0.5, 0)


def test_a_pretrained_base_scores_as_in_eval_and_trains_on_fewer_buckets(tmp_path, lines, ppocr):
    config, reader = from_base(tmp_path, lines, ppocr, {}), Reader(ppocr)
    assert config.model.image.sizes == [(48, width) for width in V6_TRAINING_WIDTHS]
    assert reader.config.model.image.sizes[0] < (48, 320)
    assert "model.image.sizes" not in " ".join(make_plan(config, packed(config)).notes)
    with closing(fitting(config)) as reports:
        first = next(report for report in reports if report.metrics)
    assert first.metrics["base/cer"] == reader.evaluate(lines)["cer"]


def test_new_characters_join_the_dictionary_and_change_no_prediction(tmp_path, lines, ppocr):
    model, base = (
        set_up_here(from_base(tmp_path, lines, ppocr)).model,
        open_model(ppocr).network(),
    )
    assert model.vocab.tokens == (*CHARACTERS, " ", "2")
    images = random_images(8, (48, 128), channels=3)
    (logits,), (expected,) = model.infer(images), base.infer(images)
    torch.testing.assert_close(logits[..., :-1], expected)
    assert torch.equal(logits.argmax(2), expected.argmax(2))


def test_ones_own_alphabet_gives_a_smaller_model_without_rehearsal(tmp_path, lines, ppocr):
    trainer = set_up_here(from_base(tmp_path, lines, ppocr, data__keep_dictionary=False))
    assert trainer.model.vocab.tokens == tuple("12abc")
    assert trainer.loader.batch(0).parts[0].rehearsal == ()
    rows = open_model(ppocr).network().classifier.weight
    assert torch.equal(trainer.model.classifier.weight[3], rows[1 + CHARACTERS.index("a")])


@pytest.mark.slow
def test_rehearsal_keeps_other_features_and_other_characters(tmp_path, lines, ppocr):
    base = open_model(ppocr).network()
    images = random_images(16, (48, 192), channels=3)
    unseen = RehearsalLines(CHARACTERS, {}, 48).gather(range(16))
    images = images._replace(pixels=torch.from_numpy(unseen))

    def drift(weight):
        changes = {"model__rehearsal": weight, "train__steps": 40, "optim__lr": 0.02}
        config = from_base(tmp_path, lines, ppocr, name=f"run-{weight}", **changes)
        list(fitting(config))
        model = Reader(folder_of(config).uri + "/checkpoints/step-00000040").engine.model.cpu()
        row = model.vocab.ids["漢"]
        moved = not torch.equal(model.classifier.weight[row], base.classifier.weight[row])
        return (model.encode(images)[0] - base.encode(images)[0]).square().mean().item(), moved

    (without, row_moved), (rehearsed, rehearsed_row_moved) = drift(0), drift(20)
    assert rehearsed < without / 3
    assert (row_moved, rehearsed_row_moved) == (True, False)


def test_labels_in_capitals_rehearse_no_small_letters(monkeypatch):
    from raytrain_ocr.data.synth import rehearsal as drawing

    drawn, typeset = [], drawing.typeset
    monkeypatch.setattr(drawing, "typeset", lambda t, *a: drawn.append(t) or typeset(t, *a))
    tokens = [*map(chr, range(33, 127)), "漢"]
    RehearsalLines(tokens, {"A": 500, "b": 1}, 48).gather(range(40))
    assert drawn and not any(map(str.isalpha, "".join(drawn)))
    pixels = RehearsalLines(tokens, {"A": 5, "b": 50}, 48).gather(range(40))
    assert any(map(str.islower, "".join(drawn)))
    assert pixels.shape == (40, 48, 192, 3) and len(np.unique(pixels, axis=0)) == 40


@pytest.mark.parametrize(("word", "other_case"), [("TOTAL", str.islower), ("total", str.isupper)])
def test_single_words_rehearse_spaces_in_their_own_case(monkeypatch, word, other_case):
    from raytrain_ocr.data.synth import rehearsal as drawing

    drawn, typeset = [], drawing.typeset
    monkeypatch.setattr(drawing, "typeset", lambda t, *a: drawn.append(t) or typeset(t, *a))
    tokens = [*map(chr, range(32, 127)), "漢"]
    RehearsalLines(tokens, Counter(f"{word} {word}"), 48).gather(range(20))
    assert " " not in "".join(drawn)  # The user's own lines show them.
    RehearsalLines(tokens, Counter(word * 50 + " "), 48).gather(range(40))
    assert sum(" " in text[:8] for text in drawn) >= 10
    assert not any(map(other_case, "".join(drawn)))


@pytest.mark.parametrize(
    ("labels", "is_joined"),
    [
        (["abc1abc", "cab"], True),
        (["abc abc", "cab"], False),
        (["漢字漢字漢字漢", "字漢字"], False),
        (["abc", "1", "c"], False),
    ],
)
def test_single_words_are_joined_so_that_spaces_are_trained(tmp_path, ppocr, labels, is_joined):
    config = from_base(tmp_path, write_lines(tmp_path, labels * 3), ppocr)
    plan, seen = make_plan(config, packed(config)), set()
    for batch in map(plan.loader(10, DistributedContext(CPU)).batch, range(4)):
        ids, lengths, _ = batch.parts[0].labels
        seen |= {plan.model.vocab.decode(i[:n].tolist()) for i, n in zip(ids, lengths, strict=True)}
    assert seen - set(labels) == ({"abc1abc cab", "cab abc1abc"} if is_joined else set())


def test_accumulation_and_workers_share_the_rehearsal_exactly(tmp_path, lines, ppocr):
    def after_one_step(micro_batch_size):
        changes = {"train__micro_batch_size": micro_batch_size, "optim__name": "sgd"}
        trainer = set_up_here(from_base(tmp_path, lines, ppocr, **changes))
        with torch.no_grad():  # At the base's own weights, rehearsal has no gradient.
            trainer.model.trainable[0].add_(0.3)
        trainer.plain_step(trainer.loader.batch(0), 0, 0.1)
        return trainer.model.state_dict()

    torch.testing.assert_close(after_one_step(3), after_one_step(10))

    config = from_base(tmp_path, lines, ppocr)
    plan = make_plan(config, packed(config))

    def rehearsed(ranks):
        dists = (DistributedContext(CPU, rank, ranks) for rank in range(ranks))
        parts = [part for dist in dists for part in plan.loader(10, dist).batch(0).parts]
        numbers, weights = map(torch.cat, zip(*(part.rehearsal for part in parts), strict=True))
        return numbers[weights > 0], weights[weights > 0]

    torch.testing.assert_close(rehearsed(2), rehearsed(1))


@pytest.mark.slow
def test_the_base_reads_each_rehearsal_line_once(tmp_path, lines, ppocr, monkeypatch):
    for module in (loader, rehearsal):
        monkeypatch.setattr(module, "REHEARSAL_LINES", 64)
    trainer, read = set_up_here(from_base(tmp_path, lines, ppocr)), []
    rehearser = trainer.plain_step._rehearsal
    rehearser._base.encoder.register_forward_hook(lambda _, __, frames: read.append(len(frames)))
    for step in range(50):  # They take 150 lines. With a rate of 0, the model stays the base.
        trainer.plain_step(batch := trainer.loader.batch(step), step, 0.0)
        assert abs(rehearser.loss(*batch.parts[0].rehearsal).item()) < 1e-3
    assert sum(read) == 64


@pytest.mark.slow
def test_rehearsal_shows_a_line_three_times_and_fewer_beside_a_small_batch(tmp_path, lines, ppocr):
    def shown(batch_size, steps):
        config = from_base(tmp_path, lines, ppocr, train__batch_size=batch_size)
        batches = make_plan(config, packed(config)).loader(batch_size, DistributedContext(CPU))
        return [batches.batch(step) for step in range(steps)]

    times = Counter(number for batch in shown(4, 768) for number in batch.rehearsed)
    assert times == dict.fromkeys(range(256), 3)
    (whole,) = shown(1000, 1)
    assert len(whole.rehearsed) == math.ceil(whole.samples / 4) < 250


def test_trocrs_sinusoidal_positions_move_with_it(tmp_path):
    saved = open_model(write_trocr(tmp_path, use_learned_position_embeddings=False))
    model = saved.network().place(torch.device("meta"))
    positions = model.network.decoder.model.decoder.embed_positions
    assert positions.weights.is_meta
    assert model.state_dict().keys() == saved.tensors(WEIGHTS).keys()


@pytest.mark.parametrize("family", ["ppocr", "trocr"])
@pytest.mark.slow
def test_a_frozen_encoder_keeps_its_weights_while_the_rest_learns(tmp_path, lines, family, request):
    changes = {"model__freeze_encoder": "true", "optim__lr": 0.01, "train__steps": 24}
    config = from_base(tmp_path, lines, request.getfixturevalue(family), {}, **changes)
    losses = [r.metrics["train/loss"] for r in fitting(config) if "train/loss" in r.metrics]
    before, after = Checkpoint.find(config.train.base).tensors(WEIGHTS), weights_at(config, 24)
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in before if "encoder." in name} <= kept < before.keys()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("lr", [1e-12, 0.5])
def test_the_base_stays_the_best_until_it_is_beaten(tmp_path, lines, trained, lr):
    changes = {"optim__lr": lr, "train__freeze_batch_norm": True, "model__ngram": 0}
    config = from_base(tmp_path, lines, trained, {}, **changes)
    *_, last = fitting(config)
    expected = Reader(trained, ["model.ngram=0"]).evaluate(lines)
    assert last.saved.best_step == 0
    assert last.saved.base_metrics == last.saved.best_metrics
    assert last.saved.base_metrics["cer"] == expected["cer"]
    best = Reader(folder_of(config).uri)
    assert best.evaluate(lines)["loss"] == expected["loss"]
    # The base is calibrated anew, for this run's validation data and decoding.
    assert best.engine.calibration.weights not in ((), Reader(trained).engine.calibration.weights)


def test_a_base_that_wins_follows_the_runs_lexicon_and_has_no_unwanted_ngrams(
    tmp_path, lines, trained
):
    assert Reader(trained).language.ngrams
    (words := tmp_path / "words.txt").write_text("cc")
    config = from_base(tmp_path, lines, trained, {"ngram": 0}, data__lexicon=words)
    list(fitting(config, should_stop=lambda: True))
    reader = Reader(folder_of(config).uri + "/checkpoints/step-00000000")
    assert reader.language.ngrams is None
    assert {found.text for found in reader.read(lines.parent.glob("images/*"))} == {"cc"}


def test_an_average_of_tied_weights_is_swapped_in_and_out(tmp_path, lines, trocr):
    trainer = set_up_here(from_base(tmp_path, lines, trocr, {}, train__ema=0.9))
    for step in range(3):
        trainer.plain_step(trainer.loader.batch(step), step, 0.1)
    tied = trainer.model.network.decoder.output_projection.weight
    live = tied.clone()
    with trainer.plain_step.ema.applied():
        assert not torch.equal(tied, live)
    assert torch.equal(tied, live)


def test_sizes_that_a_pretrained_network_cannot_take_are_refused(tmp_path, lines, ppocr, trocr):
    for base, model, message in [
        (ppocr, {"image": {"sizes": [[32, 128]]}}, "needs a height of 48"),
        (trocr, {"image": {"sizes": [[32, 64]]}}, r"sizes=\[\[32, 32\]\]"),
        (trocr, {"max_tokens": 13}, "at most 12"),
        (ppocr, {"definition": "x"}, "cannot be set"),
    ]:
        with pytest.raises(InputError, match=message):
            set_up_here(from_base(tmp_path, lines, base, model))


def test_a_run_that_has_only_its_base_starts_again(tmp_path, lines, ppocr):
    config = from_base(tmp_path, lines, ppocr)
    with closing(fitting(config)) as reports:
        next(report for report in reports if "base/cer" in report.metrics)
    assert saved_steps(folder_of(config)) == [0]
    reports = list(fitting(small_config(tmp_path, lines)))
    assert reports[-1].saved.best_step and not reports[-1].saved.base_metrics


@pytest.mark.parametrize(("samples", "seen"), [(8, 1080), (216, 3240)])
def test_the_automatic_length_grows_with_the_cube_root_of_the_data(tmp_path, samples, seen):
    lines = write_lines(tmp_path, ["abc"] * samples)
    config = small_config(tmp_path, lines, train__steps="auto", train__batch_size=8)
    assert make_plan(config, packed(config)).steps == pytest.approx(seen / 8, abs=1)


@pytest.mark.slow
def test_bf16_and_an_export_agree_with_the_checkpoint(tmp_path, lines, ppocr):
    config = from_base(tmp_path, lines, ppocr, train__precision="bf16", train__refine=0.25)
    assert list(fitting(config))[-1].status == "finished"
    last = folder_of(config).uri + "/checkpoints/step-00000008"
    export(last, tmp_path / "model.onnx")
    images = sorted(lines.parent.glob("images/*.png"))
    exported, checkpoint = (Reader(m).read(images) for m in (tmp_path / "model.onnx", last))
    assert [found.text for found in exported] == [found.text for found in checkpoint]


@pytest.mark.slow
def test_fine_tuning_beats_a_pretrained_base(tmp_path, lines, ppocr):
    changes = {"optim__lr": 0.05, "data__augment": "none", "train__steps": 400}
    *_, last = fitting(from_base(tmp_path, lines, ppocr, NARROW | LEARNING, **changes))
    assert last.saved.best_metrics["cer"] < last.saved.base_metrics["cer"]


def test_two_workers_fine_tune_and_the_run_outlives_its_base(cluster, tmp_path, lines, request):
    from mlflow import MlflowClient

    base = write_ppocr(tmp_path / "base").parent
    config = small_config(tmp_path / "runs", lines, NARROW, train__init_from=base)
    result = train(with_values(config, {"cluster.workers": 2}))
    request.getfixturevalue("without_ray")

    logged = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db").get_run(result.mlflow_run_id).data
    assert logged.metrics["base/cer"] == result.base_metrics["cer"]
    assert logged.params["model.name"] == "ppocr" and "model.definition" not in logged.params
    assert "definition" not in (tmp_path / "runs/run/run.json").read_text()

    assert logged.params["train.init_from"] == str(base / "inference.onnx")
    with pytest.raises(InputError, match="cannot carry on from ppocrv6-tiny"):
        train(with_values(config, {"train.init_from": "ppocrv6-tiny"}))

    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "runs/.bases")
    longer = train(with_values(config, {"train.steps": 12}))
    assert (longer.step, longer.base_metrics) == (12, result.base_metrics)
    assert Reader(longer.best_checkpoint).evaluate(lines)["cer"] == longer.metrics["cer"]


def test_a_search_fine_tunes_and_its_best_config_trains(cluster, tmp_path, lines, ppocr):
    space = {"model.rehearsal": {"grid": [0, 0.01]}}
    search = {"space": space, "concurrency": 1}
    result = tune(small_config(tmp_path, lines, NARROW, train__init_from=ppocr, tune=search))
    assert all(trial.base_metrics["samples"] == 40 for trial in result.trials)
    shutil.rmtree(tmp_path / ".bases")
    best = with_base(load_config(tmp_path / "run/search/best.yaml"))
    assert best.model.rehearsal == result.best.params.get("model.rehearsal", 1)
    assert make_plan(best, packed(best)).model.vocab.tokens[-1] == "2"
    assert "The base" in Path(result.summary).read_text()


def test_a_search_over_bases_gives_each_its_own_network(
    cluster, tmp_path, lines, trocr, trained, monkeypatch, request
):
    import mlflow.pyfunc
    import pandas

    space = {"train.init_from": {"grid": [trained, str(trocr)]}}
    config = small_config(tmp_path, lines, {}, train__init_from=trocr, tune={"space": space})
    search = tune(with_values(config, {"tune.prune_after": 1, "tune.concurrency": 1}))
    own = min(search.trials, key=lambda trial: trial.name)
    assert own.params == search.own_params == {"train.init_from": str(trocr)}
    configs = [Checkpoint.find(trial.last_checkpoint).config for trial in search.trials]
    assert [(c.model.name, c.optim.name) for c in configs] == [
        ("svtrv2-nano", "muon"),
        ("trocr", "adamw"),
    ]

    request.getfixturevalue("without_ray")
    result, image = train(config), (lines.parent / "images/0.png").read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr(sys, "path", sys.path.copy())  # MLflow adds the model's code to it.
    served = mlflow.pyfunc.load_model(result.model_uri).predict(
        pandas.DataFrame({"image": [image]})
    )
    assert served["text"][0] == Reader(result.best_checkpoint).read([image])[0].text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "precision"), [("ppocr", "bf16"), ("ppocr", "fp16"), ("trocr", "bf16")]
)
def test_a_gpu_fine_tunes_with_cuda_graphs(tmp_path, lines, family, precision, request):
    changes = {"train__steps": 40, "train__precision": precision, "optim__lr": 0.01}
    config = from_base(tmp_path, lines, request.getfixturevalue(family), {}, **changes)
    dist = DistributedContext(torch.device("cuda", 0))
    reports = list(fit(config, packed(config), folder_of(config), dist))
    assert [note for report in reports for note in report.notes if "CUDA graphs" in note] == []
    assert reports[0].settings["cuda_graphs"] == str(family == "ppocr")
    losses = [r.metrics["train/loss"] for r in reports if "train/loss" in r.metrics]
    assert losses[-1] < 0.9 * losses[0]
