package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// RuntimeHandler is a handler that every runtime has besides its default, for RuntimeClasses to name.
const RuntimeHandler = "other"

// containerdConfig is in version 2, which both releases read.
const containerdConfig = `version = 2
root = "%[1]s/root"
state = "%[1]s/state"
imports = []
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[grpc]
  address = "%[1]s/containerd.sock"

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = %[2]q
  stream_server_address = %[3]q
  netns_mounts_under_state_dir = true
  cdi_spec_dirs = ["%[1]s/cdi"]
  # The bed must not load profiles into the host's kernel.
  disable_apparmor = true
  # Outside a guest it may lack CAP_SYS_RESOURCE and the hugetlb controller.
  restrict_oom_score_adj = %[7]t
  disable_hugetlb_controller = %[7]t

  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = %[4]q
    conf_dir = "%[1]s/net.d"
    conf_template = %[5]q

  [plugins."io.containerd.grpc.v1.cri".registry]
    config_path = %[6]q

  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    options = { SystemdCgroup = %[8]t }

  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.` + RuntimeHandler + `]
    runtime_type = "io.containerd.runc.v2"
    options = { SystemdCgroup = %[8]t }
`

// Runtime is a containerd with a pod network and the standard images.
type Runtime struct {
	// Version is its release.
	Version Containerd
	// Endpoint is its CRI address, starting with "unix://".
	Endpoint string
	// CgroupRoot is the cgroup that its pods belong in. A test that calls RunPodSandbox itself must
	// give this, or a path below it, as the CgroupParent, or it leaves cgroups on the host.
	CgroupRoot string
	// CDIDir is where it looks for CDI specifications.
	CDIDir string
	// CRI is a bare client, which reconnects after a restart.
	CRI CRI
	// Env adds to its environment, as NAME=value. A change counts from the next start.
	Env []string

	machine *machine
	dir     string
	process atomic.Pointer[process]
}

// CRI has the calls of both CRI services.
type CRI struct {
	runtimeapi.RuntimeServiceClient
	runtimeapi.ImageServiceClient
}

// NewRuntime starts a containerd with no agent. It and its pods go when the test ends.
func NewRuntime(t TB, version Containerd) *Runtime {
	t.Helper()
	return newRuntime(t, newMachine(t, false), version, NetworkReady)
}

func newRuntime(t TB, m *machine, version Containerd, network Network) *Runtime {
	t.Helper()
	dir := filepath.Join(m.Dir, "containerd")
	r := &Runtime{
		Version:    version.orDefault(t),
		Endpoint:   "unix://" + dir + "/containerd.sock",
		CgroupRoot: m.Cgroup,
		CDIDir:     filepath.Join(dir, "cdi"),
		machine:    m,
		dir:        dir,
	}
	must(t, os.MkdirAll(r.CDIDir, 0o755))
	must(t, os.MkdirAll(filepath.Join(dir, "net.d"), 0o755))
	var cniTemplate string
	switch network {
	case NetworkReady:
		r.InstallNetwork(t)
	case NetworkFromPodCIDR:
		cniTemplate = writeFile(t, filepath.Join(dir, "cni.template"), cniConfig(m.name, "{{.PodCIDR}}"))
	}
	writeFile(t, r.configFile(), fmt.Appendf(nil, containerdConfig,
		dir, PauseImage, m.ip, filepath.Dir(tool(t, "cni/bridge")), cniTemplate, registryHostsDir(), !InGuest(), m.systemd))

	conn, err := grpc.NewClient(r.Endpoint,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1, MaxDelay: 50 * time.Millisecond},
			MinConnectTimeout: Patience,
		}))
	must(t, err)
	r.CRI = CRI{runtimeapi.NewRuntimeServiceClient(conn), runtimeapi.NewImageServiceClient(conn)}
	t.Cleanup(func() {
		conn.Close()
		r.process.Load().finish(t)
	})
	if afterPowerCut {
		must(t, os.RemoveAll(filepath.Join(dir, "state"))) // A real machine has it in /run.
	}
	r.Start(t)
	if !afterPowerCut {
		r.Import(t, standardImages...)
	}
	return r
}

func (r *Runtime) configFile() string { return filepath.Join(r.dir, "config.toml") }

// Start starts containerd after [Runtime.Stop] or [Runtime.Kill], and waits until it answers.
func (r *Runtime) Start(t TB) {
	t.Helper()
	if r.process.Load().running() {
		t.Fatalf("testbed: containerd is already running on %s", r.machine.name)
	}
	binary := tool(t, containerdDirs[r.Version]+"/containerd")
	cmd := command(binary, "--config", r.configFile())
	cmd.env = []string{fmt.Sprintf("PATH=%s:%s:%s", filepath.Dir(binary), filepath.Dir(tool(t, "bin/runc")), os.Getenv("PATH"))}
	cmd.env = append(cmd.env, r.Env...)
	proc := r.machine.inside(cmd).start(t, filepath.Join(r.machine.LogDir, "containerd.log"))
	r.process.Store(proc)
	eventually(t, "containerd to answer", proc, func(ctx context.Context) error {
		_, err := r.CRI.Status(ctx, &runtimeapi.StatusRequest{})
		return err
	})
}

// Stop ends containerd with SIGTERM. Containers keep running.
func (r *Runtime) Stop(t TB) {
	t.Helper()
	refuseIfShared(t, r.machine.shared, r.machine.name)
	r.process.Load().stop(t, syscall.SIGTERM)
}

// Kill ends containerd with SIGKILL. Containers keep running.
func (r *Runtime) Kill(t TB) {
	t.Helper()
	refuseIfShared(t, r.machine.shared, r.machine.name)
	r.process.Load().stop(t, syscall.SIGKILL)
}

// PID returns containerd's process ID, with which a test can freeze or measure it.
func (r *Runtime) PID() int { return r.process.Load().cmd.Process.Pid }

// InstallNetwork writes the CNI configuration that [NetworkMissing] held back.
func (r *Runtime) InstallNetwork(t TB) {
	t.Helper()
	// containerd notices a rename within the directory, but not one into it.
	staged := writeFile(t, filepath.Join(r.dir, "net.d", "staged"), cniConfig(r.machine.name, r.machine.podCIDR))
	must(t, os.Rename(staged, filepath.Join(r.dir, "net.d", "10-testbed.conflist")))
}

// Ctr runs ctr against the runtime, in the CRI's namespace, and returns its output.
func (r *Runtime) Ctr(t TB, args ...string) string {
	t.Helper()
	argv := []string{tool(t, "bin/ctr"), "--address", filepath.Join(r.dir, "containerd.sock"), "--namespace", "k8s.io"}
	out, err := command(append(argv, args...)...).output()
	must(t, err)
	return out
}

// Containers lists the containers of a pod, in any state. An empty UID means all pods.
func (r *Runtime) Containers(t TB, pod types.UID) []*runtimeapi.Container {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	list, err := r.CRI.ListContainers(ctx, &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{LabelSelector: podSelector(pod)},
	})
	must(t, err)
	return list.Containers
}

// Sandboxes lists the sandboxes of a pod, in any state. An empty UID means all pods.
func (r *Runtime) Sandboxes(t TB, pod types.UID) []*runtimeapi.PodSandbox {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	list, err := r.CRI.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{
		Filter: &runtimeapi.PodSandboxFilter{LabelSelector: podSelector(pod)},
	})
	must(t, err)
	return list.Items
}

func podSelector(pod types.UID) map[string]string {
	if pod == "" {
		return nil
	}
	return map[string]string{"io.kubernetes.pod.uid": string(pod)}
}
