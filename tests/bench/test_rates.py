"""Measuring a machine's rates, and the file that keeps them."""

import json
import math
import re

import pytest

from daskblas.bench import probes
from daskblas.bench.rates import measure_rates
from daskblas.core.rates import Rates
from daskblas.errors import StoreError, UsageError


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    root = tmp_path_factory.mktemp("rates")
    return measure_rates(str(root / "not" / "there"), tiny=True), root


def test_without_a_client_all_but_the_link_is_measured_and_nothing_is_left(measured):
    rates, root = measured
    assert (rates.store, rates.slots, rates.link_bytes_per_second) == ("local", 2, None)
    assert list(root.iterdir()) == []
    metrics, values, units = zip(*rates.samples(), strict=True)
    assert len(set(metrics)) == len(metrics)
    assert {"read_bandwidth", "write_bandwidth_cpu", "latency_time", "task_time"} < set(metrics)
    assert set(units) == {"FLOP/s", "B/s", "1/s", "cores", "s"}
    assert all(0 <= value < math.inf for value in values)


def test_a_cluster_and_s3_are_measured_and_the_place_keeps_what_it_had(client, s3, s3_folder, tmp_path):
    s3.filesystem().pipe(f"{s3_folder}/mine", b"x")
    rates = measure_rates(s3_folder, s3.options, tiny=True)
    assert (rates.store, rates.slots) == ("s3", 2)
    assert "link_bandwidth" in [metric for metric, _, _ in rates.samples()]
    assert s3.filesystem().find(s3_folder) == [f"{s3_folder}/mine".removeprefix("s3://")]
    rates.save(tmp_path / "rates.json")
    assert Rates.load(tmp_path / "rates.json") == rates
    assert s3.options["secret"] not in (tmp_path / "rates.json").read_text()


def test_a_failure_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise StoreError("no space left")

    monkeypatch.setattr(probes, "reading", full)
    with pytest.raises(StoreError, match="no space left"):
        measure_rates(str(tmp_path), tiny=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        ("metric,value", "it is not JSON"),
        ("[1]", "it states no format"),
        ('{"format": 1}', "it has no store"),
        ({"format": 2}, "it has format 2, but this release reads 1"),
        ({"gemm": {}}, "its gemm cannot be {}"),
        ({"stencil": {"1": math.nan}}, "its stencil cannot be"),
        ({"read_byte": 3}, "its read_byte cannot be 3"),
        ({"task_seconds": -1}, "its task_seconds cannot be -1"),
        ({"slots": "2"}, 'its slots cannot be "2"'),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(measured, tmp_path, content, reason):
    path = tmp_path / "rates.json"
    if isinstance(content, dict):
        content = json.dumps({"format": 1} | measured[0].to_dict() | content)
    if content is not None:
        path.write_text(content)
    with pytest.raises(UsageError, match=re.escape(f"{path} ({reason}")):
        Rates.load(path)
