#!/bin/sh
# What the .deb and the .rpm do to a node. A first installation starts nothing: `firsthop setup` does.
# rpm would expand a percent sign anywhere in this file.
set -e

# The files are going into another root than the running system's.
[ -z "${DPKG_ROOT:-}" ] || exit 0

# Without the variables of whoever runs the package manager.
firsthop() {
    env -i /usr/bin/firsthop "$@"
}

has_systemd() {
    [ -d /run/systemd/system ]
}

reread_units() {
    if has_systemd; then systemctl daemon-reload || true; fi
}

installed() {
    reread_units
    echo "To put this node behind firsthop: sudo firsthop setup --upstream http://PROXY:PORT"
}

main_pid() {
    systemctl show --property MainPID --value firsthop.service
}

# Hands over to the new binary. A restart would cut every open tunnel.
upgraded() {
    reread_units
    has_systemd && systemctl --quiet is-active firsthop.service || return 0
    systemctl try-restart firsthop-discover.service || true

    # The daemon gives its successor 20 seconds. One with a bad configuration needs far less to fail.
    old=$(main_pid) tries=125
    firsthop check >/dev/null || tries=10
    if systemctl kill --kill-who=main --signal=USR2 firsthop.service; then
        while [ $((tries -= 1)) -gt 0 ]; do
            [ "$(main_pid)" = "$old" ] || return 0
            sleep 0.2
        done
    fi
    echo "warning: the old firsthop still serves; see \`journalctl -u firsthop\`. To try again:" >&2
    echo "  systemctl kill --kill-who=main --signal=USR2 firsthop" >&2
}

# It fails while anything still points at firsthop. That stops the removal, which would leave a dead port.
removing() {
    firsthop setup --undo --restart --move-edited
    if has_systemd; then
        systemctl --quiet disable --now firsthop.socket firsthop.service firsthop-discover.service || true
    fi
}

# The local CA, and what was known of the cluster.
forget_state() {
    rm -rf /var/lib/firsthop /var/lib/private/firsthop /var/lib/firsthop-discover
}
