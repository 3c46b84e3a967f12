#!/usr/bin/env bash
# A Dask job on two lab hosts, of which A has the scheduler, and each has a worker:
#
#   tools/lab --pair 'tests/python/pair.sh BUILD a' 'tests/python/pair.sh BUILD b'
[ -e /run/lab/boot ] || { echo "FAIL pair: only the lab may run it" && exit 1; }
export PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$1/python
scheduler=verbline://198.51.100.1:8786
# An emulated processor takes long to start Python.
export DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=300s DASK_DISTRIBUTED__COMM__VERBLINE__TIMEOUT_MS=60000

log=$(/usr/bin/python3 "$(dirname "$0")/dask/host.py" "$2" $scheduler 2>&1)
status=$?
if [ $status != 0 ]; then
    tail -n 30 <<<"$log"
    echo "FAIL dask_job_on_two_hosts: host $2 ended with status $status"
elif [ "$2" = b ]; then
    echo 'ok dask_job_on_two_hosts'
fi
