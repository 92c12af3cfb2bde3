"""Background processes, each with its output in files."""

import json
import os
import re
import secrets
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from . import net
from .tools import Environment, binary, environment
from .wait import eventually

# conftest.py shows their logs when a test fails.
running: list["Process"] = []


class Process:
    """Starts at once. Leaving its `with` block kills it."""

    def __init__(
        self, name: str, command: Sequence[str | Path], folder: Path, env: Environment | None = None
    ) -> None:
        self.name = name
        self.command = list(command)
        self.env = environment(env)
        self.folder = folder / f"{name}-{secrets.token_hex(3)}"
        self.folder.mkdir(parents=True)
        self.stdout_path = self.folder / "stdout"
        self.stderr_path = self.folder / "stderr"
        running.append(self)
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        running.remove(self)

    def start(self) -> None:
        """Also starts it again, with the same ports, after `stop` or `kill`."""
        with self.stdout_path.open("ab") as out, self.stderr_path.open("ab") as err:
            self.child = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def stop(self, timeout: float = 60) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.child.send_signal(signal.SIGTERM)
        return self.child.wait(timeout)

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def await_condition(self, condition: Callable[[], object], timeout: float = 120) -> None:
        """Fails at once, with the log, if the process ends first."""
        try:
            eventually(lambda: not self.alive or condition(), timeout=timeout, interval=0.02)
            assert self.alive, f"exited with {self.child.returncode}"
        except AssertionError as error:
            self.kill()
            raise AssertionError(f"{self.name}: {error}\n{self.stderr[-4000:]}") from None

    @property
    def alive(self) -> bool:
        return self.child.poll() is None

    @property
    def pid(self) -> int:
        return self.child.pid

    @property
    def stdout(self) -> str:
        return self.stdout_path.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_path.read_text(errors="replace")

    def memory_kib(self, field: str = "RssAnon") -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0])

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Server(Process):
    """One of podcred's servers, given `--listen` and `--admin-listen` on free ports.

    `wrapper` is a command that runs it, such as `prlimit`.
    """

    def __init__(
        self,
        subcommand: str,
        args: Sequence[str | Path],
        folder: Path,
        env: Environment | None = None,
        *,
        ready: bool = True,
        address: str | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.address = address or net.free_address()
        self.admin_address = net.free_address()
        listen = ["--listen", self.address, "--admin-listen", self.admin_address]
        super().__init__(subcommand, [*wrapper, binary(), subcommand, *listen, *args], folder, env)
        if ready:
            self.await_ready()

    def admin(self, path: str) -> net.Response:
        return net.request("GET", f"http://{self.admin_address}{path}")

    @property
    def ready(self) -> bool:
        return net.status_of(f"http://{self.admin_address}/readyz") == 200

    def await_ready(self) -> None:
        self.await_condition(lambda: self.ready)

    def metric(self, name: str, **labels: str) -> float:
        return metric(self.admin("/metrics").expect(200).text, name, **labels)

    def audit(self, path: Path | None = None, **fields: object) -> list[Any]:
        """The whole audit lines, from standard output or `path`, that have these values."""
        lines = map(json.loads, (path or self.stdout_path).read_text().split("\n")[:-1])
        return [line for line in lines if all(line.get(k) == v for k, v in fields.items())]


def metric(exposition: str, name: str, **labels: str) -> float:
    """The sum of the samples of that name that have these labels; 0 if there is none."""
    samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)", exposition, re.MULTILINE)
    wanted = [re.compile(rf'[{{,]{k}="{re.escape(v)}"') for k, v in labels.items()]
    return sum(float(value) for has, value in samples if all(w.search(has) for w in wanted))
