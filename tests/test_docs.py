"""The manual's code runs, its links lead somewhere, and it builds as a site that has every public name."""

import json
import os
import re
import subprocess
import sys

import pytest

import daskblas
from tests import manual
from tests.manual import PAGES, ROOT, anchors, blocks, compiled, links, prose

NOT_RUN = {
    ("README.md", "pip install"): "it installs; ci/installed runs the demo, and .ci/run the tests",
    ("bench.md", "pip install"): "it installs, and measures for minutes; ci/benchmarks runs the benchmarks",
    ("clusters.md", "dask scheduler"): "these are servers for several machines; ci/namespaces starts them",
    ("clusters.md", "SLURMCluster"): "it needs a SLURM queue",
    ("gpu.md", "LocalCUDACluster"): "it needs a GPU",
}
"""The blocks that are only parsed, by page and a piece of their code."""

_TINY = "--shrink 64 --repeats 1 --no-rates --contenders daskblas"
SMALLER = {
    ("bench.md", "daskblas bench  "): f"daskblas bench {_TINY} ",
    ("bench.md", "'W?' --data inputs"): f"'W[15]' --data inputs {_TINY}",
    ("bench.md", "--shrink 0.25"): _TINY,
    ("performance.md", "'W?' 'W?-mixed' --contenders daskblas,ram,dask --no-rates"): f"W1 {_TINY}",
    ("performance.md", "'P?' --contenders daskblas,plain --no-rates"): f"P1 {_TINY}",
    ("performance.md", "'P?' --contenders dask --no-rates --repeats 1"): f"P6 {_TINY}",
}
"""For blocks that would take long as written: by page and a piece of their code, what replaces that piece."""

LONG = "bench.md", "performance.md"
"""The pages whose blocks start many clusters."""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def holds(block, page, piece):
    return block.page == page and piece in block.code


def session(page):
    """The blocks that run, as they run."""
    found = []
    for block in blocks(page):
        if block.language in ("python", "sh") and not any(holds(block, *key) for key in NOT_RUN):
            for key, smaller in SMALLER.items():
                if holds(block, *key):
                    block = block._replace(code=block.code.replace(key[1], smaller))
            found.append(block)
    return found


@pytest.fixture(scope="module")
def confined(s3, tmp_path_factory):
    """An environment whose S3 is the local server, without the user's settings or a way to other hosts."""
    s3.filesystem().mkdir("bucket")
    own = re.compile(r"(AWS|FSSPEC|DASK|XDG)_.*|.*_proxy", re.IGNORECASE)
    paths = [str(ROOT / "tests" / "loopback"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {name: value for name, value in os.environ.items() if not own.fullmatch(name)} | {
        "HOME": str(tmp_path_factory.mktemp("home")),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(paths),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": s3.options["endpoint_url"],
        "AWS_ACCESS_KEY_ID": s3.options["key"],
        "AWS_SECRET_ACCESS_KEY": s3.options["secret"],
    }


def run(session, environment, folder):
    command, text = [sys.executable, "-P", manual.__file__], json.dumps(session)
    return subprocess.run(command, input=text, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "page",
    [pytest.param(x, id=x.stem, marks=[pytest.mark.long] * (x.name in LONG)) for x in PAGES if session(x)],
)
def test_the_code_on_a_page_runs(page, confined, tmp_path):
    done = run(session(page), confined, tmp_path)
    assert done.returncode == 0, done.stderr


def test_code_that_names_another_host_fails(confined, tmp_path):
    """It only announces a connection, and makes none."""
    code = "import sys; sys.audit('socket.connect', None, ('host.invalid', 80))"
    done = run([("page.md", 6, "python", code)], confined, tmp_path)
    assert done.returncode == 1 and '"page.md", line 7' in done.stderr and "not host.invalid" in done.stderr


@each_page
def test_every_block_parses(page):
    assert "```" not in prose(page), "a block is indented or not closed"
    for block in blocks(page):
        assert block.language in ("python", "sh", "json", "text"), block
        if block.language == "python":
            compiled(block)
        elif block.language == "sh":
            subprocess.run(["bash", "-n", "-c", block.code], check=True)
        else:
            assert not re.match(r"(\$ )?(daskblas|pip|python|import) ", block.code), "this is code"


@pytest.mark.parametrize("key", [*NOT_RUN, *SMALLER], ids=" ".join)
def test_an_exception_is_for_one_block(key):
    assert sum(holds(block, *key) for page in PAGES for block in blocks(page)) == 1


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


def test_every_page_and_example_is_linked():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}
    assert set(ROOT.glob("examples/*.py")) <= {file for page in PAGES for file, _ in links(page)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Building it fails on a broken link, a page that is not in the menu, or a malformed docstring."""
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_site_has_every_public_name_and_loads_nothing_from_other_hosts(site):
    modules = daskblas, daskblas.linalg, daskblas.errors
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert public <= set(re.findall(r'id="([\w.]+)"', (site / "api.html").read_text(encoding="utf-8")))
    for page in site.rglob("*.html"):
        assert not re.search(r'<(link|script|img)[^>]*="(https?:)?//', page.read_text(encoding="utf-8"))
