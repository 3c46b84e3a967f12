#!/usr/bin/env bash
# Installs a build, and uses the result from outside the checkout: install.sh BUILD
# shellcheck disable=SC2046,SC2317 # pkg-config prints words; `check` calls the tests
source tests/install/lib.sh

# The tree is moved after it is installed, as it may be.
prefix=$work/prefix
if ! cmake --install "$build" --prefix "$work/first" >/dev/null || ! mv "$work/first" "$prefix"; then
    die "FAIL setup: cmake --install failed"
fi
libdir=$(dirname "$(find "$prefix" -name libverbline.a)")
export PKG_CONFIG_PATH=$libdir/pkgconfig
strict=(-pedantic -Wall -Wextra -Werror)

# declared HEADER...: the functions, one a line.
declared() {
    (cd "$prefix/include/verbline" && cat "$@") | grep -oP '^(?!typedef)\w.*?\b\Kvbl_\w+(?=\()' | sort
}

# ---- Libraries ----

optimised_by_default() {
    exits 0 env -u CMAKE_BUILD_TYPE cmake -S "$top" -B build -DVERBLINE_TESTS=OFF
    has build/compile_commands.json ' -O[23] .*/src/'
}

only_the_headers_functions_are_exported() {
    local header library
    for header in verbline 9p rpc; do
        library=$libdir/libverbline-$header
        library=${library%-verbline}
        nm -D --defined-only "$library.so" | awk '$2 != "A" { print $3 }' >exported
        lacks <(grep -v '@@VERBLINE_[0-9.]*$' exported) .
        # shellcheck disable=SC2086 # libverbline has two headers
        diff <(sed 's/@.*//' exported | sort) <(declared ${header/verbline/verbline.h call}.h) || exit
        lacks <(nm -g --defined-only "$library.a" | awk 'NF == 3 && $3 !~ /^vbl_/') .
    done
}

