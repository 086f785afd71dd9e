"""The page: HTML from a template that escapes every value, and a script that fetches it again each second."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files

from tornado.template import Template

from daskblas.core.summary import format_bytes, with_prefix
from daskblas.dashboard.figures import Figures

MOST_WORKERS = 64

_SCRIPT = """
async function refresh() {
  if (!document.hidden) {
    try {
      const reply = await fetch(location.href, {signal: AbortSignal.timeout(10000)});
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
      const shown = document.querySelector("main");
      if (fresh.innerHTML !== shown.innerHTML) shown.replaceWith(fresh);
      document.getElementById("lost").hidden = true;
    } catch {
      document.getElementById("lost").hidden = false;
    }
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);
"""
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


def render(figures: Figures) -> bytes:
    run = figures["run"]
    workers = sorted(run["workers"].items(), key=_present_by_name) if run else []
    return _template().generate(
        run=run,
        earlier=figures["earlier_runs"],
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
    )


@cache
def _template() -> Template:
    return Template(files(__package__).joinpath("page.html").read_text("utf-8"), name="page.html")


def _present_by_name(item: tuple[str, Figures]) -> tuple[bool, int, str]:
    name = item[1]["name"]
    return name is None, len(name or ""), name or item[0]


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
