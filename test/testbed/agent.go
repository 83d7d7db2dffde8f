package testbed

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"
)

func (n *Node) defaultConfig(t TB) *kubeletconfig.KubeletConfiguration {
	t.Helper()
	serving, err := bed.ca.Server(n.IP, n.Name)
	must(t, err)
	config := &kubeletconfig.KubeletConfiguration{
		TypeMeta:                 metav1.TypeMeta{APIVersion: kubeletconfig.SchemeGroupVersion.String(), Kind: "KubeletConfiguration"},
		ContainerRuntimeEndpoint: n.Runtime.Endpoint,
		CgroupDriver:             "cgroupfs",
		CgroupRoot:               n.Runtime.CgroupRoot,
		StaticPodPath:            n.ManifestDir,
		PodLogsDir:               n.PodLogsDir,
		Port:                     10250,
		HealthzBindAddress:       n.IP,
		FeatureGates:             map[string]bool{},

		// The host is somebody's workstation: take it as it is, however full its disk.
		FailCgroupV1:                new(false),
		FailSwapOn:                  new(false),
		EvictionHard:                map[string]string{"memory.available": "100Mi"},
		ImageGCHighThresholdPercent: new(int32(100)),
	}
	if n.machine.systemd {
		config.CgroupDriver, config.CgroupRoot = "systemd", strings.TrimSuffix(config.CgroupRoot, ".slice")
	}
	config.TLSCertFile, config.TLSPrivateKeyFile = writePair(t, filepath.Join(n.machine.Dir, "serving"), serving)
	config.Authentication.X509.ClientCAFile = writeFile(t, filepath.Join(n.machine.Dir, "ca.crt"), bed.ca.CertPEM)
	if n.Cluster == nil {
		config.Authentication.Webhook.Enabled = new(false)
		config.Authorization.Mode = kubeletconfig.KubeletAuthorizationModeAlwaysAllow
	}
	return config
}

// Configure edits the agent's configuration file. The change counts from the next start.
func (n *Node) Configure(t TB, edit func(*kubeletconfig.KubeletConfiguration)) {
	t.Helper()
	refuseIfShared(t, n.machine.shared, n.Name)
	edit(n.config)
	n.writeConfig(t)
}

func (n *Node) writeConfig(t TB) {
	t.Helper()
	content, err := yaml.Marshal(n.config)
	must(t, err)
	writeFile(t, n.ConfigFile, content)
}

// StartAgent starts the agent and waits until its port is open. It does not wait for the node to
// be Ready, which the API may say all along.
func (n *Node) StartAgent(t TB) {
	t.Helper()
	n.StartAgentBinary(t, AgentBinary(t))
}

// StartKubelet is [Node.StartAgent] with the stock kubelet, whatever agent is under test. With it a
// test can switch agents under running pods.
func (n *Node) StartKubelet(t TB) {
	t.Helper()
	n.StartAgentBinary(t, tool(t, "bin/kubelet"))
}

// StartLastRelease is [Node.StartAgent] with the agent of nodekit's last release.
func (n *Node) StartLastRelease(t TB) {
	t.Helper()
	n.StartAgentBinary(t, tool(t, "bin/nodeagent-last-release"))
}

// StartAgentBinary is [Node.StartAgent] with any program that takes the kubelet's flags.
func (n *Node) StartAgentBinary(t TB, binary string) {
	t.Helper()
	launch := n.launch
	if isStockKubelet(binary) {
		launch = n.launchKubelet
	}
	eventually(t, "the agent of "+n.Name+" to listen", launch(t, binary), func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", n.address())
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// FailToStartAgent starts the agent, requires that it exit with an error, and returns what it printed.
func (n *Node) FailToStartAgent(t TB) string {
	t.Helper()
	before := len(n.AgentLog(t))
	agent := n.launch(t, AgentBinary(t))
	agent.exitWanted.Store(true)
	agent.wait(t)
	if agent.err == nil {
		t.Fatalf("the agent exited with success%s", agent.logTail())
	}
	// The first line is the bed's own, and would let a test match the flags that it gave.
	_, output, _ := strings.Cut(n.AgentLog(t)[before:], "\n")
	return output
}

func (n *Node) launch(t TB, binary string) *process {
	t.Helper()
	if n.agent.Load().running() {
		t.Fatalf("testbed: the agent of %s is already running", n.Name)
	}
	argv := append([]string{binary}, n.Flags...)
	if isStockKubelet(binary) {
		// The default plugin directory is in the host's /usr.
		argv = slices.Insert(argv, 1, newerFeaturesFlag(), "--volume-plugin-dir="+n.VolumePluginDir)
	}
	if n.umask != 0 {
		argv = slices.Insert(argv, 0, "sh", "-c", fmt.Sprintf(`umask %03o && exec "$@"`, n.umask), "sh")
	}
	agent := n.machine.inside(command(argv...)).start(t, n.AgentLogFile)
	n.agent.Store(agent)
	return agent
}

// StopAgent ends the agent with SIGTERM, and requires that it exit with success.
func (n *Node) StopAgent(t TB) {
	t.Helper()
	if agent := n.signalAgent(t, syscall.SIGTERM); agent.err != nil {
		t.Errorf("after SIGTERM the agent ended with %v%s", agent.err, agent.logTail())
	}
}

// KillAgent ends the agent with SIGKILL.
func (n *Node) KillAgent(t TB) {
	t.Helper()
	n.signalAgent(t, syscall.SIGKILL)
}

func (n *Node) signalAgent(t TB, signal syscall.Signal) *process {
	t.Helper()
	refuseIfShared(t, n.machine.shared, n.Name)
	agent := n.agent.Load()
	if !agent.running() {
		t.Fatalf("testbed: the agent of %s is not running%s", n.Name, agent.logTail())
	}
	agent.stop(t, signal)
	return agent
}

// AgentPID returns the process ID of the agent's latest run, with which a test can freeze or measure it.
func (n *Node) AgentPID() int { return n.agent.Load().cmd.Process.Pid }

// AgentErr returns an error, with the end of the log, if the agent has ended without being asked to.
func (n *Node) AgentErr() error { return n.agent.Load().crashed() }

// AgentLog returns the output of every run of the agent so far.
func (n *Node) AgentLog(t TB) string {
	t.Helper()
	content, err := os.ReadFile(n.AgentLogFile)
	if !errors.Is(err, fs.ErrNotExist) {
		must(t, err)
	}
	return string(content)
}