rdma_core_is_not_linked() {
    exits 0 readelf -d "$libdir"/libverbline*.so "$prefix/bin/verbline"
    has client.out 'NEEDED.*libssl'
    lacks client.out 'ibverbs|rdmacm'
    lacks <(nm -g "$libdir"/libverbline*.a) ' _?(ibv|rdma)_'
    lacks <(cat "$libdir"/pkgconfig/* "$libdir"/cmake/verbline/*) 'ibverbs|rdmacm'
}

abi_is_as_released() {
    "$top/packaging/abi.py" check "$build"
}

headers_compile_alone_as_c11_and_cxx17() {
    local compiler header
    for compiler in {gcc,clang}' -xc -std=c11' {g++,clang++}' -xc++ -std=c++17'; do
        for header in verbline call 9p rpc; do
            # shellcheck disable=SC2086
            $compiler "${strict[@]}" -fsyntax-only -I "$prefix/include" \
                $(pkg-config --cflags libtirpc) - <<<"#include <verbline/$header.h>" || exit
        done
    done
}

pkg_config_links_c_and_cxx() {
    local compiler
    copy_user
    same <(pkg-config --modversion verbline) <(echo "$version")
    for compiler in {gcc,clang}' -xc -std=c11' {g++,clang++}' -xc++ -std=c++17'; do
        # shellcheck disable=SC2086
        $compiler "${strict[@]}" installed_user.c $(pkg-config --cflags --libs verbline) || exit
        moves_a_message env LD_LIBRARY_PATH="$libdir" ./a.out
    done
    g++ -xc++ -std=c++17 "${strict[@]}" protocols.c \
        $(pkg-config --cflags --libs verbline-9p verbline-rpc) || exit
    exits 0 env LD_LIBRARY_PATH="$libdir" ./a.out
}

pkg_config_links_statically() {
    copy_user
    cc installed_user.c $(pkg-config --cflags verbline) "$libdir/libverbline.a" -pthread -ldl \
        $(pkg-config --libs $(pkg-config --print-requires-private verbline)) || exit
    moves_a_message ./a.out
}

find_package_links() {
    with_cmake -DCMAKE_PREFIX_PATH="$prefix"
}

protocol_libraries_find_the_core() {
    exits 0 ldd "$libdir"/libverbline-{9p,rpc}.so
    lacks client.out 'not found'
}

# ---- The manual, completion and the service ----

# Each command, such as "bench serve", on a line.
commands() {
    local name names
    names=$("$prefix/bin/verbline" help "$@" | sed -nE '/^Commands:/,/^$/s/^  (\w+) .*/\1/p')
    [ -n "$names" ] || echo "$*"
    for name in $names; do commands "$@" "$name"; done
}

flags() {
    "$prefix/bin/verbline" "$@" --help | grep -oP '^  (-.,|   ) \K--\S+' | sort
}

reference_is_current() {
    "$top/packaging/manual.py" check "$build"
}

every_function_has_a_manual_page() {
    local name
    exits 0 mandoc -T lint -W warning $(find "$prefix/share/man" -type f)
    declared verbline.h call.h 9p.h rpc.h >functions
    has functions '^vbl_dial$'
    while read -r name; do
        has "$prefix/share/man/man3/$name.3" "[ *]$name\("
    done <functions
}

manual_page_covers_the_help() {
    local name words
    mandoc -T ascii "$prefix/share/man/man1/verbline.1" | sed 's/.\x08//g' >page
    has <(commands) '^9p serve$'
    has <(flags connect) '^--key-file$'
    while read -r name; do has page "^   verbline $name( |$)"; done < <(commands)
    for name in $(while read -ra words; do flags "${words[@]}"; done < <(commands) | sort -u); do
        has page "^ +(-., )?$name( [A-Z]+)?($|  | [a-z])"
    done
}

# offered WORD...: what Tab offers for the last word.
offered() {
    COMP_WORDS=("$prefix/bin/verbline" "$@") COMP_CWORD=$#
    _verbline "${COMP_WORDS[0]}" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    [ ${#COMPREPLY[@]} = 0 ] || printf '%s\n' "${COMPREPLY[@]}" | sort
}

completion_covers_the_help() {
    local words
    # shellcheck source=packaging/completion.bash
    source "$prefix/share/bash-completion/completions/verbline"
    has <(complete -p verbline) ' -F _verbline '
    diff <(offered '') <({ commands && echo help; } | cut -d ' ' -f 1 | sort -u) || exit
    while read -ra words; do
        [ ${#words[@]} = 1 ] || has <(offered "${words[0]}" '') "^${words[1]}$"
        diff <(offered "${words[@]}" -) <(flags "${words[@]}") || exit
    done < <(commands)
    same <(offered -v bench --cpu 1 la) <(echo latency)
    same <(offered help 9p se) <(echo serve)
    same <(offered 9p serve /srv --read) <(echo --read-only)
    # Nothing, so that bash falls back on file names.
    same <(offered connect --key-file '' && offered 9p serve '' && offered ping -c '') /dev/null
}

service_file_is_valid() {
    command -v systemd-analyze >/dev/null || skip 'systemd is not installed'
    sed "s|^ExecStart=|&$prefix/bin/|" "$prefix/lib/systemd/system/verbline-9p@.service" \
        >verbline-9p@data.service
    exits 0 systemd-analyze verify --man=no ./verbline-9p@data.service
    lacks client.log verbline
}

services_command_serves() {
    local line
    mkdir -m 755 'my files' && echo served >'my files/note' && chmod 644 'my files/note'
    line=$(sed -n 's/^ExecStart=//p' "$prefix/lib/systemd/system/verbline-9p@.service")
    # systemd splits $NAME into words, and keeps ${NAME} whole.
    start /dev/null server.out env PATH="$prefix/bin:$PATH" DIRECTORY="$PWD/my files" \
        OPTIONS='--listen tcp://127.0.0.1:0 --read-only' sh -c "exec $(sed -E 's/\$\{\w+\}/"&"/g' <<<"$line")"
    exits 0 "$verbline" 9p cat "$address" /note
    same client.out 'my files/note'
    kill -TERM "$server"
    ends 0 "$server" server.log
}

installed_command_tests_itself() {
    exits 0 env VERBLINE_PATHS=shm,tcp "$prefix/bin/verbline" selftest --time 100ms
    selftest_passed shm
    selftest_passed tcp
}

installed_command_runs_unchanged_programs() {
    runs_unchanged_programs "$prefix/bin/verbline"
}

# ---- Parts left out ----

# build_without PART...: into ./lean. One folder serves them all, so that little is compiled twice.
build_without() {
    local part options=()
    for part in 9P RPC PMIX; do options+=("-DVERBLINE_$part=ON"); done
    for part; do options+=("-DVERBLINE_$part=OFF"); done
    exits 0 cmake -S "$top" -B "$work/lean" -DCMAKE_BUILD_TYPE=None -DVERBLINE_TESTS=OFF \
        -DVERBLINE_WERROR=ON "${options[@]}"
    exits 0 cmake --build "$work/lean"
    exits 0 cmake --install "$work/lean" --prefix lean
    { find lean && lean/bin/verbline --help && readelf -d lean/bin/verbline; } >contents
    exits 0 "$verbline" keygen key
}

without_anything() {
    build_without 9P RPC PMIX
    lacks contents '[-/_](9p|rpc)|^  (9p|rpc) '
    lacks <(find "$work/lean" -name '*.o.d' -exec cat {} +) '/tirpc/|/pmix\.h'
    exits 1 lean/bin/verbline mesh
    has client.log 'built without it'
    copy_user
    cc installed_user.c $(PKG_CONFIG_PATH=$(echo lean/lib*/pkgconfig) \
        pkg-config --cflags --libs verbline) || exit
    moves_a_message env LD_LIBRARY_PATH="$(echo lean/lib*)" ./a.out
    exits 1 cmake -B build -DCMAKE_PREFIX_PATH="$PWD/lean"
    has client.log 'built without (9p|rpc)'
}

without_9p() {
    build_without 9P
    lacks contents '[-/_]9p|^  9p '
    has contents '^  rpc '
}

without_rpc() {
    build_without RPC
    lacks contents rpc
    has contents '^  9p '
}

without_pmix() {
    build_without PMIX
    exits 1 lean/bin/verbline mesh
    has client.log 'built without it'
}

check optimised_by_default only_the_headers_functions_are_exported abi_is_as_released \
    headers_compile_alone_as_c11_and_cxx17 pkg_config_links_c_and_cxx pkg_config_links_statically \
    rdma_core_is_not_linked find_package_links protocol_libraries_find_the_core reference_is_current \
    every_function_has_a_manual_page manual_page_covers_the_help completion_covers_the_help \
    service_file_is_valid services_command_serves installed_command_tests_itself \
    installed_command_runs_unchanged_programs
run abi_check_tells_additions_from_breaks python3 "$top/tests/install/abi_changes.py"
check without_anything without_9p without_rpc without_pmix
finish
