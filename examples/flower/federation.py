"""Flower's own programs as local processes: a SuperLink, and a SuperNode for each client."""

import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
import tomli_w

HOST = "127.0.0.1"
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "NO_PROXY": HOST,
    "no_proxy": HOST,
    "OMP_NUM_THREADS": "1",
}


def isolate() -> bool:
    """Restart this script in a network namespace with only loopback, if one can be made."""
    if all(name == "lo" for _, name in socket.if_nameindex()):
        return True
    for flags in (["--net"], ["--net", "--map-root-user"]):
        prefix = ["unshare", *flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                os.execvp("unshare", [*prefix, sys.executable, *sys.argv])
    return False


class Federation(contextlib.ExitStack):
    """Processes that keep their logs and state in `folder`, and end with the `with` block."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.port = _free_port()
        self.address = f"{HOST}:{self.port}"
        self.nodes: list[subprocess.Popen] = []

    def start(self, data: Sequence[Path]) -> None:
        """Start the SuperLink, then a SuperNode for each file of examples."""
        link = self._spawn(
            "superlink",
            ["flower-superlink", *_listen(self.port), "--disable-runtime-dependency-installation"],
        )
        while not _listening(self.port):
            if link.poll() is not None:
                raise SystemExit(f"The SuperLink did not start:\n{self.log('superlink')}")
            time.sleep(0.2)
        for number, path in enumerate(data):
            command = ["flower-supernode", *_listen(_free_port()), "--superlink", self.address]
            config = self._toml(f"node{number}.toml", {"data": str(path)})
            self.nodes.append(self._spawn(f"node{number}", [*command, "--node-config", config]))

    def submit(self, app: Path, config: dict[str, object]) -> subprocess.Popen:
        """`flwr run`; the process ends when the run does."""
        connection = {"address": self.address, "insecure": True}
        self._toml("run/config.toml", {"superlink": {"default": "here", "here": connection}})
        overrides = self._toml("run.toml", config)
        return self._spawn("run", ["flwr", "run", str(app), "here", "--stream", "-c", overrides])

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def _toml(self, name: str, content: dict) -> str:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(tomli_w.dumps(content), encoding="utf-8")
        return str(path)

    def _spawn(self, name: str, command: list[str]) -> subprocess.Popen:
        search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        env = {**os.environ, **QUIET, "PATH": search, "FLWR_HOME": str(self.folder / name)}
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
        self.callback(kill, process)
        return process


def kill(process: subprocess.Popen, gently: bool = False) -> None:
    """End a process and its descendants as a power cut would, or else let it sign off first."""
    if process.poll() is None:
        family = psutil.Process(process.pid).children(recursive=True)
        if gently:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
        process.kill()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _listen(port: int) -> list[str]:
    return ["--insecure", "--host", HOST, "--port", str(port)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
