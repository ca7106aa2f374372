"""A whole model as one bare-metal ELF file, which a cluster runs with no host."""

import copy
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np

from padc.errors import Error
from padc.runtime import arrays, devices, files
from padc.runtime.signature import MAIN, Manifest, Value, nest
from padc.runtime.snitch import elf, host, linker, rtl
from padc.runtime.snitch.launch import simulate
from padc.runtime.snitch.schedule import (
    CONSTANTS,
    SCHEDULE,
    Schedule,
    constant_name,
    input_name,
    result_name,
)
from padc.runtime.snitch.trace import Estimate, Launch, Measurement
from padc.runtime.state import State

# A symbol in the file: JSON that holds the model's manifest and the names of its launches.
DESCRIPTION, VERSION = "padc_description", 1


class Run(NamedTuple):
    results: list[np.ndarray]  # their bytes
    estimate: Estimate
    measurement: Measurement | None = None


class Program:
    """Call it with NumPy arrays, as a `Model`. Each call is one run of the file.

    A call runs on padc's simulator, which checks the program and leaves `estimate`. If `simulator`
    is the path of an RTL simulator, it then runs there, for the results and for `measurement`.
    """

    def __init__(self, file: bytes, simulator: str | os.PathLike[str] | None = None) -> None:
        self.executable = elf.read(file)
        if DESCRIPTION not in self.executable.symbols:
            raise Error("the ELF file is not a program that padc wrote")
        try:
            description = json.loads(self.executable.view(DESCRIPTION).tobytes())
        except (ValueError, StopIteration) as error:
            raise Error("the ELF file is truncated or damaged") from error
        if description["version"] != VERSION:
            raise Error("the program is from a later padc: upgrade padc, or compile it again")
        manifest = Manifest.from_reflection(description["manifest"])
        self.target, self.kernels, self.tf32 = manifest.target, manifest.kernels, manifest.tf32
        self._entry, self.signature = manifest.signature, manifest.signature.without_state()
        self._launches: list[str] = description["launches"]
        self.simulator = None if simulator is None else rtl.find(simulator)
        self.first_hart = 0  # on padc's simulator
        self.estimate: Estimate | None = None
        self.measurement: Measurement | None = None
        self._state = State(self._entry)
        # The cluster is deterministic and RTL is slow, so a run is not made twice in a row.
        self._latest: dict[object, Run] = {}

    @staticmethod
    def link(
        module: bytes | memoryview, simulator: str | os.PathLike[str] | None = None
    ) -> "Program":
        """The program of an artifact's module. Its inputs are zero until `set_inputs` or a call."""
        loaded = rt.VmModule.copy_buffer(devices.instance(), module)
        main: Any = loaded.lookup_function(MAIN)
        manifest = Manifest.from_reflection(main.reflection)
        schedule = schedule_of(manifest, main.reflection)
        if manifest.needs:
            manifest.needs.require("the model")
        session = host.ClusterSession(loaded, manifest.signature, devices.cpu(1))
        found = session.invoke(loaded.lookup_function(CONSTANTS), rt.VmVariantList(0))
        library = elf.load(bytes(found.get_as_object(0, rt.VmBuffer)), linker.CODE_ADDRESS)
        launches = [step.kernel for step in schedule.steps]
        description = dict(version=VERSION, manifest=manifest.to_reflection(), launches=launches)
        contents = {DESCRIPTION: json.dumps(description).encode()}
        contents |= initial_inputs(manifest)
        for number in range(len(found) - 1):
            contents[constant_name(number)] = host.contents(found.get_as_ref(number + 1)).tobytes()
        return Program(elf.write(linker.link(library, schedule, contents)), simulator)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ELF file, with the latest inputs in it."""
        files.write(path, elf.write(self.executable))

    @staticmethod
    def load(
        path: str | os.PathLike[str], simulator: str | os.PathLike[str] | None = None
    ) -> "Program":
        """From an ELF file that `save` wrote, or from a `.vmfb` for snitch."""
        if not elf.has_suffix(path):
            return Program.link(host.read_module(path), simulator)
        try:
            file = Path(path).read_bytes()
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from error
        return Program(file, simulator)

    @property
    def inputs(self) -> list[np.ndarray]:
        """Copies of those that the file holds."""
        views = (self.executable.view(input_name(n)) for n in range(len(self.signature.inputs)))
        return list(map(to_array, views, self.signature.inputs))

    def set_inputs(self, inputs: Sequence[Any]) -> None:
        self.signature.require_count(len(inputs))
        for number, given in enumerate(inputs):
            self._store(number, arrays.checked(self.signature, number, given))

    @property
    def state(self) -> dict[str, np.ndarray]:
        """What the next call starts from. The file has it as its last inputs."""
        return {kept.name: value for kept, value in zip(self._entry.state, self._state.read())}

    def new_stream(self) -> "Program":
        """A program that starts from the initial state."""
        stream = copy.copy(self)
        stream._state = State(self._entry)
        return stream

    def __call__(self, *inputs: Any) -> Any:
        return self.call_flat(inputs)

    def call_flat(self, inputs: Sequence[Any]) -> Any:
        self.set_inputs(inputs)
        results = self._state.advance(self._call, inputs, None)
        for number, result in zip(reversed(self._entry.mutated), reversed(results)):
            inputs[number][...] = result
        return nest(self.signature.tree, results)

    def _store(self, number: int, array: np.ndarray) -> None:
        data = to_bytes(array, self._entry.inputs[number])
        self.executable.view(input_name(number))[:] = np.frombuffer(data, np.uint8)

    def _call(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """`inputs` end with the state. The others are in the file already."""
        for number in range(len(self.signature.inputs), len(inputs)):
            self._store(number, inputs[number])
        stored = (self.executable.view(input_name(n)).tobytes() for n in range(len(inputs)))
        key = self.simulator, self.first_hart, *stored
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._run()
        results, self.estimate, self.measurement = self._latest[key]
        return list(map(to_array, results, self._entry.results))

    def _run(self) -> Run:
        executable, names = self.executable, list(map(result_name, range(len(self._entry.results))))
        memory, launches = simulate(executable, self._launches, first_hart=self.first_hart)
        if self.simulator is None:
            results = [memory.view(*executable.symbols[name][:2]).copy() for name in names]
            return Run(results, Estimate(launches))
        clock, *results = rtl.run(self.simulator, executable, [linker.CYCLES, *names])
        counts = np.diff(clock.view(np.uint32)).tolist()
        measured = [Launch(name, count, ()) for name, count in zip(self._launches, counts)]
        return Run(results, Estimate(launches), Measurement(measured))


def schedule_of(manifest: Manifest, reflection: dict[str, str]) -> Schedule:
    if manifest.target != "snitch":
        raise Error(f"only the target snitch has programs, but the model is for {manifest.target}")
    if SCHEDULE not in reflection:
        raise Error("the artifact holds no start-up code for a cluster: compile the model again")
    schedule = Schedule.from_json(reflection[SCHEDULE])
    if schedule.host_ops:
        listed = "; ".join(schedule.host_ops)
        raise Error(f"the cluster cannot run the model alone, since the host runs {listed}")
    return schedule


def initial_inputs(manifest: Manifest) -> dict[str, bytes]:
    """Zeros for the caller's inputs, which the state follows."""
    inputs, state = manifest.signature.inputs, manifest.signature.state
    count = len(inputs) - len(state)
    found = [bytes(value.nbytes) for value in inputs[:count]]
    found += [to_bytes(kept.array(value), value) for kept, value in zip(state, inputs[count:])]
    return {input_name(number): data for number, data in enumerate(found)}


def to_bytes(array: np.ndarray, value: Value) -> bytes:
    return array.transpose(value.order).tobytes()


def to_array(data: np.ndarray, value: Value) -> np.ndarray:
    shape = [value.shape[axis] or 0 for axis in value.order]
    return data.copy().view(value.dtype).reshape(shape).transpose(value.inverse_order)
