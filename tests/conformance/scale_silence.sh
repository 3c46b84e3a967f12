#!/usr/bin/env bash
# Idle RDMA connections share a watch, and must all notice a silent peer: scale_silence.sh BUILD_DIR
# It needs Soft-iWARP, because Soft-RoCE's packets within a host pass no firewall.
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] || exit 1
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

# count_losses LOG WANTED
count_losses() {
    local tries
    for ((tries = 0; tries < 150; tries++)); do
        [ "$(grep -c 'lost the rdma path: .*stopped answering' "$1")" != "$2" ] || return 0
        sleep 0.1
    done
    die "not $2 losses in $1: $(cat "$1")"
}

# Taking turns alone, the 30 would need half a minute.
all_notice() {
    serve bench serve rdma://198.51.100.1:7471 --liveness 3s
    "$verbline" bench latency "$address" --idle 30 --liveness 3s --time 60m --timeout 60s \
        >client.out 2>client.log &
    await client.log '^connected via rdma' $!
    sleep 4
    ! grep 'lost the' client.log server.log || exit 1
    nft -f - <<'RULES' || exit 1
table inet silence {
    chain in {
        type filter hook input priority 0
        tcp dport 7471 drop
        tcp sport 7471 drop
    }
}
RULES
    count_losses client.log 31
    count_losses server.log 31
    nft delete table inet silence
}

run idle_connections_all_notice_a_silent_peer all_notice
finish
