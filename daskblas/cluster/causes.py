"""The cause of a failure as a line that anyone who can reach the scheduler may read."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import fsspec.config

from daskblas.storage.remote import without_secrets

_MOST_READ, _MOST_SHOWN = 10_000, 600
_SHORTEST_IN_ENVIRONMENT = 8  # "true" is no secret, whatever the variable is called
_NAMED = re.compile(
    r"""(?ix) ( (?: secret | token | passw(?:or)?d | credential | signature | authorization
                  | (?: access | account | api | private ) [_-]? key | (?<=['"]) key (?=['"]) | \b key (?==) )
                [\w-]{0,30} \\? ['"]? \s? [=:] \s? )
              (?: (?: bearer | basic ) \s )? (?: '[^']*' | "[^"]*" | [^\s,;)}]+ )"""
)
_OF_AWS = re.compile(r"\bA[KS]IA[A-Z0-9]{16}\b")


def cause_of(error: BaseException | str, options: Mapping[str, Any] | None = None) -> str:
    """For an exception, or its `repr`. `options` are storage options, whose secrets it must not show.

    daskblas's own errors hold no secrets, but those of a user's function may.

    >>> cause_of(repr(OSError("no answer from https://me:pw@host/x?sig=1 with token=abc")))
    'OSError: no answer from https://host/x with token=***'
    """
    text = _from_repr(error) if isinstance(error, str) else f"{type(error).__name__}: {error}"
    environment = {name: x for name, x in os.environ.items() if len(x) >= _SHORTEST_IN_ENVIRONMENT}
    known = {"given": options or {}, "fsspec": fsspec.config.conf, "environment": environment}
    text = without_secrets(text[:_MOST_READ].removesuffix(": "), known)
    text = _OF_AWS.sub("***", _NAMED.sub(r"\1***", text))
    text = text.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}…"


def _from_repr(text: str) -> str:
    if found := re.fullmatch(r"""(\w+)\((['"].*['"])\)""", text[:_MOST_READ]):
        with suppress(SyntaxError, ValueError):
            return f"{found[1]}: {ast.literal_eval(found[2])}"
    return text
