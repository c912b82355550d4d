"""Runs the CLI in the test's process, with an in-process executor instead of Ray."""

from edgeboxes.cli.main import main
from edgeboxes.job.execution.in_process import InProcessExecutor
from edgeboxes.job.execution.proposer import Proposer
from edgeboxes.job.execution.worker import Worker


class InProcessCli:
    """Call it with a command's arguments. It asserts the exit status and returns the output."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.computed_keys = []  # Those of the latest command.
        self.before_task = lambda: None
        self.create_proposer = Proposer  # Takes the parameters, the EXIF mode and the timeout.
        self.interrupt_after = None  # Raise KeyboardInterrupt once, after this many shards.

    def __call__(self, *arguments, status=0):
        self.computed_keys = []
        self.exit_status = main(list(map(str, arguments)), self.create_executor())
        self.stdout, self.stderr = self._capsys.readouterr()
        output = self.stdout + self.stderr
        assert self.exit_status in (status if isinstance(status, tuple) else (status,)), output
        assert "Traceback (most recent call last)" not in self.stderr, output
        return output

    def create_executor(self):
        """Return an executor with this object's hooks, for `edgeboxes.run(executor=...)`."""
        return _InstrumentedExecutor(self)


class _InstrumentedExecutor(InProcessExecutor):
    def __init__(self, cli):
        super().__init__()
        self._cli, self._task_count = cli, 0

    def create_worker(self, context):
        return _InstrumentedWorker(context, self._cli, self._start_task)

    def _start_task(self):
        if self._task_count == self._cli.interrupt_after:
            self._cli.interrupt_after = None
            raise KeyboardInterrupt
        self._task_count += 1
        self._cli.before_task()


class _InstrumentedWorker(Worker):
    def __init__(self, context, cli, start_task):
        super().__init__(context)
        self._job, self._cli, self._start_task = context.job, cli, start_task

    @property
    def proposer(self):
        """`Worker` reads this once per task that builds a shard."""
        self._start_task()
        job = self._job
        proposer = self._cli.create_proposer(job.parameters, job.exif, job.image_timeout)

        def propose(image):
            self._cli.computed_keys.append(image.key)
            return proposer(image)

        return propose
