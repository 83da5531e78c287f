package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
)

// crun runs a crun command to its end. The files become its standard streams, and those of the
// process that it leaves behind; nil stands for /dev/null.
func (a *agent) crun(files [3]*os.File, args ...string) error {
	log, err := os.CreateTemp("/tmp", "crun")
	if err != nil {
		return err
	}
	defer os.Remove(log.Name())
	defer log.Close()

	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	fds := make([]uintptr, len(files))
	for i, f := range files {
		if f == nil {
			f = null
		}
		fds[i] = f.Fd()
	}

	argv := append([]string{"/bin/crun", "--root=/run/crun", "--log-format=json", "--log=" + log.Name()}, args...)
	_, exited, err := a.reaper.launch(func() (int, error) {
		return syscall.ForkExec(argv[0], argv, &syscall.ProcAttr{Files: fds, Sys: &syscall.SysProcAttr{Setsid: true}})
	})
	if err != nil {
		return fmt.Errorf("run crun: %w", err)
	}
	status := <-exited
	if status == 0 {
		return nil
	}
	if text, err := os.ReadFile(log.Name()); err == nil {
		if messages := loggedErrors(text); len(messages) > 0 {
			return errors.New(strings.Join(messages, "; "))
		}
	}
	return fmt.Errorf("crun %s exited with status %d", args[0], status)
}

func loggedErrors(log []byte) (messages []string) {
	for lines := json.NewDecoder(bytes.NewReader(log)); ; {
		var line struct{ Level, Msg string }
		if lines.Decode(&line) != nil {
			return messages
		}
		if line.Level == "error" {
			messages = append(messages, strings.TrimSpace(line.Msg))
		}
	}
}
