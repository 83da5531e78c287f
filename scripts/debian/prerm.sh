#!/bin/sh
set -e
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
	deb-systemd-invoke stop agentbox.socket agentbox.service >/dev/null || true
fi
