#!/usr/bin/env bash
# Tests --metrics: metrics.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

promtool=$(command -v promtool || "$(dirname "$0")/fetch-promtool") ||
    { echo "FAIL setup: promtool cannot be had" && exit 1; }
names=$build/tests/cli/names

# watched ARGUMENT...: as `serve`, and sets $url and $port.
watched() {
    serve "$@" --metrics "${at:-127.0.0.1:0}"
    url=$(sed -n 's/^metrics on //p' server.log)
    port=${url##*:} && port=${port%/*}
}

# The answer is 503 if the server's loop is held up for 3 s, and curl then tries again.
get() {
    curl -sS -g --noproxy '*' -m 20 --retry 2 "$@"
}

scrape() {
    get -f "$url" >page || exit 1
    "$promtool" check metrics <page || exit 1
}

shows() {
    grep -Fxq -- "verbline_$1" page || die "no 'verbline_$1' in: $(grep -v '^#' page | head -n 24)"
}

stops() {
    kill -TERM "$server"
    ends 0 "$server" server.log
}

# counts SERVER...: the figures are those of the traffic.
counts() {
    watched "$@" 127.0.0.1:0
    scrape
    shows 'messages_received_total 0'
    for _ in 1 2 3 4; do exits 0 "$verbline" ping "$address" -c 3 --size 100; done
    scrape
    shows 'messages_received_total 12'
    shows 'messages_sent_total 12'
    shows 'received_bytes_total 1200'
    shows 'sent_bytes_total 1200'
    stops
}

counts_a_pipe() {
    watched listen 127.0.0.1:0
    { printf hello && exec sleep 60; } | "$verbline" connect "$address" 2>client.log &
    await server.out hello "$server"
    scrape
    shows 'received_bytes_total 5'
}

counts_rails_and_loans() {
    watched bench serve 127.0.0.1:0
    exits 0 "$verbline" bench latency "$address" --size 64KiB --lend --time 1ms
    "$verbline" bench read "tcp://$address" --rails 3 --time 60m 2>client.log &
    for _ in {1..300}; do
        scrape
        ! grep -qx 'verbline_extra_rails 2' page || break
        sleep 0.1
    done
    shows 'extra_rails 2'
    has page '^verbline_lent_bytes_total [1-9]'
}

counts_both_sides_of_forward() {
    serve listen tcp://127.0.0.1:0 --echo
    mv server.log target.log
    watched forward tcp://127.0.0.1:0 "$address"
    "$names" "$address" 1 n 2>names.log &
    await names.log '^up' $!
    scrape
    shows 'messages_sent_total 2'
    shows 'path_connections{path="tcp"} 2'
    stops
}

counts_the_sides_of_forward_apart() {
    start <(printf 12345) target.out "$verbline" listen tcp://127.0.0.1:0
    local target=$server
    mv server.log target.log
    watched forward tcp://127.0.0.1:0 "$address"
    exits 0 "$verbline" connect "$address" < <(printf abc)
    ends 0 "$target" target.log
    exits 1 "$verbline" connect "$address"
    scrape
    shows 'forward_received_bytes_total{side="client"} 3'
    shows 'forward_sent_bytes_total{side="client"} 5'
    shows 'forward_sent_bytes_total{side="target"} 3'
    shows 'forward_received_bytes_total{side="target"} 5'
    shows 'forward_opened_total{side="client"} 2'
    shows 'forward_errors_total{side="client"} 0'
    shows 'forward_errors_total{side="target"} 1'
    stops
}

counts_9p() {
    mkdir -m 755 tree && head -c 100000 "$up" >tree/file && chmod 644 tree/file
    watched 9p serve tree --listen tcp://127.0.0.1:0
    exits 0 "$verbline" 9p cat "$address" /file
    scrape
    has page '^verbline_sent_bytes_total 100[0-9]{3}$'
    exits 1 "$verbline" 9p cat "$address" /missing
    scrape
    shows '9p_operations_total{op="attach"} 2'
    shows '9p_errors_total{op="attach"} 0'
    shows '9p_errors_total{op="walk"} 1'
    shows '9p_latency_seconds_bucket{op="attach",le="+Inf"} 2'
    shows '9p_latency_seconds_count{op="attach"} 2'
    has page '^verbline_9p_latency_seconds_sum\{op="read"\} [1-9][0-9]*e-9$'
    stops
}

escapes_what_peers_say() {
    watched listen 127.0.0.1:0 --echo
    VERBLINE_PATHS=tcp "$names" "$address" 1 $'a"} 1\n\\\xff\e' 2>names.log &
    await names.log '^up' $!
    scrape
    local labels='host="127.0.0.1",node="a\"} 1\\x0a\\\\xff\\x1b0",path="tcp"'
    shows "peer_connections{$labels,why_not_rdma=\"dialler: VERBLINE_PATHS leaves it out\"} 1"
}

# The longest labels that a node's name can make, from more peers than are listed.
lists_256_peers() {
    watched listen tcp://127.0.0.1:0 --echo --threads 2
    "$names" "$address" 300 "$(printf '\x01%.0s' {1..61})" 2>names.log &
    await names.log '^up' $!
    scrape
    [ "$(grep -c '^verbline_peer_connections{' page)" = 256 ] || die 'not 256 peers'
    shows 'path_connections{path="tcp"} 300'
    shows 'unlisted_connections 44'
}

answers_with() {
    [ "$(get -o body -w '%{http_code}' "${@:2}")" = "$1" ] || die "not $1 for ${*:2:2}: $(<body)"
}

refuses_other_requests() {
    watched listen 127.0.0.1:0 --echo
    answers_with 404 "${url%metrics}"
    has body /metrics
    answers_with 404 "${url}2"
    answers_with 405 "$url" -d x
    answers_with 431 "$url" -H "Filler: $(printf '%020000d' 0)"
    answers_with 200 "$url?name=x"
    answers_with 200 "$url" --head
    has body '^Content-Type: text/plain; version=0.0.4'
}

# Clients that send nothing, or half a request, keep out neither a scraper nor the traffic.
outlasts_idle_clients() {
    local i fd before
    watched listen 127.0.0.1:0 --echo
    before=$(descriptors "$server")
    for i in {1..60}; do
        exec {fd}<>"/dev/tcp/127.0.0.1/$port"
        ((i % 2)) || printf 'GET /met' >&"$fd"
    done
    scrape
    [ "$(descriptors "$server")" -le $((before + 16)) ] || die 'it keeps more than 16 clients'
    exits 0 "$verbline" ping "$address" -c 1
    stops
}

# The time limit is for the whole request, however often a part of it comes.
drops_a_slow_client() {
    local fd began=$SECONDS
    watched listen 127.0.0.1:0 --echo
    exec {fd}<>"/dev/tcp/127.0.0.1/$port"
    printf 'GET /metrics HTTP/1.1\r\n' >&"$fd"
    until read -rt 0 -u "$fd"; do
        ((SECONDS - began < 30)) || die 'it keeps a slow client'
        printf 'More: soon\r\n' >&"$fd"
        sleep 1
    done
    ((SECONDS - began >= 10)) || die 'it drops a client early'
    scrape
}

takes_these_addresses() {
    for at in localhost:0 ' http://127.0.0.1:0/metrics ' 127.0.0.1:0/; do
        VERBLINE_PATHS=shm watched listen "shm://verbline-metrics-$$" --echo
        answers_with 200 "$url"
        stops
    done
}

refuses_bad_addresses() {
    local bad
    for bad in 9471 localhost localhost: 127.0.0.1:65536 ::1:9471 rdma://127.0.0.1:0 127.0.0.1:0x; do
        exits 2 "$verbline" listen 127.0.0.1:0 --metrics "$bad"
        has client.log 'metrics takes HOST:PORT'
    done
    exits 2 "$verbline" ping 127.0.0.1:1 --metrics 127.0.0.1:0
    watched listen 127.0.0.1:0 --echo
    exits 1 "$verbline" listen 127.0.0.1:0 --metrics "127.0.0.1:$port"
    has client.log "cannot serve metrics on 127.0.0.1:$port: Address already in use"
}

run counts_echo counts listen --echo
run counts_threads counts listen --echo --threads 3
run counts_bench counts bench serve
for test in counts_a_pipe counts_rails_and_loans counts_both_sides_of_forward counts_9p \
    counts_the_sides_of_forward_apart \
    escapes_what_peers_say lists_256_peers refuses_other_requests outlasts_idle_clients \
    drops_a_slow_client takes_these_addresses refuses_bad_addresses; do
    run $test $test
done
finish
