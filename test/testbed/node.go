package testbed

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"
)

// Network says when a node's pod network is ready.
type Network int

const (
	// NetworkReady is ready from the start.
	NetworkReady Network = iota
	// NetworkMissing waits for [Runtime.InstallNetwork].
	NetworkMissing
	// NetworkFromPodCIDR waits until the agent gives the runtime a CIDR; see [Node.AssignPodCIDR].
	NetworkFromPodCIDR
)

// NodeOptions configure a node. The zero value is a node that is Ready for pods.
type NodeOptions struct {
	// Containerd is the release of its runtime.
	Containerd Containerd
	// Network says when its pod network is ready.
	Network Network
	// Systemd has the runtime and the agent use that cgroup driver. It works only in a guest.
	Systemd bool
	// Config edits the agent's configuration file, after the bed has filled it in.
	Config func(*kubeletconfig.KubeletConfiguration)
	// Flags follow the bed's own on the agent's command line.
	Flags []string
	// Proxy, if set, stands between the agent and the API server. The handler that it
	// returns may pass a request on, delay it, or answer it.
	Proxy func(apiServer http.Handler) http.Handler
	// Umask, unless it is zero, is the agent's. The runtime keeps the bed's.
	Umask fs.FileMode
	// Stopped leaves the agent for the test to start, with [Node.StartAgent].
	Stopped bool
}

// Node is an agent and its runtime, with a network namespace, directories and a cgroup of their own.
type Node struct {
	// Name is the name that it registers under.
	Name string
	// IP is its address, and that of its host-network pods.
	IP string
	// PodCIDR holds the addresses of its other pods.
	PodCIDR string
	// RootDir is the agent's --root-dir.
	RootDir string
	// PodLogsDir holds container logs, as /var/log/pods does.
	PodLogsDir string
	// ManifestDir holds static pods.
	ManifestDir string
	// VolumePluginDir holds the stock kubelet's FlexVolume drivers.
	VolumePluginDir string
	// ConfigFile is the agent's --config. Only [Node.Configure] rewrites it.
	ConfigFile string
	// AgentLogFile holds the output of every run of the agent.
	AgentLogFile string
	// Flags is the agent's command line. A change counts from the next start.
	Flags []string
	// APIServer is the URL in the agent's kubeconfig.
	APIServer string
	// Runtime is its containerd. Its CgroupRoot is the agent's cgroupRoot.
	Runtime *Runtime
	// Cluster is nil for a standalone node.
	Cluster *Cluster

	machine *machine
	umask   fs.FileMode
	config  *kubeletconfig.KubeletConfiguration
	agent   atomic.Pointer[process]
	daemons sync.Map // its keys are *Daemon
}

// AddNode starts a node, and waits until it is Ready or, if its network is held back, registered.
// It goes when the test ends.
func (c *Cluster) AddNode(t TB, options NodeOptions) *Node {
	t.Helper()
	n := newNode(t, c, options)
	switch {
	case options.Stopped:
	case options.Network == NetworkReady:
		n.WaitReady(t)
	default:
		n.Wait(t, "registered", func(*v1.Node) bool { return true })
	}
	return n
}

// NewStandaloneNode starts a node with no API server. It goes when the test ends.
func NewStandaloneNode(t TB, options NodeOptions) *Node {
	t.Helper()
	return newNode(t, nil, options)
}

func newNode(t TB, c *Cluster, options NodeOptions) *Node {
	t.Helper()
	m := newMachine(t, options.Systemd)
	n := &Node{
		Name:            m.name,
		IP:              m.ip,
		PodCIDR:         m.podCIDR,
		RootDir:         filepath.Join(m.Dir, "kubelet"),
		PodLogsDir:      filepath.Join(m.Dir, "pod-logs"),
		ManifestDir:     filepath.Join(m.Dir, "manifests"),
		VolumePluginDir: filepath.Join(m.Dir, "volume-plugins"),
		ConfigFile:      filepath.Join(m.Dir, "config.yaml"),
		AgentLogFile:    filepath.Join(m.LogDir, "agent.log"),
		Runtime:         newRuntime(t, m, options.Containerd, options.Network),
		Cluster:         c,
		machine:         m,
		umask:           options.Umask,
	}
	must(t, os.MkdirAll(n.ManifestDir, 0o755))
	n.config = n.defaultConfig(t)
	if options.Config != nil {
		options.Config(n.config)
	}
	n.writeConfig(t)

	n.Flags = []string{
		"--config=" + n.ConfigFile,
		"--hostname-override=" + n.Name,
		"--node-ip=" + n.IP,
		"--root-dir=" + n.RootDir,
		"--cert-dir=" + filepath.Join(n.RootDir, "pki"),
		"-v=" + cmp.Or(os.Getenv("NODEKIT_VERBOSITY"), "2"),
	}
	if c != nil {
		identity := c.ConfigFor(t, "system:node:"+n.Name, "system:nodes")
		if options.Proxy != nil {
			identity.Host = startProxy(t, rest.CopyConfig(identity), options.Proxy)
		}
		n.APIServer = identity.Host
		n.Flags = append(n.Flags, "--kubeconfig="+writeKubeconfig(t, filepath.Join(m.Dir, "kubeconfig"), identity))
		c.nodesByName.Store(n.Name, n)
	}
	n.Flags = append(n.Flags, options.Flags...)

	t.Cleanup(func() { n.finish(t) })
	if !options.Stopped {
		n.StartAgent(t)
	}
	return n
}

