"""Method calls on an object that lives in a new Python process."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from edgeboxes.errors import EdgeBoxesError

Service = TypeVar("Service")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_STDERR_FILENO = 2


class SubprocessDiedError(EdgeBoxesError):
    def __init__(self, name: str, return_code: int) -> None:
        super().__init__(name, return_code)  # Unpickling calls the constructor with these.
        self.return_code = return_code
        is_signal = return_code < 0
        self.cause = signal.strsignal(-return_code) if is_signal else f"exit status {return_code}"

    def __str__(self) -> str:
        return f"{self.args[0]} terminated ({self.cause})"


class SubprocessClient(Generic[Service]):
    """The client of a service in a subprocess.

    Unlike `multiprocessing`, it never imports the user's main script again. `name` appears in
    error messages. `close` kills the subprocess after `shutdown_timeout` seconds.
    """

    def __init__(
        self,
        open_service: Callable[[], AbstractContextManager[Service]],
        name: str,
        *,
        shutdown_timeout: float = 0,
        start_new_session: bool = False,
    ) -> None:
        """Start the subprocess, and wait until it has entered `open_service()`."""
        self._name, self._shutdown_timeout = name, shutdown_timeout
        self._pipe, server_pipe = Pipe()
        program = f"from {__name__} import serve; serve({server_pipe.fileno()})"
        with server_pipe:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR_FILENO,  # Ray prints notices, which would corrupt `run --json`.
                pass_fds=[server_pipe.fileno()],
                # A submitted job has the package on `sys.path`, without installing it.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=start_new_session,
            )
        try:
            self._send_request(open_service)
        except BaseException:
            self.close()
            raise

    def call(
        self,
        function: Callable[Concatenate[Service, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Return `function(service, *args, **kwargs)`, evaluated in the subprocess.

        An `EdgeBoxesError` or `OSError` there is raised here, and stops the subprocess.
        """
        return self._send_request((function, args, kwargs))

    def close(self) -> None:
        try:
            # EOF alone would not arrive if a forked process had inherited this end of the pipe.
            with suppress(OSError), self._pipe:
                self._pipe.send(None)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._shutdown_timeout)
        finally:
            self._process.kill()
            self._process.wait()

    def _send_request(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            response = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise SubprocessDiedError(self._name, self._process.wait()) from None
        if isinstance(response, Exception):
            raise response
        return response


def serve(file_descriptor: int) -> None:
    """The subprocess's main loop. It also exits the service's context if the client is killed."""
    pipe = Connection(file_descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            open_service = pipe.recv()
            with open_service() as service:
                pipe.send("ready")
                while (request := pipe.recv()) is not None:
                    function, args, kwargs = request
                    pipe.send(function(service, *args, **kwargs))
        except (EdgeBoxesError, OSError) as error:
            pipe.send(error)
