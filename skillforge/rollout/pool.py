"""Many episodes at once, each in a slot, kept apart from the trainer by worker processes."""

import logging
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import fields
from typing import Any, Self

from skillforge.core.errors import EnvironmentFault
from skillforge.core.types import Step, Task, ToolCall
from skillforge.rollout.environments import EnvConfig
from skillforge.rollout.host import Host, Request
from skillforge.rollout.worker import WorkerProcess

log = logging.getLogger(__name__)

Outcomes = dict[int, Step | EnvironmentFault]

START_SECONDS = 1800
"""For a worker to import the environment and make its first instance, which may load a large index."""
CLOSE_SECONDS = 1


class EpisodeLost(EnvironmentFault):
    """Another episode took the worker down. This one did nothing wrong, and can be played again."""


class EnvPool:
    """Slot `n` lives in worker `n % workers`. Requests for one slot run in the order they were made.

    An exception or a malformed return costs one episode, and that slot gets a new instance. A hang or a
    death costs the worker's other episodes too (`EpisodeLost`), and the worker is replaced.
    """

    def __init__(self, config: EnvConfig) -> None:
        self._lanes: list[_Lane] = [_WorkerLane(config) for _ in range(config.workers)] or [_Lane(config)]
        self._threads = [ThreadPoolExecutor(1, "environment") for _ in range(config.workers)]
        self._collector = ThreadPoolExecutor(1, "environment")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, tasks: Mapping[int, Task]) -> Outcomes:
        return self.start_reset(tasks).result()

    def step(self, actions: Mapping[int, str | ToolCall]) -> Outcomes:
        return self.start_step(actions).result()

    def start_reset(self, tasks: Mapping[int, Task]) -> Future[Outcomes]:
        return self._start([("reset", slot, _plain(task)) for slot, task in tasks.items()])

    def start_step(self, actions: Mapping[int, str | ToolCall]) -> Future[Outcomes]:
        return self._start(
            [
                ("call", slot, (act.name, act.arguments))
                if isinstance(act, ToolCall)
                else ("step", slot, act)
                for slot, act in actions.items()
            ]
        )

    def solutions(self, tasks: Sequence[Task]) -> list[Sequence[str] | None]:
        """Disturbs no episode. Raises `EnvironmentFault` if one fails, since None means "has no solution"."""
        found = self._start([("solution", n, _plain(task)) for n, task in enumerate(tasks)]).result()
        for task, solution in zip(tasks, found.values(), strict=True):
            if isinstance(solution, EnvironmentFault):
                raise EnvironmentFault(f"task {task.id}: {solution}")
        return list(found.values())

    def _start(self, requests: list[Request]) -> Future[dict[int, Any]]:
        if not self._threads:
            finished: Future[dict[int, Any]] = Future()
            finished.set_result(self._lanes[0].run(requests))
            return finished
        shares: dict[int, list[Request]] = {}
        for request in requests:
            shares.setdefault(request[1] % len(self._lanes), []).append(request)
        parts = [self._threads[n].submit(self._lanes[n].run, share) for n, share in shares.items()]

        def collect() -> dict[int, Any]:
            outcomes = {slot: outcome for part in parts for slot, outcome in part.result().items()}
            return {slot: outcomes[slot] for _, slot, _ in requests}

        return self._collector.submit(collect)

    def close(self) -> None:
        for lane in self._lanes:
            lane.hang_up()
        deadline = time.monotonic() + CLOSE_SECONDS
        for lane in self._lanes:
            lane.close(deadline)
        for thread in (*self._threads, self._collector):
            thread.shutdown()


def _plain(task: Task) -> dict[str, Any]:
    return {field.name: getattr(task, field.name) for field in fields(Task)}


def _step(actions: list[str], open_actions: list[str], **rest: Any) -> Step:
    return Step(actions=tuple(actions), open_actions=tuple(open_actions), **rest)


