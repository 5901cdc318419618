#!/bin/sh
# setup puts its own values in place of this paragraph.
pods_address='' table=''

# The service manager runs `start [UID]` once firsthop listens, and `stop` once it has ended.
set -eu
PATH=$PATH:/usr/sbin:/sbin
hint=/run/motd.d/firsthop

fail() {
    echo "$*" >&2
    exit 1
}

# Tells the log, and whoever logs in next.
tell() {
    mkdir -p "${hint%/*}"
    echo "$1, so connections are not redirected to the corporate proxy. Run: firsthop doctor" |
        tee "$hint" >&2
}

load_table() {
    user=${1:-$(awk '$1 == "Uid:" { print $2 }' "/proc/${MAINPID:?}/status")}
    # The table leaves that user's connections alone.
    [ "$user" != 0 ] || return 1
    { echo "define daemon = $user" && cat "$table"; } | nft -f -
}

drop_table() {
    if [ -n "$table" ] && nft list table inet firsthop >/dev/null 2>&1; then
        nft delete table inet firsthop
    fi
}

has_address() {
    [ -n "$pods_address" ] && ip address show dev lo 2>/dev/null | grep -qF " $pods_address "
}

case $1 in
start)
    # It stays while firsthop is stopped, so that pods are refused and not routed elsewhere.
    if [ -n "$pods_address" ] && ! has_address; then
        ip address add "$pods_address" dev lo scope host
    fi
    rm -f "$hint"
    if [ -n "$table" ] && ! load_table "${2:-}"; then
        tell "firsthop's nftables table could not be loaded"
        exit 1
    fi
    ;;
stop)
    drop_table
    [ -z "$table" ] || tell "firsthop is stopped"
    ;;
check)
    [ -z "$pods_address" ] || has_address || fail "lo lacks $pods_address; is iproute2 installed?"
    [ -z "$table" ] || command -v nft >/dev/null || fail "nft is missing; install nftables"
    [ -z "$table" ] || nft list table inet firsthop >/dev/null 2>&1 ||
        fail "the table was not loaded; firsthop's log says why"
    ;;
unload | remove)
    drop_table
    rm -f "$hint"
    if [ "$1" = remove ] && has_address; then ip address del "$pods_address" dev lo; fi
    ;;
*) fail "usage: $0 start [UID] | stop | check | unload | remove" ;;
esac
