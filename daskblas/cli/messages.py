"""The library's messages in the command's terms: flags in the place of Python's arguments and settings."""

from __future__ import annotations

import re
from collections.abc import Collection

_PHRASES = {
    "overwrite=True": "--overwrite",
    "daskblas.memory": "--memory",
    "name one in the path or with component=": "name one in the path or with --variable",
    "name one with component=": "name one in the path or with --variable",
    "name an array in it with component=": "add the name of an array to the path",
    "give credentials in storage_options": "give credentials in the AWS_* variables",
    "open it with xarray.open_zarr to decode it": "give its group and --variable to decode it",
    "solve_poisson did not converge": "it did not converge",
    "use svd_compressed": "use svd -k",
    ", so open it with dask.array.from_zarr": "",
    ": pass a zarr store instead": "",
}
# A path that a message quotes stays as it is.
_BEFORE, _AFTER = r"(?<![^\s(])", r"(?![^\s,:;)'=])"


def in_flags(message: str, flags: Collection[str]) -> str:
    """`message` for the user of a command that has these flags."""
    for phrase, replacement in _PHRASES.items():
        message = re.sub(_BEFORE * phrase[0].isalpha() + re.escape(phrase) + _AFTER, replacement, message)
    message = re.sub(
        rf"{_BEFORE}daskblas\.([a-z]+){_AFTER}", lambda x: f"DASK_DASKBLAS__{x[1].upper()}", message
    )
    for flag in flags:
        name = flag.lstrip("-").replace("-", "_")
        message = re.sub(rf"{_BEFORE}{name}=True", flag, message)
        message = re.sub(rf"{_BEFORE}{name}=(?=\S)", f"{flag} ", message)
        # A common word means the argument only where it is the subject, or what the user is told to change.
        before = _BEFORE if "_" in name else r"(?:^|(?<=square of )|(?<=only if )|(?<=raise )|(?<=lower ))"
        message = re.sub(rf"{before}{name}{_AFTER}(?! --)", flag, message)
    return message
