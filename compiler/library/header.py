"""The C header of a library: its functions, and the type and shape of each tensor."""

import enum
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

from padc.library.layout import MAX_THREADS
from padc.runtime.cpu.features import Needs
from padc.runtime.cpu.queue import LINE
from padc.runtime.signature import Signature, Tree, Value, items

API_VERSION = 1
FIRST_LINE = "/* Written by padc, which replaces this file when it compiles the model again. */\n"
FUNCTIONS = "create", "run", "reset", "destroy", "message"


class Status(enum.IntEnum):
    OK = 0
    NULL_POINTER = 1
    WRONG_HEADER = 2
    WRONG_THREADS = 3
    WRONG_PROCESSOR = 4
    NO_MEMORY = 5
    NO_THREAD = 6

    @property
    def message(self) -> str:
        return MESSAGES[self]


MESSAGES = {
    Status.OK: "no error",
    Status.NULL_POINTER: "a pointer among the arguments is null",
    Status.WRONG_HEADER: "the program was built with the header of another library",
    Status.WRONG_THREADS: f"threads must be a number from 1 to {MAX_THREADS}",
    Status.WRONG_PROCESSOR: "this processor lacks a feature that the model was compiled for",
    Status.NO_MEMORY: "there is not enough memory for a context",
    Status.NO_THREAD: "a worker thread could not be started",
}

TEMPLATE = """\
/* For {architecture} under Linux, with the processor features: {features}. */
#ifndef {PREFIX}_H
#define {PREFIX}_H

#include <stddef.h>
#include <stdint.h>

#ifndef PADC_API_VERSION
#define PADC_API_VERSION {version}

/* A tensor at a multiple of this address is used where it lies, and any other is copied. */
#define PADC_ALIGNMENT {alignment}

typedef enum {{
{statuses}
}} padc_status;

typedef struct {{
  const char *name;
  const char *type; /* NumPy's name for that of an element */
  size_t bytes;
  int rank;
  const int64_t *shape;
  const int64_t *strides; /* in elements */
}} padc_tensor;

#elif PADC_API_VERSION != {version}
#error "These headers are for different versions of padc's C API: compile the models again."
#endif

/* A checksum of the API's version and of the tensors below. The weights do not change it. */
#define {PREFIX}_INTERFACE UINT64_C({checksum:#010x})

{inputs}

{outputs}

#ifdef __cplusplus
extern "C" {{
#endif

/* The state, the memory and the threads of one stream of calls, which must not overlap in time. */
typedef struct {prefix}_context {prefix}_context;

/* Give {PREFIX}_INTERFACE, and 1 to {threads} threads, of which the caller's is one.
   Only this function allocates. If it fails, *context is null. */
padc_status {prefix}_create(uint64_t checksum, int threads, {prefix}_context **context);

/* Make one call, and advance the state. An output may overlap an input. */
padc_status {prefix}_run({prefix}_context *context, const void *const inputs[],
    void *const outputs[]);

/* Go back to the state that the model was compiled with. */
void {prefix}_reset({prefix}_context *context);

/* End the threads and free the memory. A null context is ignored. */
void {prefix}_destroy({prefix}_context *context);

/* One line that says what a status means. It must not be freed. */
const char *{prefix}_message(padc_status status);

#ifdef __cplusplus
}}
#endif
#endif
"""


@dataclass(frozen=True)
class Interface:
    """What a C program sees of a model. `signature` leaves out the state."""

    prefix: str
    signature: Signature

    @property
    def checksum(self) -> int:
        sides = self.signature.inputs, self.signature.results
        tensors = [[(x.dtype, x.shape, strides(x)) for x in side] for side in sides]
        return zlib.crc32(repr((API_VERSION, tensors)).encode())

    def text(self, needs: Needs) -> str:
        signature = self.signature
        inputs = {number: f"input {number}" for number in range(len(signature.inputs))}
        for parameter in signature.parameters:
            inputs |= dict(names(parameter.tree, parameter.name)) if parameter.name else {}
        first_mutated = len(signature.results) - len(signature.mutated)
        outputs = dict(names(signature.tree, "result"))
        outputs |= {n: inputs[source] for n, source in enumerate(signature.mutated, first_mutated)}
        return FIRST_LINE + TEMPLATE.format(
            prefix=self.prefix,
            PREFIX=self.prefix.upper(),
            architecture=needs.architecture,
            features=" ".join(needs.features) or "none",
            version=API_VERSION,
            alignment=LINE,
            threads=MAX_THREADS,
            statuses=",\n".join(f"  PADC_{status.name} = {status.value}" for status in Status),
            checksum=self.checksum,
            inputs=self.describe("input", signature.inputs, inputs),
            outputs=self.describe("output", signature.results, outputs),
        )

    def describe(self, role: str, values: tuple[Value, ...], named: dict[int, str]) -> str:
        macro = "#define " + f"{self.prefix}_{role}".upper()
        lines, rows = [f"{macro}S {len(values)}"], []
        for number, value in enumerate(values):
            lines.append(f"{macro}_{number}_ELEMENTS {prod(sizes(value))} /* {value} */")
            arrays = ["NULL", "NULL"]
            if value.shape:
                arrays = [f"{self.prefix}_{role}_{number}_{x}" for x in ("shape", "strides")]
                for array, numbers in zip(arrays, (sizes(value), strides(value))):
                    lines.append(f"static const int64_t {array}[] = {braced(*numbers)};")
            strings = quoted(named.get(number, "result")), quoted(value.dtype)
            rows.append(f"  {braced(*strings, value.nbytes, len(value.shape), *arrays)},")
        rows = rows or ["  {NULL, NULL, 0, 0, NULL, NULL}, /* C has no empty array. */"]
        table = f"static const padc_tensor {self.prefix}_{role}s[] = {{"
        return "\n".join([*lines, table, *rows, "};"])


def is_generated(path: Path) -> bool:
    """Whether padc wrote the file, or it is empty."""
    with path.open("rb") as file:
        return file.read(len(FIRST_LINE)) in (FIRST_LINE.encode(), b"")


def names(tree: Tree, name: str) -> Iterator[tuple[int, str]]:
    """The number of each tensor in `tree`, with its path from `name`."""
    if isinstance(tree, int):
        yield tree, name
    elif tree is not None and "constant" not in tree:
        for key, child in items(tree):
            yield from names(child, f"{name}.{key}")


def sizes(value: Value) -> list[int]:
    return [size or 0 for size in value.shape]


def strides(value: Value) -> list[int]:
    physical = [sizes(value)[axis] for axis in value.order]
    return [prod(physical[position + 1 :]) for position in value.inverse_order]


def braced(*parts: object) -> str:
    return f"{{{', '.join(map(str, parts))}}}"


def quoted(text: str) -> str:
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'
