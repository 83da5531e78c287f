package caller

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
)

// environmentBeforeSudo returns what sudo itself was started with, or nil if it has ended. It is the
// nearest ancestor that lacks the variables that sudo sets.
func environmentBeforeSudo() []string {
	mark := "SUDO_UID=" + os.Getenv("SUDO_UID")
	for pid := os.Getppid(); pid > 1; pid = parentOf(pid) {
		data, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		if err != nil {
			return nil
		}
		if env := strings.Split(strings.TrimSuffix(string(data), "\x00"), "\x00"); !slices.Contains(env, mark) {
			// Anything else has adopted an orphan, and its variables are not for the user to see.
			if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); !bytes.HasPrefix(name, []byte("sudo")) {
				return nil
			}
			return env
		}
	}
	return nil
}

// parentOf returns 0 for a process that has ended.
func parentOf(pid int) (parent int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "\nPPid:")
	_, _ = fmt.Sscan(rest, &parent)
	return parent
}
