"""The harness of the suites must see every way in which a case can fail."""

import os
import time

from suites import harness

import padc


def check(cases):
    for case in cases:
        match case:
            case "crash":
                os._exit(1)
            case "hang":
                time.sleep(60)
            case "stray":
                os.write(2, b"%0 = torch.operator")
            case "refused":
                raise padc.Error("Det (node 'a') has no lowering")
            case "obscure":
                raise padc.Error("failed to legalize operation")
    return [harness.verdict(harness.difference([case == "wrong"], [False], 0, 0)) for case in cases]


def test_each_failure_is_traced_to_its_case():
    names = ["right", "crash", "wrong", "stray", "refused", "obscure"]
    groups = [[(name, name) for name in names], [("hang", "hang")]]
    rows = list(harness.run(check, groups, jobs=2, timeout=3))
    assert {row["name"]: row["status"] for row in rows} == {n: n for n in [*names, "hang"]}
    assert len(harness.faults(rows)) == 5
