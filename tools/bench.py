"""padc-bench: time a suite of workloads under padc and its peers."""

import argparse
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path

from padc.benchmarks import cost_report, workers
from padc.benchmarks.cost_report import COSTS, TITLES, CostReport
from padc.benchmarks.report import TRAINING, Report, missing
from padc.benchmarks.table import Table
from padc.errors import Error
from padc.runtime import files
from padc.tools import cli


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="padc-bench",
        description="Check each case of a suite against torch, then time padc beside its peers.",
    )
    add = parser.add_argument
    add(
        "suite",
        metavar="SUITE",
        help="convs, other-convs, backward, pad-backward, fills, models, zoo, bf16, int8, "
        "recurrent, training, open-convs, open-zoo or costs",
    )
    add("--target", choices=("cpu", "cuda"), default="cpu", help="(default: cpu)")
    add("--json", type=Path, metavar="FILE", help="write the results here too, after each row")
    add("--threads", type=int, metavar="N", help="for every runtime on cpu (default: all cores)")
    add("--only", nargs="+", action="extend", metavar="NAME", help="run only these cases")
    add(
        "--peers",
        nargs="*",
        metavar="PEER",
        help="any of torch, onnxruntime, openvino, iree and static on cpu; "
        "torch, torch.compile, cudnn, freeze and static on cuda",
    )
    return parser


def bench(flags: argparse.Namespace) -> int:
    if flags.target == "cuda" or flags.suite == COSTS:
        workers.start_server()  # it imports torch while this process does
    try:
        from padc.benchmarks import cpu, cuda, training
        from padc.benchmarks.suites import SUITES
    except ModuleNotFoundError as error:
        raise Error(missing(error)) from error

    if chosen("suite", [flags.suite], [*SUITES, COSTS]) == [COSTS]:
        return measure_costs(flags)
    target = cuda if flags.target == "cuda" else cpu
    suite = SUITES[flags.suite]
    measuring = training if flags.suite == TRAINING else target
    if suite.quantised and flags.target != "cpu":
        raise Error(f"the suite {flags.suite} runs only on cpu, which has integer kernels")
    names = chosen("case", flags.only, suite.cases) if flags.only else suite.names(flags.target)
    names = suite.with_twins(names)
    peers = flags.peers and chosen("peer", flags.peers, measuring.PEERS)

    report = target.start(flags.suite, peers, flags.threads)
    save(report, flags.json)
    table = Table(report, names)
    print(table.heading(), flush=True)
    for row in measuring.rows(report, names):
        report.add(row, suite.twins.get(row.name))
        save(report, flags.json)
        print(table.row(row), flush=True)
    print(table.summary())
    return int(any(row.failed for row in report.rows))


def measure_costs(flags: argparse.Namespace) -> int:
    from padc.benchmarks import costs

    if flags.peers:
        raise Error(f"the suite {COSTS} has no peers")
    cases = costs.CUDA_CASES if flags.target == "cuda" else costs.CASES
    names = chosen("case", flags.only or list(cases), cases)
    report = costs.start(flags.threads, flags.target)
    save(report, flags.json)
    print(f"{report.caption()}\n\n{cost_report.line(TITLES)}", flush=True)
    for name in names:
        try:
            for cost in cases[name](report.threads):
                report.costs.append(cost)
                print(cost_report.line(cost.cells()), flush=True)
        except (Error, BrokenExecutor) as error:
            report.errors[name] = str(error)
        save(report, flags.json)
    for cost in costs.summary(report.costs):
        report.costs.append(cost)
        print(cost_report.line(cost.cells()))
    save(report, flags.json)
    print("", *report.findings(), sep="\n")
    return int(bool(report.errors))


def chosen(kind: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise Error(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    return list(dict.fromkeys(names))


def save(report: Report | CostReport, path: Path | None) -> None:
    if path:
        files.write(path, report.to_json().encode())


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), bench, argv)


if __name__ == "__main__":
    sys.exit(main())
