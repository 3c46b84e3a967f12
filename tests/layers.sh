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
none core_includes_no_protocol < <(search '^# *include *["<]([./]*(src/)?(ninep|rpc)/|verbline/(9p|rpc))' \
    src/{base,path,proto,conn} include/verbline/verbline.h)
none protocols_include_the_public_core_header_only < <(includes 'base|path|proto|conn' src/{ninep,rpc})
none protocols_keep_apart < <(search '^# *include.*[/"<]rpc[/.]' src/ninep include/verbline/9p.h
    search '^# *include.*(ninep/|9p\.h)' src/rpc include/verbline/rpc.h)
none users_include_public_headers_only < <(includes 'base|path|proto|conn' cli examples include
    search '^# *include *"([./]*src/|(ninep|rpc)/)' cli examples include)
none proto_makes_no_system_call < <(search \
    '(^|[^_.>[:alnum:]])(read|write|send|recv|sendmsg|recvmsg|poll|clock_gettime|getrandom)\(' src/proto)
none verbs_stay_in_their_folder < <(search '\b(ibv|rdma)_[a-z_]+\(|<(infiniband|rdma)/' \
    src cli examples include | grep -v '^src/path/verbs/')
none library_never_exits_or_prints < <(search \
    '(^|[^_.>[:alnum:]])(exit|_exit|abort|assert|printf|fprintf|puts|perror)\(' src)
none only_the_log_uses_standard_streams < <(search '\b(std(out|err)|STD(OUT|ERR)_FILENO)\b' src |
    grep -v '^src/base/log\.c:')
exit $status