func (n *Node) finish(t TB) {
	if t.Failed() {
		t.Logf("the agent of %s%s", n.Name, n.agent.Load().logTail())
	}
	n.agent.Load().finish(t)
	if n.Cluster != nil {
		ctx, cancel := patient()
		defer cancel()
		// The node may never have registered, and the API server may be down.
		_ = n.Cluster.Client.CoreV1().Nodes().Delete(ctx, n.Name, metav1.DeleteOptions{})
	}
}

// Object returns the Node object as it is now.
func (n *Node) Object(t TB) *v1.Node {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	node, err := n.cluster(t).Client.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
	must(t, err)
	return node
}

// Wait returns the Node object once it exists and the condition holds. What completes the phrase
// "waiting for the node to be".
func (n *Node) Wait(t TB, what string, holds func(*v1.Node) bool) (node *v1.Node) {
	t.Helper()
	nodes := n.cluster(t).Client.CoreV1().Nodes()
	eventually(t, n.Name+" to be "+what, n.agent.Load(), func(ctx context.Context) (err error) {
		if node, err = nodes.Get(ctx, n.Name, metav1.GetOptions{}); err != nil || holds(node) {
			return err
		}
		return fmt.Errorf("it is:\n%s", asYAML(v1.Node{Spec: node.Spec, Status: node.Status}))
	})
	return node
}

// WaitReady returns the Node object once it is Ready.
func (n *Node) WaitReady(t TB) *v1.Node {
	t.Helper()
	return n.Wait(t, "Ready", IsNodeReady)
}

// AssignPodCIDR puts the node's PodCIDR in its spec, as a controller would.
func (n *Node) AssignPodCIDR(t TB) {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	patch := fmt.Appendf(nil, `{"spec": {"podCIDR": %[1]q, "podCIDRs": [%[1]q]}}`, n.PodCIDR)
	_, err := n.cluster(t).Client.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	must(t, err)
}

func (n *Node) cluster(t TB) *Cluster {
	t.Helper()
	if n.Cluster == nil {
		t.Fatalf("testbed: %s is standalone, and has no API server", n.Name)
	}
	return n.Cluster
}

// WriteManifest adds or replaces a static pod in one step. The file is named after the pod.
// Follow it with [Node.MirrorPod].
func (n *Node) WriteManifest(t TB, pod *v1.Pod) {
	t.Helper()
	refuseIfShared(t, n.machine.shared, n.Name)
	pod = pod.DeepCopy()
	pod.APIVersion, pod.Kind = "v1", "Pod"
	content, err := yaml.Marshal(pod)
	must(t, err)
	staged := writeFile(t, filepath.Join(n.machine.Dir, "staged", pod.Name), content)
	must(t, os.Rename(staged, filepath.Join(n.ManifestDir, pod.Name+".yaml")))
}

// RemoveManifest removes the file that [Node.WriteManifest] wrote for the pod of that name.
func (n *Node) RemoveManifest(t TB, name string) {
	t.Helper()
	must(t, os.Remove(filepath.Join(n.ManifestDir, name+".yaml")))
}

// MirrorPod follows the mirror of a static pod, given as in its manifest, through all its lives.
func (n *Node) MirrorPod(t TB, static *v1.Pod) *Pod {
	t.Helper()
	return n.cluster(t).FollowPod(t, cmp.Or(static.Namespace, metav1.NamespaceDefault), static.Name+"-"+n.Name)
}

// Command runs a program of the host in the node's network namespace, and returns its standard output.
func (n *Node) Command(argv ...string) (string, error) {
	return n.machine.inside(command(argv...)).output()
}

// URL is the base of the agent's HTTPS endpoints.
func (n *Node) URL() string { return "https://" + n.address() }

func (n *Node) address() string { return net.JoinHostPort(n.IP, strconv.Itoa(int(n.config.Port))) }

// HTTPClient returns a client for [Node.URL] with a certificate for the given user and groups.
// With an empty user it has none; the group system:masters may do anything.
func (n *Node) HTTPClient(t TB, user string, groups ...string) *http.Client {
	t.Helper()
	client, err := rest.HTTPClientFor(clientConfig(t, n.URL(), user, groups))
	must(t, err)
	return client
}
