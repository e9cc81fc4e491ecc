"""The commands that need a cluster's resources: `train`, `tune`, `bench` and `doctor`."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

import raytrain_ocr
from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import Json, Overrides, Plugins, config_for
from raytrain_ocr.cli.output import Output, format_value, program, relative_to_cwd
from raytrain_ocr.errors import RunError
from raytrain_ocr.runtime.process import reduce_gc_overhead
from raytrain_ocr.runtime.timing import CommandClock

if TYPE_CHECKING:
    from raytrain_ocr.config import Config
    from raytrain_ocr.orchestration.search.result import SearchResult
    from raytrain_ocr.orchestration.tracking.results import RunResult

app = typer.Typer()

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config file.")]


@app.command()
def train(
    file: ConfigFile, overrides: Overrides = None, plugins: Plugins = None, as_json: Json = False
) -> None:
    """Train one model on Ray. Run the same command again to resume."""
    clock = CommandClock()
    with output.command(as_json) as out:
        config = config_for("train", file, overrides)
        result = raytrain_ocr.train(config, on_result=partial(_print_run, out, config), clock=clock)
        out.json(asdict(result))
        _print_records(out, config, result, result.seconds)
    raise typer.Exit(0 if result.status == "finished" else 1)


@app.command()
def tune(
    file: ConfigFile, overrides: Overrides = None, plugins: Plugins = None, as_json: Json = False
) -> None:
    """Search the hyperparameters in tune.space. Run the same command again to resume."""
    clock = CommandClock()
    with output.command(as_json) as out:
        _search(out, config_for("tune", file, overrides), clock)


def run_search(on_cpu: Mapping[str, Any], on_gpu: Mapping[str, Any]) -> None:
    """Runs `tune` from an experiment script, with the config that suits the hardware.

    The script then accepts `KEY=VALUE` overrides and `--json`, as `raytrain-ocr tune` does.

    Args:
        on_cpu: The config to use if the search will run on CPUs.
        on_gpu: The config to use if it will run on GPUs.
    """

    def search(overrides: Overrides = None, as_json: Json = False) -> None:
        clock = CommandClock()
        with output.command(as_json) as out:
            from raytrain_ocr.api.training import config_for_hardware

            with config_for_hardware(on_cpu, on_gpu, overrides or ()) as config:
                _search(out, config, clock)

    reduce_gc_overhead()
    typer.run(search)


@app.command()
def bench(
    file: ConfigFile,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How many seconds to measure for.")] = 15,
    trace: Annotated[
        str | None,
        typer.Option(metavar="FILE.json", help="Write a profiler trace to open in Perfetto."),
    ] = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Measure training speed, and show the time of each phase of a step. No run is stored."""
    with output.command(as_json) as out:
        config = config_for("bench", file, overrides)
        measured = raytrain_ocr.bench(config, seconds, trace)
        out.json(measured)
        plain = {k: v for k, v in measured.items() if k not in ("phase_seconds", "advice")}
        out.text(output.format_fields(plain), "\nOne step, with its phases run one after another:")
        step = sum(measured["phase_seconds"].values())
        for phase, value in measured["phase_seconds"].items():
            out.text(f"  {phase:<14}{1000 * value:>9,.1f} ms{value / step:>6.0%}")
        out.text("", *measured["advice"])


@app.command()
def doctor(
    file: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="An optional YAML config file.")
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Check that every node can train, and compare each fast path with eager PyTorch."""
    # CONFIG is optional, so the first argument may be an override.
    if file and "=" in file and not file.endswith((".yaml", ".yml")):
        overrides = [file, *(overrides or ())]
        file = None
    with output.command(as_json) as out:
        config = config_for("doctor", file, overrides)
        found = raytrain_ocr.doctor(config)
        out.json(found)
        rows = ((n["name"], *check.values()) for n in found["nodes"] for check in n["checks"])
        out.table(("node", "check", "status", "found", "fix"), rows)
        out.text(
            "Ready to train." if found["ok"] else "Not ready to train. Fix the failures first."
        )
    raise typer.Exit(0 if found["ok"] else 1)


def _search(out: Output, config: "Config", clock: CommandClock) -> None:
    result = raytrain_ocr.tune(config, on_result=partial(_print_search, out, config), clock=clock)
    out.json(asdict(result))
    _print_records(out, config, result.best, result.seconds, result.summary)
    if result.continue_command:
        command = result.continue_command.replace("raytrain-ocr", program(), 1)
        out.text("To train the winner further, from its weights:", command)
    if result.best is None:
        statuses = " or ".join(sorted({trial.status for trial in result.trials}))
        raise RunError(f"All {len(result.trials)} trials {statuses}, so there is no best one.")


def _print_run(out: Output, config: "Config", result: "RunResult") -> None:
    if result.status == "diverged":
        out.text(f"Diverged at step {result.step:,}: {result.reason}. Try a lower optim.lr.")
    else:
        because = f": {result.reason}" if result.reason else ""
        out.text(f"Finished after {result.step:,} steps{because}.")
    _print_best(out, config, result)


def _print_search(out: Output, config: "Config", result: "SearchResult") -> None:
    keys = list(result.trials[0].params)
    scores = list(dict.fromkeys([result.metric, "accuracy"]))

    def row(rank: int, trial: "RunResult") -> list[str]:
        ranked = trial.status in ("finished", "pruned")
        return [
            str(rank) if ranked else "",
            trial.name,
            *(format_value(trial.params[key]) for key in keys),
            *(f"{trial.metrics[name]:.4f}" if ranked else "" for name in scores),
            str(trial.step),
            trial.status if ranked else f"{trial.status}: {trial.reason}",
        ]

    rows = (row(rank, trial) for rank, trial in enumerate(result.trials, start=1))
    out.table(("rank", "trial", *keys, *scores, "step", "status"), rows)
    out.text(*result.notes())
    if result.best:
        _print_best(out, config, result.best)


def _print_best(out: Output, config: "Config", result: "RunResult") -> None:
    from raytrain_ocr.training.display import format_metrics, score_formats

    def scores(metrics: dict[str, float]) -> str:
        return ", ".join(format_metrics(metrics, score_formats(config)))

    if not (best := result.best_checkpoint):
        return
    out.text(f"Best on the validation data: {scores(result.metrics)}.")
    if result.base_metrics:
        out.text(f"The base, before training:   {scores(result.base_metrics)}.")
    plugin = f" --plugin {config.model.plugin}" if config.model.plugin else ""
    model = shlex.quote(relative_to_cwd(best))
    out.text(f"Predict with:  {program()} predict {model} IMAGES{plugin}")


def _print_records(
    out: Output,
    config: "Config",
    best: "RunResult | None",
    seconds: dict[str, float],
    summary: str | None = None,
) -> None:
    """Prints the last lines, which are known only after MLflow has every event."""
    from raytrain_ocr.api.training import tracking_server

    if best and best.model_uri:
        out.text(f"MLflow model:  {best.model_uri}")
    storage = "" if config.storage == "runs" else f" --storage {shlex.quote(config.storage)}"
    out.text(f"Open MLflow:   {tracking_server(config, summary) or f'{program()} ui{storage}'}")
    if summary:
        out.text(f"Summary:       {relative_to_cwd(summary)}")
    total = sum(seconds.values())
    phases = (f"{k.replace('_', '-')} {v:,.1f} s ({v / total:.0%})" for k, v in seconds.items())
    out.text(f"Took {total:,.1f} s:  {', '.join(phases)}.")
