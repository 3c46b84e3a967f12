#!/usr/bin/env bash
# Builds and installs with plain CMake commands, then builds a program against the result.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
prefix=$work/prefix

check() {
    if "$1" >"$work/log" 2>&1; then
        echo "ok $1"
    else
        echo "FAIL $1: $(tail -n 5 "$work/log" | tr '\n' ' ')"
        return 1
    fi
}

plain_cmake_installs() {
    cmake -B "$work/build" &&
        CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) cmake --build "$work/build" &&
        cmake --install "$work/build" --prefix "$prefix" &&
        PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name verbline.pc)") &&
        export PKG_CONFIG_PATH &&
        libdir=$(pkg-config --variable=libdir verbline) &&
        ls "$prefix/include/verbline/verbline.h" "$libdir"/libverbline.{a,so}
}

optimised_by_default() {
    grep -E -- ' -O[23] .*/src/' "$work/build/compile_commands.json"
}

installed_command_runs() {
    "$prefix/bin/verbline" --help
}

only_the_header_is_exported() {
    diff <(nm -D --defined-only "$libdir/libverbline.so" | awk '{ print $3 }' | sort) \
        <(cc -E -P "$prefix/include/verbline/verbline.h" | grep -oP '\bvbl_\w+(?=\()' | sort -u)
}

# build_and_run LIBRARY_FLAGS
build_and_run() {
    local flags
    read -ra flags <<<"$(pkg-config --cflags verbline) $1"
    cc -std=c11 -pedantic -Wall -Wextra -Werror -o "$work/user" tests/installed_user.c "${flags[@]}" &&
        [ "$(LD_LIBRARY_PATH=$libdir "$work/user")" = "$(pkg-config --modversion verbline)" ]
}

shared_library_links() {
    build_and_run "$(pkg-config --libs verbline)"
}

static_library_links() {
    build_and_run "$libdir/libverbline.a $(pkg-config --print-requires-private verbline | xargs pkg-config --libs) -pthread"
}

check plain_cmake_installs || exit 1
status=0
for name in optimised_by_default installed_command_runs only_the_header_is_exported \
    shared_library_links static_library_links; do
    check $name || status=1
done
[ $status = 0 ]
