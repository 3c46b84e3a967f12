#!/usr/bin/env bash
# Cross-compiles for aarch64, and runs the result under qemu-user: aarch64.sh BUILD [TESTS]
# That tries the ABI and unsigned chars. It has this machine's memory order, not an Arm's.
# shellcheck disable=SC2317 # `check` calls the tests
source tests/install/lib.sh
patience=500
cache=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/verbline-lab}/aarch64
sysroot=$cache/root cross=$work/cross
libraries=(libibverbs-dev librdmacm-dev libssl-dev libmicrohttpd-dev libtirpc-dev)
qemu=(qemu-aarch64 -L "$sysroot")

# With apt's state in a folder of our own, this machine gets no second architecture.
fetch_libraries() {
    local link apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o "Dir::State=$cache" -o "Dir::State::status=$cache/status" -o "Dir::Cache=$cache"
        -o Debug::NoLocking=1)
    rm -rf "$cache"
    mkdir -p "$cache"/{lists,archives}/partial && touch "$cache/status" || exit
    exits 0 "${apt[@]}" update
    exits 0 "${apt[@]}" install --download-only --no-install-recommends "${libraries[@]}"
    # pkg-config follows libmicrohttpd through GnuTLS to nettle.
    find "$cache/archives" \( -name 'lib*.deb' -o -name 'nettle-dev*.deb' \) \
        -exec dpkg-deb -x {} "$sysroot" \;
    find "$sysroot" -lname '/*' | while read -r link; do
        ln -sfn "$sysroot$(readlink "$link")" "$link"
    done
    rm -rf "$cache"/{lists,archives,*.bin} && echo "${libraries[*]}" >"$cache/done"
}

cross_compiles() {
    grep -qsFx "${libraries[*]}" "$cache/done" || fetch_libraries
    export PKG_CONFIG_SYSROOT_DIR=$sysroot
    export PKG_CONFIG_LIBDIR=$sysroot/usr/lib/aarch64-linux-gnu/pkgconfig
    exits 0 cmake -S "$top" -B "$cross" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_SYSROOT="$sysroot" -DVERBLINE_WERROR=ON
    exits 0 cmake --build "$cross" --target verbline_{9p,rpc,command} unit conformance
    exits 0 readelf -h "$cross/verbline"
    has client.out AArch64
}

as_aarch64() {
    exec "${qemu[@]}" "$cross/verbline" "${@:2}"
}

talks_to_this_machine_over_shm() {
    transfer 127.0.0.1:0 shm as_aarch64 plainly
}

talks_to_this_machine_over_tcp() {
    transfer tcp://127.0.0.1:0 tcp plainly as_aarch64
}

check cross_compiles
[ $failures = 0 ] || finish
check talks_to_this_machine_over_{shm,tcp}
"${qemu[@]}" "$cross/tests/unit" || failures=1
# These connect thousands of times.
left_out='teardown_*|memory_stays_flat_*'
# qemu-user has a thread of its own, lacks process_vm_readv, and ignores MADV_REMOVE.
left_out+='|fork_child_can_drop_every_*|loop_close_frees_all_*'
left_out+='|region_of_ordinary_memory_is_read_*|memory_of_an_idle_ring_returns'
"${qemu[@]}" "$cross/tests/conformance" shm "${2:-!($left_out)}" || failures=1
finish
