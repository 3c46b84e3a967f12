"""Edits a copy of verbline.h, builds empty functions from it, and asks packaging/abi.py."""
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "packaging"))
import abi  # noqa: E402
import headers  # noqa: E402

SOURCE = (headers.ROOT / "include/verbline/verbline.h").read_text()
FUNCTIONS = [entry.code for section in headers.read("verbline") for entry in section.entries
             if entry.function]
include, library = Path("include").resolve(), Path("libverbline.so")


def append(struct, field):
    start = SOURCE.index(f"struct {struct} {{")
    body = SOURCE[start:SOURCE.index("\n};", start)]
    return body, f"{body}\n{field}"


# One struct must end in padding, whatever the real ones do.
SOURCE = SOURCE.replace(*append("vbl_loop_options", "int before_the_padding;"))


def build(*edits):
    header = SOURCE
    code = "".join(FUNCTIONS).replace(" __attribute__((format(printf, 2, 3)))", "")
    for old, new in edits:
        assert old in header, old
        header, code = header.replace(old, new), code.replace(old, new)
    shutil.copytree(headers.ROOT / "include", include, dirs_exist_ok=True)
    (include / "verbline/verbline.h").write_text(header)
    Path("empty.c").write_text("#include <verbline/verbline.h>\n" + code.replace(";", "{}"))
    subprocess.check_call(["cc", "-g", "-w", "-shared", "-fPIC", f"-I{include}", "empty.c", "-o",
                           "libverbline.so", "-Wl,-soname,libverbline.so.0",
                           f"-Wl,--version-script={headers.ROOT}/packaging/verbline.map"])


def faults(*edits):
    build(*edits)
    return "\n".join(abi.compare(library, include) + abi.compare_constants(include))


ABORT = "void vbl_abort(vbl_conn *conn);"
GROW = append("vbl_options", "size_t new_option;")
ALLOWED = [
    GROW,
    append("vbl_counters", "uint64_t new_counter;"),
    (ABORT, f"{ABORT} int vbl_new_function(vbl_conn *conn);"),
    ("\n};\n\n/* data is lent", "\nVBL_NEW_EVENT,\n};\n\n/* data is lent"),
]
BREAKS = [
    ("vbl_abort", [(ABORT, "")]),
    ("vbl_abort", [(ABORT, "void vbl_abort(vbl_conn *conn, int how);")]),
    ("vbl_queued", [("size_t vbl_queued(", "int vbl_queued(")]),
    ("vbl_event", [append("vbl_event", "size_t more;")]),
    ("vbl_options", [GROW, ("bool stream;", "bool stream, inserted;")]),
    ("linger_ms", [GROW, ("int linger_ms;", "float linger_ms;")]),
    ("max_message", [GROW, ("size_t max_message;\n    /*", "uint32_t max_message;\n    /*")]),
    ("VBL_WAKE", [("    VBL_WAKE, ", "    VBL_INSERTED, VBL_WAKE, ")]),
    ("VBL_BORROW", [("VBL_BORROW = 2", "VBL_BORROW = 4")]),
    ("VBL_DATA_MAX", [("VBL_DATA_MAX 1024", "VBL_DATA_MAX 512")]),
    ("padding", [append("vbl_loop_options", "bool in_the_padding;")]),
]

build()
abi.STORED = Path()
Path("libverbline.abi").write_text(abi.describe(library, include))
Path("constants").write_text(abi.describe_constants(include))

found = faults(*ALLOWED)
assert not found, f"additions were refused: {found}"
for word, edits in BREAKS:
    found = faults(*edits)
    assert word in found, f"a break in {word} went unnoticed: {found}"
