"""A real OpenAI-compatible server on loopback: `transformers serve` with a small model."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def listening(command, port, **options):
    """Run `command` and yield its process, once it accepts connections on `port`."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
        try:
            deadline = time.monotonic() + 300
            while not _accepts(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{output.read().decode()[-3000:]}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
            process.wait()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def real_server(model=MODEL):
    """Yields the base URL and the model's name."""
    port = free_port()
    program = Path(sys.executable).with_name("transformers")
    options = ["--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    with listening([program, "serve", model, *options], port):
        yield f"http://127.0.0.1:{port}/v1", model
