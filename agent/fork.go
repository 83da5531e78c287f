package agent

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// forgetBootID is made by guest-kernel/forks.patch.
const forgetBootID = "/sys/module/random/parameters/forget_boot_id"

// dropSession ends all that was for the host which saved the guest.
func (a *agent) dropSession() {
	a.streams.Load().detach()
	a.events.reset()
	a.clients.closeAll()
}

func (a *agent) Adopt(ctx context.Context, r *api.AdoptRequest) (*empty, error) {
	if err := errors.Join(reseed(r.Entropy), writeValue(forgetBootID, "1")); err != nil {
		return nil, fmt.Errorf("seed the random number generator: %w", err)
	}
	// This host watches nothing yet.
	if err := reportToCache(api.ShareDir, cacheReport{Kind: reportFlags}, nil); err != nil {
		return nil, err
	}
	if err := resetConnections(); err != nil {
		return nil, fmt.Errorf("reset the open connections: %w", err)
	}
	if _, err := a.SetNetwork(ctx, &api.Network{}); err != nil {
		return nil, err
	}
	for _, adopted := range r.Containers {
		if err := a.adopt(adopted); err != nil {
			return nil, err
		}
	}
	a.sealers.askAgain(a.events)
	return &empty{}, a.listeners.report(true)
}

func (a *agent) adopt(r *api.AdoptedContainer) error {
	p, err := a.process(r.Container)
	if err != nil {
		return err
	}
	p.container.cgroup.frozenToSave.Store(true) // A fork of a paused container runs.
	for i, id := range streamIDs(r.Stdio) {
		if id == 0 {
			continue
		}
		st, err := a.streams.Load().get(id)
		if err != nil {
			return err
		}
		if c := p.stdio.streams[i]; c != nil {
			c.attach(st)
		} else if i == unix.Stdin && p.stdio.terminal != nil {
			p.stdio.streams[i] = newStdioStream(st)
			p.stdio.feedTerminal()
		} else if err := st.CloseWrite(); err != nil {
			return err
		}
	}
	if r.Hostname == "" {
		return nil
	}
	return setHostname(p.pid, r.Hostname)
}

func setHostname(pid int, name string) error {
	uts, err := netns.GetFromPath(fmt.Sprintf("/proc/%d/ns/uts", pid))
	if err != nil {
		return err
	}
	defer uts.Close()
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with this goroutine.
		err := unix.Setns(int(uts), unix.CLONE_NEWUTS)
		if err == nil {
			err = unix.Sethostname([]byte(name))
		}
		result <- err
	}()
	return <-result
}

// resetConnections ends those from the interface's addresses. They would otherwise hang until they time out.
func resetConnections() error {
	nic, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	addresses, err := netlink.AddrList(nic, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	const anyState = 1<<12 - 1
	connected, err := findSockets(map[uint8]uint32{
		unix.IPPROTO_TCP: anyState &^ (1<<netlink.TCP_LISTEN | 1<<netlink.TCP_CLOSE), unix.IPPROTO_UDP: 1 << netlink.TCP_ESTABLISHED,
	})
	for _, s := range connected {
		for _, own := range addresses {
			if own.IP.Equal(s.local().Addr().AsSlice()) {
				err = errors.Join(err, s.destroy())
			}
		}
	}
	return err
}
