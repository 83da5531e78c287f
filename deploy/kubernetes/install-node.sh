#!/bin/sh
# Runs in the installer's pod. It copies agentbox to the node, and registers it with containerd there.
set -eu

on_node() { nsenter -t 1 -m -- "$@"; }

# Each file is renamed into place, so that running sandboxes keep the ones that they have open.
cd /agentbox
find . ! -type d | while read -r file; do
	target=/node/opt/agentbox/$file
	mkdir -p "${target%/*}"
	cp -a "$file" "$target.new"
	mv -f "$target.new" "$target"
done

config=/node/etc/agentbox/config.toml
cp /config/config.toml "$config.new"
on_node /opt/agentbox/bin/agentbox --config /etc/agentbox/config.toml.new preset ls >/dev/null # It must parse.
mv -f "$config.new" "$config"

# The file stays until the restart has worked, in case this pod is ended before that.
pending=/node/opt/agentbox/restart-pending
changes=$(on_node /opt/agentbox/bin/agentbox install --dry-run "$@")
case $changes in *"restart containerd"*) touch "$pending" ;; esac
on_node /opt/agentbox/bin/agentbox install "$@"
if [ -e "$pending" ]; then
	on_node systemctl restart containerd
	rm "$pending"
fi
