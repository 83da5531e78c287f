package sandbox

import (
	"github.com/containerd/log"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/boxes"
	"github.com/agentbox/agentbox/internal/control"
	"github.com/agentbox/agentbox/internal/live"
	"github.com/agentbox/agentbox/policy"
)

// Dirs returns where this host keeps the files of its sandboxes.
func Dirs() boxes.Dirs { return boxes.Dirs{Log: LogDir, State: StateDir, Run: RunDir} }

// Files returns the paths of the sandbox's log, state and control socket.
func (c Config) Files() boxes.Files { return Dirs().Files(c.Container.Key()) }

// openRecords restores the policy and opens the log. A sandbox does not run without either.
func (s *Sandbox) openRecords(logger *log.Entry) (err error) {
	c := s.config
	if s.policy, err = live.Restore(c.Files().State, c.Container, c.Policy); err != nil {
		return err
	}
	s.audit, err = audit.Open(audit.Config{
		Path: c.Files().Log, Sandbox: c.Container.ID, Sink: c.Host.Config.Audit.Sink,
		Warn: func(err error) { logger.Warn(err) },
	})
	return err
}

func (s *Sandbox) closeLog() {
	if err := s.audit.Close(); err != nil {
		log.L.Warn(err)
	}
}

// openControl lets the policy change. The gateway must exist, and no container yet.
func (s *Sandbox) openControl() (err error) {
	s.policy.Attach(s.gateway.SetPolicy, s.audit.Add)
	if err := s.sealIfOverdue(); err != nil {
		return err
	}
	s.control, err = control.Serve(s.config.Files().Socket, controlled{s})
	return err
}

// controlled is a sandbox as its control socket sees it.
type controlled struct{ *Sandbox }

func (s controlled) Status() control.Status {
	return control.Status{Running: s.guest.life.Err() == nil, SetupEnds: s.policy.SetupEnds(), Policy: s.policy.Current().Summary()}
}

func (s controlled) Flush() error { return s.audit.Flush() }

func (s controlled) Apply(c policy.Change) error { return s.policy.Apply(c) }

func (s controlled) Seal() error { return s.policy.Seal("the host asked") }
