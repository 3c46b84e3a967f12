#!/usr/bin/env python3
"""Runs `9p get`, `9p put` and `cp -a` on like trees with the same arguments, and compares.

like_cp.py VERBLINE EXPORT ADDRESS

A case is a shell script that fills the folders `from` and `to`, and the arguments. We must end with
the same status as cp and leave the same tree, unless the case names our refusal, which must change
nothing.
"""
import hashlib
import os
import shlex
import stat
import subprocess
import sys

verbline, export, address = sys.argv[1:]

HOLES = """truncate -s 9M all end; echo x | dd of=end conv=notrunc status=none
echo x | dd of=start bs=1 seek=9000001 status=none; : >many
for i in 0 1 3 40 41 300 999; do
    yes $i | head -c 5000 | dd of=many bs=4093 seek=$i conv=notrunc status=none
done
head -c 300000 /dev/zero >zeros"""
LINKS = """mkdir a b; echo 1 >a/x; ln a/x a/y; ln a/x b/z; echo 2 >lone; ln lone ../lone
ln -s nowhere l; ln -P l b/l; mkfifo p; ln p b/p; ln -s ../b a/up; ln -s . self; ln -s / root"""
NAMES = r"""for name in ' ' - --help '*' $'a\nb' $'\e[2J' $'\xff\xfe' 'a\b' ... ..a .verbline-0 é \
    $(printf 'n%.0s' {1..255}); do echo "$name" >"./$name"; mkdir -p "d/$name"; done
ln -s $(printf 'a/%.0s' {1..1000}) long"""
TREE = "mkdir -p d/e; echo 1 >d/f; echo 2 >d/e/.g; echo 3 >f; ln -s f lf; ln -s d ld; ln -s no ln"
MODES = """mkdir -p ro/ro sticky; echo 1 >ro/f; ln ro/f z; echo 2 >ro/ro/g; install /dev/null x
chmod 444 ro/f; chmod 555 ro ro/ro; chmod 1755 sticky"""
SPECIAL = """mkfifo -m 640 p
python3 -Sc 'import socket; socket.socket(socket.AF_UNIX).bind("s")'"""
LINK = "symbolic link"
# In nanoseconds. The first sources are from before 1970, and the old targets from after 2001.
SOURCE_TIMES, TARGET_TIMES = -2 * 10**15 + 123456789, 10**18

# What fills `from`, what fills `to`, the arguments, and our refusal, which may be one verb's only.
CASES = [
    (HOLES, "", ". ."),
    (HOLES, "yes | head -c 1M >end", "end ."),
    (LINKS, "", ". new"),
    (LINKS, "", "a/x b/z lone ."),
    (LINKS, "cp -a ../from/. .; echo old >a/x", ". ."),
    (LINKS, "mkdir a b; echo 1 >a/x; echo 2 >a/y; ln -s x b/z; ln a/y kept", "a b/z b/. ."),
    (NAMES, "", ". ."),
    (MODES, "", ". new"),
    (SPECIAL, "", ". new"),
    (SPECIAL, "echo 1 >p; ln -s p s", ". ."),
    ("mkdir -p $(printf 'd/%.0s' {1..200})", "", "d ."),
    *((TREE, "mkdir dir; echo old >file", arguments) for arguments in [
        "d new", "d/ new", "d new/", "d/. new", "d/. dir", "d/./ dir/.", "d// dir//", "d dir",
        "d/e/.. dir", "d/e/../e dir/../dir", "./f ./new", "f dir/", "f file", "f d lf ln ld dir",
        "f f dir", "d d dir", "d d/e/. dir", "lf dir", "ld dir",
        "f new/", "f file/", "f new/.", "d new/.", "d new/..", "f no/new", "d no/new", "f file/x",
        "f/ new", "f/. dir", "lf/ dir", "ln/ dir", "d file", "d file/", "d/. file", "f d new",
        "f d file", "missing f dir", "'' dir", "f ''", "d ''", "f d/f dir", "f " + "n" * 256]),
    (TREE, "mkdir -p d/e d/other; echo old >d/f", "d ."),
    (TREE, "mkdir f lf; echo kept >f/kept", "f lf ln ."),
    (TREE, "echo old >d", "d f ."),
    (TREE, "mkdir -p d/f; echo old >d/e", "d ."),
    (TREE, "mkdir dir; ln -s dir d", "d ."),
    (TREE, "echo old >lf; ln -s other ld", "lf ld ."),
    (TREE, "echo old >f; ln f twin", "f ."),
    (TREE, "ln -s nowhere f", "f ."),
    (TREE, "ln -s nowhere link", "f link"),
    (TREE, "ln -s nowhere link", "d link"),
    (TREE, "ln -s loop loop", "f loop"),
    (TREE, "echo old >file; ln -s file f", "f .", LINK),
    (TREE, "echo old >file; ln -s file link", "f link", LINK),
    (TREE, "mkfifo f", "f .", "special file"),
    (TREE, "", "lf new", {"get": LINK}),
    (TREE, "", "ld/ new", {"get": "Not a directory"}),
    (TREE, "", "ld/. .", {"get": "Not a directory"}),
    (TREE, "mkdir dir; ln -s dir link", "f link", {"put": LINK}),
    (TREE, "mkdir dir; ln -s dir link", "lf link", {"put": LINK}),
    (TREE, "mkdir dir; ln -s dir link", "d link/", {"put": "Not a directory"}),
    (SPECIAL, "", "s new"),
    (SPECIAL, "", "p .", {"put": "nothing writes to this pipe"}),
    (TREE, "echo old >f; chmod 444 f", "f ."),
    (TREE, "chmod 555 .", "f d lf ."),
    (TREE, "touch f; chmod 555 .", "f ."),
    (TREE, "echo old >f; chmod 555 .", "f .", "takes no new file"),
    (TREE, "mkdir -m 300 drop", "f d drop"),
    (TREE + "; chmod 0 f", "echo old >f", "f d ."),
]


