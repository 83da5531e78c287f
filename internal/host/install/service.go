package install

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/agentbox/agentbox/internal/service"
)

// The package has these same units.
var (
	//go:embed agentbox.socket
	socketUnit string
	//go:embed agentbox.service
	serviceUnit string
)

const (
	socketName      = "agentbox.socket"
	serviceName     = "agentbox.service"
	packagedProgram = "/usr/bin/agentbox"
)

// initSystem is where systemd keeps things.
type initSystem struct {
	// booted exists if systemd is running. packaged and local are directories of units.
	booted, packaged, local string
}

var hostInit = initSystem{"/run/systemd/system", "/usr/lib/systemd/system", "/etc/systemd/system"}

// units returns the files that an installation needs, by name. The package needs none but its own.
func (s initSystem) units(program string) map[string]string {
	if program == packagedProgram && exists(filepath.Join(s.packaged, socketName)) {
		return nil
	}
	quoted := strconv.Quote(strings.ReplaceAll(program, "%", "%%"))
	return map[string]string{socketName: socketUnit, serviceName: strings.Replace(serviceUnit, strconv.Quote(packagedProgram), quoted, 1)}
}

// editUnits makes the local units those given. It leaves alone any that is masked, or that agentbox did not write.
func (p *Plan) editUnits(s initSystem, units map[string]string) (changed bool, err error) {
	mark, _, _ := strings.Cut(socketUnit, "\n")
	before := len(p.Changes)
	for _, name := range []string{serviceName, socketName} {
		path := filepath.Join(s.local, name)
		err := p.edit(path, "", func(old []byte) ([]byte, string, error) {
			switch {
			case old != nil && !bytes.HasPrefix(old, []byte(mark)):
				return old, "left as it is, since agentbox did not write it", nil
			case units[name] == "":
				return nil, "", nil
			}
			return []byte(units[name]), "", nil
		})
		if err != nil {
			return false, err
		}
	}
	return len(p.Changes) > before, nil
}

// addService plans the group, and under systemd its socket. Without systemd, `agentbox doctor` says how to start the service.
func (p *Plan) addService(s initSystem, program string) error {
	if _, err := service.GroupID(); err != nil {
		if findProgram("groupadd") == "" {
			p.Notes = append(p.Notes, "there is no groupadd, so only root can use agentbox; make the group "+service.Group+", and run this again")
			return nil
		}
		p.Before = append(p.Before, []string{"groupadd", "--system", "--force", service.Group})
	}
	if !exists(s.booted) {
		return nil
	}
	changed, err := p.editUnits(s, s.units(program))
	if changed { // The next connection starts the service again, from the new file.
		p.After = append(p.After, []string{"systemctl", "daemon-reload"}, []string{"systemctl", "stop", serviceName})
	}
	target, _ := os.Readlink(filepath.Join(s.local, socketName))
	if target != os.DevNull && (changed || !s.isEnabled()) {
		p.After = append(p.After, []string{"systemctl", "reenable", socketName}, []string{"systemctl", "start", socketName})
	}
	return err
}

func (s initSystem) isEnabled() bool {
	return exists(filepath.Join(s.local, "sockets.target.wants", socketName))
}

func (p *Plan) removeService(s initSystem) error {
	if !exists(s.booted) {
		return nil
	}
	if s.isEnabled() {
		p.Before = append(p.Before, []string{"systemctl", "disable", socketName}, []string{"systemctl", "stop", socketName, serviceName})
	}
	changed, err := p.editUnits(s, nil)
	if changed {
		p.After = append(p.After, []string{"systemctl", "daemon-reload"})
	}
	return err
}

// Run runs one of a plan's commands.
func Run(ctx context.Context, argv []string) error {
	if out, err := exec.CommandContext(ctx, cmp.Or(findProgram(argv[0]), argv[0]), argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, bytes.TrimSpace(out))
	}
	return nil
}
