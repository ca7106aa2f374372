"""The tuner's results for one device, as the cache keeps them. docs/tuning.md lists the fields."""

import json
from functools import cached_property
from typing import Any

from padc import cache
from padc.support import fingerprint

FORMAT_VERSION = 2
REMEMBERED_CHECKS = 8  # for installations of padc that share a cache

Record = dict[str, Any]


def shelf_of(target: str) -> str:
    return f"{cache.TUNINGS}/{target}"


class Results:
    def __init__(self, target: str, device: str, compiler: str) -> None:
        """`compiler` is this padc's digest. Another padc may make other code of a tiling."""
        self.shelf, self.device, self.compiler = shelf_of(target), device, compiler

    def key(self, problem: str) -> str:
        return fingerprint.digest([str(FORMAT_VERSION), problem, self.device])

    def load(self, problem: str) -> Record | None:
        stored = cache.load(self.shelf, self.key(problem))
        return json.loads(stored) if stored else None

    def verdict(self, record: Record) -> bool | None:
        """Whether the record's tiling is right in this padc, or None if that is not known yet."""
        verdict: bool | None = record.get("checked", {}).get(self.compiler)
        return verdict

    def store(self, problem: str, record: Record, is_right: bool = True) -> None:
        if self.compiler != fingerprint.compiler():
            return  # The code that was run may not be that of the digest.
        checks = [*record.get("checked", {}).items(), (self.compiler, is_right)]
        own = {
            "format": FORMAT_VERSION,
            "device": self.device,
            "checked": dict(checks[-REMEMBERED_CHECKS:]),
        }
        cache.store(self.shelf, self.key(problem), json.dumps(record | own, indent=2).encode())

    @cached_property
    def of_format_1(self) -> list[Record]:
        """Their keys have a digest of the padc that wrote them, so they cannot be looked up."""
        stored = filter(None, map(cache.read, sorted(cache.entries(self.shelf))))
        records = [json.loads(bytes(entry)) for entry in stored]
        return [r for r in records if (r["format"], r["device"]) == (1, self.device)]

    def unchecked(self, problem: str, kernel_type: str) -> list[Record]:
        """What another padc has timed for the problem. Format 1 says only a kernel's type."""
        own = self.load(problem)
        if own and self.verdict(own) is not None:
            return []
        return [r for r in ([own] if own else self.of_format_1) if r.get("kernel") == kernel_type]
