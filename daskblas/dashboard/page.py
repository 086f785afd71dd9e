"""The page: HTML from a template that escapes every value, and a script that fetches it again each second."""

from __future__ import annotations

import base64
import hashlib
import math
import re
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files

from tornado.template import Template

from daskblas.core.summary import format_bytes, with_prefix
from daskblas.dashboard.figures import Figures

MOST_WORKERS = 64

_SCRIPT = files(__package__).joinpath("page.js").read_text("utf-8")
_DIGEST = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; script-src 'sha256-{_DIGEST}'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; base-uri 'none'"
)

_PHASES = {
    "read": "read wait",
    "device": "host to device",
    "kernel": "kernel",
    "write": "write",
    "other": "other",
}


def render(figures: Figures, is_chosen: bool = False, is_missing: bool = False) -> bytes:
    """`is_chosen` if the address names the run, and `is_missing` if it names one that is not kept."""
    run = figures["run"]
    workers = sorted(run["workers"].items(), key=_present_by_name) if run else []
    return _template().generate(
        run=run,
        runs=sorted([run, *figures["earlier_runs"]], key=lambda x: -x["number"]) if run else [],
        workers_present=figures["workers_present"],
        is_chosen=is_chosen,
        is_missing=is_missing,
        workers=workers[:MOST_WORKERS],
        more_workers=max(0, len(workers) - MOST_WORKERS),
        script=_SCRIPT,
        phases=_PHASES,
        size=format_bytes,
        flop=lambda amount: with_prefix(amount, "FLOP"),
        count="{:,}".format,
        giga=_giga,
        clock=_clock,
        share=_share,
        device=_device,
        line=_line,
        bar=_bar,
        title=_title,
        moment=_moment,
        client=_client,
        descent=_descent,
    )


@cache
def _template() -> Template:
    return Template(files(__package__).joinpath("page.html").read_text("utf-8"), name="page.html")


def _present_by_name(item: tuple[str, Figures]) -> tuple[bool, int, str]:
    name = item[1]["name"]
    return name is None, len(name or ""), name or item[0]


def _title(run: Figures) -> str:
    routines = ", ".join(run["routines"])
    return f"{run['call']} ({routines})" if run["call"] else routines


def _client(run: Figures) -> str:
    """Its name, and the part of its UUID that differs between clients."""
    return re.sub(r"(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", "", run["client"] or "")


def _moment(seconds: float) -> str:
    """HTML. The script turns it into the reader's time."""
    moment = datetime.fromtimestamp(seconds, UTC)
    return f'<time datetime="{moment:%Y-%m-%dT%H:%M:%SZ}">{moment:%Y-%m-%d %H:%M:%S} UTC</time>'


def _giga(amount: float) -> str:
    return f"{amount / 1e9:,.{0 if amount >= 1e11 else 1 if amount >= 1e9 else 2}f}"


def _clock(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _share(part: float, whole: float) -> str:
    return f"{100 * min(1, part / whole) if whole else 0:.1f}%"


def _device(figures: Figures) -> str:
    gpu, flops = figures["gpu_flops"], figures["flops"]
    return "CPU" if not gpu else "GPU" if gpu >= flops else f"GPU {gpu / flops:.0%}, rest CPU"


def _bar(figures: Figures) -> str:
    """HTML, of nothing but numbers and the names of the phases."""
    seconds = figures["seconds_by_phase"]
    parts = "".join(
        f'<i class="{name}" style="width: {_share(seconds[name], sum(seconds.values()))}" '
        f'title="{label} {_clock(seconds[name])}"></i>'
        for name, label in _PHASES.items()
    )
    return f'<div class="bar tall">{parts}</div>'


def _line(values: list[int], top: float) -> str:
    """The points of a step for each value, in a box of 100 by 100."""
    return " ".join(
        f"{100 * (i + side) / len(values):.1f},{100 - 98 * value / (top or 1):.1f}"
        for i, value in enumerate(values)
        for side in (0, 1)
    )


def _descent(residuals: Figures) -> tuple[str, str]:
    """The points of the residuals' line and the target's, by logarithms, in a box of 100 by 100."""
    steps, values, target = residuals["steps"], residuals["values"], residuals["target"]
    logs = [math.log(x) for x in (*values, target) if x > 0] or [0.0]
    top, bottom = max(logs), min(logs)

    def height(value: float) -> str:
        return f"{2 + 92 * (top - math.log(value)) / (top - bottom or 1) if value > 0 else 100:.1f}"

    points = (
        f"{100 * step / (steps[-1] or 1):.1f},{height(x)}" for step, x in zip(steps, values, strict=True)
    )
    return " ".join(points), f"0,{height(target)} 100,{height(target)}"
