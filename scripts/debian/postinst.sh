#!/bin/sh
set -e
case $1 in configure | abort-*) ;; *) exit 0 ;; esac

getent group agentbox >/dev/null || groupadd --system agentbox
# A socket that the administrator has disabled stays so.
if deb-systemd-helper --quiet was-enabled agentbox.socket; then
	deb-systemd-helper enable agentbox.socket >/dev/null || true
else
	deb-systemd-helper update-state agentbox.socket >/dev/null || true
fi
# A service that is running needs no restart: it starts the new program for each command.
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	deb-systemd-invoke start agentbox.socket >/dev/null || true
fi
