#!/usr/bin/env bash
# Builds a Debian 13 machine with systemd, cgroup v2, the stock kernel and Debian's containerd, and
# prints the cache directory that holds its disk, kernel and initrd. When it boots, the machine runs
# run.sh from its second disk with output on its second serial port, and powers off.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

packages=(linux-image-amd64 systemd-sysv dbus udev kmod procps containerd runc containernetworking-plugins
	busybox-static iproute2 iptables passwd)

build() {
	local out=$1 root=$2/root
	say "building a Debian $SUITE machine; this happens once, and takes a few minutes"
	debootstrap_suite "$root" --variant=apt --include="${packages[*]}" \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
		--dpkgopt='path-exclude=/usr/lib/modules/*/kernel/drivers/gpu/*' \
		--dpkgopt='path-exclude=/usr/lib/modules/*/kernel/drivers/net/ethernet/*' \
		--dpkgopt='path-exclude=/usr/lib/modules/*/kernel/drivers/scsi/*' \
		--dpkgopt='path-exclude=/usr/lib/modules/*/kernel/drivers/media/*' \
		--dpkgopt='path-exclude=/usr/lib/modules/*/kernel/sound/*'
	echo machine >"$root/etc/hostname"
	printf '/dev/vda / ext4 rw 0 0\n/dev/vdb /mnt ext4 ro 0 0\n' >"$root/etc/fstab"
	cat >"$root/etc/systemd/system/payload.service" <<-UNIT
		[Unit]
		After=multi-user.target containerd.service
		SuccessAction=poweroff-force
		FailureAction=poweroff-force

		[Service]
		Type=oneshot
		ExecStart=/mnt/run.sh
		StandardOutput=file:/dev/ttyS1
	UNIT
	mkdir -p "$root/etc/systemd/system/graphical.target.wants"
	ln -s ../payload.service "$root/etc/systemd/system/graphical.target.wants/"
	mv "$root"/boot/vmlinuz-* "$out/kernel"
	mv "$root"/boot/initrd.img-* "$out/initrd"
	mke2fs -q -t ext4 -d "$root" "$out/disk" 6G
}

cached machine "$(digest "$0")" build
