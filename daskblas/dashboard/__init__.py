"""A cluster's meters, live: a page, JSON and Prometheus counters on the scheduler's server, and spans."""

from daskblas.cluster.install import INSTALLERS
from daskblas.dashboard.plugin import install_dashboard

INSTALLERS.append(install_dashboard)
