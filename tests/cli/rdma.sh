#!/usr/bin/env bash
# Tests the command and the examples on one machine with an RDMA device: rdma.sh BUILD_DIR IP
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

host=${2:?the second argument is the address of the RDMA device}
[[ $host != *:* ]] || host=[$host]
rdma=rdma://$host:0
best=$host:0

# rises SERVER_AND_CLIENT_WAY
rises() {
    transfer "$best" rdma "$1"
    has client.log 'connected via rdma .* on [a-z]'
}

# falls_to_tcp SERVER_WAY CLIENT_WAY REGEX: both ends know why, whichever had the fault.
falls_to_tcp() {
    why=$3 transfer "$best" tcp "$1" "$2"
    has client.log "^  not rdma: .*$3"
    has server.log "^  not rdma: .*$3"
}

# refuses_rdma CLIENT_WAY REGEX. With an hour to connect, only a prompt failure ends this test.
refuses_rdma() {
    serve listen "$rdma" --echo
    exits 1 "$1" "$verbline" connect "$address" --timeout 60m
    has client.log "$2"
}

listener_without_device() {
    exits 1 without_device_files "$verbline" listen "$rdma"
    has client.log "$no_device"
    start /dev/null server.out without_device_files "$verbline" listen "$best" --echo
    await server.log "^  without rdma: .*$no_device" "$server"
    exits 1 "$verbline" connect "rdma://$address"
    has client.log "$no_rdma_listener"
    exits 1 env VERBLINE_PATHS=rdma "$verbline" connect "$address"
    has client.log "$no_device"
}

# Queue pairs are then exchanged over TCP, which iWARP cannot do.
only_libibverbs() {
    exits 1 without_librdmacm "$verbline" doctor
    if grep -q ': iWARP, ' client.out; then
        falls_to_tcp without_librdmacm without_librdmacm 'install librdmacm1'
    else
        rises without_librdmacm
    fi
}

doctor_lists_the_device() {
    exits 0 with_8m_locked "$verbline" doctor
    has client.out '^device .* port 1: .*MTU [1-9].*/dev/infiniband/uverbs[0-9]+ is accessible'
    has client.out '^  GID [0-9]+: '
    has client.out '^  driver [a-z0-9_]+, firmware '
    has client.out '^  (uses|goes without) xrc: .'
    has client.out '^locked-memory limit: 8192 KiB$'
    exits 0 "$verbline" doctor --json
    has client.out '"driver": "[a-z].*"features": \[\{"name": "inline", "used": [tf].*"reason": "[a-z]'
    has client.out '"mtu": [1-9].*"gids": \[\{"index".*"rdma_ready": true'
}

doctor_names_the_faults() {
    exits 1 without_device_files "$verbline" doctor
    has client.out 'rdma_cm is not accessible'
    has client.out 'cure: .*--device /dev/infiniband'
    exits 1 with_64k_locked "$verbline" doctor
    has client.out 'cure: .*ulimit -l'
}

doctor_tries_each_path() {
    serve listen "$best" --echo "${patient[@]}"
    exits 0 "$verbline" doctor "$address" "${patient[@]}"
    doctor_says shm 'works: '
    doctor_says rdma 'works on .+: a message of 1048576 bytes'
    doctor_says tcp 'works: '
    exits 0 with_64k_locked "$verbline" doctor "$address" "${patient[@]}"
    doctor_says rdma "stops at .+: .*$low_limit"
    doctor_says tcp 'works: '
}

# One device is enough, and the host's suite has the other paths.
selftest_passes() {
    local device
    device=$("$verbline" doctor | sed -n 's/^device \([^ ]*\) port .*, active, .*/\1/p' | head -n 1)
    VERBLINE_RDMA_DEVICE=$device exits 0 unprivileged 8192 env VERBLINE_PATHS=rdma \
        "$verbline" selftest --time 100ms --timeout 60s
    selftest_passed "rdma-cm on $device port 1"
    has client.out '^  read bandwidth: .* direct$'
    grep -q "^device $device .*iWARP" client.out || selftest_passed "oob on $device port 1"
    has client.out "^xrc on $device port 1: (passed|not available: .*XRC)"
    has client.out '^  driver [a-z].*, firmware '
    has client.out '^  uses read_depth'
    has_no_address
}

run selftest selftest_passes
run file_over_rdma transfer "$rdma" rdma
run file_rises_to_rdma rises without_shm
run echo echoes "$rdma" rdma
run bench benchmarks "$rdma" rdma
run examples examples "$rdma" rdma
run full_disk_of_server sender_hears_of full_disk server "$rdma"
run failing_close_of_client sender_hears_of failing_close client "$rdma"
run listener_hidden_means_tcp falls_to_tcp without_device_files without_shm "$no_device"
run dialler_hidden_means_tcp falls_to_tcp without_shm without_device_files "$no_device"
run listener_hidden_fails_rdma listener_without_device
run dialler_hidden_fails_rdma refuses_rdma without_device_files "$no_device"
run no_libibverbs_means_tcp falls_to_tcp without_shm without_libibverbs 'install libibverbs1'
run no_libibverbs_fails_rdma refuses_rdma without_libibverbs 'install libibverbs1'
run only_libibverbs only_libibverbs
run listener_64k_locked_means_tcp falls_to_tcp with_64k_locked without_shm "$low_limit"
run dialler_64k_locked_means_tcp falls_to_tcp without_shm with_64k_locked "$low_limit"
run dialler_64k_locked_fails_rdma refuses_rdma with_64k_locked "$low_limit"
run 8m_locked_gets_rdma rises with_8m_locked
for test in doctor_lists_the_device doctor_names_the_faults doctor_tries_each_path; do
    run $test $test
done
finish
