// Package program runs a node that is not a kubelet's stand-in on the test bed: one
// with flags of its own, no container runtime and no privileges.
package program

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// User is the user and group that programs run as.
const User = 65534

// Home returns a new directory that belongs to [User]. Its file "kubeconfig" holds the identity.
func Home(t *testing.T, identity *rest.Config) string {
	t.Helper()
	home, err := os.MkdirTemp("/run", "home") // The bed's /run is its own.
	check.Must(t, err)
	const name = "testbed"
	kubeconfig := filepath.Join(home, "kubeconfig")
	check.Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: identity.Host, CertificateAuthorityData: identity.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificateData: identity.CertData, ClientKeyData: identity.KeyData}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, kubeconfig))
	check.Must(t, os.Chown(home, User, User))
	check.Must(t, os.Chown(kubeconfig, User, User))
	return home
}

// Output runs a command that needs no network, such as a build, and fails the test if it fails.
func Output(t *testing.T, argv ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), "GOPROXY=off")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%q (if a module is missing, run 'make tools'): %v\n%s", argv, err, out)
	}
	return string(out)
}

// Start runs a program as [User] in its home, until stop is called or the test ends.
// It must exit with success after SIGTERM.
func Start(t *testing.T, home string, argv ...string) (stop func()) {
	t.Helper()
	log, err := os.CreateTemp(home, "log")
	check.Must(t, err)
	defer log.Close()
	ctx, cancel := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = home, log, log
	cmd.Env = []string{"PATH=" + home + ":/usr/bin:/bin"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: User, Gid: User}}
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, testbed.Patience
	stop = sync.OnceFunc(func() {
		cancel()
		if err := cmd.Wait(); cmd.ProcessState == nil || !cmd.ProcessState.Success() {
			t.Errorf("%s: %v", argv[0], err)
		}
	})
	t.Cleanup(func() {
		if stop(); t.Failed() {
			content, _ := os.ReadFile(log.Name())
			t.Logf("the output of %s:\n%s", argv[0], content)
		}
	})
	check.Must(t, cmd.Start())
	return stop
}

// WaitReady waits for the named node to be Ready.
func WaitReady(t *testing.T, cluster *testbed.Cluster, name string) {
	t.Helper()
	testbed.Eventually(t, name+" to be Ready", func(ctx context.Context) error {
		node, err := cluster.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err == nil && !testbed.IsNodeReady(node) {
			return fmt.Errorf("its conditions are %v", node.Status.Conditions)
		}
		return err
	})
}
