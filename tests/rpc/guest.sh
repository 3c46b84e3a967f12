#!/usr/bin/env bash
# The library and its example on the lab's device: guest.sh BUILD_DIR short|long
[ -e /run/lab/boot ] || exit 1
here=$(dirname "$0") ip=198.51.100.1 status=0

if [ "$2" = short ] && [ -d /sys/module/siw ]; then
    # What depends on the device: transfers, keys, posted receives and hanging up.
    exec "$1/tests/rpc/rpc_tests" rdma@$ip 'stale_dma_*' 'a_flood_*' 'payloads_*' '*_segments*' \
        '*_credits*' 'a_closing_server_*' 'a_late_long_*' '*_cannot_be_read_*'
fi

targets=rdma tests=()
if [ "$2" = short ]; then
    # Less those that the host or Soft-iWARP covers, and the second sweep.
    others='refusals_*|clnt_control_*|threads_*|handlers_*|a_child_*|a_callback_*|no_call_*'
    tests=("!($others|nobody_*|payloads_*|the_smaller_*)")
elif [ ! -d /sys/module/siw ]; then
    targets+=,oob
fi
"$1/tests/rpc/rpc_tests" "$targets@$ip" "${tests[@]}" || status=1
"$here/programs.sh" "$1" $ip "$2" || status=1
exit $status
