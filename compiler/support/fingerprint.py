"""Digests, and one of the compiler itself."""

import functools
import hashlib
import time
from collections.abc import Iterable
from importlib import util
from pathlib import Path

PACKAGES = ("padc", "padc.dialects", "padc.passes", "padc.runtime")
LIBRARIES = ("iree-base-compiler", "iree-base-runtime", "numpy")

# `import padc` imports this module, so all of padc's code in memory was read after this moment.
IMPORTED_AT = time.time()


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = memoryview(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
        total.update(data.nbytes.to_bytes(8, "little"))
        total.update(data)
    return total.hexdigest()


def compiler() -> str | None:
    """Of padc's source and its libraries' versions.

    None if the source has changed under this process, whose code is then not what the files hold.
    """
    found = sources()
    try:
        contents = [part for name, path in found for part in (name, path.read_bytes())]
        edited = any(IMPORTED_AT <= path.stat().st_ctime <= time.time() for _, path in found)
    except OSError:
        return None
    return None if edited else digest([*versions(), *contents])


def sources() -> list[tuple[str, Path]]:
    specs = filter(None, map(util.find_spec, PACKAGES))
    roots = {spec.name: Path(spec.origin).parent for spec in specs if spec.origin}
    return [
        (f"{name}/{path.relative_to(root)}", path)
        for name, root in roots.items()
        for path in sorted(root.rglob("*.py"))
    ]


@functools.cache
def versions() -> tuple[str, ...]:
    from importlib import metadata  # It would be most of the time that `import padc` takes.

    return tuple(metadata.version(name) for name in LIBRARIES)
