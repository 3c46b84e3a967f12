#!/usr/bin/env bash
# Checks that each layer uses only those below it, and keeps to its job: tests/layers.sh BUILD
status=0
tests/cycles.py "${1:-build}" || status=1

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

core=(src/{api,base,call,common,conn,dial,framing,link,listen,options,path,proto,rma,transport})
inside=$(printf '%s\n' "${core[@]#src/}" | grep -vx common | paste -sd '|')

includes() {
    search "^# *include *[\"<](\.\./)*(src/)?($inside)/" "$@"
}

none core_includes_no_protocol < <(search '^# *include *["<]([./]*(src/)?(ninep|rpc)/|verbline/(9p|rpc))' \
    "${core[@]}" include/verbline/verbline.h)
none protocols_include_the_public_core_header_only < <(includes src/{ninep,rpc})
none protocols_keep_apart < <(search '^# *include.*[/"<]rpc[/.]' src/ninep include/verbline/9p.h
    search '^# *include.*(ninep/|9p\.h)' src/rpc include/verbline/rpc.h)
none calls_use_connections_by_the_public_header_only < <(includes src/call |
    grep -vE '"(call/|base/(error|fork|helper|thread|util)\.h)')
none users_include_public_headers_only < <(includes cli examples include python
    search '^# *include *"([./]*src/|(ninep|rpc)/)' cli examples include python)
none proto_makes_no_system_call < <(search \
    '(^|[^_.>[:alnum:]])(read|write|send|recv|sendmsg|recvmsg|poll|clock_gettime|getrandom)\(' src/proto)
none verbs_stay_in_their_folder < <(search '\b(ibv|rdma)_[a-z_]+\(|<(infiniband|rdma)/' \
    src cli examples include | grep -v '^src/path/verbs/')
# verbline run is no library to its program: it has -v, and stands in for _exit.
none library_never_exits_or_prints < <(search \
    '(^|[^_.>[:alnum:]])(exit|_exit|abort|assert|printf|fprintf|puts|perror)\(' src |
    grep -v '^src/run/')
none only_the_log_uses_standard_streams < <(search '\b(std(out|err)|STD(OUT|ERR)_FILENO)\b' src |
    grep -vE '^src/(base/log\.c:|run/)')
none only_framings_ask_whether_it_is_raw < <(search '(->|\.)raw\b|VBL_FRAMING_RAW|vbl_raw_' \
    src/{api,conn,dial,link,listen,rma})
none only_the_table_names_a_transport < <(search '\bVBL_(SHM|RDMA|TCP)\b|path/drivers\.h' \
    src/{conn,dial,framing,link,listen,rma} | grep -v '^src/listen/adopt\.c:')
none each_part_of_a_connection_has_one_writer < <(
    for part in status params diag links tx send rx events failover confirm watchdog budget tasks rails; do
        search "conn->$part(\.[a-z_.]+)?( [-+|&]?= |\+\+|--)" "${core[@]}" |
            grep -vE "^src/conn/$part\.[ch]:"
    done)
exit $status
