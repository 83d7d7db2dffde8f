package testbed

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// ConfigFor returns a client configuration with a certificate for the given user and groups.
func (c *Cluster) ConfigFor(t TB, user string, groups ...string) *rest.Config {
	t.Helper()
	return clientConfig(t, "https://"+c.ip, user, groups)
}

// clientConfig has no certificate if user is empty.
func clientConfig(t TB, url, user string, groups []string) *rest.Config {
	t.Helper()
	config := &rest.Config{Host: url, QPS: -1, WarningHandler: rest.NoWarnings{}}
	config.CAData = bed.ca.CertPEM
	if user != "" {
		pair, err := bed.ca.Client(user, groups...)
		must(t, err)
		config.CertData, config.KeyData = pair.CertPEM, pair.KeyPEM
	}
	return config
}

func writeKubeconfig(t TB, path string, config *rest.Config) string {
	t.Helper()
	const name = "testbed"
	content, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificateData: config.CertData, ClientKeyData: config.KeyData}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	})
	must(t, err)
	return writeFile(t, path, content)
}

// Kubectl runs kubectl as an administrator, in the test's [Cluster.Namespace] unless the arguments
// name another, and returns its standard output. The test fails if kubectl does.
func (c *Cluster) Kubectl(t TB, args ...string) string {
	t.Helper()
	out, err := c.TryKubectl(t, "", args...)
	must(t, err)
	return out
}

// TryKubectl is [Cluster.Kubectl] with standard input, for commands that may fail. The error holds
// kubectl's standard error, and wraps an [os/exec.ExitError].
func (c *Cluster) TryKubectl(t TB, stdin string, args ...string) (string, error) {
	t.Helper()
	cmd := command(append([]string{tool(t, "bin/kubectl"), "--namespace=" + c.Namespace(t)}, args...)...)
	cmd.env = []string{"KUBECONFIG=" + c.Kubeconfig, "KUBECACHEDIR=" + filepath.Join(c.dir, "kubectl-cache"), "KUBERC=off"}
	cmd.stdin = stdin
	return cmd.output()
}

// ExposeToHost serves the API on a port of the host's loopback interface, and returns the path of
// an administrator's kubeconfig that works outside the bed. A bed can expose only one cluster.
func (c *Cluster) ExposeToHost(t TB) string {
	t.Helper()
	if exposed.Swap(true) {
		t.Fatalf("testbed: a cluster has been exposed already")
	}
	go func() {
		for {
			conn, err := bed.fromHost.Accept()
			if err != nil {
				return
			}
			go forward(conn, net.JoinHostPort(c.ip, "443"))
		}
	}()
	t.Cleanup(func() { bed.fromHost.Close() })
	config := rest.CopyConfig(c.Config)
	config.Host = "https://" + bed.fromHost.Addr().String()
	return writeKubeconfig(t, filepath.Join(bed.Dir, "kubeconfig"), config)
}

var exposed atomic.Bool

// forward ends both connections when either ends, which is all that TLS needs.
func forward(client net.Conn, address string) {
	defer client.Close()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, client)
	}()
	_, _ = io.Copy(client, server)
}

var (
	namespaceCount atomic.Int32
	notInLabel     = regexp.MustCompile(`[^a-z0-9]+`)
)

// Namespace returns the test's own namespace, which it creates on first use, ready for pods.
// Each subtest has its own.
func (c *Cluster) Namespace(t TB) string {
	t.Helper()
	create, _ := c.namespaces.LoadOrStore(t, sync.OnceValue(func() string {
		label := strings.TrimPrefix(notInLabel.ReplaceAllString(strings.ToLower(t.Name()), "-"), "test")
		name := strings.TrimLeft(fmt.Sprintf("%.50s-%d", label, namespaceCount.Add(1)), "-")
		c.prepareNamespace(t, name)
		return name
	}))
	return create.(func() string)()
}

// prepareNamespace makes a namespace and what the controller manager would put in it, or waits for
// the controller manager to do so.
func (c *Cluster) prepareNamespace(t TB, name string) {
	t.Helper()
	core := c.Client.CoreV1()
	Eventually(t, "namespace "+name, func(ctx context.Context) error {
		_, err := core.Namespaces().Create(ctx, &v1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		if ignoreExists(err) != nil {
			return err
		}
		account := &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
		rootCA := &v1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: "kube-root-ca.crt"},
			Data:       map[string]string{"ca.crt": string(bed.ca.CertPEM)},
		}
		if c.options.Controllers {
			if _, err := core.ServiceAccounts(name).Get(ctx, account.Name, metav1.GetOptions{}); err != nil {
				return err
			}
			_, err := core.ConfigMaps(name).Get(ctx, rootCA.Name, metav1.GetOptions{})
			return err
		}
		if _, err := core.ServiceAccounts(name).Create(ctx, account, metav1.CreateOptions{}); ignoreExists(err) != nil {
			return err
		}
		_, err = core.ConfigMaps(name).Create(ctx, rootCA, metav1.CreateOptions{})
		return ignoreExists(err)
	})
}

func ignoreExists(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}
