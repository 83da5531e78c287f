#!/usr/bin/env bash
# test.sh DEB tests agentbox's package on KVM, systemd, cgroup v2 and containerd 1.7, whatever this
# host has. It boots an emulated machine whose CPU has AMD's virtualization extensions, so the
# sandboxes in it run on its kernel's real KVM. The machine has no network card.
#
# TESTFLAGS are passed to the tests. BEFORE may name an earlier build's tree, for TestMachineExits to compare with.

# shellcheck source=rootfs/lib.sh
. "$(dirname "$0")/../../rootfs/lib.sh"

here=$REPO/integration/machine
machine=$("$here/image.sh")
engines=$("$REPO/scripts/tools.sh" engines)
debs=$(packages)

tmp=$(mktemp -d /var/tmp/agentbox-machine.XXXXXX)
trap 'rm -rf "$tmp"' EXIT
install -D "$1" "$tmp/payload/agentbox.deb"
install -D "$engines/nerdctl" "$tmp/payload/bin/nerdctl"
install "$here/run.sh" "$tmp/payload/"
install "$(command -v git)" "$tmp/payload/bin/" # The machine has the few libraries that it needs.
echo "${TESTFLAGS:-}" >"$tmp/payload/flags"
[[ -z ${BEFORE:-} ]] || cp -a "$BEFORE" "$tmp/payload/before"
[[ ${AGENTBOX_LAB_SLOW:-} != 1 ]] || touch "$tmp/payload/slow"
CGO_ENABLED=0 go -C "$REPO" test -c -vet=off -trimpath -tags machine -o "$tmp/payload/" ./integration
mke2fs -q -t ext4 -d "$tmp/payload" "$tmp/payload.img" 1G >/dev/null

# No process runs on CPU 0. Whenever any emulated CPU loads FPU state, QEMU rewrites a word of CPU 0's
# flags without a lock (cpu_clear_ignne). That word also says whether nested paging is on, so a CPU 0
# that is entering or leaving a VM can lose the change, and triple-faults.
cmdline='root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off systemd.cpu_affinity=1-2'

say "booting the machine; its tests take several minutes"
TMPDIR=$tmp timeout --foreground 30m "$debs/$LIBDIR/$LOADER" --library-path "$debs/$LIBDIR" "$debs/usr/bin/qemu-system-x86_64" \
	-L "$debs/usr/share/qemu" -L "$debs/usr/share/seabios" -nodefaults -no-user-config -display none -no-reboot \
	-M q35 -accel tcg -cpu max,-erms,-fsrm,-fsrs,-fzrm,-fsrc,-la57 -smp 3 -m 4G \
	-kernel "$machine/kernel" -initrd "$machine/initrd" -append "$cmdline" \
	-drive "file=$machine/disk,format=raw,if=virtio,snapshot=on" -drive "file=$tmp/payload.img,format=raw,if=virtio,readonly=on" \
	-serial "file:$tmp/console" -serial stdio -d cpu_reset -D "$tmp/resets" </dev/null | tee "$tmp/output" || say "the emulator ended with the status $?"

if ! grep -q '^machine: every test passed' "$tmp/output"; then
	tail -n 40 "$tmp/console" >&2
	if grep -q 'Triple fault' "$tmp/resets"; then
		die "the emulated machine's own CPU had a triple fault"
	fi
	die "the tests in the machine did not pass"
fi
