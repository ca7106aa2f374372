"""Running code on the simulated cluster: a whole executable, or one kernel for the host."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from padc.errors import Error
from padc.runtime.snitch import abi, elf
from padc.runtime.snitch.cluster import Cluster
from padc.runtime.snitch.hardware import MAIN_MEMORY, PLAN_BYTES
from padc.runtime.snitch.icache import SharedCache
from padc.runtime.snitch.linker import CODE_ADDRESS, kernels, link
from padc.runtime.snitch.memory import Memory
from padc.runtime.snitch.schedule import Place, Schedule, Step, input_name, result_name
from padc.runtime.snitch.trace import Launch


def simulate(
    executable: elf.Executable,
    names: Sequence[str],
    *,
    plan_bytes: int = PLAN_BYTES,
    first_hart: int = 0,
    cache: SharedCache | None = None,
) -> tuple[Memory, list[Launch]]:
    """Run `executable`, which launches the kernels `names`, and give the memory that it leaves."""
    memory = Memory([segment.size for segment in executable.segments], plan_bytes)
    for segment, buffer in zip(executable.segments, memory.buffers):
        if segment.address != buffer.start:
            raise Error("the ELF file's segments are not where padc puts them")
        memory.view(segment.address, segment.contents.size)[:] = segment.contents
    cluster = Cluster(memory, executable.entry, first_hart=first_hart, cache=cache)
    try:
        cluster.run()
    except Error as error:
        started = names[: len(cluster.clock_readings)]
        raise Error(f"in {started[-1] if started else abi.START}, {error}") from error
    launches = []
    for name, (start, end) in zip(names, pairwise(cluster.clock_readings)):
        spans = [
            replace(span, start=max(span.start, start) - start, end=min(span.end, end) - start)
            for span in cluster.spans
            if span.start < end and start < span.end
        ]
        launches.append(Launch(name, end - start, spans))
    return memory, launches


def launch(
    file: bytes,
    kernel: str,
    inputs: Sequence[np.ndarray],
    result_bytes: int,
    plan_bytes: int,
    cache: SharedCache | None = None,
) -> tuple[np.ndarray, Launch]:
    """Run a function of the library `file`. Its bindings are `inputs`, the result, and L1."""
    library = elf.load(file, CODE_ADDRESS)
    if abi.START not in library.functions:
        return launch_without_start_up(file, kernel, inputs, result_bytes, plan_bytes)
    contents = {input_name(number): x.tobytes() for number, x in enumerate(inputs)}
    sizes = {name: len(data) for name, data in contents.items()} | {result_name(0): result_bytes}
    step = Step(kernel, [Place(name, 0, size) for name, size in sizes.items()], plan_bytes)
    executable = link(library, Schedule(sizes, [step]), contents)
    memory, (record,) = simulate(executable, [kernel], plan_bytes=plan_bytes, cache=cache)
    return memory.view(executable.symbols[result_name(0)].address, result_bytes), record


def launch_without_start_up(
    file: bytes, kernel: str, inputs: Sequence[np.ndarray], result_bytes: int, plan_bytes: int
) -> tuple[np.ndarray, Launch]:
    """`launch` for the library in an artifact of format 1.

    Its kernels run only here. They have no fences, so the rules for those are not applied.
    """
    library = elf.load(file, MAIN_MEMORY)
    entry = kernels(library).get(kernel)
    if entry is None:
        raise Error(f"the cluster's code has no kernel {kernel!r}")
    state_bytes = abi.WORKGROUP_BYTES + abi.DISPATCH.size + 8 * (len(inputs) + 2)
    sizes = [library.image.size, state_bytes, *(x.nbytes for x in inputs), result_bytes]
    memory = Memory(sizes, plan_bytes, in_order=True)
    _, workgroup, *bindings = memory.buffers
    dispatch = workgroup.start + abi.WORKGROUP_BYTES
    state = bytes(abi.WORKGROUP_BYTES) + abi.dispatch_state(dispatch, [*bindings, memory.plan])
    arrays = library.image, np.frombuffer(state, np.uint8), *inputs
    for buffer, contents in zip(memory.buffers, arrays):
        memory.view(buffer.start, len(buffer))[:] = contents.ravel().view(np.uint8)
    cluster = Cluster(memory, entry, [0, dispatch, workgroup.start])
    try:
        cycles = cluster.run()
    except Error as error:
        raise Error(f"in {kernel}, {error}") from error
    return memory.view(bindings[-1].start, result_bytes), Launch(kernel, cycles, cluster.spans)
