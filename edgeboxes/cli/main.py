"""The `edgeboxes` command. Heavy libraries load only when a command runs, so `--help` is fast."""

import argparse
import json
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import edgeboxes
from edgeboxes.cli import arguments
from edgeboxes.errors import EdgeBoxesError, TooManyFailedError, UsageError
from edgeboxes.fs import redact_secrets
from edgeboxes.job.execution.executor import Executor
from edgeboxes.options import suggest_keyword, to_flag

_RESUME_HINT = "Finished shards are kept: run the same command again to resume."


class _RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_secrets(message))  # It may quote an argument.


def main(argv: Sequence[str] | None = None, executor: Executor | None = None) -> int:
    """Run a command, and return its exit status. `executor` replaces Ray in `run`."""
    parser = _RedactingParser(
        prog="edgeboxes", description="Edge Boxes object proposals for image datasets."
    )
    parser.add_argument("--version", action="version", version=f"edgeboxes {edgeboxes.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, (summary, add_arguments, _) in COMMANDS.items():
        add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    namespace, unknown_arguments = parser.parse_known_args(argv)
    name = vars(namespace).pop("command")
    if name == "run":
        namespace.executor = executor
    # An option that is not given keeps the default of the Python function.
    options = {keyword: value for keyword, value in vars(namespace).items() if value is not None}
    try:
        if unknown_arguments:
            raise UsageError(_describe_unknown(unknown_arguments, subparsers.choices[name]))
        with _interrupt_on_sigterm():
            return COMMANDS[name].handle(**options) or 0
    except (EdgeBoxesError, OSError) as error:
        print(f"edgeboxes: {redact_secrets(str(error))}", file=sys.stderr)
        return error.exit_status if isinstance(error, EdgeBoxesError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception:  # A bug. A library's message in the traceback may contain a credential.
        print(redact_secrets(traceback.format_exc()), end="", file=sys.stderr)
        return 1


def _handle_run(as_json: bool, **options: Any) -> None:
    def print_report(report: Any) -> None:
        print(json.dumps(report.to_dict()) if as_json else report, flush=True)

    try:
        print_report(edgeboxes.run(**options))
    except KeyboardInterrupt:
        print(f"edgeboxes: interrupted. {_RESUME_HINT}", file=sys.stderr)
        raise
    except TooManyFailedError as error:
        print_report(error.summary)
        raise
    except EdgeBoxesError as error:
        if error.exit_status == 1 and not options["dry_run"]:
            raise EdgeBoxesError(f"{str(error).rstrip('.')}. {_RESUME_HINT}") from error
        raise


def _handle_status(as_json: bool, failures: bool, **options: Any) -> None:
    status = edgeboxes.status(**options)
    if failures:
        for row in status.failures():
            print(json.dumps(row))
    else:
        print(json.dumps(status.as_dict(), indent=1) if as_json else status)


def _handle_verify(**options: Any) -> int:
    print(verification := edgeboxes.verify(**options))
    return 0 if verification.intact else 1


def _handle_export(outputs: list[str], **options: Any) -> None:
    print(edgeboxes.export(outputs if len(outputs) > 1 else outputs[0], **options))


def _handle_evaluate(as_json: bool, **options: Any) -> None:
    from edgeboxes.evaluation.report import format_table

    document = edgeboxes.evaluate(**options)
    print(json.dumps(document, indent=2) if as_json else format_table(document))


def _handle_show(file: str | None = None, **options: Any) -> None:
    from edgeboxes.show.command import show

    print(show(file=file, **options))


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    handle: Callable[..., int | None]  # Takes the arguments as keywords. Returns the exit status.


COMMANDS = {
    "run": Command(
        "compute proposals for a dataset, or resume or update an output",
        arguments.add_run_arguments,
        _handle_run,
    ),
    "status": Command(
        "show a run's progress and failures", arguments.add_status_arguments, _handle_status
    ),
    "verify": Command(
        "check an output against its manifest", arguments.add_output_arguments, _handle_verify
    ),
    "export": Command(
        "write proposals in a trainer's format", arguments.add_export_arguments, _handle_export
    ),
    "evaluate": Command(
        "measure recall and precision against annotations",
        arguments.add_evaluate_arguments,
        _handle_evaluate,
    ),
    "show": Command(
        "draw the stages for an image, or a report on an output",
        arguments.add_show_arguments,
        _handle_show,
    ),
}


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Clean up as after Ctrl-C. Job schedulers, spot instances and `ray job stop` send SIGTERM."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _describe_unknown(unknown_arguments: list[str], parser: argparse.ArgumentParser) -> str:
    """The message omits values, since a URL may contain a password."""
    names = (argument.partition("=")[0] for argument in unknown_arguments)
    if (name := next((name for name in names if name.startswith("-")), None)) is None:
        return f"too many arguments: see `{parser.prog} --help`"
    flags = re.findall(r"^  --([\w-]+)", parser.format_help(), re.MULTILINE)
    keywords = [known_flag.replace("-", "_") for known_flag in flags]
    nearest = suggest_keyword(name.lstrip("-").replace("-", "_"), keywords)
    return f"unknown option {name}: did you mean {to_flag(nearest)}?"
