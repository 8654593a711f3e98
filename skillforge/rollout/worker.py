"""The parent's end of one worker process: starting it, talking to it, and making sure that it ends."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from skillforge.core.errors import EnvironmentFault
from skillforge.rollout.environments import EnvConfig
from skillforge.rollout.host import Reply

STANDARD_ERROR = 2
# Its input ends when this process does, however that happens. It then kills its process group: the worker,
# even one stuck in C code, and whatever the environment started.
_GUARD = ["/bin/sh", "-c", "read _; kill -s KILL 0"]


class WorkerProcess:
    """Not made by `multiprocessing`, which would copy the model or run the main module again."""

    def __init__(self, config: EnvConfig) -> None:
        setup = {"config": config.model_dump(mode="json"), "path": list(map(str, sys.path))}
        self._guard = subprocess.Popen(
            _GUARD, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        )
        self._channel, theirs = socket.socketpair()
        self._lines = self._channel.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "skillforge.rollout.host", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self.send(setup, config.timeout)

    def send(self, message: Any, timeout: float) -> None:
        # If it has died or hangs, the next `receive` says so.
        with suppress(OSError):
            self._channel.settimeout(timeout)
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float) -> Reply:
        try:
            self._channel.settimeout(timeout)
            line = self._lines.readline()
        except TimeoutError:
            raise EnvironmentFault(f"no answer within {timeout:g} s (env.timeout)") from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            raise EnvironmentFault(f"the worker process died ({self._cause_of_death()})")
        return json.loads(line)

    def _cause_of_death(self) -> str:
        self.wait(1)
        code = self._process.returncode
        if code is None:
            return "its connection closed"
        return f"exit code {code}" if code >= 0 else f"signal {-code}: {signal.strsignal(-code)}"

    def hang_up(self) -> None:
        """Ask it to close its instances and exit. This also wakes a thread that waits in `receive`."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))

    def kill(self) -> None:
        # Until the guard is reaped, no other process group can have its id.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()
        self._guard.communicate()
        self._process.wait()
        self._lines.close()
        self._channel.close()
