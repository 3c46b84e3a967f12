#!/usr/bin/env bash
# Checks that each layer uses only those below it.
status=0

# none NAME: standard input lists the offending lines.
none() {
    local found
    found=$(cat)
    if [ -z "$found" ]; then
        echo "ok $1"
    else
        echo "FAIL $1: ${found//$'\n'/; }"
        status=1
    fi
}

# search PATTERN FOLDER...: a missing folder is reported too, so that a rename is noticed.
search() {
    grep -rnE --include='*.[ch]' "$@" 2>&1
}

includes() {
    search "^# *include *[\"<](\.\./)*(src/)?($1)/" "${@:2}"
}

none base_includes_nothing_above < <(includes 'path|proto|conn' src/base)
none paths_include_nothing_above < <(includes 'proto|conn' src/path)
none proto_includes_nothing_above < <(includes 'conn|path/[a-z]+' src/proto)
none users_include_public_headers_only < <(includes 'base|path|proto|conn' cli examples include)
none proto_makes_no_system_call < <(search \
    '(^|[^_.>[:alnum:]])(read|write|send|recv|sendmsg|recvmsg|poll|clock_gettime|getrandom)\(' src/proto)
none verbs_stay_in_their_folder < <(search '\b(ibv|rdma)_[a-z_]+\(|<(infiniband|rdma)/' \
    src cli examples include | grep -v '^src/path/verbs/')
none library_never_exits_or_prints < <(search \
    '(^|[^_.>[:alnum:]])(exit|_exit|abort|assert|printf|fprintf|puts|perror)\(' src)
exit $status
