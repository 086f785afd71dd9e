"""A cluster's meters, live: a page, JSON and Prometheus counters on the scheduler's server, and spans."""

from daskblas.cluster.install import PLUGINS
from daskblas.dashboard.clients import offer_page_to_all
from daskblas.dashboard.plugin import Dashboard

PLUGINS[Dashboard] = "dashboard"
offer_page_to_all()
