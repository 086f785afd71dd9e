"""What the planners know of the workers."""

from __future__ import annotations

from dataclasses import dataclass

MOST_LANES = 16
_MOST_IN_FLIGHT = 2**29  # bytes; enough to fill any link, and the rest is better spent on the tile


@dataclass(frozen=True)
class Machine:
    """`slots` tasks run at once, each with `memory` bytes of arrays.

    The rates are per slot. They only rank plans against each other, so typical values serve.
    """

    memory: int
    slots: int
    threads: int = 1
    """The cores that all tasks share."""
    flops_per_second: float = 40e9
    store_bytes_per_second: float = 200e6
    link_bytes_per_second: float = 400e6
    request_seconds: float = 1e-3
    step_seconds: float = 3e-4
    task_seconds: float = 5e-3

    def lanes(self, buffer_bytes: int) -> int:
        """How many requests of one reader or writer may be in flight, if each holds `buffer_bytes`."""
        return max(1, min(MOST_LANES, min(self.memory // 8, _MOST_IN_FLIGHT) // max(buffer_bytes, 1)))

    def blas_threads(self, tasks: int) -> int:
        """The threads for each of `tasks` tasks, so that together they use each core once."""
        return max(1, self.threads // max(1, min(tasks, self.slots)))

    @property
    def holdable_bytes(self) -> int:
        """How much of a lazy operand may wait in the workers' memory rather than in scratch."""
        return self.memory * self.slots // 4
