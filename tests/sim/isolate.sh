#!/usr/bin/env bash
# Cuts the library off from the machine: isolate.sh OUT.o OUT.c OBJECT...
#
# Every function that the objects import, unless it only computes, is renamed to sim_NAME. So a call
# that the fabric does not simulate fails to link, and none can reach the real network.
# OUT.c lists the library's variables, of which each simulated process has a copy of its own.
set -euo pipefail
object=$1 table=$2
shift 2

pure='(__)?(mem(cpy|move|set|cmp|chr|mem)|str[a-z]+|v?snprintf|explicit_bzero)(_chk)?|bcmp'
pure+='|__popcountdi2|__isoc23_strto[a-z]+|[hn]to[hn][ls]|inet_(ntop|pton)|gai_strerror|getnameinfo|sigfillset'
pure+='|__(errno|ctype|tls|stack_chk|[a-z]*san|sanitizer|sancov|start|stop|gcov|cmsg|aarch64)_.*|_GLOBAL_.*'
pure+='|__sigsetjmp|__pthread_((un)?register_cancel|unwind_next)'
pure+='|(SSL|BIO|ERR|EVP|OPENSSL|CRYPTO|TLS)_.*|HMAC'
watched='strdup|SSL_(CTX_)?new|SSL_free|SSL_export_keying_material|BIO_meth_new'

echo 'SECTIONS { library_state 0 : { *(.data .data.rel .data.rel.local .bss) } }' >"$object.ld"
# The loader stays out, so that each call of rdma-core's is an import again, under its own name.
objects=()
# So do the file for verbline ps and a daemon's signals, which the fabric does without.
for each; do [[ $each == */@(device/loader|base/ps_file|call/daemon).c.o ]] || objects+=("$each"); done
ld -r -T "$object.ld" -o "$object" "${objects[@]}"
nm -u "$object" | sed -nE 's/.* vbl_call_(.*)/vbl_call_\1 \1/p' >"$object.names"
objcopy --redefine-syms="$object.names" "$object"
nm -u "$object" | sort -u | awk -v pure="^($pure)$" -v watched="^($watched)$" \
    '$2 !~ pure || $2 ~ watched { print $2, "sim_" $2 }' >"$object.names"
objcopy --redefine-syms="$object.names" "$object"
{
    echo 'const unsigned long library_variables[][2] = {'
    objdump -t "$object" | awk '/ O library_state/ && $NF !~ /^(__|\.|test\.)/ { print "{0x" $1 ", 0x" $5 "}," }'
    echo '{0, 0}};'
} >"$table"
