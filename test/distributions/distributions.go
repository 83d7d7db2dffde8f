// Package distributions has settings like those that nine distributions give their kubelets,
// and compares the agent with the stock kubelet under them.
//
// Paths, cgroups and addresses are variables, such as $DIR, which stand for those of a test's node.
package distributions

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientauth "k8s.io/client-go/pkg/apis/clientauthentication/v1beta1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// A Distribution is what one gives its kubelet.
type Distribution struct {
	// Flags are separated by spaces.
	Flags string
	// VendorFlags are those that only the distribution's own kubelet takes. With them,
	// the agent is the program vendorkubelet.
	VendorFlags string
	// Files are by their paths below $DIR.
	Files map[string]string
}

// A Node runs the agent with a distribution's settings.
type Node struct {
	*testbed.Node
	// Dir is $DIR.
	Dir string
}

// Switch starts the stock kubelet with the settings, and requires that --check pass beside
// it. It then starts the agent in its place, and requires the same /configz and the same Node.
//
// Only in a guest are processes moved to systemCgroups, and is the cgroup driver systemd.
// Elsewhere the runtime overrules the settings with cgroupfs.
func (d Distribution) Switch(t *testing.T) Node {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	options := testbed.NodeOptions{Stopped: true, Containerd: testbed.Containerd2, Systemd: testbed.InGuest()}
	node := Node{Node: testbed.SharedCluster(t).AddNode(t, options)}
	node.Dir = filepath.Join(filepath.Dir(node.RootDir), "distribution")
	expand := node.prepare(t)
	for name, content := range d.Files {
		path := filepath.Join(node.Dir, name)
		testbed.WriteFile(t, path, expand(content))
		check.Must(t, os.Chmod(path, 0o755))
	}
	node.Flags = strings.Fields(expand(bedFlags + " " + d.Flags))
	node.StartKubelet(t)
	wantNode, wantConfig := node.WaitReady(t), node.configz(t)

	agent := testbed.AgentBinary(t)
	if d.VendorFlags != "" {
		agent = testbed.Build(t, "./test/distributions/vendorkubelet")
		node.Flags = append(node.Flags, strings.Fields(expand(d.VendorFlags))...)
	}
	report, err := node.Command(slices.Concat([]string{agent, "--check"}, node.Flags)...)
	if err != nil {
		t.Errorf("--check: %v\n%s", err, report)
	}
	t.Logf("--check says:\n%s", report)

	// The agent must register the Node itself, or it would inherit the kubelet's values.
	node.StopAgent(t)
	check.Must(t, node.Cluster.Client.CoreV1().Nodes().Delete(t.Context(), node.Name, metav1.DeleteOptions{}))
	node.StartAgentBinary(t, agent)
	d.compareNodes(t, node.WaitReady(t), wantNode)
	d.compareConfigs(t, node.configz(t), wantConfig)
	return node
}

// bedFlags keep a node to its own part of the host.
const bedFlags = `--hostname-override=$NAME --node-ip=$IP --kubeconfig=$KUBECONFIG --root-dir=$ROOT --cert-dir=$PKI
	--cgroup-root=$CGROUP_ROOT --volume-plugin-dir=$PLUGINS --fail-swap-on=false`

// prepare gives the node the certificates of one that has long been in its cluster, and
// returns what fills in the variables.
func (n Node) prepare(t *testing.T) (expand func(string) string) {
	pki, home := filepath.Join(n.RootDir, "pki"), filepath.Dir(n.RootDir)
	cert, key := testbed.ServingPair(t, n.IP)
	testbed.WriteFile(t, filepath.Join(pki, "kubelet.crt"), string(cert))
	testbed.WriteFile(t, filepath.Join(pki, "kubelet.key"), string(key))
	testbed.WriteFile(t, filepath.Join(pki, "kubelet-server-current.pem"), string(cert)+string(key))
	n.NewCgroup(t, "runtime")

	variables := map[string]string{
		"DIR": n.Dir, "NAME": n.Name, "IP": n.IP, "ROOT": n.RootDir, "PKI": pki, "MANIFESTS": n.ManifestDir, "PLUGINS": n.VolumePluginDir,

		"RUNTIME":       n.Runtime.Endpoint,
		"SOCKET":        strings.TrimPrefix(n.Runtime.Endpoint, "unix://"),
		"CGROUP":        n.Runtime.CgroupRoot,
		"CGROUP_ROOT":   strings.TrimSuffix(n.Runtime.CgroupRoot, ".slice"),
		"SYSTEM_CGROUP": "",

		"CA":                      filepath.Join(home, "ca.crt"),
		"KUBECONFIG":              filepath.Join(home, "kubeconfig"),
		"EXEC_KUBECONFIG":         n.writeKubeconfig(t, "exec", "system:nodes"),
		"UNRESTRICTED_KUBECONFIG": n.writeKubeconfig(t, "unrestricted", "system:masters"),
	}
	if testbed.InGuest() {
		variables["SYSTEM_CGROUP"] = "/strays"
	}
	return func(text string) string {
		return os.Expand(text, func(name string) string {
			if value, ok := variables[name]; ok {
				return value
			}
			return "$" + name // It is a script's own.
		})
	}
}

