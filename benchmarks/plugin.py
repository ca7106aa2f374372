"""NsNet2 through the `iree-compile` plugin, timed beside `padc-compile`'s module on the cpu.

Run it as `python -m padc.benchmarks.plugin`. The exit status is 1 if a form is over `LIMIT`.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import iree.runtime as rt
import torch
from iree.compiler.extras.fx_importer import FxImporter
from iree.compiler.tools import binaries

import padc
from padc import api
from padc.benchmarks import wall_time
from padc.benchmarks.workloads import MODELS, build
from padc.plugin.flags import iree_flags
from padc.runtime import devices

LIMIT = 1.3
Inputs = Sequence[torch.Tensor]


def by_onnx_importer(model: torch.nn.Module, inputs: Inputs, path: Path) -> None:
    exported = path.with_suffix(".onnx")
    torch.onnx.export(model, tuple(inputs), exported, opset_version=17, dynamo=False)
    iree_import_onnx = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
    subprocess.run([*iree_import_onnx, str(exported), "-o", str(path)], check=True)


def by_fx_importer(model: torch.nn.Module, inputs: Inputs, path: Path) -> None:
    gru = torch._decomp.get_decompositions([torch.ops.aten.gru.input])  # IREE cannot import it
    importer = FxImporter()
    importer.import_frozen_program(
        torch.export.export(model, tuple(inputs)).run_decompositions(gru)
    )
    path.write_text(str(importer.module), encoding="utf-8")


def by_padc(model: torch.nn.Module, inputs: Inputs, path: Path) -> None:
    path.write_text(str(api.lower(model, inputs, until="input").module), encoding="utf-8")


# The ways in which people come by a model's MLIR. Each writes it to a file.
FORMS: dict[str, Callable[[torch.nn.Module, Inputs, Path], None]] = {
    "onnx": by_onnx_importer,
    "fx": by_fx_importer,
    "input": by_padc,
}


def caller(path: Path, inputs: Inputs, threads: int) -> Callable[[], Sequence[rt.DeviceArray]]:
    """Call the module's entry point as `iree-run-module` does: IREE allocates the results."""
    config = rt.Config(device=devices.cpu(threads))
    module = rt.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
    name = next(name for name in module.function_names if name.startswith("main"))
    function = rt.load_vm_module(module, config)[name]
    arrays = [rt.asdevicearray(config.device, x.numpy()) for x in inputs]
    return lambda: function(*arrays)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="nsnet2_frame")
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    model, inputs = build(MODELS[flags.model], "cpu")
    with tempfile.TemporaryDirectory() as folder:
        modules = {name: Path(folder, f"{name}.vmfb") for name in ("padc-compile", *FORMS)}
        padc.compile(model, inputs).save(modules["padc-compile"])
        for form, write in FORMS.items():
            write(model, inputs, source := Path(folder, f"{form}.mlir"))
            command = [binaries.find_tool("iree-compile"), *iree_flags("cpu"), str(source)]
            subprocess.run([*command, "-o", str(modules[form])], check=True)
        calls = {name: caller(path, inputs, flags.threads) for name, path in modules.items()}
    with torch.no_grad():
        expected = model(*inputs)
    for call in calls.values():
        results = [torch.tensor(result.to_host()) for result in call()]
        torch.testing.assert_close(results, list(expected), rtol=2e-4, atol=2e-4)
    times = wall_time.medians_us(calls)
    for name, time in times.items():
        print(f"{name:14}{time:10.0f} us{time / times['padc-compile']:8.2f}x")
    return int(max(times.values()) > LIMIT * times["padc-compile"])


if __name__ == "__main__":
    sys.exit(main())
