#!/bin/sh
# Runs inside the machine: installs agentbox as a user would, then tests it.
set -ex
modprobe kvm-amd
dpkg --install /mnt/agentbox.deb >/dev/null
export PATH="$PATH:/mnt/bin" HOME=/root CNI_PATH=/usr/lib/cni AGENTBOX_LAB_MACHINE=1
[ ! -e /mnt/slow ] || export AGENTBOX_LAB_SLOW=1
xargs /mnt/integration.test -test.v -test.parallel=1 -test.timeout=25m -test.run=^TestMachine </mnt/flags
echo "machine: every test passed"