def walk(path):
    yield path
    if stat.S_ISDIR(os.lstat(path).st_mode):
        mode = os.lstat(path).st_mode
        os.chmod(path, mode | 0o500)
        names = sorted(os.listdir(path))
        os.chmod(path, mode)
        for name in names:
            yield from walk(os.path.join(path, name))


def set_times(paths, first):
    for i, path in enumerate(paths):
        time = first + i * (10**15 + 1)
        os.utime(path, ns=(time + 7 * 10**14, time), follow_symlinks=False)


def describe(top):
    """Reading moves a time of access, so each file's status is taken before that."""
    tree, inodes = {}, {}
    for path in walk(top):
        name, status = os.path.relpath(path, top), os.lstat(path)
        first = inodes.get(status.st_ino)
        # A look at a link, or a rename in a directory, moves a time that was not copied anyway.
        exact = 1.5 * TARGET_TIMES if stat.S_ISREG(status.st_mode) else TARGET_TIMES
        times = [time if time < exact else "not copied"
                 for time in (status.st_atime_ns, status.st_mtime_ns)]
        facts = {"mode": stat.filemode(status.st_mode), "times": times, "first name": name}
        if first:
            facts = first
        elif stat.S_ISLNK(status.st_mode):
            facts["text"] = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts["contents"] = hashlib.sha1(file.read()).hexdigest()
                facts["data"] = list(data_of(file.fileno(), status.st_size))
        tree[name] = inodes[status.st_ino] = facts
    return tree


def data_of(fd, size):
    at = 0
    while at < size:
        try:
            start = os.lseek(fd, at, os.SEEK_DATA)
        except OSError:
            return
        at = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, at


def prepare(top, sources, targets):
    os.makedirs(top + "/from")
    os.makedirs(top + "/to")
    subprocess.run(["bash", "-ec", f"cd from\n{sources}\ncd ../to\n{targets}"], cwd=top, check=True)
    set_times(list(walk(top + "/to")), TARGET_TIMES)
    set_times(list(walk(top + "/from")), SOURCE_TIMES)


def operands(arguments, source_top, target_top):
    *sources, target = shlex.split(arguments)
    return [path and f"{source_top}/from/{path}" for path in sources] + [
        target and f"{target_top}/to/{target}"]


def differences(number, sources, targets, arguments, refusal=None):
    def prepared(name):
        prepare(f"{export}/{number}-{name}", sources, targets)
        return f"{export}/{number}-{name}"

    if not isinstance(refusal, str):
        top = prepared("cp")
        ran = subprocess.run(["cp", "-a", *operands(arguments, top, top)], capture_output=True)
        like_cp = ran.returncode, describe(top + "/to")
    for verb in ("get", "put"):
        words = refusal.get(verb) if isinstance(refusal, dict) else refusal
        status, wanted = (1, describe(prepared(verb + "-not") + "/to")) if words else like_cp
        top, served = prepared(verb), f"{number}-{verb}"
        paths = operands(arguments, *((served, top) if verb == "get" else (top, served)))
        ran = subprocess.run([verbline, "9p", verb, "--aname", export, address, *paths], timeout=60,
                             stderr=subprocess.PIPE, text=True, errors="replace")
        if ran.returncode != status or (status and (words or "cannot ") not in ran.stderr):
            yield f"{verb} has status {ran.returncode} for {status}, with {ran.stderr!r}"
        got = describe(top + "/to")
        for name in sorted(got.keys() | wanted.keys()):
            if got.get(name) != wanted.get(name):
                yield f"after {verb}, {name!r} is {got.get(name)}, not {wanted.get(name)}"


os.umask(0o022)
failures = 0
for number, case in enumerate(CASES):
    if found := next(differences(number, *case), None):
        print(f"case {number} ({case[2][:40]}): {found}")
        failures += 1
sys.exit(failures != 0)
