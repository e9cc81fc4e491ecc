"""Launches cluster/gpu.yaml on hosts of its own, breaks things, and prints what each fault cost.

Run it with `make drill`. Name some of `PARTS` as arguments to run only those.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from hosts import (
    ADDRESSES,
    KEY,
    LAPTOP,
    PROJECT,
    ROOT,
    S3,
    SHARED,
    Host,
    build_network,
    listens,
    mlflow_server,
    s3_server,
    shell,
    wait_until,
)
from mlflow import MlflowClient
from pyarrow import fs

RAY = Path(sys.executable).with_name("ray")
RUNS = SHARED / "runs"
TINY = (
    "data.synthetic_samples=300 model.dims=[8,8,8,16] model.heads=[1,1,1,1] model.out_dim=16 "
    "model.image.widen=0.75 optim.name=adamw train.batch_size=8 train.log_every=10"
)
# Each host has two CPUs or more; at over half of them, it holds one worker.
ACROSS_HOSTS = f"cluster.workers=2 cluster.cpus_per_worker={os.cpu_count() - 0.5}"
SERVER = "tracking.uri=http://127.0.0.1:5000"
EVERY = 100

rows = []


def record(fault, lost, seconds):
    rows.append(f"| {fault} | {lost} | {seconds:.0f} s |")
    print(rows[-1], flush=True)


def ray(arguments, log):
    with (ROOT / f"{log}.log").open("w") as file:
        shell(f"{RAY} {arguments}", cwd=PROJECT, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def mlflow_runs(database, name):
    client = MlflowClient(f"sqlite:///{database}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name(name).experiment_id])


def source_on_the_laptop():
    code = "from raytrain_ocr.orchestration.version import *; print(code_version()['source'])"
    return subprocess.check_output([sys.executable, "-c", code], cwd=PROJECT, text=True).strip()


class Run:
    """A command on the head, watched through its journal."""

    def __init__(self, name, arguments, command="train", folder=None):
        config = "~/.raytrain_ocr/project/experiments/quickstart.yaml"
        self.command = f"raytrain-ocr {command} {config} --json name={name} {TINY} {arguments}"
        self.folder, self.log = folder or RUNS / name, ROOT / f"{name}.log"

    def start(self):
        with self.log.open("a") as log:
            self.process = head.start(self.command, log)
        return self

    def end(self, status=0):
        printed = self.process.communicate(timeout=900)[0]
        assert status is None or self.process.returncode == status, self.log.read_text()
        return json.loads(printed) if printed else None

    @property
    def driver(self):
        return head.processes("bin/raytrain-ocr")[0]

    def logs(self):
        journal = self.folder / "journal.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == "log"]

    def step(self):
        return max((event["step"] for event in self.logs()), default=0)

    def advance(self):
        """Until it is well between two checkpoints, with a new one behind it."""
        target = (self.logs() or [{"step": 0}])[-1]["step"] // EVERY * EVERY + EVERY * 3 // 2
        wait_until(lambda: self.logs() and self.logs()[-1]["step"] >= target, every=0.1)

    def recovers(self, fault, restart=False):
        """Waits for the next start of the workers, and records the steps that they train again."""
        began, seen = time.monotonic(), len(self.logs())
        if restart:
            self.start()

        def restarted():
            assert self.process.poll() is None, self.log.read_text()
            later = enumerate(self.logs()[seen:], start=seen)
            return next((index for index, event in later if "resolved.hosts" in event["tags"]), 0)

        index = wait_until(restarted)
        reached = max(event["step"] for event in self.logs()[seen - 3 : index])
        record(fault, f"{reached - self.logs()[index]['step']} steps", time.monotonic() - began)

    def speed(self, seconds):
        seen = len(self.logs())
        time.sleep(seconds)
        return median(e["metrics"]["train/samples_per_second"] for e in self.logs()[seen:])


def workers():
    return head.processes("ray::RayTrainWorker") + worker.processes("ray::RayTrainWorker")


def launch():
    edits = {
        "head_ip": ADDRESSES["head"],
        "worker_ips": f"[{ADDRESSES['worker']}]",
        "ssh_user": "root",
        "ssh_private_key": KEY,
    }
    text = (PROJECT / "cluster/gpu.yaml").read_text().replace("/shared/runs", str(RUNS))
    for key, value in edits.items():
        text = re.sub(rf"{key}: .*# EDIT", f"{key}: {value}  #", text)
    (PROJECT / "cluster/gpu.yaml").write_text(text)
    ray("up -y cluster/gpu.yaml", "up")


def search():
    """`ray submit`, after a change to the code that only the head has been sent."""
    wait_until(lambda: worker.processes("raylet"))
    with (PROJECT / "raytrain_ocr/errors.py").open("a") as file:
        file.write("# A local change.\n")
    ray("rsync-up cluster/gpu.yaml", "rsync")
    arguments = f"{TINY} {ACROSS_HOSTS} train.steps=60 tune.trials=2"
    ray(f"submit cluster/gpu.yaml experiments/svtr_tune.py -- {arguments}", "submit")
    _, runs = mlflow_runs(RUNS, "svtr-tune")
    trials = [run.data.tags for run in runs if "mlflow.parentRunId" in run.data.tags]
    assert [tags["resolved.hosts"] for tags in trials] == ["head, worker"] * 2
    assert {tags["version.source"] for tags in trials} == {source_on_the_laptop()}
    assert {run.data.tags["status"] for run in runs} <= {"finished", "pruned"}
    print("ray submit: 2 trials ran across both hosts, on the changed code.")


def safety():
    assert not listens(ADDRESSES["head"], 8265)
    status = [RAY, "status", f"--address={ADDRESSES['head']}:6379"]
    for token, accepted in [({}, True), ({"RAY_AUTH_TOKEN": "wrong"}, False)]:
        answer = subprocess.run(status, env=os.environ | token, capture_output=True)
        assert (b"Node status" in answer.stdout) == accepted
    unshared = Run("unshared", "storage=/mnt/home/runs").start()
    unshared.end(status=2)
    assert "Node worker (10.77.0.3) does not see" in unshared.log.read_text()
    print("The dashboard is closed, a wrong token is refused, and an unshared folder is named.")


def doctor():
    def statuses(arguments):
        printed = head.start(f"raytrain-ocr doctor --json {arguments}", subprocess.DEVNULL)
        nodes = json.loads(printed.communicate(timeout=600)[0])["nodes"]
        return {(n["name"], c["name"]): c["status"] for n in nodes for c in n["checks"]}

    sound, unshared = statuses("model.name=svtrv2-nano"), statuses("storage=/mnt/home/runs")
    assert sound["head", "all-reduce"] == sound["worker", "all-reduce"] == "ok", sound
    assert (unshared["head", "storage"], unshared["worker", "storage"]) == ("ok", "failed")
    print("doctor: an all-reduce ran across both hosts, and an unshared folder is named.")


def job():
    forward = subprocess.Popen(
        [RAY, "dashboard", "cluster/gpu.yaml"], cwd=PROJECT, stdout=subprocess.DEVNULL
    )
    wait_until(lambda: listens("127.0.0.1", 8265))
    script = f"python experiments/svtr_tune.py name=job {TINY} train.steps=20 tune.trials=1"
    ray(f"job submit --address http://127.0.0.1:8265 --working-dir . -- {script}", "job")
    forward.kill()
    assert (RUNS / "job/search/best.yaml").exists()
    print("ray job submit: a search finished.")


def faults():
    server = mlflow_server()
    steps = 3000
    arguments = f"{ACROSS_HOSTS} {SERVER} train.steps={steps} train.validate_every={EVERY}"
    run = Run("broken", arguments).start()
    run.advance()
    Run("broken", arguments).start().end(status=2)
    assert "Another process is writing" in run.log.read_text()

    before = run.speed(4)
    server.kill()
    during = run.speed(6)
    missed, began = run.step(), time.monotonic()
    server.start()
    client, (recorded,) = mlflow_runs(server.folder, "broken")

    def curve():
        return {
            point.step for point in client.get_metric_history(recorded.info.run_id, "train/loss")
        }

    wait_until(lambda: missed in curve(), every=1)
    record("MLflow down", f"nothing; {during / before:.2f}x the speed", time.monotonic() - began)

    run.advance()
    worker.processes("ray::RayTrainWorker")[0].kill()
    run.recovers("Worker killed")

    run.advance()
    run.driver.kill()
    run.end(status=None)
    run.recovers("Driver killed (kill -9)", restart=True)

    checkpoints, everything = run.folder / "checkpoints", [*workers(), run.driver]
    while True:  # Frozen first, to be sure that the save is still under way.
        wait_until(lambda: any(checkpoints.glob(".partial-*")), every=0.0002)
        for process in everything:
            process.suspend()
        caught = any(checkpoints.glob(".partial-*"))
        for process in everything:
            process.kill() if caught else process.resume()
        if caught:
            break
    run.end(status=None)
    run.recovers("Everything killed during a save", restart=True)

    run.advance()
    run.driver.terminate()
    run.end(status=130)
    os.truncate(max(checkpoints.glob("step-*")) / "model.safetensors", 1000)
    run.recovers("SIGTERM, then the newest checkpoint truncated", restart=True)
    assert "Skipping a damaged checkpoint" in run.log.read_text()

    run.advance()
    subprocess.run(["dd", "if=/dev/zero", f"of={SHARED}/filler", "bs=4M"], capture_output=True)
    run.end(status=1)
    assert "No space left on device" in run.log.read_text().splitlines()[-1]
    assert client.get_run(recorded.info.run_id).info.status == "FAILED"
    (SHARED / "filler").unlink()
    run.recovers("Disk full", restart=True)

    result = run.end()
    unbroken = Run("unbroken", arguments).start().end()
    for name in ("model.safetensors", "optimizer.safetensors"):
        ours, theirs = (Path(r["last_checkpoint"], name).read_bytes() for r in (result, unbroken))
        assert ours == theirs
    assert [r.info.run_id for r in mlflow_runs(server.folder, "broken")[1]] == [
        result["mlflow_run_id"]
    ]
    assert curve() == set(range(10, steps + 1, 10))
    server.kill()
    print("After all that: the bytes of an unbroken run, and one MLflow run with every record.")


def many_trials():
    space = "'tune.space.optim.lr={grid: [0.002, 0.004, 1e6]}' tune.trials=100 train.steps=20"
    run = Run(
        "many",
        f"{space} tune.concurrency=2 cluster.cpus_per_worker=1",
        "tune",
        RUNS / "many/search",
    ).start()
    began, memory = time.monotonic(), {}
    for count in (25, 50, 75, 99):
        wait_until((run.folder / f"trial-{count:03d}").exists, 900)
        memory[count] = run.driver.memory_info().rss >> 20
    statuses = [trial["status"] for trial in run.end()["trials"]]
    assert (len(statuses), statuses.count("diverged"), statuses.count("failed")) == (100, 33, 0)
    assert memory[99] < 1.1 * memory[25]
    _, runs = mlflow_runs(RUNS, "many")
    assert (len(runs), [run for run in runs if run.info.status == "RUNNING"]) == (101, [])

    def busy():
        titles = [p.cmdline()[0] for host in (head, worker) for p in host.processes("ray::")]
        return [
            title for title in titles if not re.match("ray::(IDLE|.*Agent|_Autoscaling)", title)
        ]

    wait_until(lambda: not busy(), 60)
    status = subprocess.check_output(
        [RAY, "status", f"--address={ADDRESSES['head']}:6379"], text=True
    )
    assert re.search(r" 0\.0/\S+ CPU\n", status), status
    print(f"100 trials in {time.monotonic() - began:.0f} s; the driver's MiB by trial: {memory}.")


def s3_and_node():
    """Last, since the node stays lost."""
    server = s3_server()
    keys = {"access_key": S3["AWS_ACCESS_KEY_ID"], "secret_key": S3["AWS_SECRET_ACCESS_KEY"]}
    s3 = fs.S3FileSystem(
        **keys,
        region="us-east-1",
        endpoint_override=f"http://{LAPTOP}:8333",
        allow_bucket_creation=True,
    )
    s3.create_dir("bucket")
    shell(f"{sys.executable} -m raytrain_ocr data synth {ROOT}/lines --count 100")
    fs.copy_files(f"{ROOT}/lines", "bucket/lines", destination_filesystem=s3)

    arguments = f"{ACROSS_HOSTS} train.steps=900 train.validate_every={EVERY} "
    arguments += "storage=s3://bucket/runs data.train=s3://bucket/lines/labels.txt"
    run = Run("on-s3", arguments, folder=head.home / ".raytrain_ocr/s3/bucket/runs/on-s3").start()
    run.advance()
    second = worker.start(run.command, subprocess.STDOUT)
    assert b"Another process, on head" in second.communicate()[0]

    server.kill()
    time.sleep(20)
    stalled, began = run.step(), time.monotonic()
    server.start()
    wait_until(lambda: run.step() > stalled + EVERY)
    assert "Restarting" not in run.log.read_text()
    record("S3 down for 20 s", "nothing", time.monotonic() - began)

    run.advance()
    worker.lose()
    run.recovers("Node lost, without a word")
    assert run.end()["step"] == 900
    assert [e["tags"]["resolved.hosts"] for e in run.logs() if "resolved.hosts" in e["tags"]][
        -1
    ] == "head"
    assert S3["AWS_SECRET_ACCESS_KEY"] not in (run.folder / "journal.jsonl").read_text()
    copy = s3.open_input_file("bucket/runs/on-s3/journal.jsonl").read()
    assert copy == (run.folder / "journal.jsonl").read_bytes()
    print("The run on S3 finished on the node that was left.")


PARTS = [search, safety, doctor, job, faults, many_trials, s3_and_node]

if __name__ == "__main__":
    if os.getppid() != 1 or shell("ip route", capture_output=True).stdout:
        sys.exit("The drill must be sealed off from this machine: run `make drill`.")
    folder = Path(tempfile.mkdtemp(prefix="drill-"))
    print(f"Logs are in {folder}.", flush=True)
    build_network(folder)
    head, worker = Host("head"), Host("worker")
    launch()
    for part in PARTS:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
            sys.stdout.flush()
    print("\n| Fault | Lost | Back to training after |\n|---|---|---|", *rows, sep="\n")
