"""One run at a time at an output. docs/formats.md specifies the claims.

A run stores its claim and then looks for others. Of two that start together at least one sees the other,
so the store needs no lock, only listings that are up to date.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from daskblas.errors import OutputExistsError, StoreError
from daskblas.storage.folder import Folder
from daskblas.storage.presence import Presence, Sign

PREFIX = ".daskblas-claim-"
FORMAT = 1
SECONDS_BETWEEN_SIGNS = 5.0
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
    claim = _Claim(folder, run)
    try:
        claim.take(check)
        yield
    finally:
        claim.withdraw()


class _Claim:
    def __init__(self, folder: Folder, run: str) -> None:
        self._folder, self._run = folder, run
        self._presence: Presence | None = None
        self._first_seen: dict[str, tuple[Sign, float]] = {}
        self._others: list[str] = []

    def take(self, check: Callable[[list[str]], None]) -> None:
        rivals: list[Sign] = []
        while True:
            if self._presence is None and not rivals:
                self._presence = Presence(self._store, SECONDS_BETWEEN_SIGNS)
                self._presence.start()
            names = self._folder.names()
            keys = [name for name in names if name.startswith(PREFIX) and name != self._key]
            rivals = [sign for sign in map(self._rival, keys) if sign is not None]
            if not rivals:
                check([name for name in names if not name.startswith(PREFIX)])
                if self._presence is not None:
                    self._others = [key for key in keys if key.endswith(".json")]
                    return
                continue
            if self._presence is not None and any(sign.name < self._presence.name for sign in rivals):
                self.withdraw()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def withdraw(self) -> None:
        """Also removes the claims of the killed runs before this one."""
        if self._presence is not None:
            self._presence.stop()
            keys, self._presence = [self._key, *self._others], None
            with suppress(StoreError):
                self._folder.delete(keys)

    @property
    def _key(self) -> str:
        return "" if self._presence is None else f"{PREFIX}{self._presence.name}.json"

    def _store(self) -> None:
        assert self._presence is not None
        fields = {"format": FORMAT, "run": self._run, **self._presence.sign()._asdict()}
        self._folder.put(self._key, json.dumps(fields).encode())

    def _rival(self, key: str) -> Sign | None:
        """The sign of another run that may be alive. Raises once it surely is, and is not about to go."""
        try:
            fields = json.loads(bytes(self._folder.get(key) or b"") if key.endswith(".json") else b"")
            run, sign = fields["run"], Sign.parse(fields)
        except (ValueError, KeyError, TypeError):  # withdrawn meanwhile, or cut short by a crash
            return None
        if run == self._run or (alive := sign.is_alive(_SECONDS_OF_CLOCK_ERROR)) is False:
            return None
        first, since = self._first_seen.setdefault(key, (sign, time.monotonic()))
        watched = time.monotonic() - since
        if not alive and sign == first:
            return sign if watched < SECONDS_OF_SILENCE else None
        if watched > SECONDS_FOR_A_TIE:
            raise OutputExistsError(
                f"another run ({sign}) is writing {self._folder}: wait for it, stop it, or write elsewhere"
            )
        return sign
