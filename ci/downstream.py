"""Run other libraries' own tests with and without `accelerate()`. Fail if one passes only without it.

A test counts if it calls a function that `accelerate` reroutes. The packages of sgkit and dask-ml ship no
test suites. In their place run sgkit's doctests, and the tests of dask-glm, which solves dask-ml's linear
models. Give a checkout of either, at the installed version, to run its own suite as well. No selected test
downloads anything.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PACKAGES = Path(sysconfig.get_path("purelib"))
LIBRARIES = ("xarray", "xeofs", "sgkit", "dask-ml")
DOCUMENTED = {
    "sgkit/tests/test_grm.py::test_invert_relationship_matrix__subset_rechunk": (
        "it asserts that inv refuses chunks that are not square"
    ),
    "sgkit/tests/test_association.py::test_gwas_linear_regression__validate_statistics": (
        "it needs the last bit of a float32 QR, which Dask makes in double precision"
    ),
}
"""Tests of a checkout that fail because of a difference which docs/dask.md lists. They are counted apart."""


class Suite(NamedTuple):
    name: str
    root: Path
    paths: list[str]
    keywords: str = ""
    options: tuple[str, ...] = ()


def source_of(library: str, work: Path) -> Path:
    """The unpacked source distribution of the installed version."""
    folder = work / f"{library}-{version(library)}"
    if not folder.exists():
        download = ["download", "-q", "--no-deps", "--no-binary", library, "-d", work]
        subprocess.run([sys.executable, "-m", "pip", *download, f"{library}=={version(library)}"], check=True)
        with tarfile.open(f"{folder}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    return folder


def suites_of(library: str, work: Path, checkout: Path | None) -> list[Suite]:
    doctests = ("--doctest-modules", "-o", "doctest_optionflags=NORMALIZE_WHITESPACE ELLIPSIS")
    if library == "xarray":
        files = "computation", "dask", "dataarray", "dataset", "weighted", "sparse"
        keywords = "dot or matmul or polyfit or cov or corr or (weighted and (dask or lazy))"
        return [Suite(library, PACKAGES, [f"xarray/tests/test_{x}.py" for x in files], keywords)]
    if library == "xeofs":
        paths = ["tests/linalg", "tests/models", "tests/preprocessing/test_pca.py"]
        keywords = "(dask or test_compute or layouts or test_random_state) and not no_dask"
        return [Suite(library, source_of(library, work), paths, keywords)]
    if library == "sgkit":
        files = "grm", "ibs", "pca", "regenie", "pc_relate", "association"
        found = [Suite("sgkit doctests", PACKAGES, [f"sgkit/stats/{x}.py" for x in files], "", doctests)]
        paths = [f"sgkit/tests/test_{x}.py" for x in files]
    else:
        found = [Suite("dask-glm", PACKAGES / "dask_glm/tests", ["."], "not multiprocessing and not cupy")]
        files = "pca", "svd", "incremental_pca", "spectral_clustering"
        paths = [*(f"tests/test_{x}.py" for x in files), "tests/linear_model/test_glm.py", "tests/metrics"]
    # The package in a checkout is not built. Numba refuses the asserts that pytest rewrites in a plugin.
    installed_first = "-p", library.replace("-", "_"), "--assert=plain"
    return [*found, Suite(library, checkout, paths, "", installed_first)] if checkout else found


def run(suite: Suite, work: Path, keywords: str, *options: str) -> dict[str, dict]:
    """The results by test. pytest's output is shown only if the tests could not be run."""
    results = work / "results.json"
    results.unlink(missing_ok=True)
    command = [sys.executable, "-P", "-m", "pytest", "-p", "downstream_plugin", "-p", "no:cacheprovider"]
    command += ["-c", os.devnull, "--rootdir", suite.root, "--timeout", "300", "--tb", "short", "-q"]
    command += ["-k", " and ".join(f"({x})" for x in (suite.keywords, keywords) if x), f"--results={results}"]
    done = subprocess.run(
        [*command, *suite.options, *options, *suite.paths],
        cwd=suite.root,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)},
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1, 5) or not results.exists():  # 1: some failed; 5: none was selected
        sys.exit(f"{done.stdout}{done.stderr}\nThe tests of {suite.name} could not be run.")
    return json.loads(results.read_text())


def compare(suite: Suite, work: Path, keywords: str) -> Counter:
    """Print what `accelerate` changes in a suite, and return its counts."""
    ours = run(suite, work, keywords, "--accelerate")
    tests = [test for test, x in ours.items() if x["taken"] or x["left"] or x["outcome"] == "failed"]
    (only := work / "only.json").write_text(json.dumps(tests))
    plain = run(suite, work, keywords, f"--only={only}") if tests else {}
    counts, reasons = Counter(), Counter()
    for test in tests:
        passes, passed = (x[test]["outcome"] == "passed" for x in (ours, plain))
        if passed and not passes and test in DOCUMENTED:
            print(f"DIFFERS {test}: {DOCUMENTED[test]}")
        elif passed and not passes:
            counts["broken"] += 1
            print(f"BROKEN {test}\n{ours[test]['report']}\n")
        elif not (ours[test]["taken"] or ours[test]["left"]):
            continue
        reasons.update(ours[test]["left"])
        counts.update(tests=1, plain=passed, ours=passes, taken=ours[test]["taken"])
    counts["left"] = reasons.total()
    print(
        line(suite.name, counts), *(f"    {n} x {x}" for x, n in reasons.most_common(5)), sep="\n", flush=True
    )
    return counts


def line(name: str, counts: Counter) -> str:
    tests, plain, ours, broken, taken = (
        int(counts[x]) for x in ("tests", "plain", "ours", "broken", "taken")
    )
    calls = taken + counts["left"]
    return (
        f"{name}: of {tests} tests, {plain} pass without accelerate() and {ours} with it; {broken} broken; "
        f"{taken} of {calls} calls taken ({taken / max(calls, 1):.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser("ci/downstream", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--library", choices=LIBRARIES, action="append", help="only this one; may be repeated"
    )
    parser.add_argument("--sgkit", type=Path, metavar="CHECKOUT")
    parser.add_argument("--dask-ml", type=Path, metavar="CHECKOUT")
    parser.add_argument(
        "-k", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest"
    )
    args, total = parser.parse_args(), Counter()
    work, checkouts = args.work.resolve(), {"sgkit": args.sgkit, "dask-ml": args.dask_ml}
    for library in args.library or LIBRARIES:
        print(f"== {library} {version(library)}", flush=True)
        checkout, counts = checkouts.get(library), Counter()
        for suite in suites_of(library, work, checkout and checkout.resolve()):
            counts.update(compare(suite, work, args.k))
        if not counts["taken"]:
            sys.exit(f"No test of {library} has reached daskblas.")
        total.update(counts)
    print(line("== all", total))
    sys.exit(bool(total["broken"]))


if __name__ == "__main__":
    main()
