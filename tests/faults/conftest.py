"""Each test ends in `verdict(crowd)`, and the run ends with a table of what was counted."""

import pytest

from faults.crowd import Crowd

COLUMNS = ["fetches", "wrong", "failed while held", "failed otherwise", "STS calls"]
counted = {}


@pytest.fixture
def scale(request):
    """`scale(short, long)` picks a size by the kind of run."""
    return lambda short, long: long if request.config.getoption("--long") else short


@pytest.fixture
def pods(workload):
    """`pods(count)` deploys that many, each with a service account and a role of its own."""
    return lambda count, prefix="app": [workload(f"{prefix}-{n}") for n in range(count)]


@pytest.fixture
def new_crowd(sandbox, keep):
    return lambda server, **options: keep(Crowd(server.address, sandbox, **options))


@pytest.fixture
def verdict(request):
    """Checks the two promises that hold under every fault, and returns the tally."""

    def verdict(crowd):
        tally = crowd.judge()
        figures = [tally.fetches, len(tally.wrong), len(tally.failed), tally.refused]
        counted[request.node.name.removeprefix("test_")] = [*figures, tally.sts_calls]
        assert tally.fetches > tally.refused
        assert tally.wrong[:3] == []
        assert tally.failed[:3] == []
        return tally

    return verdict


def pytest_terminal_summary(terminalreporter):
    if counted:
        terminalreporter.section("faults", sep="-")
        terminalreporter.line("  ".join([*COLUMNS, "fault"]))
    for fault, figures in counted.items():
        cells = [str(n).rjust(len(title)) for n, title in zip(figures, COLUMNS, strict=True)]
        terminalreporter.line("  ".join([*cells, fault]))
