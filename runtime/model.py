"""A compiled model, as a Python callable."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from padc.errors import Error
from padc.runtime import arguments, arrays, artifact, devices, forks, overlap, targets
from padc.runtime.session import HOST, Call, Session
from padc.runtime.signature import MAIN, MAIN_INTO, Kernel, Manifest, Mismatch, Signature, nest
from padc.runtime.state import State

REMEMBERED_SHAPES = 1024  # sets of shapes that are known to meet a model's conditions


class Model:
    """Call it with torch tensors or NumPy arrays, and it returns the same kind.

    The device is opened at the first call, so a model that cannot run here can still be saved.
    """

    def __init__(self, module: bytes | memoryview, threads: int | None = None) -> None:
        """An aligned `memoryview` is used where it lies, and must not be changed afterwards."""
        require_threads(threads)
        self._threads = threads
        stored = arrays.dense(np.frombuffer(module, np.uint8))  # NumPy asks for huge pages.
        self._module = rt.VmModule.wrap_buffer(devices.instance(), stored)
        main: Any = self._module.lookup_function(MAIN)
        manifest = Manifest.from_reflection(main.reflection)
        self.target = manifest.target
        self._kind = targets.session_type(self.target)
        self._entry = manifest.signature
        self.signature = self._entry.without_state()
        # How many positional arguments make a call that needs no binding, if any number does.
        self._flat_count = len(self.signature.inputs) if arguments.is_flat(self.signature) else -1
        self._state = State(self._entry) if self._entry.state else None
        self.kernels: list[Kernel] = manifest.kernels
        self.tf32 = manifest.tf32
        self.needs = manifest.needs
        self._takes_buffers = self._module.lookup_function(MAIN_INTO) is not None
        self._sessions: dict[int, Session] = {}
        self._calls: dict[Any, Call] = {}  # by torch device, or None for NumPy
        self.default_device: Any = None  # of torch's, for a call that has no tensor to go by
        _models.add(self)

    @property
    def estimate(self) -> Any:
        """On a simulated device: the estimated cycles of this thread's latest call, and a trace."""
        session = self._sessions.get(0)
        return session.estimate if session else None

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of each tensor that the model keeps between calls, by its name in the model."""
        values = self._state.read() if self._state else []
        return {kept.name: value for kept, value in zip(self._entry.state, values)}

    def reset(self) -> None:
        """Go back to the state that the model was compiled with."""
        if self._state:
            self._state.write(self._state.initial())

    def new_stream(self) -> "Model":
        """A model that shares this one's code and weights, and starts from the initial state."""
        model = object.__new__(type(self))
        vars(model).update(vars(self), _state=self._state and State(self._entry))
        _models.add(model)
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact, which starts from the state that the model was compiled with."""
        artifact.write(path, memoryview(self._module.stashed_flatbuffer_blob))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_count and not kwargs
        inputs = args if is_flat else self._inputs_of(args, kwargs)
        device = torch_device(inputs) or self.default_device
        state, tree = self._state, self.signature.tree
        call = self._calls.get(device) or self._calls.setdefault(device, self._prepare(device))
        try:
            results = call(inputs) if state is None else state.advance(call, inputs, device)
        except Mismatch as error:
            if is_flat:
                raise
            place, _ = arguments.inputs_of(self.signature, args, kwargs)[error.number]
            raise Error(f"{place}: {str(error).partition(': ')[2]}") from None
        return results[0] if tree == 0 else nest(tree, results)

    def call_flat(self, inputs: Sequence[Any]) -> Any:
        """Call with the tensors of `signature.inputs`, however the model's arguments nest them."""
        self.signature.require_count(len(inputs))
        if len(inputs) == self._flat_count:
            return self(*inputs)
        given = [(p, nest(p.tree, inputs)) for p in self.signature.parameters]
        args = [argument for parameter, argument in given if not parameter.keyword_only]
        return self(*args, **{p.name: argument for p, argument in given if p.keyword_only})

    def _inputs_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """A call that only gives some of the flat inputs by name needs no general binding."""
        rest = self.signature.parameters[len(args) : self._flat_count]
        inputs = [*args, *[kwargs[p.name] for p in rest if p.name in kwargs]]
        if len(inputs) == len(args) + len(kwargs) == self._flat_count:
            return inputs
        return [given for _, given in arguments.inputs_of(self.signature, args, kwargs)]

    def __reduce__(self) -> tuple[Any, ...]:
        module = bytes(self._module.stashed_flatbuffer_blob)
        return type(self), (module, self._threads), self.state

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        if self._state:
            self._state.write(list(state.values()))

    def __deepcopy__(self, memo: object = None) -> "Model":
        """A model that goes on from this one's state. Nothing else in a model ever changes."""
        model = self.new_stream()
        model.__setstate__(self.state)
        return model

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, self.signature.inputs))
        return f"<padc.Model ({inputs}) for {self.target}, {len(self.kernels)} kernel(s)>"

    def _prepare(self, device: Any) -> Call:
        call = self._choose_call(device)
        if self._entry.conditions:
            call = checking(call, self._entry)
        return mutating(call, self.signature) if self.signature.mutated else call

    def _choose_call(self, device: Any) -> Call:
        """Choose how to call with inputs that are on torch's `device`."""
        if device is None:
            return self._call_with_arrays
        from padc.runtime import tensors

        if device.type not in (HOST, self._kind.MEMORY):
            raise Error(f"the model is compiled for {self.target}, but got inputs on {device}")
        index = None if device.type == HOST else device.index
        if device.type == self._kind.MEMORY and self._takes_buffers:
            run = tensors.runner(self._session(index or 0), device)
            return tensors.InPlaceCall(run, self._entry, device)

        def call_through_arrays(inputs: Sequence[Any]) -> list[Any]:
            host = [tensors.on_host(self._entry, *given, device) for given in enumerate(inputs)]
            results = self._call_with_arrays(host, index)
            return [tensors.from_numpy(np.asarray(y)).to(device) for y in results]

        if device.type == self._kind.MEMORY:
            return tensors.open_call(self._session(index or 0), device, call_through_arrays)
        return call_through_arrays

    def _call_with_arrays(self, inputs: Sequence[Any], index: int | None = None) -> list[Any]:
        inputs = [arrays.checked(self._entry, *given) for given in enumerate(inputs)]
        in_place = self._kind.MEMORY == HOST and self._takes_buffers
        call = arrays.call_in_place if in_place else arrays.call_by_copy
        session = self._session(self._kind.default_index() if index is None else index)
        with session.current:
            return call(session, self._entry, inputs)

    def _session(self, index: int) -> Session:
        return self._sessions.get(index) or self._sessions.setdefault(index, self._open(index))

    def _open(self, index: int) -> Session:
        if self.needs:
            self.needs.require("the model")
        return self._kind.open(self._module, self._entry, self._threads, index)


