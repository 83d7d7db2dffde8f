package host

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed/check"
)

const agentPID = 500

// fakeHost has a /proc in a directory, and cgroups and iptables in memory.
type fakeHost struct {
	t       *testing.T
	procDir string

	mu sync.Mutex
	// cgroupOf has every process. cgroups has those that were created.
	cgroupOf map[int]string
	cgroups  map[string]bool
	// beforeMove and beforeCommand may fail a call.
	beforeMove    func(pid int) error
	beforeCommand func(ctx context.Context, line string) error
	// chains maps "program table chain" to its rules.
	chains map[string][]string
	errors []string
}

// newFakeHost has the kernel's own defaults, and the agent in the root cgroup.
func newFakeHost(t *testing.T) *fakeHost {
	h := &fakeHost{
		t: t, procDir: t.TempDir(), cgroupOf: map[int]string{}, cgroups: map[string]bool{"/": true},
		beforeMove:    func(int) error { return nil },
		beforeCommand: func(context.Context, string) error { return nil },
	}
	for name, value := range kernelDefaults {
		h.writeProc("sys/"+name, value+"\n")
	}
	h.writeProc("self/uid_map", "         0          0 4294967295\n")
	h.addProcess(agentPID, "/")
	h.flush()
	return h
}

var kernelDefaults = map[string]string{
	"vm/overcommit_memory": "0", "vm/panic_on_oom": "2", "kernel/panic": "0", "kernel/panic_on_oops": "0",
	"kernel/keys/root_maxkeys": "200", "kernel/keys/root_maxbytes": "2000000000",
}

func (h *fakeHost) writeProc(name, content string) {
	path := filepath.Join(h.procDir, name)
	check.Must(h.t, os.MkdirAll(filepath.Dir(path), 0o755))
	check.Must(h.t, os.WriteFile(path, []byte(content), 0o644))
}

func (h *fakeHost) sysctls() map[string]string {
	values := map[string]string{}
	for name := range kernelDefaults {
		if content, err := os.ReadFile(filepath.Join(h.procDir, "sys", name)); err == nil {
			values[name] = strings.TrimSpace(string(content))
		}
	}
	return values
}

func (h *fakeHost) addProcess(pid int, cgroup string) {
	dir := filepath.Join(h.procDir, strconv.Itoa(pid))
	check.Must(h.t, os.MkdirAll(dir, 0o755))
	check.Must(h.t, os.Symlink("/bin/program", filepath.Join(dir, "exe")))
	h.cgroupOf[pid] = cgroup
}

func (h *fakeHost) manager(opts Options) *Manager {
	m, err := newManager(opts, system{procDir: h.procDir, pid: agentPID, cgroups: h, iptables: h.run})
	check.Must(h.t, err)
	return m
}

// context has a logger that collects errors.
func (h *fakeHost) context() context.Context {
	return logr.NewContext(h.t.Context(), funcr.New(func(_, line string) {
		if strings.Contains(line, `"error"=`) {
			h.locked(func() { h.errors = append(h.errors, line) })
		}
	}, funcr.Options{}))
}

// start sets the host up, and runs a manager until the test ends.
func (h *fakeHost) start(opts Options) {
	m := h.manager(opts)
	check.Must(h.t, m.Setup(h.context()))
	go func() { _ = m.Run(h.context()) }()
	synctest.Wait()
}

// aMinuteAfter makes a change behind the manager's back, and lets a minute pass.
func (h *fakeHost) aMinuteAfter(change func()) {
	h.locked(change)
	time.Sleep(time.Minute)
	synctest.Wait()
}

func (h *fakeHost) locked(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

func (h *fakeHost) rootProcesses() ([]int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(h.cgroupOf)), func(pid int) bool { return h.cgroupOf[pid] != "/" }), nil
}

func (h *fakeHost) holds(cgroup string, pid int) (bool, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.cgroupOf[pid] == cgroup, nil
}

func (h *fakeHost) create(cgroup string) error {
	h.locked(func() { h.cgroups[cgroup] = true })
	return nil
}

func (h *fakeHost) move(cgroup string, pid int) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.beforeMove(pid); err != nil {
		return err
	}
	if !h.cgroups[cgroup] {
		return unix.ENOENT
	}
	h.cgroupOf[pid] = cgroup
	return nil
}

// flush leaves only the built-in chains.
func (h *fakeHost) flush() {
	h.chains = map[string][]string{"iptables filter INPUT": nil, "iptables filter OUTPUT": nil}
}

type exitCodeError int

func (e exitCodeError) Error() string { return fmt.Sprint("exit status ", int(e)) }
func (e exitCodeError) ExitCode() int { return int(e) }

// run takes "-w 5 -t table operation chain rule...", and has the exit codes of iptables.
func (h *fakeHost) run(ctx context.Context, program string, args []string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.beforeCommand(ctx, program+" "+strings.Join(args, " ")); err != nil {
		return err
	}
	table, operation, rule := program+" "+args[3], args[4], strings.Join(args[6:], " ")
	name := table + " " + args[5]
	rules, exists := h.chains[name]
	if target, isJump := strings.CutPrefix(rule, "-j "); isJump {
		if _, exists := h.chains[table+" "+target]; !exists {
			return exitCodeError(2)
		}
	}
	switch {
	case operation == "-N" && !exists:
		h.chains[name] = nil
	case operation == "-N", !exists:
		return exitCodeError(1)
	case operation == "-C" && !slices.Contains(rules, rule):
		return exitCodeError(1)
	case operation == "-A":
		h.chains[name] = append(rules, rule)
	case operation == "-I":
		h.chains[name] = slices.Insert(rules, 0, rule)
	}
	return nil
}
