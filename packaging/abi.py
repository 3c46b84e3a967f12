#!/usr/bin/env python3
"""Compares the shared libraries with the description of the last release in packaging/abi/.

    packaging/abi.py check [BUILD]
    packaging/abi.py store [BUILD]    at a release: replaces the description

Allowed are new functions, new constants, and new fields past the old end of a struct that starts
with its size. BUILD must have debug information, as the default build has.
"""
import re
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as XML
from pathlib import Path

from headers import COMMENT, LIBRARIES, ROOT

STORED = ROOT / "packaging/abi"
INCLUDES = "".join(f"#include <verbline/{part}.h>\n" for part in LIBRARIES)


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def describe(library: Path, include: Path) -> str:
    """The exported functions and the public types that they reach, with no paths."""
    text = output("abidw", "--headers-dir", include / "verbline", "--drop-private-types",
                  "--exported-interfaces-only", "--drop-undefined-syms", "--no-architecture",
                  "--no-corpus-path", "--no-comp-dir-path", "--no-show-locs", "--no-elf-needed",
                  "--no-parameter-names", "--short-locs", "--type-id-style", "hash", library)
    if text.count("<elf-symbol ") > text.count(" elf-symbol-id="):
        sys.exit(f"abi.py: {library} lacks debug information for some of its functions")
    return text


def structs(description: XML.Element) -> list[XML.Element]:
    return [struct for struct in description.iter("class-decl")
            if struct.attrib["name"].startswith("vbl_") and len(struct)]


def fields(struct: XML.Element) -> list[str]:
    return [member[0].attrib["name"] for member in struct]


def drop_appended_fields(old: XML.Element, new: XML.Element) -> list[str]:
    """abidiff's own rule for appended fields would excuse other changes to the same struct."""
    faults = []
    released = {struct.attrib["name"]: struct for struct in structs(old)}
    for struct in structs(new):
        name = struct.attrib["name"]
        if name not in released:
            continue
        known, end = fields(released[name]), released[name].attrib["size-in-bits"]
        if fields(struct)[:len(known)] != known:
            faults.append(f"struct {name}: a field was removed, renamed, moved or inserted")
        elif known[0] == "size" and len(struct) > len(known):
            if int(struct[len(known)].attrib["layout-offset-in-bits"]) < int(end):
                faults.append(f"struct {name}: a new field lies in padding that older programs "
                              "need not zero (start with one that is aligned to 8 bytes)")
            del struct[len(known):]
            struct.set("size-in-bits", end)
    return faults


def compare(library: Path, include: Path) -> list[str]:
    stored = STORED / f"{library.stem}.abi"
    new = XML.fromstring(describe(library, include))
    faults = drop_appended_fields(XML.parse(stored).getroot(), new)
    with tempfile.NamedTemporaryFile("w") as file:
        print(XML.tostring(new, "unicode").replace('"', "'"), file=file, flush=True)
        diff = subprocess.run(["abidiff", "--no-added-syms", "--no-default-suppression", stored,
                               file.name], stdout=subprocess.PIPE, text=True)
    return faults + ([f"{library.name}: {diff.stdout}"] if diff.returncode else [])


def compiler(include: Path) -> list[str]:
    return ["cc", f"-I{include}", *output("pkg-config", "--cflags", "libtirpc").split()]


def describe_constants(include: Path) -> str:
    """Macros and anonymous enums are compiled into programs, but are in no library."""
    code = COMMENT.sub("", "".join(path.read_text() for path in include.glob("verbline/*.h")))
    prints = "".join(f'printf("SAME({name}, %lld);\\n", (long long){name});'
                     for name in sorted(set(re.findall(r"\bVBL_\w+\b(?!\()", code))))
    with tempfile.TemporaryDirectory() as work:
        subprocess.run([*compiler(include), "-xc", "-", "-o", f"{work}/show"], check=True,
                       input=f"{INCLUDES}#include <stdio.h>\nint main() {{ {prints} }}", text=True)
        return (f"{INCLUDES}#define SAME(name, value) _Static_assert(name == value, #name)\n"
                + output(f"{work}/show"))


def compare_constants(include: Path) -> list[str]:
    result = subprocess.run([*compiler(include), "-fsyntax-only", "-xc", str(STORED / "constants")],
                            stderr=subprocess.PIPE, text=True)
    return [f"a constant has changed: {result.stderr}"] if result.returncode else []


def main() -> int:
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in ("store", "check"):
        print(__doc__, file=sys.stderr)
        return 2
    build, include = Path(sys.argv[2]) if sys.argv[2:] else ROOT / "build", ROOT / "include"
    faults = []
    for name in dict.fromkeys(LIBRARIES.values()):
        library = next(build.glob(f"src/**/lib{name}.so"), None)
        if not library:
            faults.append(f"lib{name}.so has not been built in {build}")
        elif sys.argv[1] == "store":
            (STORED / f"lib{name}.abi").write_text(describe(library, include))
        else:
            faults += compare(library, include)
    if sys.argv[1] == "store":
        (STORED / "constants").write_text(describe_constants(include))
    faults += compare_constants(include)
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
