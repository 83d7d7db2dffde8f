//go:build unix

package image

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

// cancelAsGroup gives a command a process group of its own, which the end of its context kills.
func cancelAsGroup(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error {
		err := syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		if errors.Is(err, syscall.ESRCH) {
			return os.ErrProcessDone
		}
		return err
	}
}