_models: weakref.WeakSet[Model] = weakref.WeakSet()


def abandon_sessions() -> None:
    """Forget all sessions in a forked child, where they may be locked or wait for lost workers."""
    for model in _models:
        forks.keep_forever((model._sessions, model._calls))
        model._sessions, model._calls = {}, {}
        if model._state:
            model._state.lock = threading.Lock()


forks.register(after_in_child=abandon_sessions)


def checking(call: Call, signature: Signature) -> Call:
    """`call`, after the checks of its inputs' sizes."""
    require_sizes = functools.lru_cache(REMEMBERED_SHAPES)(signature.require_sizes)

    def check_and_call(inputs: Sequence[Any]) -> list[Any]:
        try:
            shapes = tuple([tuple(getattr(x, "shape", ())) for x in inputs])
            require_sizes(shapes)
        except (RuntimeError, TypeError):  # A nested or fake tensor has no sizes. The call says so.
            pass
        return call(inputs)

    return check_and_call


def mutating(call: Call, signature: Signature) -> Call:
    """`call`, followed by the writes to the inputs that the model changes in place."""
    pairs = overlap.pairs_that_matter(signature)

    def call_and_write(inputs: Sequence[Any]) -> list[Any]:
        if pairs:
            overlap.require_apart(pairs, inputs)
        results = call(inputs)
        for number, result in zip(reversed(signature.mutated), reversed(results)):
            given = inputs[number]
            try:
                if result is not given:
                    (given.detach() if is_tensor(given) else given)[...] = result
            except RuntimeError as error:  # It is an expanded tensor, or an inference tensor.
                cause = str(error).partition(".")[0]
                raise Error(f"input {number}: the model cannot write to it: {cause}") from error
        return results

    return call_and_write


def require_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 64):
        raise Error(f"threads must be a number from 1 to 64, but is {threads!r}")


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_device(inputs: Sequence[Any]) -> Any:
    """The device of the first torch tensor. As in torch, a 0-d one on the host has no say."""
    host, torch = None, sys.modules.get("torch")
    for given in inputs:
        if torch is not None and isinstance(given, torch.Tensor):
            if given.ndim or not given.is_cpu:
                return given.device
            host = given.device
    return host


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Load what `Model.save` or `padc-compile` wrote. The host's kernels run on `threads`."""
    model = Model(targets.read_module(path), threads)
    if model.needs:
        model.needs.require(os.fspath(path))
    return model
