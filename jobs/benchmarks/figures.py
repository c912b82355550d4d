"""Measuring and printing a benchmark's figures."""

from pathlib import Path

missed_targets: list[str] = []  # The figures that fell short of their targets.


def report_figure(name: str, measured: str, target: str = "", met: bool | None = None) -> None:
    verdict = {True: "met", False: "MISSED", None: ""}[met]
    if verdict == "MISSED":
        missed_targets.append(name)
    print(f"{name:<58} {measured:>14} {target:>12}  {verdict}".rstrip(), flush=True)


def read_peak_bytes(pid: int) -> int:
    """A process's largest resident size. `getrusage` would count its parent's too."""
    _, _, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return int(rest.split()[0]) * 1024 if rest else 0
