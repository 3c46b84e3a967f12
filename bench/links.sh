#!/usr/bin/env bash
# Reads a batch over one and over two links of the same rate, between two lab hosts:
#   links.sh BUILD a|b RATE ROUNDS
# Each link is Soft-RoCE, and netem holds it to RATE.
# B prints the result of each run as JSON.
[ -e /run/lab/boot ] || exit 1
set -euo pipefail

verbline=$1/verbline
for link in lab0 lab1; do tc qdisc replace dev $link root netem rate "$3"; done
[ "$2" = b ] || exec "$verbline" bench serve 0.0.0.0:7471

for _ in {1..60}; do
    ! "$verbline" ping tcp://198.51.100.1:7471 -c 1 >/dev/null 2>&1 || break
    sleep 0.5
done
for ((round = 0; round < $4; round++)); do
    for rails in 1 2; do
        "$verbline" bench read rdma://198.51.100.1:7471 --rails $rails --ranges 512 --size 16KiB \
            --time 1s --json
    done
done
