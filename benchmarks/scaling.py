"""Estimates data-parallel scaling from one GPU's step time. docs/performance.md has the model."""

import argparse

GRADIENT_BYTES = 4
BACKWARD_SHARE = 0.6  # Of the step. Reducing can hide behind it.
BUCKET_BYTES = 25 * 2**20  # The last bucket is ready only when the backward pass has ended.


def efficiency(
    step_seconds: float, parameters: float, gpus: int, bytes_per_second: float, latency: float
) -> float:
    """The share of `gpus` times one GPU's speed, with each GPU's batch unchanged."""

    def all_reduce(size: float) -> float:
        return latency + 2 * (gpus - 1) / gpus * size / bytes_per_second

    full, rest = divmod(parameters * GRADIENT_BYTES, BUCKET_BYTES)
    last = all_reduce(BUCKET_BYTES if full else rest)
    in_all = full * all_reduce(BUCKET_BYTES) + all_reduce(rest)
    exposed = max(in_all - BACKWARD_SHARE * step_seconds, last) + latency  # The loss is summed too.
    return step_seconds / (step_seconds + exposed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="NAME:MILLIONS_OF_PARAMETERS:STEP_MS")
    parser.add_argument("--node", type=float, default=200, help="GB/s within a node of 8 GPUs")
    parser.add_argument("--network", type=float, default=12.5, help="GB/s between nodes")
    given = parser.parse_args()
    print("| Model | Gradients | Step | 8 GPUs | 64 GPUs |\n|---|---|---|---|---|")
    for name, millions, step_ms in (model.split(":") for model in given.models):
        cells = [name, f"{float(millions) * GRADIENT_BYTES:.0f} MB", f"{step_ms} ms"]
        for gpus, rate, latency in [(8, given.node, 30e-6), (64, given.network, 200e-6)]:
            share = efficiency(
                float(step_ms) / 1e3, float(millions) * 1e6, gpus, rate * 1e9, latency
            )
            cells.append(f"{gpus * share:.1f}x")
        print(f"| {' | '.join(cells)} |")
