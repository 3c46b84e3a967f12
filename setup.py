"""Builds the Python package's compiled layer with CMake. pyproject.toml has the rest."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TOP = Path(__file__).resolve().parent
VERSION = re.findall(r"project\(verbline VERSION (\S+)", (TOP / "CMakeLists.txt").read_text())[0]
LEFT_OUT = ("9P", "RPC", "COMMAND", "RUN", "INSTALL")


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        for tool in ("cmake", "pkg-config"):
            if not shutil.which(tool):
                sys.exit(f"verbline needs {tool} to build (on Debian: apt install gcc make cmake "
                         "pkg-config libssl-dev python3-dev libibverbs-dev librdmacm-dev)")
        has_rdma = not subprocess.call(["pkg-config", "--exists", "libibverbs", "librdmacm"])
        if not has_rdma:
            self.warn("building without RDMA, as libibverbs-dev or librdmacm-dev is missing")
        folder = Path(self.build_temp)
        self.spawn(["cmake", "-S", str(TOP), "-B", str(folder), "-DCMAKE_BUILD_TYPE=None",
                    f"-DCMAKE_C_FLAGS=-O2 {os.getenv('CPPFLAGS', '')} {os.getenv('CFLAGS', '')}",
                    f"-DPython3_EXECUTABLE={sys.executable}", f"-DVERBLINE_RDMA={has_rdma}",
                    "-DVERBLINE_PYTHON=ON",
                    *(f"-DVERBLINE_{part}=OFF" for part in LEFT_OUT)])
        self.spawn(["cmake", "--build", str(folder), "--target", "verbline_python",
                    "--parallel", str(len(os.sched_getaffinity(0)))])
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "python/verbline/_core.abi3.so", target)


setup(version=VERSION,
      ext_modules=[Extension("verbline._core", [], py_limited_api=True)],
      cmdclass={"build_ext": BuildWithCMake},
      options={"build": {"build_base": "build-python"}, "bdist_wheel": {"py_limited_api": "cp311"}})