class _Lane:
    """Some of the slots, hosted in this process, and which of them have an episode that can go on."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._host: Host | None = None
        self._playing: dict[int, EnvironmentFault | None] = {}

    def run(self, requests: list[Request]) -> dict[int, Any]:
        outcomes: dict[int, Any] = {}
        for method, slot, _ in requests:
            if method in ("step", "call") and slot not in self._playing:
                outcomes[slot] = EnvironmentFault(f"slot {slot} has no episode: it needs a reset")
            elif method in ("step", "call") and self._playing[slot]:
                outcomes[slot] = self._playing[slot]
        if wanted := [request for request in requests if request[1] not in outcomes]:
            outcomes |= self._perform(wanted)
        return {slot: outcomes[slot] for _, slot, _ in requests}

    def _perform(self, requests: list[Request]) -> dict[int, Any]:
        with redirect_stdout(sys.stderr):
            self._host = self._host or Host(self._config)
            return {r[1]: self._outcome(r, self._host.answer(_addressed(r))) for r in requests}

    def _outcome(self, request: Request, reply: Mapping[str, Any]) -> Any:
        method, slot, _ = request
        fault = EnvironmentFault(reply["fault"]) if "fault" in reply else None
        if method == "solution":
            return fault or reply["value"]
        self._playing[slot] = fault
        return fault or _step(**reply["value"])

    def hang_up(self) -> None:
        """Nothing runs in the background here."""

    def close(self, deadline: float) -> None:
        with redirect_stdout(sys.stderr):
            if self._host:
                self._host.close()


def _addressed(request: Request) -> Request:
    """Solutions come from an instance of their own, because finding one may reset it."""
    method, _, argument = request
    return (method, -1, argument) if method == "solution" else request


class _WorkerLane(_Lane):
    """The same, hosted in a worker process that starts on first use."""

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self._worker: WorkerProcess | None = None
        self._closed = False
        self._lock = threading.Lock()

    def _perform(self, requests: list[Request], may_retry: bool = True) -> dict[int, Any]:
        try:
            worker = self._worker or self._launch()
        except EnvironmentFault as cause:
            fault = EnvironmentFault(f"the environment did not start: {cause}")
            self._drop_worker(fault)
            return {request[1]: self._outcome(request, {"fault": str(fault)}) for request in requests}
        worker.send([_addressed(request) for request in requests], self._config.timeout)
        outcomes = {}
        for request in requests:
            try:
                outcomes[request[1]] = self._outcome(request, worker.receive(self._config.timeout))
            except EnvironmentFault as cause:
                return self._recover(requests, outcomes, f"{request[0]} failed: {cause}", may_retry)
        return outcomes

    def _recover(
        self, requests: list[Request], outcomes: dict[int, Any], cause: str, may_retry: bool
    ) -> dict[int, Any]:
        """The first request with no outcome took the worker down."""
        lost = EpisodeLost(f"lost with its worker, where another episode's {cause}")
        if not self._closed:
            log.warning("An environment's worker is replaced: %s", cause)
        self._drop_worker(lost)
        culprit = requests[len(outcomes)]
        if culprit[0] != "reset":
            outcomes[culprit[1]] = self._outcome(culprit, {"fault": cause})
            return {slot: outcomes.get(slot, lost) for _, slot, _ in requests}
        # A reset needs no earlier state, so other tasks get one more try, in a new worker.
        others = [request for request in requests if request[2] != culprit[2]]
        outcomes = {r[1]: self._outcome(r, {"fault": cause}) for r in requests if r[2] == culprit[2]}
        if others and may_retry:
            return outcomes | self._perform(others, may_retry=False)
        self._playing |= {slot: lost for _, slot, _ in others}
        return outcomes | {slot: lost for _, slot, _ in others}

    def _launch(self) -> WorkerProcess:
        with self._lock:
            if self._closed:
                raise EnvironmentFault("the pool is closed")
            worker = self._worker = WorkerProcess(self._config)
        ready = worker.receive(max(START_SECONDS, self._config.timeout))
        if "fault" in ready:
            raise EnvironmentFault(ready["fault"])
        return worker

    def _drop_worker(self, fault: EnvironmentFault) -> None:
        self._playing = {slot: earlier or fault for slot, earlier in self._playing.items()}
        with self._lock:
            if self._worker and not self._closed:
                self._worker.kill()
                self._worker = None

    def hang_up(self) -> None:
        with self._lock:
            self._closed = True
            if self._worker:
                self._worker.hang_up()

    def close(self, deadline: float) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.wait(deadline - time.monotonic())
            worker.kill()
