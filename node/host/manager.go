package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"time"

	"github.com/go-logr/logr"
)

// repairInterval is how often Run looks for what others have undone.
const repairInterval = time.Minute

// Options configure a [Manager]. The zero value has the kubelet's defaults.
type Options struct {
	// ProtectKernelDefaults makes a kernel setting that differs an error, and leaves it as it is.
	ProtectKernelDefaults bool
	// NoIPTablesChains leaves the firewall alone, like makeIPTablesUtilChains: false.
	NoIPTablesChains bool
	// AgentCgroup, if set, is where this process belongs, like kubeletCgroups.
	AgentCgroup string
	// SystemCgroup, if set, is where the processes in the root cgroup belong, like
	// systemCgroups. Init and kernel threads stay. Nothing moves the others back.
	SystemCgroup string
}

// A Manager keeps one host fit for pods.
type Manager struct {
	kernel kernelSettings
	tasks  []*task
}

// A task brings one part of the host to its wanted state. It is safe to repeat.
type task struct {
	ensure func(context.Context) error
	// failure is logged if ensure fails, and says what the node then lacks.
	failure string
	// lastError keeps a lasting failure from being logged at each try.
	lastError string
}

// system is what a manager acts on.
type system struct {
	procDir  string
	pid      int
	cgroups  cgroupTree
	iptables commandRunner
}

// New checks the options and returns a manager. It does not touch the host.
func New(opts Options) (*Manager, error) {
	return newManager(opts, system{procDir: "/proc", pid: os.Getpid(), cgroups: cgroupFS{}, iptables: runCommand})
}

func newManager(opts Options, sys system) (*Manager, error) {
	m := &Manager{kernel: kernelSettings{procDir: sys.procDir, protect: opts.ProtectKernelDefaults, write: overwrite}}
	if !opts.NoIPTablesChains {
		m.addTask(ipv4Firewall(sys.iptables).ensure, "Could not set up iptables, so other hosts may reach this one's loopback services")
		m.addTask(ipv6Firewall(sys.iptables).ensure, "Could not set up ip6tables, so other components may take the wrong mode of it")
	}

	placer := placer{tree: sys.cgroups, procDir: sys.procDir, agentPID: sys.pid}
	if opts.AgentCgroup != "" {
		placer.agentCgroup = path.Join("/", opts.AgentCgroup)
	}
	if opts.SystemCgroup != "" {
		placer.systemCgroup = path.Join("/", opts.SystemCgroup)
	}
	if placer.systemCgroup == "/" {
		return nil, errors.New("host: the system cgroup must not be the root")
	}
	if placer.agentCgroup != "" {
		m.addTask(placer.placeAgent, "Could not move the agent to its cgroup")
	}
	if placer.systemCgroup != "" {
		m.addTask(placer.placeSystem, "Could not move all processes from the root cgroup to the system's")
	}
	return m, nil
}

func (m *Manager) addTask(ensure func(context.Context) error, failure string) {
	m.tasks = append(m.tasks, &task{ensure: ensure, failure: failure})
}

// Check returns the error that [Manager.Setup] would, as far as that can be told
// without changing anything.
func (m *Manager) Check() error {
	if err := m.kernel.check(); err != nil {
		return fmt.Errorf("host: %w", err)
	}
	return nil
}

// Setup changes the host. It fails only for a kernel setting: trouble with the firewall
// or a cgroup is logged, and [Manager.Run] tries again. Call it once, before pods start.
func (m *Manager) Setup(ctx context.Context) error {
	if err := m.kernel.apply(logr.FromContextOrDiscard(ctx)); err != nil {
		return fmt.Errorf("host: %w", err)
	}
	m.runTasks(ctx)
	return nil
}

// Run checks the firewall and the cgroups every minute, and restores what is amiss, as
// after a reload of the host's firewall. It returns nil when ctx ends. Call it once,
// after [Manager.Setup].
func (m *Manager) Run(ctx context.Context) error {
	ticks := time.Tick(repairInterval)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
			m.runTasks(ctx)
		}
	}
}

func (m *Manager) runTasks(ctx context.Context) {
	for _, task := range m.tasks {
		err := task.ensure(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			task.lastError = ""
		case err.Error() != task.lastError:
			task.lastError = err.Error()
			logr.FromContextOrDiscard(ctx).Error(err, task.failure, "retryEvery", repairInterval)
		}
	}
}
