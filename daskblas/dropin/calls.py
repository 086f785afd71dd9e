"""The record of which calls `accelerate` took, which it left to Dask, and where they were made."""

from __future__ import annotations

import html
import inspect
import os
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

_GO_BETWEENS = {"daskblas", "dask", "numpy", "opt_einsum", "toolz", "contextlib", "functools"}
_INSTALLED = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")})


class Caller(NamedTuple):
    """Where a call was made."""

    filename: str
    lineno: int
    via: str
    """The module and line of the installed library that made the call for that line, if one did."""

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}" + (f" via {self.via}" if self.via else "")


def caller() -> Caller:
    """The innermost line of the user's own code on the stack, or else of any library that uses Dask."""
    frame: FrameType | None = inspect.currentframe()
    library = None
    while frame is not None:
        module, filename = str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
        if module.partition(".")[0] not in _GO_BETWEENS:
            if not _is_installed(filename):
                return Caller(filename, frame.f_lineno, library.via if library else "")
            library = library or Caller(filename, frame.f_lineno, f"{module}:{frame.f_lineno}")
        frame = frame.f_back
    return library._replace(via="") if library else Caller("<unknown>", 0, "")


def _is_installed(filename: str) -> bool:
    is_packaged = f"{os.sep}site-packages{os.sep}" in filename
    return is_packaged or filename.startswith((*_INSTALLED, "<frozen "))


def signature(function: str, values: Iterable[Any]) -> str:
    """Such as `dot(float64[4, 3], float64[3])`. Values stay out of it."""
    arrays = (x for x in values if hasattr(x, "dtype") and isinstance(getattr(x, "shape", None), tuple))
    return f"{function}({', '.join(f'{x.dtype}{list(x.shape)}' for x in arrays)})"


class Call(NamedTuple):
    """A function with the dtypes and shapes of its arrays, its caller, and why it was left, if it was."""

    signature: str
    caller: Caller
    reason: str | None


@dataclass(frozen=True, repr=False)
class Summary:
    """What `Acceleration.summary` returns. It prints as a list, and shows as a table in notebooks.

    Attributes
    ----------
    calls : mapping
        How often each call was made, in the order of their first times. A call has a `signature`, a `caller`
        with `filename`, `lineno` and `via`, and the `reason` why it was left to Dask, or None.
    taken, left : int
        The numbers of calls that daskblas took, and that it left to Dask.
    """

    calls: Mapping[Call, int]

    @property
    def taken(self) -> int:
        return sum(count for call, count in self.calls.items() if call.reason is None)

    @property
    def left(self) -> int:
        return sum(self.calls.values()) - self.taken

    def _title(self) -> str:
        return f"Calls: {self.taken} taken by daskblas, {self.left} left to Dask"

    def _rows(self) -> Iterable[tuple[str, str, str, str]]:
        for (what, where, reason), count in self.calls.items():
            times = f", {count} times" if count > 1 else ""
            yield "taken" if reason is None else "left", what + times, str(where), reason or ""

    def __repr__(self) -> str:
        lines = [self._title()]
        for outcome, what, where, reason in self._rows():
            lines += [f"  {outcome:<7}{what} at {where}", *(f"{'':9}{line}" for line in reason.splitlines())]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            # Jupyter typesets what stands between dollar signs, unless the class says otherwise.
            start = f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align: left">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head = row("th", ("outcome", "call", "caller", "reason"))
        body = "".join(row("td", cells) for cells in self._rows())
        return f"<table><caption>{self._title()}</caption><thead>{head}</thead><tbody>{body}</tbody></table>"
