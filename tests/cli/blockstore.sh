#!/usr/bin/env bash
# Kills and restarts the nodes of the example block store under load: blockstore.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

store=$build/examples/blockstore client=$build/examples/blockstore_client
addresses=() pids=()

# start_nodes NUMBER...
start_nodes() {
    local node
    for node; do
        : >"node$node.log"
        "$store" "disk$node" "$node" "${addresses[@]}" 2>"node$node.log" &
        pids[node]=$!
        await "node$node.log" '^listening on ' $!
    done
}

# kill_nodes NUMBER...: none may have ended by itself.
kill_nodes() {
    local node
    for node; do kill -KILL "${pids[node]}"; done
    for node; do ends 137 "${pids[node]}" "node$node.log" 2>/dev/null; done
}

# Each node has a loopback address of its own, so that nobody takes its port while it is down.
start_cluster() {
    local node
    for node in 0 1 2; do
        serve listen "${1}127.74.71.$((node + 1)):0" --echo
        addresses[node]=$address
        kill "$server" && wait "$server"
        mkdir "disk$node"
    done
    start_nodes 0 1 2
}

# read_block NODE BLOCK
read_block() {
    "$client" get "${addresses[$1]}" "$2" | tr -d '\0'
}

# write_on FIRST_BLOCK NODE: puts rising numbers, four to a block, and lists those acknowledged.
# A put that failed may take effect at any time, so its block is left alone afterwards.
write_on() {
    local block=$1 value=0
    until [ -e stop ]; do
        ((++value))
        if "$client" put "${addresses[$2]}" "$block" <<<"$value" 2>/dev/null; then
            echo "$block $value" >>"acknowledged$2"
            ((value % 4)) || ((block++))
        else
            ((block++))
            sleep 0.02
        fi
    done
}

# await_writes NODE...: until each has acknowledged some more.
await_writes() {
    local node wanted
    for node; do
        wanted=$(($(wc -l <"acknowledged$node") + 4))
        until [ "$(wc -l <"acknowledged$node")" -ge "$wanted" ]; do sleep 0.01; done
    done
}

# nothing_lost NODE LIST: a block holds its last acknowledged number, or the one put that followed.
nothing_lost() {
    local block value got
    while read -r block value; do
        got=$(read_block "$1" "$block")
        [ "$got" = "$value" ] || [ "$got" = $((value + 1)) ] ||
            die "block $block has '$got' on node $1, but $value was acknowledged"
    done < <(awk '{ last[$1] = $2 } END { for (block in last) print block, last[block] }' "$2")
}

# In each round one node restarts, another goes down, and then the last two die together. The first
# reads do without the leader of most writes, because a read repairs what it finds.
no_write_is_lost() {
    local round node writers leader second third
    start_cluster "$1"
    for round in 0 1 2 3 4 5; do
        leader=$((round % 3)) second=$(((round + 1) % 3)) third=$(((round + 2) % 3))
        writers=()
        rm -f stop
        touch acknowledged{0,1,2}
        for node in "$leader"{,,,} "$second" "$third"; do
            write_on $(((round * 6 + ${#writers[@]}) * 1000000)) "$node" &
            writers+=($!)
        done
        await_writes "$leader"
        kill_nodes "$second"
        await_writes "$leader"
        start_nodes "$second"
        kill_nodes "$third"
        await_writes "$second" "$leader"
        kill_nodes "$second" "$leader"
        touch stop
        wait "${writers[@]}"

        start_nodes "$second" "$third"
        nothing_lost "$third" "acknowledged$leader"
        start_nodes "$leader"
        cat acknowledged? >>all && rm acknowledged?
    done
    kill_nodes 0
    nothing_lost 1 all
}

needs_a_majority() {
    start_cluster ''
    exits 0 "$client" put "${addresses[0]}" 7 <<<old
    kill_nodes 1 2
    exits 124 timeout 1 "$client" put "${addresses[0]}" 8 <<<alone
    exits 124 timeout 1 "$client" get "${addresses[0]}" 7
    "$client" put "${addresses[0]}" 7 <<<new &
    local waiting=$!
    start_nodes 1
    wait "$waiting" || die "the put did not go on when a second node came back"
    kill_nodes 0
    start_nodes 2
    [ "$(read_block 2 7)" = new ] || die "node 2 missed the put, and did not catch up"
}

# Node 0 has a full pipe for a log, and then one with no reader. It is needed for a majority.
outlives_its_log() {
    start_cluster ''
    kill_nodes 0 1 2
    mkfifo log
    "$store" disk0 0 "${addresses[@]}" 2>log &
    exec 3<log
    read -r _ <&3
    dd if=/dev/zero of=log oflag=nonblock bs=1 2>/dev/null
    start_nodes 1 3<&-
    exits 0 "$client" put "${addresses[0]}" 7 <<<full
    exec 3<&-
    kill_nodes 1
    start_nodes 2
    exits 0 "$client" put "${addresses[0]}" 7 <<<gone
}

run outlives_its_log outlives_its_log
run needs_a_majority needs_a_majority
run no_write_is_lost_over_tcp no_write_is_lost tcp://
run no_write_is_lost_over_shm no_write_is_lost ''
finish
