package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// maxMoveRounds bounds the chase after processes that fork while they are being moved.
const maxMoveRounds = 10

// cgroupTree hides the cgroup version.
type cgroupTree interface {
	// rootProcesses lists the processes of the root cgroup itself.
	rootProcesses() ([]int, error)
	// holds reports whether a process is in the cgroup itself.
	holds(cgroup string, pid int) (bool, error)
	// create succeeds if the cgroup exists.
	create(cgroup string) error
	move(cgroup string, pid int) error
}

// A placer puts processes that are not pods in their cgroups.
type placer struct {
	tree     cgroupTree
	procDir  string
	agentPID int
	// These are clean absolute paths, or empty.
	agentCgroup, systemCgroup string
}

func (p placer) placeAgent(context.Context) error {
	// It is often the cgroup that systemd made for the agent's unit, and then must be left alone.
	if placed, err := p.tree.holds(p.agentCgroup, p.agentPID); err != nil || placed {
		return err
	}
	if err := p.tree.create(p.agentCgroup); err != nil {
		return err
	}
	return p.tree.move(p.agentCgroup, p.agentPID)
}

func (p placer) placeSystem(context.Context) error {
	if err := p.tree.create(p.systemCgroup); err != nil {
		return err
	}
	for range maxMoveRounds {
		strays, err := p.strayProcesses()
		if err != nil || len(strays) == 0 {
			return err
		}
		if err := p.moveToSystem(strays); err != nil {
			return err
		}
	}
	return fmt.Errorf("new processes keep appearing in the root cgroup after %d rounds", maxMoveRounds)
}

// moveToSystem moves all that it can, and returns the first failure.
func (p placer) moveToSystem(pids []int) error {
	var failure error
	for _, pid := range pids {
		err := p.tree.move(p.systemCgroup, pid)
		if errors.Is(err, unix.ESRCH) {
			continue // It has exited.
		}
		if failure == nil {
			failure = err
		}
	}
	return failure
}

// strayProcesses lists those in the root cgroup that belong in the system's.
func (p placer) strayProcesses() ([]int, error) {
	pids, err := p.tree.rootProcesses()
	if err != nil {
		return nil, err
	}
	var strays []int
	for _, pid := range pids {
		switch {
		case pid == 0:
			// It is in another PID namespace. To the kernel, 0 would mean the agent.
		case pid == 1:
			// Init takes its own cgroup for the root of those that it manages.
		case pid == p.agentPID && p.agentCgroup != "":
		case !p.hasProgram(pid):
		default:
			strays = append(strays, pid)
		}
	}
	return strays, nil
}

// hasProgram is false for a kernel thread, and for a process that has exited.
func (p placer) hasProgram(pid int) bool {
	_, err := os.Readlink(filepath.Join(p.procDir, strconv.Itoa(pid), "exe"))
	return !errors.Is(err, fs.ErrNotExist)
}
