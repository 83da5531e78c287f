package vmm

import (
	"fmt"
	"slices"
	"strings"
)

// QEMU's descriptors. It opens no socket, and no file outside its jail.
const (
	fdMonitor = 3 + iota
	fdConsole
	fdControl
	fdNIC
	fdShare
	fdScratch
	fdDevices
	fdKVM
)

func qemuArgs(c Config, restore bool) []string {
	args := append(machineArgs(c), "-append", strings.Join(kernelArgs(c, restore), " "))
	if restore {
		args = append(args, "-add-fd", fmt.Sprintf("fd=%d,set=3", fdDevices), "-incoming", "defer")
	}
	return args
}

func kernelArgs(c Config, restore bool) []string {
	kernel := []string{
		"root=/dev/vda", "rootfstype=erofs", "ro", "init=/init", "console=ttyS0", "quiet",
		// Any panic ends the VM: the kernel resets the machine at once, and QEMU exits on a reset.
		"panic=-1", "reboot=t",
		// These checks compare timers with each other, and fail when the host is merely busy.
		"no_timer_check", "tsc=reliable",
		// The driver would add an interface that nobody asked for.
		"dummy.numdummies=0",
	}
	if c.Accelerator == KVM || restore { // A restored kernel has read its own long ago.
		return kernel
	}
	return append(kernel,
		// virtiofsd writes guest memory behind QEMU's back, so QEMU would go on running code that
		// it translated from a page's earlier content. Clearing each new page discards that code.
		"init_on_alloc=1",
		// They steer a real CPU's speculation, and an emulated one has none.
		"mitigations=off",
		// Measuring this against an emulated timer is slow, and can fail for good on a busy host.
		fmt.Sprintf("tsc_early_khz=%d", tscKHz()),
		// Likewise the delay loop, for each further CPU. It counts ticks, and a jiffy is 10 ms.
		fmt.Sprintf("lpj=%d", 10*tscKHz()),
	)
}

// machineArgs are those in which a restored VM must be like the one that was saved. Users' snapshots
// depend on them, and are resumed by the QEMU that saved them: see testdata/*.golden.
func machineArgs(c Config) []string {
	var machine []string
	if c.Accelerator == KVM {
		machine = []string{
			"-add-fd", fmt.Sprintf("fd=%d,set=2", fdKVM), "-accel", "kvm,device=/dev/fdset/2",
			// A guest that cannot start guests of its own reaches much less of the host's KVM.
			"-cpu", "host,-vmx,-svm,pmu=off",
		}
	} else {
		machine = []string{
			"-accel", "tcg,thread=multi,tb-size=64",
			// Emulated string instructions are slow, and these flags make the guest prefer them.
			"-cpu", "max,-erms,-fsrm,-fsrs,-fzrm,-fsrc,-la57,-svm",
		}
	}
	noFlush := "on"
	if c.KeepDisk {
		noFlush = "off"
	}
	socket := func(id string, fd int) string { return fmt.Sprintf("socket,id=%s,fd=%d", id, fd) }
	board, memory, bus := "acpi=off", "", []string{"-global", "virtio-mmio.force-legacy=false"}
	device := func(kind, options, _ string) string { return kind + "-device," + options }
	if c.PCI {
		// The guest learns of the bus through ACPI, and gives the devices their addresses itself.
		board, bus = "acpi=on,pcie=on,ioapic2=off", []string{"-bios", "qboot.rom"}
		// KVM maps a huge page only if it is aligned in QEMU too.
		memory = ",align=2M"
		device = func(kind, options, onPCI string) string { return kind + "-pci," + options + onPCI }
	}
	const modern = ",disable-legacy=on"
	return slices.Concat([]string{
		"/" + qemuFile, "-L", "/firmware", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-M", "microvm," + board + ",memory-backend=ram,x-option-roms=on,rtc=on",
		"-smp", fmt.Sprint(c.CPUs), "-m", fmt.Sprintf("%dM", c.Memory>>20),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%dM,share=on,mem-path=%s", c.Memory>>20, ramFile) + memory,
		"-kernel", "/" + kernelFile,
		"-chardev", socket("monitor", fdMonitor), "-mon", "chardev=monitor,mode=control",
		"-chardev", socket("console", fdConsole), "-serial", "chardev:console",
	}, bus, []string{
		// The guest names disks in this order.
		"-blockdev", "driver=file,node-name=image,read-only=on,locking=off,filename=/" + imageFile,
		"-device", device("virtio-blk", "drive=image", modern+",num-queues=1"),
		"-add-fd", fmt.Sprintf("fd=%d,set=1", fdScratch),
		"-blockdev", "driver=file,node-name=scratch,filename=/dev/fdset/1,locking=off,discard=unmap,cache.no-flush=" + noFlush,
		// A write that finds the host's disk full pauses the VM. An error would come too late for the program that made it.
		"-device", device("virtio-blk", "drive=scratch,werror=enospc", modern+",num-queues=1"),
		"-chardev", socket("control", fdControl),
		// With fewer vectors than queues, an interrupt would have the guest look at each queue.
		"-device", device("virtio-serial", "max_ports=2", modern+",vectors=7"), "-device", "virtserialport,chardev=control",
		"-netdev", fmt.Sprintf("stream,id=nic,server=off,addr.type=fd,addr.str=%d", fdNIC),
		"-device", device("virtio-net", fmt.Sprintf("netdev=nic,mac=%s,host_mtu=%d", c.MAC, c.MTU), modern+",romfile="),
		"-chardev", socket("share", fdShare), "-device", device("vhost-user-fs", "chardev=share,tag=share,queue-size=1024", ""),
		"-device", device("virtio-balloon", "free-page-reporting=on", modern),
	}, machine)
}
