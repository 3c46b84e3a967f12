import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import ends_quietly, program

TOP = Path(__file__).parents[2]


def command(name, *arguments):
    return [sys.executable, TOP / "examples/python" / name, *arguments]


@contextmanager
def server(*words):
    with subprocess.Popen(command(*words, "127.0.0.1:0"), text=True,
                          stderr=subprocess.PIPE) as process:
        try:
            yield process.stderr.readline().split()[-1], process
        finally:
            process.kill()


def test_echo():
    with server("echo_server.py") as (address, _):
        output = subprocess.check_output(command("echo_client.py", address, "a", "b"), text=True)
    assert output == "b'a' via shm\nb'b' via shm\n"


def test_kv_cache():
    with server("kv_cache.py", "prefill") as (address, prefill):
        output = subprocess.check_output(command("kv_cache.py", "decode", address), text=True)
        assert "4096 pages came intact via shm" in output and prefill.wait() == 0


@pytest.mark.parametrize("page, said", [("README.md", "b'hello' shm\n"),
                                        ("docs/guides/python.md", "shm\n")])
def test_the_first_lines_in(page, said):
    source = re.search(r"```python\n(.*?)```", (TOP / page).read_text(), re.DOTALL)[1]
    with server("echo_server.py") as (address, _):
        with program(re.sub(r"\w+:7471", address, source)) as process:
            assert ends_quietly(process) == said
