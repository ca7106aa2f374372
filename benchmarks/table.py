"""A report as text, a line at a time, so that each row shows as soon as it is measured."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from padc.benchmarks.report import FASTEST, PADC, TORCH, Report, Row


class Table:
    def __init__(self, report: Report, names: Iterable[str]) -> None:
        self.report = report
        self.on_gpu = report.target == "cuda"
        self.name_width = max(map(len, ["case", *names]))
        self.titles = [PADC, *report.peers, "floor", "x torch", "x fastest"]
        if self.on_gpu:
            self.titles += ["TFLOP/s", "% cuBLAS", "padc wall", "torch wall"]
        else:
            self.titles += ["GFLOP/s"]

    def line(self, name: str, cells: Sequence[str], kernels: str) -> str:
        aligned = (cell.rjust(max(len(title), 8)) for cell, title in zip(cells, self.titles))
        return "  ".join([name.ljust(self.name_width), *aligned, kernels]).rstrip()

    def heading(self) -> str:
        report, ceilings = self.report, self.report.ceilings
        if self.on_gpu:
            where = f"{report.hardware['gpu']}: median GPU kernel time of a call, in us"
            product = f"cuBLAS {ceilings.flops_per_s / 1e12:.0f} TFLOP/s"
        else:
            threads = f"{report.threads} thread(s)"
            where = f"{report.hardware['cpu']}, {threads}: median wall time of a call, in us"
            product = f"sgemm {ceilings.flops_per_s / 1e9:.0f} GFLOP/s"
        rates = f"ceilings: {product}, copy {ceilings.bytes_per_s / 1e9:.0f} GB/s"
        return f"{report.suite} on {where}\n{rates}\n\n{self.line('case', self.titles, 'kernels')}"

    def row(self, row: Row) -> str:
        ceilings, timings = self.report.ceilings, row.timings
        cells = [
            f"{timings[runtime].us:.1f}" if runtime in timings else "failed"
            for runtime in (PADC, *self.report.peers)
        ]
        cells.append(f"{row.floor_us(ceilings):.1f}")
        cells += [number(row.speedup(peer), digits=2) for peer in (TORCH, FASTEST)]
        rate = 0 if row.failed else 1e6 * row.flops / timings[PADC].us
        if self.on_gpu:
            cells += [number(rate / 1e12), number(100 * rate / ceilings.flops_per_s)]
            cells += [number(timings[r].wall_us if r in timings else None) for r in (PADC, TORCH)]
        else:
            cells.append(number(rate / 1e9))
        makers = Counter(kernel.by for kernel in row.kernels)
        kernels = ", ".join(f"{count} {maker}" for maker, count in makers.most_common())
        errors = (f"  {runtime}: {text.splitlines()[0]}" for runtime, text in row.errors.items())
        return "\n".join([self.line(row.name, cells, kernels), *errors])

    def summary(self) -> str:
        rows, lines = self.report.rows, [""]
        for peer, title in ((TORCH, "torch"), (FASTEST, "the fastest peer")):
            if speedups := self.report.speedups(peer):
                lines.append(
                    f"against {title}: geometric mean {statistics.geometric_mean(speedups):.2f}x, "
                    f"lowest {min(speedups):.2f}x, over {len(speedups)} of {len(rows)} cases"
                )
        if failed := [row.name for row in rows if row.failed]:
            lines.append(f"padc failed on: {', '.join(failed)}")
        return "\n".join(lines)


def number(value: float | None, digits: int = 1) -> str:
    return f"{value:.{digits}f}" if value else "-"
