#!/usr/bin/env bash
# RPCSEC_GSS in a realm of its own, on loopback: kerberos.sh BUILD_DIR TARGETS [NAME...]
set -u
tests=$1/tests/rpc/rpc_gss_tests
if [ ! -x "$tests" ] || ! programs=$("$(dirname "$0")/fetch-kdc" --cached); then
    echo "skip kerberos: it needs libkrb5-dev and tests/rpc/fetch-kdc"
    exit 0
fi
libraries=$(echo "$programs"/usr/lib/*-linux-gnu*)
work=$(mktemp -d) kdc=''
trap '[ -z "$kdc" ] || kill "$kdc"; rm -rf "$work"' EXIT
# An address where no other run takes the port.
address=127.$((128 + ($$ >> 16))).$(($$ >> 8 & 255)).$(($$ & 255)):8888

cat >"$work/krb5.conf" <<END
[libdefaults]
    default_realm = VERBLINE.TEST
    dns_lookup_kdc = false
    dns_lookup_realm = false
    dns_canonicalize_hostname = false
    qualify_shortname = ""
[realms]
    VERBLINE.TEST = {
        kdc = $address
        kdc_listen = $address
        kdc_tcp_listen = $address
        database_name = $work/principals
        key_stash_file = $work/stash
    }
[domain_realm]
    localhost = VERBLINE.TEST
[dbmodules]
    db_module_dir = $libraries/krb5/plugins/kdb
[logging]
    default = FILE:$work/log
END
export KRB5_CONFIG=$work/krb5.conf KRB5_KDC_PROFILE=$work/krb5.conf KRB5CCNAME=$work/tickets \
    KRB5_KTNAME=$work/server.keys KRB5_CLIENT_KTNAME=$work/client.keys KRB5RCACHEDIR=$work

tool() {
    LD_LIBRARY_PATH=$libraries exec "$programs/usr/sbin/$1" "${@:2}" >>"$work/log" 2>&1
}

give_up() {
    echo "FAIL kerberos: $(tail -n 5 "$work/log" | tr '\n' ' ')"
    exit 1
}

(tool kdb5_util create -s -P "$RANDOM$RANDOM") || give_up
(tool kadmin.local) <<END || give_up
addprinc -randkey user
addprinc -randkey probe/localhost
ktadd -k $KRB5_CLIENT_KTNAME user
ktadd -k $KRB5_KTNAME probe/localhost
END
tool krb5kdc -n &
kdc=$!
until grep -q 'commencing operation' "$work/log"; do
    kill -0 $kdc 2>/dev/null || give_up
    sleep 0.05
done
"$tests" "${@:2}"
