#!/bin/sh
# The group stays, so that no later one gets its number.
set -e
if [ "$1" = purge ]; then
	deb-systemd-helper purge agentbox.socket >/dev/null || true
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
