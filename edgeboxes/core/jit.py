"""How kernels are compiled and cached."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
from numpy.typing import NDArray

from edgeboxes.utils.tempdir import get_user_temp_directory

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Function = TypeVar("Function", bound=Callable[..., Any])
Number = TypeVar("Number", bound=Any)

# `array[uintp(i)]` omits Numba's test for a negative index, which is costly in a hot loop.
uintp = np.uintp

# Numba names cache files after the function, and notices changes to its own file only. With the
# CPU and all the core's sources in the name, stale code is never loaded, and different CPUs that
# share a disk never write to one file.
_BUILD = hashlib.sha256(
    (get_host_cpu_name() + get_host_cpu_features().flatten()).encode()
    + b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:8]


def kernel(function: Function) -> Function:
    """Compile on first use, once per machine, and run without the GIL."""
    function.__qualname__ += "_" + _BUILD
    compile_lazily = numba.njit(cache=True, nogil=True, error_model="numpy")
    try:
        return cast(Function, compile_lazily(function))
    except RuntimeError:  # Neither the install nor the home directory can be written.
        numba.config.CACHE_DIR = str(get_user_temp_directory())
        return cast(Function, compile_lazily(function))


def inlined(function: Function) -> Function:
    """A small function that is compiled into its callers."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy")(function))


@inlined
def fast_max(a: Number, b: Number) -> Number:
    """`max` without NaN handling, which prevents a loop over floats from being vectorised."""
    return a if a > b else b


@inlined
def fast_min(a: Number, b: Number) -> Number:
    return a if a < b else b


@contextmanager
def acquire_compile_lock(purpose: str) -> Iterator[None]:
    """The machine's first process to enter runs alone. The others then load its kernels at once."""
    install = __file__, Path(__file__).stat().st_mtime, sys.version, numba.config.CACHE_DIR
    name = hashlib.sha256(repr((_BUILD, install, purpose)).encode()).hexdigest()[:16]
    compiled = get_user_temp_directory() / f"compiled-{name}"
    with FileLock(get_user_temp_directory() / "compile.lock"):
        if not compiled.exists():
            yield
            compiled.touch()
            return
    yield
