#!/usr/bin/env python3
"""Checks the docs against the code: check.py BUILD_DIR

A ```c block with a main is compiled and linked as it stands. Any other is a fragment, which is
compiled after context.h: its functions at the top, and the rest inside one.
"""
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(sys.argv[1]).resolve()
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
WRITTEN = [page for page in PAGES if not page.read_text().startswith("<!-- Generated ")]
MOST_WORDS = 22000
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("VERBLINE_")}
CC = [os.environ.get("CC", "cc"), "-std=gnu11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include"]
LIBRARIES = {"vbl_9p_": "libverbline-9p.so", "vbl_rpc_": "libverbline-rpc.so",
             "vbl_": "libverbline.so"}


def output_of(*command, **arguments):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **arguments)
    assert not result.returncode, result.stderr
    return result.stdout


def page_text(name):
    return (ROOT / "docs" / name).read_text()


def sources(*folders):
    return [path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.[ch]")]


def blocks(page):
    text = page.read_text()
    return [(text.count("\n", 0, found.start(1)) + 1, found[1])
            for found in re.finditer(r"^```c\n(.*?)^```", text, re.M | re.S)]


def flags_for(code):
    if "vbl_rpc_" not in code:
        return []
    return ["-DWITH_RPC", "-Wno-cast-function-type",
            *output_of("pkg-config", "--cflags", "--libs", "libtirpc").split()]


def link(code, program):
    libraries = [next(BUILD.rglob(name)) for prefix, name in LIBRARIES.items() if prefix in code]
    output_of(*CC, "-o", program, "-xc", "-", "-xnone", *libraries, *flags_for(code),
              *(f"-Wl,-rpath,{library.parent}" for library in libraries), input=code)


def compiles(code):
    if re.search(r"^int main\(", code, re.M):
        link(code, "program")
        return
    outer = re.compile(r"^#include.*?\n|^\w[^;{}=]*\)\n\{\n.*?^\}\n", re.M | re.S)
    inner = outer.sub("", code)
    if inner.startswith("case "):
        inner = f"switch ((int)event->type) {{\n{inner}}}"
    output_of(*CC, "-fsyntax-only", "-Wno-unused", "-Wno-unused-parameter", "-xc", "-",
              "-include", ROOT / "tests/docs/context.h",
              *(flag for flag in flags_for(code) if not flag.startswith("-l")),
              input=f"{''.join(outer.findall(code))}\nvoid fragment(void)\n{{\n{inner}\n}}\n")


def all_code_is_in_blocks():
    loose = [f"{page.name}: {line.strip()}" for page in WRITTEN
             for line in re.sub(r"```.*?```", "", page.read_text(), flags=re.S).splitlines()
             if re.match(r"    .*vbl_\w+\(.*;", line)]
    assert not loose, loose


def tutorial_runs():
    for _, code in blocks(ROOT / "docs/guides/c.md"):
        if named := re.match(r"/\* (\w+)\.c \*/", code):
            link(code, named[1])
    with subprocess.Popen(["./server", "127.0.0.1:0"], stderr=subprocess.PIPE, text=True,
                          env=ENVIRONMENT) as server:
        try:
            address = server.stderr.readline().removeprefix("listening on ").strip()
            # On a busy machine, shared memory may come up only after the echo.
            assert any(output_of("./client", address, env=ENVIRONMENT) == "hello via shm\n"
                       for _ in range(50)), "it never says: hello via shm"
            said = output_of("./client", address, env=ENVIRONMENT | {"VERBLINE_PATHS": "rdma,tcp"})
            shown = "hello via tcp\nnot shm: dialler: VERBLINE_PATHS leaves it out\nnot rdma: "
            assert said.startswith(shown), said
            assert shown.replace("\n", "\n    ") in page_text("guides/c.md")
            assert output_of(BUILD / "verbline", "connect", address, input="hello\n",
                             env=ENVIRONMENT) == "hello\n"
        finally:
            server.kill()


def quoted_messages_exist():
    """Each quotation is part of one string in the code, with … for what is filled in."""
    strings = "\n".join(string for text in [*sources("src"), *sources("cli")]
                        for string in re.findall(r'"(.*)"', re.sub(r'"\s*\n\s*"', "", text)))
    heads = re.findall(r"^- ((?:`[^`]*`,?\s*)+):", page_text("guides/troubleshooting.md"), re.M)
    quoted = re.findall(r"`(.*?)`", " ".join(heads))
    missing = [message for message in quoted
               if not re.search(".*".join(map(re.escape, message.split("…"))), strings)]
    assert len(quoted) > 30 and not missing, missing


def same_names(real, shown):
    assert real and real == shown, f"left out: {real - shown}, unknown: {shown - real}"


def every_variable_is_listed():
    """In the manual, and where the command looks for mistyped ones."""
    real = {name for text in sources("src") for name in re.findall(r'"VERBLINE_(\w+)"', text)}
    same_names(real, set(re.findall(r"VERBLINE_(\w+)", page_text("reference/options.md")
                                    + page_text("guides/run.md"))))
    known = (ROOT / "cli/main/variables.c").read_text().split("names[] =")[1].split(";")[0]
    same_names(real, set(re.findall(r'"(\w+?)(?:_\d)?"', known)))


def every_option_has_a_default():
    header = (ROOT / "include/verbline/verbline.h").read_text()
    structs = "".join(re.findall(r"^struct vbl_(?:loop_)?options \{(.*?)^\}", header, re.M | re.S))
    fields = re.findall(r"((?: +/\*(?:[^*]|\*(?!/))*\*/\n)?    \w.*?(\w+)\)?(?:\(.*\))?;.*)",
                        structs)
    bare = {name for text, name in fields if "Default:" not in text}
    assert len(fields) > 50 and bare == {"size", "data_size", "log_context"}, bare


def the_manual_is_short():
    words = sum(len(page.read_text().split()) for page in WRITTEN)
    assert words < MOST_WORDS, f"it has {words} words"


def every_metric_is_listed():
    with subprocess.Popen([BUILD / "verbline", "listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"],
                          stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as server:
        try:
            page = output_of("curl", "-fsS", "--noproxy", "*", server.stderr.readline().split()[-1])
        finally:
            server.kill()
    names = page_text("guides/monitoring.md").split("after `verbline_`")[1].split("\n\n")[1]
    same_names(set(re.findall(r"# TYPE verbline_(\w+)", page)), set(re.findall(r"`(.*?)`", names)))


def links_lead_somewhere():
    broken = []
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / (file or page.name)
            if not target.exists() or anchor and anchor not in (
                    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
                    for heading in re.findall(r"^#+ (.*)", target.read_text(), re.M)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken, broken


def run(name, test, *arguments):
    try:
        test(*arguments)
        print("ok", name)
        return True
    except (AssertionError, OSError, StopIteration, subprocess.TimeoutExpired) as error:
        print(f"FAIL {name}:", str(error).replace("\n", " | ") or repr(error))
        return False


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    passed = [run(f"{page.stem}_line_{line}_compiles", compiles, code)
              for page in WRITTEN for line, code in blocks(page)]
    passed += [run(test.__name__, test) for test in (
        all_code_is_in_blocks, tutorial_runs, quoted_messages_exist, every_variable_is_listed,
        every_option_has_a_default, the_manual_is_short, every_metric_is_listed,
        links_lead_somewhere)]
sys.exit(not all(passed))
