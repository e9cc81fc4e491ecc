"""Hosts with their own network, processes and home, joined to this one by a bridge.

This must itself run in `.ci/sealed`, so nothing here has a way out or outlives the drill.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/mnt")
SHARED, PROJECT, KEY = ROOT / "shared", ROOT / "project", ROOT / "key"
LAPTOP = "10.77.0.1"
ADDRESSES = {"head": "10.77.0.2", "worker": "10.77.0.3", "spare": "10.77.0.4"}
S3 = {
    "AWS_ENDPOINT_URL": f"http://{LAPTOP}:8333",
    "AWS_ACCESS_KEY_ID": "drill",
    "AWS_SECRET_ACCESS_KEY": "drill-secret",
}
_PASSED_ON = ("RAY_USAGE_STATS_REPORT_URL", "AWS_EC2_METADATA_DISABLED", "MLFLOW_MODEL_CATALOG_URI")


def shell(script, **options):
    return subprocess.run(["bash", "-ec", script], check=True, **options)


def wait_until(condition, seconds=300, every=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s"
        time.sleep(every)
    return result


def listens(address, port):
    with suppress(OSError), socket.create_connection((address, port), timeout=1):
        return True
    return False


def build_network(folder):
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n{names}")
    (folder / "passwd").write_text(
        Path("/etc/passwd").read_text().replace(":/root:", ":/mnt/home:")
    )
    shell(f"""
        mount --bind {folder} {ROOT}; cd {ROOT}
        mount --bind hosts /etc/hosts
        mount -t tmpfs tmpfs /run; mkdir /run/sshd home tmp shared project
        mount -t tmpfs -o size=2g tmpfs shared
        ssh-keygen -q -t ed25519 -N '' -f {KEY}
        ip link add lan type bridge; ip addr add {LAPTOP}/24 dev lan; ip link set lan up
    """)
    checkout = Path(__file__).parents[2]
    shell(
        f"cp -r raytrain_ocr experiments cluster pyproject.toml README.md {PROJECT}", cwd=checkout
    )


class Host:
    def __init__(self, name, cpus):
        self.name, self.address, folder = name, ADDRESSES[name], ROOT / name
        self.home = folder / "home"
        (folder / "tmp").mkdir(parents=True)
        self._provide_libraries()
        variables = S3 | {"RAY_TMPDIR": "/mnt/tmp"} | {k: os.environ[k] for k in _PASSED_ON}
        variables["RAY_OVERRIDE_RESOURCES"] = f'{{\\"CPU\\":{cpus}}}'
        (folder / "sshd").write_text(
            f"HostKey {KEY}\nAuthorizedKeysFile {KEY}.pub\nStrictModes no\nPidFile none\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in variables.items())}\n"
        )
        shell(f"""
            ip netns add {name}
            ip link add to-{name} type veth peer name eth0 netns {name}
            ip link set to-{name} master lan
            ip -n {name} addr add {self.address}/24 dev eth0
            ip -n {name} link set eth0 up; ip -n {name} link set lo up
        """)
        self.boot()

    def boot(self):
        """Starts the host, with whatever its disk holds. Only sshd runs on it."""
        name, folder = self.name, ROOT / self.name
        shell(f"ip link set to-{name} up")
        boot = f"""
            hostname {name}; mount --bind {ROOT}/passwd /etc/passwd
            mount --bind {self.home} /mnt/home; mount --bind {folder}/tmp /mnt/tmp
            mount -t tmpfs tmpfs /dev/shm
            /usr/sbin/sshd -D -f {folder}/sshd; exit
        """
        isolate = ["unshare", "--pid", "--mount", "--uts", "--mount-proc", "--fork", "--kill-child"]
        self._init = subprocess.Popen(["ip", "netns", "exec", name, *isolate, "bash", "-ec", boot])
        wait_until(lambda: listens(self.address, 22))

    def start(self, command, log):
        """Runs a command as Ray's launcher would."""
        login = f"source ~/.raytrain_ocr/environment; {command}"
        options = [
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oLogLevel=ERROR",
        ]
        ssh = ["ssh", "-i", KEY, *options, f"root@{self.address}", f"bash -c {shlex.quote(login)}"]
        return subprocess.Popen(ssh, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)

    def processes(self, title):
        found = []
        for process in psutil.Process(self._init.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.name() != "bash" and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def lose(self):
        """The cable first, so that nothing on it gets to say goodbye."""
        shell(f"ip link set to-{self.name} down")
        self.crash()

    def crash(self):
        self._init.kill()
        self._init.wait()

    def _provide_libraries(self):
        """There is no network to install from, so the host sees this machine's libraries."""
        venv = self.home / ".raytrain_ocr/venv"
        shell(f"{sys.executable} -m venv --without-pip {venv}")
        (site,) = venv.glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        ray = Path(sys.executable).with_name("ray").read_text().partition("\n")[2]
        (venv / "bin/ray").write_text(f"#!/mnt/home/.raytrain_ocr/venv/bin/python\n{ray}")
        (venv / "bin/ray").chmod(0o755)
        (venv / "pip.conf").write_text("[install]\nno-index = true\nno-build-isolation = false\n")


class Server:
    def __init__(self, name, command, answers, environment=()):
        self.command, self.answers, self.folder = command, answers, ROOT / name
        self.environment = os.environ | dict(environment)
        self.folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self.answers)

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def mlflow_server():
    """On the head's loopback, as the docs advise."""
    inside = ["ip", "netns", "exec", "head"]
    probe = [*inside, "bash", "-c", "exec 2>&- 3<>/dev/tcp/127.0.0.1/5000"]
    command = [*inside, sys.executable, "-m", "mlflow", "server", "--workers", "1"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return Server("mlflow", command, lambda: not subprocess.call(probe), quiet)


def s3_server():
    keys = {"accessKey": S3["AWS_ACCESS_KEY_ID"], "secretKey": S3["AWS_SECRET_ACCESS_KEY"]}
    identity = {
        "name": "drill",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (ROOT / "s3.json").write_text(json.dumps({"identities": [identity]}))
    # Its parts talk through sockets of fixed names in /tmp, which another SeaweedFS may be using.
    own_tmp = ["unshare", "--mount", "bash", "-ec", 'mount -t tmpfs tmpfs /tmp; exec "$@"', "weed"]
    weed = shutil.copy(shutil.which("weed"), ROOT)
    command = [*own_tmp, weed, "server", "-dir=.", f"-ip={LAPTOP}", "-master.telemetry=false"]
    command += [
        "-master.volumeSizeLimitMB=256",
        "-volume.max=40",
        "-s3",
        f"-s3.config={ROOT}/s3.json",
    ]
    return Server("s3", command, lambda: listens(LAPTOP, 8333))
