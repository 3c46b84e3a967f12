#!/usr/bin/env bash
# What one boot of the lab runs: guest.sh BUILD_DIR NFS_PROGRAMS short|long
[ -e /run/lab/boot ] || exit 1
here=$(dirname "$0") ip=198.51.100.1 status=0

targets=rdma
[ "$3" = short ] || [ -d /sys/module/siw ] || targets+=,oob
"$1/tests/rpc/rpc_tests" "$targets@$ip" || status=1
"$here/programs.sh" "$1" $ip "$3" || status=1
"$here/nfs.sh" "$@" || status=1
exit $status
