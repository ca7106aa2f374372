"""Runs a suite of cases that others wrote, in child processes, so that a crash or a hang is seen.

A suite gives `main` its groups of named cases, and a function that checks a group's cases in one
compile and returns a row for each: a dict with a "status", and a "why" unless that is "right". If
the function raises, dies, hangs or prints, the group is halved until the case at fault is alone.

Import this module before NumPy or torch: it keeps them to one thread, which makes forking safe.
A test starts a suite's script with `run_script` for the same reason.
"""

import os

os.environ["PADC_CACHE"] = "off"
if "PYTEST_VERSION" not in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing.connection
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import padc
from padc.errors import InternalError

# "right" and "refused" are the good outcomes. "compiled" is a case that was not run.
# "obscure" is a refusal that does not name the user's op, and "stray" is a compile that printed.
FAULTS = ("wrong", "crash", "hang", "obscure", "stray")

NAMES_NO_OP = re.compile(
    r"failed to legalize|<unknown>|torch\.operator|'(linalg|tensor|arith|math|torch)\.[\w.]+' op"
)
MEMORY_LIMIT = 10 << 30  # bytes, for each child


def difference(actual, expected, rtol, atol):
    """How two lists of arrays differ, or None. Integers must be equal, and NaN equals NaN."""
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for number, (a, e) in enumerate(zip(map(np.asarray, actual), map(np.asarray, expected))):
        if (a.shape, a.dtype) != (e.shape, e.dtype):
            return f"result {number} is {a.dtype}{list(a.shape)}, not {e.dtype}{list(e.shape)}"
        if e.dtype.kind in "biu":
            bad = a != e
        else:
            wide = np.complex128 if e.dtype.kind == "c" else np.float64
            bad = ~np.isclose(a.astype(wide), e.astype(wide), rtol, atol, equal_nan=True)
        if bad.any():
            return f"result {number}: {bad.sum()}/{bad.size} differ, {a[bad][:3]} for {e[bad][:3]}"
    return None


def verdict(why):
    """The row of a case that ran, from its `difference`."""
    return {"status": "wrong", "why": why} if why else {"status": "right"}


def failure(error):
    """The row of a case that raised `error`."""
    is_refusal = isinstance(error, padc.Error) and not isinstance(error, InternalError)
    if not is_refusal or "crashed" in str(error):
        status = "crash"
    else:
        status = "obscure" if NAMES_NO_OP.search(str(error)) else "refused"
    return {"status": status, "why": f"{type(error).__name__}: {error}"[:600]}


class Child:
    """A forked process that checks one group. It leads a process group, with its compilers."""

    def __init__(self, check, group, timeout):
        self.group, self.deadline = group, time.monotonic() + timeout
        self.printed = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        self.pipe, writer = multiprocessing.Pipe(duplex=False)
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=self.work, args=(check, writer))
        self.process.start()
        writer.close()

    def work(self, check, writer):
        os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        for descriptor in (1, 2):
            os.dup2(self.printed.fileno(), descriptor)
        try:
            result = check([case for _, case in self.group])
        except Exception as error:
            result = failure(error)
        writer.send(result)

    def finish(self):
        """A row for each case, or else one row for the whole group."""
        if not self.pipe.poll():
            self.kill()
            result = {"status": "hang", "why": "it ran out of time"}
        else:
            try:
                result = self.pipe.recv()
            except EOFError:
                self.process.join()
                result = {"status": "crash", "why": f"the process ended: {self.process.exitcode}"}
        self.process.join()
        self.pipe.close()
        with self.printed:
            self.printed.seek(0)
            printed = self.printed.read(600).decode(errors="replace").strip()
        if printed and (isinstance(result, list) or result["status"] == "refused"):
            return {"status": "stray", "why": printed}
        return result

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def run(check, groups, jobs=1, timeout=300):
    """Yield a row, with its "name", for each (name, case) of `groups`. Those may be made lazily."""
    groups, halves, running = filter(None, groups), collections.deque(), []
    gc.freeze()  # The children then share the parent's pages.
    try:
        while True:
            while len(running) < jobs and (group := halves.pop() if halves else next(groups, None)):
                running.append(Child(check, group, timeout))
            if not running:
                return
            patience = min(child.deadline for child in running) - time.monotonic()
            ready = multiprocessing.connection.wait([c.pipe for c in running], max(patience, 0))
            for child in [c for c in running if c.pipe in ready or c.deadline <= time.monotonic()]:
                running.remove(child)
                result, group = child.finish(), child.group
                if isinstance(result, dict) and len(group) > 1:
                    halves += group[len(group) // 2 :], group[: len(group) // 2]
                    continue
                rows = [result] if isinstance(result, dict) else result
                yield from ({"name": n, **row} for (n, _), row in zip(group, rows, strict=True))
    finally:
        for child in running:
            child.kill()


def parser(description):
    """The flags that every suite has. The suite itself reads the first five."""
    flags = argparse.ArgumentParser(description=description)
    add = flags.add_argument
    add("--seed", type=int, default=0)
    add("--sample", type=int, metavar="N", help="run a seeded sample of N, and not the whole suite")
    add("--only", default="", metavar="REGEX", help="run the cases whose names match")
    add("--target", default="cpu")
    add("--compile-only", action="store_true", help="for a target whose device is absent")
    add("--jobs", type=int, default=1, help="groups to check at once")
    add("--timeout", type=float, default=300, help="seconds for one group")
    add("--results", type=Path, help="a JSON line for each case; its good cases are not run again")
    return flags


def read_results(path):
    """The last row of each case in a file of results, by name."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def main(check, groups, args, finish=dict):
    """Run `groups`, print each case that is not right and the counts, and return the rows.

    `finish` runs in this process, and may replace each row.
    """
    rows = read_results(args.results)
    good = {name for name, row in rows.items() if row["status"] in ("right", "compiled")}
    waiting = ([pair for pair in group if pair[0] not in good] for group in groups)
    with open(args.results or os.devnull, "a") as results:
        for row in map(finish, run(check, waiting, args.jobs, args.timeout)):
            rows[row["name"]] = row
            print(json.dumps(row), file=results, flush=True)
            if "why" in row:
                print(row["status"], row["name"], repr(row["why"][:300]), flush=True)
    print(len(rows), "cases:", dict(collections.Counter(row["status"] for row in rows.values())))
    return list(rows.values())


def faults(rows):
    return [row for row in rows if row["status"] in FAULTS]


def run_script(script, *flags):
    """The rows of the suite in the file `script`, which gets a process of its own."""
    environment = {name: text for name, text in os.environ.items() if name != "PYTEST_VERSION"}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.jsonl")
        command = [sys.executable, Path(__file__).with_name(script), *flags, "--results", results]
        done = subprocess.run(
            list(map(str, command)), env=environment, capture_output=True, text=True
        )
        rows = list(read_results(results).values())
    finished = f"{len(rows)} cases:" in done.stdout
    assert finished and rows, done.stdout[-2000:] + done.stderr[-2000:]
    return rows
