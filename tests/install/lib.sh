# shellcheck shell=bash
# What the suites install, package and aarch64 share. Sourced with the build folder as $1.
source tests/cli/lib.sh

top=$PWD
version=$(sed -n 's/^project(verbline VERSION \([^ ]*\) .*/\1/p' CMakeLists.txt)
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export PYTHONDONTWRITEBYTECODE=1

check() {
    local name
    for name; do run "$name" "$name"; done
}

copy_user() {
    cp "$top"/tests/{installed_user.c,install/{protocols.c,CMakeLists.txt}} . || exit
}

# moves_a_message COMMAND...
moves_a_message() {
    exits 0 "$@" 'a message'
    same client.out <(echo "$version shm a message")
}

# with_cmake OPTION...: builds and runs a user's project.
with_cmake() {
    copy_user
    exits 0 cmake -B build "$@"
    exits 0 cmake --build build
    moves_a_message build/user
    moves_a_message build/user_static
    exits 0 build/protocols
    exits 0 build/protocols_static
    exits 0 readelf -d build/user
    has client.out 'libverbline\.so\.0'
    exits 0 readelf -d build/{user,protocols}_static
    lacks client.out libverbline
}

# runs_unchanged_programs COMMAND: it finds its library, and that finds the relay.
runs_unchanged_programs() {
    local talk="/usr/bin/python3 $top/tests/preload/talk.py" isolated=$build/tests/mesh/isolated
    "$isolated" true || skip 'it needs a network namespace'
    exits 0 "$1" keygen key
    exits 0 "$isolated" "$1" run --report report --networks 192.0.2.0/24 --key-file key -- sh -c "
        $talk serve 7010 &
        until [ \$(ss -Hltn 'sport = 7010 or sport = 7470' | wc -l) -ge 2 ]; do sleep 0.02; done
        $talk 127.0.0.1 7010 1000 && kill \$!"
    has report '"promoted": 1,'
}

# pip_installs WHAT: into a new venv, which has Debian's build tools.
pip_installs() {
    /usr/bin/python3 -m venv --system-site-packages --without-pip venv || exit
    exits 0 venv/bin/python -m pip install --no-build-isolation --no-index --no-cache-dir "$1"
    python_package_works venv/lib/python3*/site-packages venv/bin/python
}

# python_package_works FOLDER PYTHON...
python_package_works() {
    ls "$1"/verbline/{py.typed,_core.pyi} >/dev/null || exit
    exits 0 readelf -d "$1/verbline/_core.abi3.so"
    lacks client.out 'verbline|ibverbs|rdmacm'
    same <(nm -D --defined-only "$1/verbline/_core.abi3.so" | cut -d ' ' -f 3) <(echo PyInit__core)
    exits 0 "${@:2}" "$top/tests/install/user.py"
    has client.out "^$version shm a message verbline.dask:Backend "
}

# copy_source: what git tracks, as it is now, into a repository of its own.
copy_source() {
    mkdir source && git -C "$top" ls-files -z | tar -C "$top" --null -T - -c | tar -xC source &&
        git -C source init -qb main && git -C source add . &&
        git -C source -c user.name=test -c user.email=test@localhost commit -qm test || exit
}

# lacks FILE REGEX
lacks() {
    ! grep -E -- "$2" "$1" || die "$1 has /$2/"
}
