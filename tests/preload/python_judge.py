"""python_judge.py MODULE FILE runs a module of Python's own tests, and writes each one's result."""
import faulthandler
import sys
import unittest

from test import support


class Results(unittest.TextTestResult):
    passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append((test, ""))


def chosen(suite):
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from chosen(test)
        # A network namespace does not contain VSOCK, and without UDP-Lite its tests fail at random.
        elif "VSOCK" not in test.id() and "UDPLITE" not in test.id():
            yield test


if __name__ == "__main__":
    faulthandler.dump_traceback_later(900, exit=True)
    # In that module, the network is loopback.
    support.use_resources = ["network"] if sys.argv[1] == "test_socketserver" else []
    suite = unittest.TestSuite(chosen(unittest.defaultTestLoader.loadTestsFromName(
        f"test.{sys.argv[1]}")))
    results = unittest.TextTestRunner(resultclass=Results, verbosity=2).run(suite)
    with open(sys.argv[2], "w") as out:
        for kind in ("passed", "errors", "failures", "skipped"):
            for test, _ in getattr(results, kind):
                print(test.id(), kind, file=out)
