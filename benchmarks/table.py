"""A report as text, a line at a time, so that each row shows as soon as it is measured."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from padc.benchmarks.report import CUDNN, FASTEST, FREEZE, PADC, TORCH, TRAINING, TWIN, Report, Row

LARGE_BYTES = 32_000_000  # a row that moves this much is held to the copy rate
PEER_TITLES = {FASTEST: "the fastest peer", CUDNN: "cuDNN's convolution alone"}

Column = Callable[[Row], str]


class Table:
    def __init__(self, report: Report, names: Iterable[str]) -> None:
        self.report = report
        self.on_gpu = report.target == "cuda"
        self.name_width = max(map(len, ["case", *names]))
        self.columns = columns_of(report)

    def line(self, name: str, cells: Iterable[str], kernels: str) -> str:
        aligned = (cell.rjust(max(len(title), 8)) for cell, title in zip(cells, self.columns))
        return "  ".join([name.ljust(self.name_width), *aligned, kernels]).rstrip()

    def caption(self) -> list[str]:
        report, ceilings = self.report, self.report.ceilings
        if self.on_gpu:
            clock = "wall" if report.by_wall_time else "GPU kernel"
            where = f"{report.hardware['gpu']}: median {clock} time of a call, in us"
            product = f"cuBLAS {ceilings.flops_per_s / 1e12:.0f} TFLOP/s"
        else:
            threads = f"{report.threads} thread(s)"
            where = f"{report.hardware['cpu']}, {threads}: median wall time of a call, in us"
            product = f"sgemm {ceilings.flops_per_s / 1e9:.0f} GFLOP/s"
        rates = f"ceilings: {product}, copy {ceilings.bytes_per_s / 1e9:.0f} GB/s"
        return [f"{report.suite} on {where}", rates]

    def heading(self) -> str:
        return "\n".join([*self.caption(), "", self.line("case", self.columns, "kernels")])

    def row(self, row: Row) -> str:
        cells = [column(row) for column in self.columns.values()]
        errors = (f"  {runtime}: {text.splitlines()[0]}" for runtime, text in row.errors.items())
        return "\n".join([self.line(row.name, cells, kernels_of(row)), *errors])

    def findings(self) -> list[str]:
        """What the rows come to, a line for each figure."""
        report, lines = self.report, []
        for peer in compared(report.peers):
            if speedups := report.speedups(peer):
                title = PEER_TITLES.get(peer, peer)
                count = f"over {len(speedups)} of {len(report.rows)} cases"
                lines.append(f"against {title}: {spread(speedups, '{:.2f}x')}, {count}")
        lines += [f"{name} against its twin: {x:.2f}x" for name, x in report.speedups(TWIN).items()]
        if ratios := report.speedups(FREEZE):
            most, name = max(zip(ratios.values(), ratios))
            lines.append(
                "padc through torch.compile with frozen weights, over padc.compile: geometric mean "
                f"{statistics.geometric_mean(ratios.values()):.2f}x, most {most:.2f}x ({name})"
            )
        shares = {
            row.name: rate / report.ceilings.bytes_per_s
            for row in report.rows
            if not row.flops and row.bytes >= LARGE_BYTES and (rate := row.rate(row.bytes))
        }
        if shares:
            large = f"{len(shares)} case(s) that move {LARGE_BYTES // 10**6} MB or more"
            lines.append(f"of the copy rate, on the {large}: {spread(shares, '{:.0%}')}")
        beyond = {row.name: row.timings[PADC].beyond_us for row in report.rows if not row.failed}
        if self.on_gpu and beyond and report.suite != TRAINING:
            most, name = max(zip(beyond.values(), beyond))
            lines.append(
                "padc's wall time beyond its kernels: "
                f"median {statistics.median(beyond.values()):.0f} us, most {most:.0f} us ({name})"
            )
        if failed := [row.name for row in report.rows if row.failed]:
            lines.append(f"padc failed on: {', '.join(failed)}")
        return lines

    def summary(self) -> str:
        return "\n".join(["", *self.findings()])


def columns_of(report: Report) -> dict[str, Column]:
    """The columns of figures, by title."""
    ceilings = report.ceilings

    def time(runtime: str, kind: str, row: Row, unit: float = 1) -> str:
        if runtime in row.timings:
            return f"{getattr(row.timings[runtime], kind) / unit:.1f}"
        return "failed" if row.errors.keys() & {runtime, "case"} else "-"

    def speedup(peer: str, row: Row, wall: bool = report.by_wall_time) -> str:
        return number(row.speedup(peer, wall), digits=2)

    runtimes = (PADC, *report.peers)
    clock = "wall_us" if report.by_wall_time else "us"
    columns: dict[str, Column] = {runtime: partial(time, runtime, clock) for runtime in runtimes}
    columns["floor"] = lambda row: number(row.floor_us(ceilings))
    columns |= {f"x {peer}": partial(speedup, peer) for peer in compared(report.peers)}
    if FREEZE in report.peers:
        columns[f"{FREEZE} / {PADC}"] = partial(speedup, FREEZE)
    if report.target == "cuda":
        columns["TFLOP/s"] = lambda row: number(row.rate(row.flops), 1e12)
        columns["% cuBLAS"] = lambda row: number(row.rate(row.flops), ceilings.flops_per_s / 100)
    else:
        columns["GFLOP/s"] = lambda row: number(row.rate(row.flops), 1e9)
    columns["% copy"] = lambda row: number(row.rate(row.bytes), ceilings.bytes_per_s / 100)
    if report.suite == TRAINING:
        for runtime in runtimes:
            columns[f"{runtime} first s"] = partial(time, runtime, "first_s")
        for runtime in runtimes:
            columns[f"{runtime} MB"] = partial(time, runtime, "peak_bytes", unit=1e6)
        return columns
    if report.target == "cuda":
        columns["padc beyond"] = partial(time, PADC, "beyond_us")
    if report.by_wall_time:
        columns |= {f"{runtime} kernels": partial(time, runtime, "us") for runtime in runtimes}
    elif report.target == "cuda":
        columns |= {f"{runtime} wall": partial(time, runtime, "wall_us") for runtime in runtimes}
        if TORCH in report.peers:
            columns["x torch wall"] = partial(speedup, TORCH, wall=True)
    return columns


def compared(peers: Sequence[str]) -> list[str]:
    """What padc is compared with: each peer, the fastest of them, then the convolution alone."""
    whole = [peer for peer in peers if peer not in (CUDNN, FREEZE)]
    fastest = [FASTEST] if len(whole) > 1 else []
    return [*whole, *fastest, *(peer for peer in peers if peer == CUDNN)]


def kernels_of(row: Row) -> str:
    makers = Counter(kernel.by for kernel in row.kernels)
    return ", ".join(f"{count} {maker}" for maker, count in makers.most_common())


def spread(values: Mapping[str, float], form: str) -> str:
    least, name = min(zip(values.values(), values))
    mean = statistics.geometric_mean(values.values())
    return f"geometric mean {form.format(mean)}, lowest {form.format(least)} ({name})"


def number(value: float | None, unit: float = 1, digits: int = 1) -> str:
    return f"{value / unit:.{digits}f}" if value else "-"
