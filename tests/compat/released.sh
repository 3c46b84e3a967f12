#!/usr/bin/env bash
# Builds release 0.1.0 from git's history, and tries it with this build: released.sh BUILD
# shellcheck disable=SC2317 # `run` calls the tests
source tests/cli/lib.sh
patience=400
top=$PWD release=58d4b13 old=$work/old/bin/verbline

if ! git cat-file -e $release 2>/dev/null; then
    echo "skip released: this clone lacks commit $release"
    exit
fi

release_builds() {
    git -C "$top" archive "$release" | tar x || exit
    exits 0 cmake -B build -DVERBLINE_TESTS=OFF -DCMAKE_INSTALL_LIBDIR=lib
    exits 0 cmake --build build -j "$(nproc)"
    exits 0 cmake --install build --prefix "$work/old"
    awk '/^```$/ { file = "" } file { print >file } /^```c$/ { file = n++ ? "client.c" : "server.c" }' \
        README.md
    for program in server client; do
        sed -i "s/localhost:7471/$own_ip:7471/" "$program.c"
        exits 0 cc "$program.c" -o "$work/$program" -I"$work/old/include" -L"$work/old/lib" \
            -lverbline
    done
    exits 0 "$old" --version
    has client.out ' 0\.1\.0$'
    exits 0 "$old" keygen "$work/key"
}

# its_readme_programs_run SERVERS_LIBRARY CLIENTS_LIBRARY: each is a folder.
its_readme_programs_run() {
    has <(LD_LIBRARY_PATH=$1 ldd "$work/server") "libverbline.so.0 => $1/"
    has <(LD_LIBRARY_PATH=$2 ldd "$work/client") "libverbline.so.0 => $2/"
    LD_LIBRARY_PATH=$1 "$work/server" &
    until [ -n "$(ss -Hltn "src $own_ip:7471")" ]; do sleep 0.02; done
    exits 0 env LD_LIBRARY_PATH="$2" "$work/client"
    same client.out <(echo hello)
    kill $!
    wait $! 2>/dev/null || :
}

# talk LISTENER DIALLER PATH OPTION...: a file goes each way.
talk() {
    [ "$3" = shm ] || export VERBLINE_PATHS=$3
    start <(exec 2>&- && once_settled server.log "$3" "$down") server.out \
        "$1" listen 127.0.0.1:0 "${@:4}"
    exits 0 "$2" connect "$address" "${@:4}" < <(once_settled client.log "$3" "$up")
    ends 0 "$server" server.log
    carried client "$3" "$down"
    carried server "$3" "$up"
    [ $# = 3 ] || has client.log 'connected via .*(keyed|encrypted)'
}

run release_builds release_builds
[ $failures = 0 ] || finish
new=$(dirname "$(find "$build/src" -name libverbline.so.0)")
run its_readme_programs_run_on_this_library its_readme_programs_run "$new" "$new"
run its_readme_server_on_this_library its_readme_programs_run "$new" "$work/old/lib"
run its_readme_client_on_this_library its_readme_programs_run "$work/old/lib" "$new"
for path in shm tcp; do
    run "it_dials_us_on_$path" talk "$verbline" "$old" $path
    run "we_dial_it_on_$path" talk "$old" "$verbline" $path
    run "it_dials_us_on_${path}_with_its_key" talk "$verbline" "$old" $path --key-file "$work/key"
    run "we_dial_it_on_${path}_with_its_key" talk "$old" "$verbline" $path --key-file "$work/key"
done
finish
