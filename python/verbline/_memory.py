"""Memory for one-sided reads and writes, and the ranges of a batch."""

import array
import errno
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from . import _buffers, _core

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Numbers = Any  # One whole number, a sequence of them, or a NumPy array.
RIGHTS = {"r": 1, "w": 2, "rw": 3}


class Region:
    """A buffer that any connection can grant, read into or write from. See register."""

    def __init__(self, buffer: Any) -> None:
        self._region: _core.Region | None = _core.register(_buffers.in_place(buffer))
        self.size = self._region.size

    def close(self) -> None:
        """Let go of the buffer, once the grants and transfers that use it are over."""
        self._region = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def register(buffer: Any) -> Region:
    """Register a contiguous buffer, so that a card pins it once and not for each use."""
    return Region(buffer)


def empty(shape: int | Sequence[int], dtype: "DTypeLike" = float) -> "NDArray[Any]":
    """Return a NumPy array in shared memory, which a peer on this host reads and writes by itself.

    It takes a file descriptor, and is shared with a child after a fork.
    """
    import numpy

    kind = numpy.dtype(dtype)
    if kind.hasobject:
        raise TypeError("shared memory cannot hold Python objects")
    sides = [operator.index(side) for side in numpy.atleast_1d(shape)]
    if min(sides, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    memory: Any = _core.allocate(math.prod(sides) * kind.itemsize or 1)
    return numpy.ndarray(sides, kind, memory)


def region_of(memory: Any) -> _core.Region:
    region = (memory if isinstance(memory, Region) else Region(memory))._region
    if region is None:
        raise OSError(errno.EBADF, "the region is closed")
    return region


def rights_of(access: str) -> int:
    if access not in RIGHTS:
        raise ValueError(f"access is 'r', 'w' or 'rw', not {access!r}")
    return RIGHTS[access]


def column(name: str, numbers: Numbers) -> memoryview:
    """Negative numbers in an array become huge ones, which no range allows."""
    if hasattr(numbers, "__array__"):
        values = numbers.__array__()
        if values.dtype.kind not in "iu" or values.ndim > 1:
            raise TypeError(f"{name} takes whole numbers in one dimension, not "
                            f"{values.dtype} of shape {values.shape}")
        return memoryview(values.astype("=u8", order="C"))
    try:
        return memoryview(array.array("Q", [numbers] if isinstance(numbers, int) else [*numbers]))
    except OverflowError:
        raise ValueError(f"{name} takes numbers from 0 to 2**64 - 1") from None
    except TypeError:
        raise TypeError(f"{name} takes a whole number, or a sequence of them") from None


def batch(memory: Any, reads: bool, handle: Numbers, local: Numbers, remote: Numbers,
          size: Numbers | None, message: Any = None) -> tuple[Any, ...]:
    """What Conn.transfer takes."""
    region = region_of(memory)
    starts, offsets = column("local", local), column("remote", remote)
    if size is None:
        if starts.nbytes != 8 or offsets.nbytes != 8:
            raise ValueError("a batch of several ranges needs a size")
        size = max(region.size - starts.cast("B").cast("Q")[0], 0)
    return (region, reads, column("handle", handle), starts, offsets, column("size", size),
            None if message is None else bytes(_buffers.readable(message)))
