#!/usr/bin/env bash
# What ./dev demo runs: demo.sh BUILD
# shellcheck disable=SC2317 # `run` calls the test
source tests/cli/lib.sh
top=$PWD

demo() {
    exits 0 env VERBLINE_RUN_REPORT="$PWD/report" "$top/tools/demo" "$build"
    has client.out '^256 MiB arrived intact$'
    has client.out '^The same Redis was [0-9]+\.[0-9] times as fast'
    has report '"promoted": 50,'
}

run demo demo
finish
