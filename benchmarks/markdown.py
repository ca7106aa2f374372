"""Print the results of `padc-bench --json` as Markdown tables."""

import argparse
import fnmatch
import sys
from collections.abc import Sequence
from pathlib import Path

from padc.benchmarks import cost_report, results
from padc.benchmarks.report import Report
from padc.benchmarks.table import Table, kernels_of
from padc.errors import Error
from padc.tools import cli


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m padc.benchmarks.markdown", description=__doc__)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE.json")
    add("--columns", nargs="+", metavar="TITLE", help="(default: each that has a figure)")
    add("--only", nargs="+", metavar="PATTERN", help="the rows to list; the summary is of all")
    return parser


def grid(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = "|---|" + "---:|" * (len(titles) - 1)
    heading, *body = (f"| {' | '.join(cells)} |" for cells in (titles, *rows))
    return "\n".join([heading, rule, *body])


def section(caption: str, table: str, findings: Sequence[str]) -> str:
    return "\n\n".join([f"{caption}.", table, "\n".join(f"- {line}" for line in findings)]).strip()


def of_report(report: Report, titles: Sequence[str] | None, patterns: Sequence[str]) -> str:
    table = Table(report, [])
    columns = table.columns | {"kernels": kernels_of}
    rows = [row for row in report.rows if any(fnmatch.fnmatchcase(row.name, p) for p in patterns)]
    if not rows:
        raise Error(f"no row of {report.suite} matches {' or '.join(patterns)}")
    titles = titles or [title for title in columns if any(columns[title](r) != "-" for r in rows)]
    for title in titles:
        if title not in columns:
            raise Error(f"unknown column {title!r}: choose from {', '.join(columns)}")
    cells = [[f"`{row.name}`", *(columns[title](row) for title in titles)] for row in rows]
    return section("; ".join(table.caption()), grid(["case", *titles], cells), table.findings())


def show(flags: argparse.Namespace) -> int:
    sections = []
    for report in map(results.read, flags.files):
        if isinstance(report, Report):
            sections.append(of_report(report, flags.columns, flags.only or ["*"]))
        else:
            table = grid(cost_report.TITLES, [cost.cells() for cost in report.costs])
            sections.append(section(report.caption(), table, report.findings()))
    print("\n\n".join(sections))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), show, argv)


if __name__ == "__main__":
    sys.exit(main())
