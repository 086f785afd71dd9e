"""A cluster's meters, live: a page, JSON and Prometheus counters on the scheduler's server, and spans."""

from daskblas.cluster.install import PLUGINS
from daskblas.dashboard.plugin import Dashboard

PLUGINS[Dashboard] = None
