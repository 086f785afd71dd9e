"""The pages of the manual, with their code blocks and links. As a script, it runs the blocks on its input."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEDULER = "tcp://scheduler:8786"

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(page.name, text.count("\n", 0, m.start(2)), *m.groups()) for m in _FENCED.finditer(text)]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """As (file, anchor), without those to other sites."""
    targets = [x.partition("#") for x in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in x]
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


def anchors(page):
    """Those that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def compiled(block):
    """With the page's line numbers."""
    return compile("\n" * block.line + block.code, block.page, "exec")


def _run_shell(code):
    """Plain calls of the command run in this process, which saves the imports."""
    from daskblas.cli import main

    lines = [words for line in code.splitlines() if (words := shlex.split(line, comments=True))]
    if set(code) & set("|&;<>$*") or any(words[0] != "daskblas" for words in lines):
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
        return
    for words in lines:
        assert main(words[1:]) == 0, words


def run(session):
    """As a reader would, who types the blocks one after another."""
    from distributed import LocalCluster

    namespace, address = {"__name__": "__main__"}, SCHEDULER
    with ExitStack() as stack:
        if any(SCHEDULER in block.code for block in session):
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
            address = stack.enter_context(LocalCluster(processes=False, **options)).scheduler_address
        for block in session:
            block = block._replace(code=block.code.replace(SCHEDULER, address))
            if block.language == "python":
                exec(compiled(block), namespace)
            else:
                _run_shell(block.code)
        if "client" in namespace:
            namespace["client"].close()


if __name__ == "__main__":
    run([Block(*fields) for fields in json.load(sys.stdin)])
