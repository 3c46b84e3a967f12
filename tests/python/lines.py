"""A plug-in for pytest that prints a line for each test, as the other suites do."""


def pytest_runtest_logreport(report):
    name = report.nodeid.replace(".py::test_", "/").removeprefix("test_")
    name = name.replace(" ", "_")
    if report.failed:
        why = getattr(report.longrepr, "reprcrash", report.longrepr)
        print(f"\nFAIL {name}: {why}", flush=True)
    elif report.skipped:
        print(f"\nskip {name}: {report.longrepr[2]}", flush=True)
    elif report.when == "call":
        print(f"\nok {name}", flush=True)


def pytest_report_teststatus(report):
    return report.outcome if report.when == "call" or not report.passed else "", "", ""