// writeKubeconfig writes one whose credentials come from a plugin.
func (n Node) writeKubeconfig(t *testing.T, name, group string) (path string) {
	identity := n.Cluster.ConfigFor(t, "system:node:"+n.Name, group)
	credential, err := json.Marshal(clientauth.ExecCredential{
		TypeMeta: metav1.TypeMeta{APIVersion: clientauth.SchemeGroupVersion.String(), Kind: "ExecCredential"},
		Status:   &clientauth.ExecCredentialStatus{ClientCertificateData: string(identity.CertData), ClientKeyData: string(identity.KeyData)},
	})
	check.Must(t, err)
	path = filepath.Join(n.Dir, name+".kubeconfig")
	testbed.WriteFile(t, path+".json", string(credential))
	plugin := &clientcmdapi.ExecConfig{APIVersion: clientauth.SchemeGroupVersion.String(), Command: "cat", Args: []string{path + ".json"}}
	check.Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: identity.Host, CertificateAuthorityData: identity.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Exec: plugin}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path))
	return path
}

func (n Node) configz(t *testing.T) kubeletconfig.KubeletConfiguration {
	response, err := n.HTTPClient(t, "admin", "system:masters").Get(n.URL() + "/configz")
	check.Must(t, err)
	defer response.Body.Close()
	var served struct {
		Config kubeletconfig.KubeletConfiguration `json:"kubeletconfig"`
	}
	if err := json.NewDecoder(response.Body).Decode(&served); err != nil {
		t.Fatalf("/configz answered %s: %v", response.Status, err)
	}
	return served.Config
}

func (d Distribution) compareNodes(t *testing.T, got, want *v1.Node) {
	labels := maps.Clone(got.Labels)
	maps.DeleteFunc(labels, func(key, _ string) bool { return strings.Contains(d.VendorFlags, key) })
	check.Equal(t, "labels", labels, want.Labels)
	check.Equal(t, "the Node's spec", got.Spec, want.Spec)
	check.Equal(t, "addresses", got.Status.Addresses, want.Status.Addresses)
	check.Equal(t, "capacity", got.Status.Capacity, want.Status.Capacity)
	check.Equal(t, "allocatable", got.Status.Allocatable, want.Status.Allocatable)
	if strings.Contains(d.Flags, "--version=") {
		check.Equal(t, "the version", got.Status.NodeInfo.KubeletVersion, want.Status.NodeInfo.KubeletVersion)
	}
}

func (d Distribution) compareConfigs(t *testing.T, got, want kubeletconfig.KubeletConfiguration) {
	// The bed gives the kubelet gates of its own, and the vendor gives the agent some.
	shared := d.Flags + strings.Join(slices.Collect(maps.Values(d.Files)), "")
	for _, gates := range []map[string]bool{got.FeatureGates, want.FeatureGates} {
		maps.DeleteFunc(gates, func(gate string, _ bool) bool { return !strings.Contains(shared, gate) })
	}
	check.Equal(t, "/configz", got, want, cmpopts.EquateEmpty(), cmpopts.IgnoreFields(kubeletconfig.KubeletConfiguration{},
		"TypeMeta",
		// These, or their defaults, were added or changed after the bed's release.
		"CrashLoopBackOff", "DefaultPodSysctls", "ImagePullCredentialsVerificationPolicy", "MemoryReservationPolicy", "MemoryThrottlingFactor", "MemorySwap",
	))
}

// RunPod requires that a pod get ready. It is critical, so that a full disk does not keep it out.
func (n Node) RunPod(t *testing.T, spec *v1.Pod) *testbed.Pod {
	spec.Spec.PriorityClassName = "system-node-critical"
	pod := n.CreatePod(t, spec)
	pod.WaitReady(t)
	return pod
}
