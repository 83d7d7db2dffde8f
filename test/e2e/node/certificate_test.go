//go:build e2e

package node

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestClientCertificates(t *testing.T) {
	t.Parallel()
	// The signer backdates by five minutes, so these certificates are due for renewal within seconds.
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{
		Controllers:            true,
		ControllerManagerFlags: []string{"--cluster-signing-duration=55s"},
	})
	cluster.Kubectl(t, "create", "clusterrolebinding", "ask", "--group=system:bootstrappers", "--clusterrole=system:node-bootstrapper")
	cluster.Kubectl(t, "create", "clusterrolebinding", "renew", "--group=system:nodes",
		"--clusterrole=system:certificates.k8s.io:certificatesigningrequests:selfnodeclient")
	rotate := func(c *kubeletconfig.KubeletConfiguration) {
		beatQuickly(c)
		c.RotateCertificates = true
	}

	t.Run("bootstrap and rotation, as under kubeadm join", func(t *testing.T) {
		t.Parallel()
		dir := t.TempDir()
		kubeconfig, bootstrap := filepath.Join(dir, "kubelet.conf"), filepath.Join(dir, "bootstrap-kubelet.conf")
		writeBootstrapKubeconfig(t, cluster, bootstrap)
		node := cluster.AddNode(t, testbed.NodeOptions{
			Stopped: true, Config: rotate, Flags: []string{"--kubeconfig=" + kubeconfig, "--bootstrap-kubeconfig=" + bootstrap},
		})
		node.WriteManifest(t, testbed.NewPod("static", testbed.Idle("main")))
		node.StartAgent(t)

		request := waitRequest(t, cluster, "system:bootstrap:abcdef")
		testbed.Eventually(t, "the static pod to start while the request is pending", func(context.Context) error {
			if len(node.Runtime.Containers(t, "")) == 0 {
				return errors.New("there is no container")
			}
			return nil
		})
		cluster.Kubectl(t, "certificate", "approve", request.Name)
		node.WaitReady(t)

		first := waitCertificate(t, node, nil)
		check.Equal(t, "subject", first.Subject.String(), "CN=system:node:"+node.Name+",O=system:nodes")
		config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
		check.Must(t, err)
		check.Equal(t, "the kubeconfig's certificate", config.CertFile, currentPEM(node))
		check.Equal(t, "the kubeconfig's token", config.BearerToken, "")
		_, err = kubernetes.NewForConfigOrDie(config).CoreV1().Nodes().Get(t.Context(), node.Name, metav1.GetOptions{})
		check.Must(t, err)

		check.Must(t, os.Remove(bootstrap))
		waitCertificate(t, node, first)
		waitRenewals(t, node, 1)
		node.StopAgent(t)
		node.StartAgent(t)
		waitRenewals(t, node, 2)
	})

	t.Run("from an embedded certificate, as under kubeadm init", func(t *testing.T) {
		t.Parallel()
		node := cluster.AddNode(t, testbed.NodeOptions{Config: rotate})
		waitRequest(t, cluster, "system:node:"+node.Name)
		waitCertificate(t, node, waitCertificate(t, node, nil))
		waitRenewals(t, node, 1)
	})
}

func writeBootstrapKubeconfig(t *testing.T, cluster *testbed.Cluster, path string) {
	t.Helper()
	const id, secret = "abcdef", "0123456789abcdef"
	_, err := cluster.Client.CoreV1().Secrets(metav1.NamespaceSystem).Create(t.Context(), &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "bootstrap-token-" + id},
		Type:       v1.SecretTypeBootstrapToken,
		StringData: map[string]string{"token-id": id, "token-secret": secret, "usage-bootstrap-authentication": "true"},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	check.Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"c": {Server: cluster.Config.Host, CertificateAuthorityData: cluster.Config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"u": {Token: id + "." + secret}},
		Contexts:       map[string]*clientcmdapi.Context{"x": {Cluster: "c", AuthInfo: "u"}},
		CurrentContext: "x",
	}, path))
}

func waitRequest(t *testing.T, cluster *testbed.Cluster, user string) (request certificatesv1.CertificateSigningRequest) {
	t.Helper()
	testbed.Eventually(t, "a certificate request from "+user, func(ctx context.Context) error {
		list, err := cluster.Client.CertificatesV1().CertificateSigningRequests().List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		var users []string
		for _, request = range list.Items {
			if request.Spec.Username == user {
				return nil
			}
			users = append(users, request.Spec.Username)
		}
		return fmt.Errorf("there are requests from [%s]", strings.Join(users, ", "))
	})
	return request
}

func currentPEM(node *testbed.Node) string {
	return filepath.Join(node.RootDir, "pki", "kubelet-client-current.pem")
}

// waitCertificate returns the node's stored certificate once there is one other than old.
func waitCertificate(t *testing.T, node *testbed.Node, old *x509.Certificate) (current *x509.Certificate) {
	t.Helper()
	testbed.Eventually(t, "a new client certificate", func(context.Context) error {
		pair, err := tls.LoadX509KeyPair(currentPEM(node), currentPEM(node))
		if current = pair.Leaf; err == nil && current.Equal(old) {
			return errors.New("it has not changed")
		}
		return err
	})
	return current
}
