"""Read back what `padc-bench --json` wrote."""

import json
from pathlib import Path

from padc.benchmarks.cost_report import COSTS, CostReport
from padc.benchmarks.report import FORMAT_VERSION, Report
from padc.errors import Error


def read(path: Path) -> Report | CostReport:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT_VERSION:
            raise Error(f"{path} has format {stored['format']}, but padc reads {FORMAT_VERSION}")
        return (CostReport if stored["suite"] == COSTS else Report).from_fields(stored)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{path} is not a file that padc-bench --json wrote") from error
