package doctor

import (
	"cmp"
	"fmt"
	"os"
	"syscall"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/service"
)

// service runs a command through the group's socket. Root needs none of this, so no finding is a failure.
func (e *examination) service() Finding {
	warning := func(detail any, fix string) Finding {
		return Finding{Status: Warning, Detail: fmt.Sprint("every command needs sudo: ", detail), Fix: fix}
	}
	who, err := caller.Get()
	if err != nil {
		return warning(err, "")
	}
	socket, start := cmp.Or(who.Getenv(service.SocketVariable), service.Socket()), "sudo agentbox install"
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		start += ", and have your init system run `agentbox serve`"
	}
	info, err := os.Stat(socket)
	if err != nil {
		return warning("there is no socket at "+socket, start)
	}
	gid := info.Sys().(*syscall.Stat_t).Gid
	if gid == 0 || info.Mode()&0o060 != 0o060 {
		return warning(socket+" is not open to the group "+service.Group, "start the service again")
	}
	if who.UID != 0 && !who.InGroup(gid) {
		return warning("you are not in the group "+service.Group, "sudo usermod -aG "+service.Group+" $USER, and log in again; its members are as good as root")
	}
	if err := ping(socket); err != nil {
		return warning(err, "")
	}
	return ok(socket + " runs commands for the group " + service.Group)
}

func ping(socket string) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	client, err := service.Dial(socket)
	if err != nil {
		return err
	}
	result, err := client.Run([]string{"--help"}, null, null, null, nil)
	if err == nil && result.Status != 0 {
		return fmt.Errorf("the service's `agentbox --help` exits with %d", result.Status)
	}
	return err
}
