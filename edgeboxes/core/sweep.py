"""The mass that a box gains or loses when one of its sides moves.

Sides are numbered left, top, right, bottom. A side's *reach* is its distance from the opposite
border of the image, so all four grow outward, and a rectangle is strictly inside a box when each
of its reaches is the smaller. With the rectangles sorted by one reach, those that a moving side
passes are a short run, and only their three other reaches need comparing.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from edgeboxes.core.jit import Ints, inlined, kernel, uintp
from edgeboxes.core.rectangles import Rectangles
from edgeboxes.core.score import Box, Scorer, get_box

LANES = 16  # Rectangles tested at once.


class SortedSide(NamedTuple):
    """The rectangles in the order of one reach, and `LANES` items of padding for the last load."""

    before: Ints  # [v] is the number of rectangles whose reach is under v.
    others: NDArray[np.int16]  # (3, n + LANES): the reaches of the next three sides
    mass: Ints  # (n + LANES,)


Sides = tuple[SortedSide, ...]


def sort_sides(scorer: Scorer) -> Sides:
    rectangles, width, height = scorer.rectangles, scorer.width, scorer.height
    return tuple(_sort_side(rectangles, side, width, height) for side in range(4))


@inlined
def compute_reaches(box: Box, side: int, width: int, height: int) -> Box:
    """The reach of one side of a box, and those of the next three."""
    a, b, c, d = width - 1 - box[0], height - 1 - box[1], box[2] - 1, box[3] - 1
    if side & 2:
        a, b, c, d = c, d, a, b
    return (b, c, d, a) if side & 1 else (a, b, c, d)


@kernel
def _sort_side(rectangles: Rectangles, side: int, width: int, height: int) -> SortedSide:
    bounds, mass = rectangles
    unsorted = np.empty((len(mass), 4), np.int16)
    before = np.zeros((height if side & 1 else width) + 2, np.int32)
    for i in range(len(mass)):
        c0, r0, c1, r1 = get_box(bounds, i)
        for k, reach in enumerate(compute_reaches((c0, r0, c1 + 1, r1 + 1), side, width, height)):
            unsorted[i, k] = reach
        before[uintp(unsorted[i, 0] + 2)] += 1
    for v in range(1, len(before)):
        before[v] += before[v - 1]
    others = np.zeros((3, len(mass) + LANES), np.int16)
    sorted_mass = np.zeros(len(mass) + LANES, np.int32)
    for i in range(len(mass)):
        slot = uintp(unsorted[i, 0] + 1)
        for k in range(3):
            others[k, uintp(before[slot])] = unsorted[i, k + 1]
        sorted_mass[uintp(before[slot])] = mass[i]
        before[slot] += 1
    return SortedSide(before, others, sorted_mass)


def sum_mass_inside(
    others: NDArray[np.int16], mass: Ints, start: int, stop: int, limits: tuple[int, int, int]
) -> int:
    """The mass of the rectangles `start:stop` whose other reaches are all under `limits`.

    In kernels, the vector code below replaces it: LLVM's own would leave runs this short to
    a scalar loop.
    """
    inside = (others[:, start:stop] < np.array(limits)[:, None]).all(axis=0)
    return int(mass[start:stop][inside].sum())


# From here on, `sum_mass_inside` is written in LLVM's vector instructions, through parts of Numba
# and llvmlite that may change. tests/core/test_sweep.py compares it with the plain version above.


@overload(sum_mass_inside, jit_options={"forceinline": True}, strict=False)
def _overload_sum_mass_inside(*_: Any) -> Any:
    def sum_with_vectors(others: Any, mass: Any, start: int, stop: int, limits: Any) -> int:
        return _sum_lanes(others, mass, start, stop, limits[0], limits[1], limits[2])

    return sum_with_vectors


@intrinsic
def _sum_lanes(
    _: Any, others: Any, mass: Any, start: Any, stop: Any, a: Any, b: Any, c: Any
) -> Any:
    """Test `LANES` rectangles at a time against the limits `a`, `b` and `c`, and sum the masses.

    Strides are not read. Both arrays must be C-contiguous, and each row of `others` as long as
    `mass`, so that row k starts at item k · len(mass). A load may run `LANES` − 1 items past
    `stop`. `_sort_side` makes its arrays so.
    """
    if others.layout != "C" or mass.layout != "C":
        raise TypeError("mass_inside needs contiguous arrays")
    shorts, ints = (ir.VectorType(ir.IntType(bits), LANES) for bits in (16, 32))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def broadcast(value: Any, vector: Any) -> Any:
            """`value` in every lane."""
            single = builder.insert_element(vector(None), value, ints.element(0))
            return builder.shuffle_vector(single, single, ints(None))

        def load(array: Any, index: Any, vector: Any) -> Any:
            """The `LANES` items from the flat `index` on, which need not be aligned."""
            address = builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())
            return builder.load(address, align=2, typ=vector)

        reaches, masses = (
            context.make_array(signature.args[k])(context, builder, arguments[k]) for k in (0, 1)
        )
        first, end, *limits = arguments[2:]
        total = cgutils.alloca_once(builder, ints)  # One running sum for each lane.
        builder.store(ints(None), total)
        with cgutils.for_range_slice(builder, first, end, first.type(LANES)) as (index, _count):
            # inside = index + lane < stop
            remaining = broadcast(builder.trunc(builder.sub(end, index), ints.element), ints)
            inside = builder.icmp_signed("<", ints(list(range(LANES))), remaining)
            for k, limit in enumerate(limits):
                # inside &= others[k, index + lane] < limit
                row = builder.add(index, builder.mul(masses.nitems, index.type(k)))
                under = builder.icmp_signed(
                    "<", load(reaches, row, shorts), broadcast(limit, shorts)
                )
                inside = builder.and_(inside, under)
            # total += where(inside, mass[index + lane], 0)
            gained = builder.select(inside, load(masses, index, ints), ints(None))
            builder.store(builder.add(builder.load(total), gained), total)
        # return total.sum()
        reduce = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(ints.element, [ints]),
            f"llvm.vector.reduce.add.v{LANES}i32",
        )
        return builder.call(reduce, [builder.load(total)])

    return types.int32(others, mass, types.intp, types.intp, *[types.int16] * 3), generate_code
