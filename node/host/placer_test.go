package host

import (
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestProcessesAreKeptInTheirCgroups(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t)
		h.addProcess(0, "/") // in another PID namespace
		h.addProcess(1, "/")
		h.cgroupOf[2] = "/" // a kernel thread
		h.addProcess(10, "/")
		h.addProcess(11, "/kubepods/pod1")
		h.start(Options{AgentCgroup: "daemons/agent/", SystemCgroup: "/../system"})
		want := map[int]string{0: "/", 1: "/", 2: "/", 10: "/system", 11: "/kubepods/pod1", agentPID: "/daemons/agent"}
		check.Equal(t, "cgroups", h.cgroupOf, want)

		h.aMinuteAfter(func() {
			h.addProcess(12, "/")
			h.cgroupOf[agentPID] = "/elsewhere"
		})
		want[12] = "/system"
		check.Equal(t, "cgroups a minute later", h.cgroupOf, want)
		check.Equal(t, "errors", h.errors, nil)
	})
}

func TestWhereTheAgentEndsUp(t *testing.T) {
	for opts, want := range map[Options]string{
		{}:                        "/",
		{SystemCgroup: "/system"}: "/system",
		{SystemCgroup: "/system", AgentCgroup: "/"}: "/",
	} {
		h := newFakeHost(t)
		check.Must(t, h.manager(opts).Setup(h.context()))
		if got := h.cgroupOf[agentPID]; got != want {
			t.Errorf("with %+v the agent is in %s, want %s", opts, got, want)
		}
	}
}

func TestCgroupOfTheAgentsUnitIsNotTouched(t *testing.T) {
	const unit = "/system.slice/kubelet.service"
	h := newFakeHost(t)
	h.cgroupOf[agentPID] = unit
	check.Must(t, h.manager(Options{AgentCgroup: unit}).Setup(h.context()))
	check.Equal(t, "the cgroups that were created", h.cgroups, map[string]bool{"/": true})
}

func TestProcessesThatForkOrExitWhileMoved(t *testing.T) {
	h := newFakeHost(t)
	h.addProcess(10, "/")
	h.addProcess(11, "/")
	h.beforeMove = func(pid int) error {
		if pid != 10 {
			return nil
		}
		h.addProcess(12, "/")
		delete(h.cgroupOf, 10)
		return unix.ESRCH
	}
	check.Must(t, h.manager(Options{SystemCgroup: "/system"}).Setup(h.context()))
	check.Equal(t, "cgroups", h.cgroupOf, map[int]string{11: "/system", 12: "/system", agentPID: "/system"})
	check.Equal(t, "errors", h.errors, nil)
}

func TestProcessThatCannotMoveHoldsUpNoOther(t *testing.T) {
	h := newFakeHost(t)
	h.addProcess(10, "/")
	h.addProcess(11, "/")
	h.beforeMove = func(pid int) error {
		if pid == 10 {
			return unix.EINVAL
		}
		return nil
	}
	check.Must(t, h.manager(Options{SystemCgroup: "/system"}).Setup(h.context()))
	check.Equal(t, "cgroups", h.cgroupOf, map[int]string{10: "/", 11: "/system", agentPID: "/system"})
	check.Equal(t, "the number of errors logged", len(h.errors), 1)
}

func TestSystemCgroupIsNotTheRoot(t *testing.T) {
	for _, cgroup := range []string{"/", "//", ".", "/a/.."} {
		if _, err := New(Options{SystemCgroup: cgroup}); err == nil {
			t.Errorf("%q is accepted", cgroup)
		}
	}
}
