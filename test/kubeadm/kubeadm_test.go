//go:build e2e

// Package kubeadm has the real kubeadm build a cluster of two nodes on which the agent is installed
// as the kubelet, and switches the agents of a control-plane node. Run it with "make kubeadm".
package kubeadm

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

const (
	version    = "v1.34.3"
	repository = "nodekit.test"
	token      = "abcdef.0123456789abcdef"
)

// components are the static pods of a control-plane node.
var components = []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"}

const ready = `{.status.conditions[?(@.type=="Ready")].status}`

func TestMain(m *testing.M) { testbed.Main(m) }

func TestInitAndJoin(t *testing.T) {
	first, second := newHost(t), newHost(t)
	importImages(t, first, second)

	settings := map[string]string{"VERSION": version, "REPOSITORY": repository, "TOKEN": token, "IP": first.IP}
	printed := kubeadm(t, first, "init", settings)
	settings["CA_HASH"] = regexp.MustCompile(`sha256:[0-9a-f]{64}`).FindString(printed)
	kubeadm(t, second, "join", settings)

	kubeletVersion := version + "+nodekit"
	if testbed.IsKubelet() {
		kubeletVersion = version
	}
	for _, host := range []*testbed.Host{first, second} {
		expect(t, first, "True "+kubeletVersion,
			"get", "node", host.Name, "--output=jsonpath="+ready+" {.status.nodeInfo.kubeletVersion}")
	}
	for _, component := range components {
		expect(t, first, "True file", "get", "pod", component+"-"+first.Name, "--namespace=kube-system",
			"--output=jsonpath="+ready+` {.metadata.annotations.kubernetes\.io/config\.source}`)
	}

	// The second node traded the token for a certificate, and acts under that.
	expect(t, first, "Approved", "get", "csr",
		`--output=jsonpath={.items[?(@.spec.username=="system:bootstrap:abcdef")].status.conditions[0].type}`)
	user := run(t, second, testbed.Program(t, "kubectl"), "--kubeconfig=/etc/kubernetes/kubelet.conf",
		"auth", "whoami", "--output=jsonpath={.status.userInfo.username}")
	if want := "system:node:" + second.Name; user != want {
		t.Errorf("the second node is %q to the API server, want %q", user, want)
	}

	// The first node's taint leaves the scheduler one choice.
	expect(t, first, "serviceaccount/default", "get", "serviceaccount", "default", "--output=name")
	run(t, first, kubectl(t, "run", "hello", "--image="+testbed.BusyboxImage, "--", "sh", "-c", "echo hello from $(hostname); sleep 3600")...)
	expect(t, first, "True "+second.Name, "get", "pod", "hello", "--output=jsonpath="+ready+" {.spec.nodeName}")
	expect(t, first, "hello from hello", "logs", "hello")

	for _, host := range []*testbed.Host{first, second} {
		run(t, host, "systemctl", "is-active", "kubelet")
	}
}

// newHost returns a host with the agent installed as its kubelet service.
func newHost(t *testing.T) *testbed.Host {
	t.Helper()
	host := testbed.NewHost(t)
	log := filepath.Join(host.LogDir, "agent.log")
	host.WriteFile(t, "/usr/local/bin/systemctl", testbed.File{Content: testdata(t, "systemctl"), Executable: true})
	// Looking for the kernel's configuration, kubeadm would load a module.
	host.WriteFile(t, "/usr/local/bin/modprobe", testbed.File{Content: "#!/bin/sh\nexit 1\n", Executable: true})
	host.WriteFile(t, "/etc/default/kubelet", testbed.File{
		Content: fmt.Sprintf("KUBELET_EXTRA_ARGS='--cgroup-root=%s -v=2'\nKUBELET_LOG='%s'\n", host.Runtime.CgroupRoot, log),
	})
	run(t, host, "ln", "-sf", testbed.AgentBinary(t), "/usr/local/bin/kubelet")
	t.Cleanup(func() {
		if t.Failed() {
			tail, _ := host.Command("tail", "-n", "30", log) // There is none if the agent never started.
			t.Logf("from %s:\n%s", log, tail)
		}
	})
	return host
}

// importImages makes the images that kubeadm asks for, so that nothing is pulled.
func importImages(t *testing.T, controlPlane *testbed.Host, workers ...*testbed.Host) {
	t.Helper()
	list := run(t, controlPlane, testbed.Program(t, "kubeadm"), "config", "images", "list",
		"--kubernetes-version="+version, "--image-repository="+repository)
	for image := range strings.FieldsSeq(list) {
		switch program, _, _ := strings.Cut(path.Base(image), ":"); program {
		case "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler":
			controlPlane.Runtime.Import(t, testbed.ProgramImage(t, image, program))
		case "pause":
			for _, host := range append(workers, controlPlane) {
				host.Runtime.Ctr(t, "images", "tag", testbed.PauseImage, image)
			}
		}
	}
}

// kubeadm runs a command with the file of that name from testdata, and returns what it printed.
func kubeadm(t *testing.T, host *testbed.Host, command string, settings map[string]string) string {
	t.Helper()
	const file = "/etc/kubeadm.yaml"
	host.WriteFile(t, file, testbed.File{Content: os.Expand(testdata(t, command+".yaml"), func(name string) string {
		if name == "RUNTIME" {
			return host.Runtime.Endpoint
		}
		return settings[name]
	})})
	printed := run(t, host, testbed.Program(t, "kubeadm"), command, "--config="+file)
	t.Logf("kubeadm %s:\n%s", command, printed)
	return printed
}

// kubectl returns the command line of an administrator on the first node.
func kubectl(t *testing.T, args ...string) []string {
	t.Helper()
	return append([]string{testbed.Program(t, "kubectl"), "--kubeconfig=/etc/kubernetes/admin.conf", "--request-timeout=1m"}, args...)
}

// expect waits until kubectl prints what is wanted.
func expect(t *testing.T, host *testbed.Host, want string, args ...string) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("kubectl %q to print %q", args, want), func(context.Context) error {
		got, err := host.Command(kubectl(t, args...)...)
		if err == nil && strings.TrimSpace(got) != want {
			return fmt.Errorf("it prints %q", got)
		}
		return err
	})
}

func run(t *testing.T, host *testbed.Host, argv ...string) string {
	t.Helper()
	printed, err := host.Command(argv...)
	if err != nil {
		t.Fatalf("on %s: %v\n%s", host.Name, err, printed)
	}
	return printed
}

func testdata(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}
