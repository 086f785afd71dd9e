"""One run at a time at an output. docs/formats.md specifies the claims.

A run stores its claim and then looks for others. Of two that start together at least one sees the other,
so the store needs no lock, only listings that are up to date. If both do, the lower name goes first.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from daskblas.errors import OutputExistsError, StoreError
from daskblas.storage.folder import Folder
from daskblas.storage.heartbeat import Heartbeat, HeartbeatThread

PREFIX = ".daskblas-claim-"
FORMAT = 1
SECONDS_BETWEEN_HEARTBEATS = 5.0
SECONDS_OF_SILENCE = 30.0
"""A claim from another machine is dead when it has been seen to stay the same for this long."""
SECONDS_FOR_A_TIE = 2.0
_SECONDS_OF_CLOCK_ERROR = 900.0
_SECONDS_BETWEEN_LOOKS = 0.2


@contextmanager
def claimed(folder: Folder, run: str, check: Callable[[list[str]], None]) -> Iterator[None]:
    """Keep every run but `run` away from `folder`, or raise if one is there.

    `check` gets the other names in the folder whenever they have been listed, and may raise.
    """
    first_seen: dict[str, tuple[Heartbeat, float]] = {}

    def store(own: Heartbeat) -> None:
        folder.put(_key(own.name), json.dumps({"format": FORMAT, "run": run, **own._asdict()}).encode())

    def wait_for_turn(own: str) -> list[str] | None:
        """The dead claims, once no other run has a live one. None if the claim `own` must give way."""
        while True:
            names = folder.names()
            keys = [name for name in names if name.startswith(PREFIX) and name != _key(own)]
            if not (rivals := list(filter(None, (_rival(folder, key, run, first_seen) for key in keys)))):
                check([name for name in names if not name.startswith(PREFIX)])
                return [key for key in keys if key.endswith(".json")]
            if any(rival.name < own for rival in rivals):
                return None
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    while True:
        heartbeats, dead = HeartbeatThread(store, SECONDS_BETWEEN_HEARTBEATS), None
        try:
            heartbeats.start()
            if (dead := wait_for_turn(heartbeats.name)) is not None:
                yield
                return
        finally:
            heartbeats.stop()
            with suppress(StoreError):
                folder.delete([_key(heartbeats.name), *(dead or ())])
        wait_for_turn("")


def _key(name: str) -> str:
    return f"{PREFIX}{name}.json"


def _rival(
    folder: Folder, key: str, run: str, first_seen: dict[str, tuple[Heartbeat, float]]
) -> Heartbeat | None:
    """The heartbeat in a claim, if it is that of another run which may be alive.

    Raises once that run surely is alive, and has had time to give way.
    """
    try:
        fields = json.loads(bytes(folder.get(key) or b"") if key.endswith(".json") else b"")
        other, heartbeat = fields["run"], Heartbeat.parse(fields)
    except (ValueError, KeyError, TypeError):  # withdrawn meanwhile, or cut short by a crash
        return None
    if other == run or (alive := heartbeat.is_alive(_SECONDS_OF_CLOCK_ERROR)) is False:
        return None
    first, since = first_seen.setdefault(key, (heartbeat, time.monotonic()))
    watched = time.monotonic() - since
    if not alive and heartbeat == first:
        return heartbeat if watched < SECONDS_OF_SILENCE else None
    if watched > SECONDS_FOR_A_TIE:
        raise OutputExistsError(
            f"another run ({heartbeat}) is writing {folder}: wait for it, stop it, or write elsewhere"
        )
    return heartbeat
