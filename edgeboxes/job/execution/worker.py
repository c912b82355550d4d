"""Executes a request in a worker. Payloads and results are pickles, which Ray only transports."""

import pickle
import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from edgeboxes.edges.models import compute_model_checksum, get_model_path
from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs import parse_location
from edgeboxes.job.execution.isolation import IsolatedProposer
from edgeboxes.job.execution.proposer import Proposer
from edgeboxes.job.execution.shard_builder import build_shard
from edgeboxes.job.spec import Job, Task
from edgeboxes.parameters import MODEL_PARAMETERS
from edgeboxes.utils.tempdir import get_user_temp_directory


class WorkerContext(NamedTuple):
    """What all tasks of a run share. It contains secrets, so it goes through Ray's object store."""

    job: Job
    model_checksums: dict[str, str | None]  # By parameter name.
    model_files: dict[str, bytes]  # The user's own models, which other nodes may lack.

    @classmethod
    def from_job(cls, job: Job, *, include_models: bool) -> Self:
        models = {name: getattr(job.parameters, name) for name in MODEL_PARAMETERS}
        model_files = {
            name: path.read_bytes()
            for name, model in models.items()
            if include_models and model != "net" and (path := get_model_path(model, name))
        }
        return cls(job, job.settings.models, model_files)


class Call(NamedTuple):
    """A request to evaluate `function(job, argument)`, for work that computes no image."""

    function: Callable[[Job, Any], Any]
    argument: Any


class WorkerResult(NamedTuple):
    value: Any  # A `TaskResult`, or the return value of a `Call`.
    crash_causes: dict[str, str]  # By key, for the images that crashed an isolating subprocess.


class Worker:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    def execute(self, payload: bytes, memory_limit: int | None = None) -> bytes:
        """Return a pickled `WorkerResult` or `EdgeBoxesError`.

        With a `memory_limit`, in bytes, the images are computed in a subprocess.
        """
        try:
            return pickle.dumps(self._run(pickle.loads(payload), memory_limit))
        except EdgeBoxesError as error:
            return pickle.dumps(error)

    @cached_property
    def proposer(self) -> Proposer:
        job, checksums, model_files = self._context
        parameters = job.parameters
        for name, data in model_files.items():
            # The file name is kept, since its suffix determines the kind of model.
            file_name = f"{checksums[name]}-{Path(getattr(parameters, name)).name}"
            path = get_user_temp_directory() / file_name
            parse_location(path).write(data)
            changes: dict[str, Any] = {name: path}
            parameters = replace(parameters, **changes)
        for name, checksum in checksums.items():
            if checksum != compute_model_checksum(getattr(parameters, name), name):
                raise UsageError(f"the model {getattr(parameters, name)} changed during the run")
        proposer = Proposer(parameters, job.exif, job.image_timeout)
        proposer.warm_up()
        return proposer

    def _run(self, task: Task | Call, memory_limit: int | None) -> WorkerResult:
        job = self._context.job
        if isinstance(task, Call):
            return WorkerResult(task.function(job, task.argument), {})
        if memory_limit is None:
            return WorkerResult(build_shard(job, task, self.proposer), {})
        with closing(IsolatedProposer(self.proposer, memory_limit)) as proposer:
            return WorkerResult(build_shard(job, task, proposer), proposer.crash_causes)


def set_up_worker_process(context: bytes) -> Worker:
    """Configure a dedicated worker process, and return its `Worker`."""
    pa.set_cpu_count(1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # `Proposer` relies on the default action.
    return Worker(pickle.loads(context))
