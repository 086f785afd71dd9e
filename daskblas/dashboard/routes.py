"""The routes that are added to the scheduler's HTTP server. None of them needs Bokeh."""

from __future__ import annotations

import importlib.util
from typing import Any

from tornado.web import RequestHandler

from daskblas._compat.distributed import add_to_menu
from daskblas.dashboard import page
from daskblas.dashboard.activity import Activity
from daskblas.dashboard.figures import document, totals
from daskblas.dashboard.metrics import exposition
from daskblas.dashboard.runs import Run

_NAME = "daskblas"
_LANDMARK = "json/counts.json$"


def add_routes(scheduler: Any, activity: Activity) -> None:
    """Beside Dask's own JSON routes, under their prefix. An owner who has removed those gets no page."""
    application = scheduler.http_application

    def names() -> dict[str, str]:
        return {address: str(worker.name) for address, worker in scheduler.workers.items()}

    class Live(RequestHandler):
        def set_default_headers(self) -> None:
            self.set_header("Cache-Control", "no-store")
            self.set_header("X-Content-Type-Options", "nosniff")

        def run_in(self, argument: str) -> Run | None:
            number = self.get_argument(argument, "")
            return next((run for run in activity.runs if str(run.number) == number), None)

        def asks_in_vain(self) -> bool:
            if is_missing := bool(self.get_argument("run", "")) and self.run_in("run") is None:
                self.set_status(404)
            return is_missing

    class Json(Live):
        def get(self) -> None:
            if self.asks_in_vain():
                self.write({"error": "there is no such run, or it is no longer kept"})
            else:
                self.write(document(activity, names(), self.run_in("run")))

    class Page(Live):
        def get(self) -> None:
            self.set_header("Content-Security-Policy", page.POLICY)
            now, asked = activity.clock(), self.run_in("run")
            busy = next((run for run in reversed(activity.runs) if run.status(now) == "running"), None)
            figures = document(activity, names(), asked or self.run_in("held") or busy)
            self.write(page.render(figures, is_chosen=asked is not None, is_missing=self.asks_in_vain()))

    routes: list[Any] = []
    rules = {rule.matcher.regex.pattern: rule for rule in application.wildcard_router.rules}
    for pattern, rule in rules.items():
        if pattern.endswith(_LANDMARK):
            prefix = pattern.removesuffix(_LANDMARK)
            routes += [(prefix + _NAME, Page), (f"{prefix}json/{_NAME}.json", Json)]
            add_to_menu(application, _NAME)
        elif pattern.endswith("/metrics$") and importlib.util.find_spec("prometheus_client"):
            # Prometheus's registry belongs to the process, which may hold several schedulers.
            class Metrics(rule.target):  # type: ignore[name-defined]
                def get(self) -> None:
                    super().get()
                    self.write(exposition(totals(activity, names())))

            routes.append((pattern, Metrics, rule.target_kwargs))
    application.add_handlers(".*", routes)
