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
from functools import cache
from pathlib import Path
from statistics import median

from hosts import (
    ADDRESSES,
    KEY,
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

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.destination import KEY_TAG
from raytrain_ocr.runs.lease import LEASE_SECONDS

RAY = Path(sys.executable).with_name("ray")
RUNS = SHARED / "runs"
TINY = (
    "data.synthetic_samples=300 model.dims=[8,8,8,16] model.heads=[1,1,1,1] model.out_dim=16 "
    "model.image.widen=0.75 optim.name=adamw train.batch_size=8 train.log_every=10"
)
CPUS = os.cpu_count()  # Two or more. The worker host claims one more than the head.
ONE_PER_HOST = f"cluster.cpus_per_worker={CPUS - 0.4}"
ACROSS_HOSTS = f"cluster.workers=2 {ONE_PER_HOST}"
ON_S3 = "storage=s3://bucket/runs data.train=s3://bucket/lines/labels.txt"
MIRROR = ".raytrain_ocr/s3/bucket/runs"  # Where a head keeps its journals and MLflow's database.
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

    def events(self, kind):
        journal = self.folder / "journal.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def logs(self):
        return self.events("log")

    def starts(self):
        """The first log of each start of the workers."""
        return [event for event in self.logs() if "resolved.hosts" in event["tags"]]

    def says(self, text):
        wait_until(lambda: text in self.log.read_text() or self.process.poll() is not None)
        assert text in self.log.read_text(), self.log.read_text()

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
        lost = reached - self.logs()[index]["step"]
        record(fault, f"{lost} steps", time.monotonic() - began)
        return lost

    def speed(self, seconds):
        seen = len(self.logs())
        time.sleep(seconds)
        return median(e["metrics"]["train/samples_per_second"] for e in self.logs()[seen:])


def workers():
    return head.processes("ray::RayTrainWorker") + worker.processes("ray::RayTrainWorker")


def launch():
    edits = {
        "head_ip": head.address,
        "worker_ips": f"[{ADDRESSES['worker']}]",
        "ssh_user": "root",
        "ssh_private_key": KEY,
    }
    original = Path(__file__).parents[2] / "cluster/gpu.yaml"
    text = original.read_text().replace("/shared/runs", str(RUNS))
    for key, value in edits.items():
        text = re.sub(rf"{key}: .*# EDIT", f"{key}: {value}  #", text)
    (PROJECT / "cluster/gpu.yaml").write_text(text)
    ray("up -y cluster/gpu.yaml", f"up-{head.name}")


def search():
    """`ray submit`, after a change to the code that only the head has been sent."""
    wait_until(lambda: worker.processes("raylet"))
    assert "ray==" in (worker.home / ".raytrain_ocr/versions.txt").read_text()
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


@cache
def bucket():
    """Returns the S3 server, with a bucket that holds some lines."""
    server = s3_server()
    os.environ.update(S3)
    s3 = fs.S3FileSystem(
        region="us-east-1", endpoint_override=S3["AWS_ENDPOINT_URL"], allow_bucket_creation=True
    )
    s3.create_dir("bucket")
    shell(f"{sys.executable} -m raytrain_ocr data synth {ROOT}/lines --count 100")
    for name in Location.of(ROOT / "lines").walk():  # These writes retry while the server starts.
        Location(f"s3://bucket/lines/{name}").write((ROOT / "lines" / name).read_bytes())
    return server


def s3_and_node():
    server = bucket()
    # It is long, because a run does not grow near its end.
    arguments = f"{ACROSS_HOSTS} {ON_S3} train.steps=1000000 train.validate_every={EVERY}"
    run = Run("on-s3", f"{arguments} cluster.max_failures=1", folder=head.home / MIRROR / "on-s3")
    run.start()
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
    run.advance()
    worker.boot()
    assert run.recovers("The node returns") == 0
    run.says("Growing from 1 to 2 workers")
    run.advance()
    run.driver.terminate()
    run.end(status=130)
    hosts = [event["tags"]["resolved.hosts"] for event in run.starts()]
    assert hosts == ["head, worker", "head", "head, worker"]
    assert run.log.read_text().count("Restarting") == 1
    assert S3["AWS_SECRET_ACCESS_KEY"] not in (run.folder / "journal.jsonl").read_text()
    copy = Location("s3://bucket/runs/on-s3/journal.jsonl").read()
    assert copy == (run.folder / "journal.jsonl").read_bytes()
    print("The run on S3 shrank to the node that was left, and grew back without losing a step.")


def nodes_gone():
    """A search whose trials fit only on the worker host."""
    arguments = f"cluster.cpus_per_worker={CPUS + 0.5} cluster.wait_minutes=0.1 tune.trials=2"
    arguments += " train.steps=200 train.validate_every=20 tune.prune_after=1"
    run = Run("gone", arguments, "tune", RUNS / "gone/search").start()
    wait_until(lambda: any("last_checkpoint" in event["tags"] for event in run.logs()), every=0.05)
    worker.crash()
    began = time.monotonic()
    run.says("No node is left that can hold a worker")
    noticed = time.monotonic() - began
    run.end(status=1)
    assert "the same command resumes" in " ".join(run.log.read_text().split()[-12:])
    assert sorted(r.info.status for r in mlflow_runs(RUNS, "gone")[1]) == ["FAILED", "KILLED"]

    worker.boot()
    wait_until(lambda: worker.processes("raylet"))
    assert [trial["status"] for trial in run.start().end()["trials"]] == ["finished"] * 2
    assert run.starts()[1]["step"] > 0
    assert [r.info.status for r in mlflow_runs(RUNS, "gone")[1]] == ["FINISHED"] * 3
    print(f"A search said after {noticed:.0f} s that its nodes were gone, ended, and was resumed.")


def lost_head():
    """Last, since the head stays lost."""
    global head
    bucket()
    arguments = f"{ONE_PER_HOST} {ON_S3} train.steps=400 train.validate_every={EVERY} "
    arguments += "'tune.space.optim.lr={grid: [0.002, 1e6, 0.003, 0.004]}' tune.trials=4 "
    arguments += "tune.prune_after=1"

    def search_on(host):
        return Run("headless", arguments, "tune", host.home / MIRROR / "headless/search").start()

    def saved_and_running():
        ended = {event["run"] for event in old.events("end")}
        saved = {event["run"] for event in old.logs() if "last_checkpoint" in event["tags"]}
        return saved - ended and "finished at step" in old.log.read_text()

    old = search_on(head)
    wait_until(saved_and_running, every=0.05)
    head.lose()
    began, printed = time.monotonic(), old.log.read_text()
    head = Host("spare", CPUS)
    launch()
    time.sleep(max(began + LEASE_SECONDS - time.monotonic(), 0))
    new = search_on(head)
    wait_until(lambda: len(new.starts()) > len(old.starts()) or new.process.poll() is not None)
    seconds = time.monotonic() - began
    result = new.end()

    client, runs = mlflow_runs(head.home / MIRROR, "headless")
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    trials = {run.data.tags[KEY_TAG]: run for run in runs if run is not parent}
    assert (len(runs), len(trials), parent.info.status) == (5, 4, "FINISHED")
    assert sorted(run.info.status for run in trials.values()) == ["FAILED", *["FINISHED"] * 3]
    assert {run.data.tags["mlflow.parentRunId"] for run in trials.values()} == {parent.info.run_id}
    assert result["best"]["model_uri"]

    def points(key, metric):
        history = client.get_metric_history(trials[key].info.run_id, metric)
        return sorted((point.step, point.value) for point in history)

    def logged(key, metric):
        # The head may have been lost before it could copy its very last record.
        copied = old.logs() if key in ended else old.logs()[:-1]
        events = (e for e in copied if e["run"] == key and metric in e["metrics"])
        return sorted((event["step"], event["metrics"][metric]) for event in events)

    told = re.findall(r"trial-(\d+) (finished|diverged) at step", printed)
    ended = {f"{parent.data.tags[KEY_TAG]}-{int(number)}": status for number, status in told}
    lost = 0
    for key, run in trials.items():
        starts = [event["step"] for event in new.starts() if event["run"] == key]
        if key in ended:
            assert (run.data.tags["status"], starts) == (ended[key], [0])
        elif validated := logged(key, "val/cer"):
            assert starts[-1] >= validated[-1][0] > 0
            lost = max(lost, logged(key, "train/loss")[-1][0] - starts[-1])
        if run.info.status == "FINISHED":
            for metric in ("train/loss", "val/cer"):
                assert key not in ended or points(key, metric) == logged(key, metric)
                every = 10 if metric == "train/loss" else EVERY
                assert {step for step, _ in points(key, metric)} == {*range(every, 401, every)}
            assert set(logged(key, "val/cer")) <= set(points(key, "val/cer"))
            files = head.home / MIRROR / "mlflow-artifacts" / run.info.run_id / "artifacts"
            for name in ("config.yaml", "predictions.png", "checkpoints/step-00000400"):
                assert (files / name).exists(), files / name
    record("Head lost, and a new one launched", f"{lost} steps", seconds)
    print(
        f"A new head finished the search, with the history of {len(ended)} trials that had ended."
    )


PARTS = [search, safety, doctor, job, faults, many_trials, s3_and_node, nodes_gone, lost_head]

if __name__ == "__main__":
    if os.getppid() != 1 or shell("ip route", capture_output=True).stdout:
        sys.exit("The drill must be sealed off from this machine: run `make drill`.")
    folder = Path(tempfile.mkdtemp(prefix="drill-"))
    print(f"Logs are in {folder}.", flush=True)
    build_network(folder)
    head, worker = Host("head", CPUS), Host("worker", CPUS + 1)
    launch()
    for part in PARTS:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
            sys.stdout.flush()
    print("\n| Fault | Lost | Back to training after |\n|---|---|---|", *rows, sep="\n")
