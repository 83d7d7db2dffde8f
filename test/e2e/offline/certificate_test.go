//go:build e2e

package offline

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"path/filepath"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The agent then sends no request at all, until it has a new certificate.
func TestRebootAfterTheClientCertificateHasExpired(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no offline recovery")
	s := &site{T: t, cluster: testbed.SharedCluster(t), marks: testbed.HostDir(t)}
	s.node = s.cluster.AddNode(t, testbed.NodeOptions{Flags: []string{"--offline-recovery"}})
	s.node.CreatePod(t, s.newPod("web", "run", testbed.IdleScript)).WaitReady(t)
	s.node.Reboot(t)

	public, private, err := ed25519.GenerateKey(nil)
	check.Must(t, err)
	expired := &x509.Certificate{NotAfter: time.Now().Add(-time.Hour)}
	certificate, err := x509.CreateCertificate(rand.Reader, expired, expired, public, private)
	check.Must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	check.Must(t, err)
	path := filepath.Join(filepath.Dir(s.node.RootDir), "kubeconfig")
	kubeconfig, err := clientcmd.LoadFromFile(path)
	check.Must(t, err)
	for _, user := range kubeconfig.AuthInfos {
		user.ClientCertificateData = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
		user.ClientKeyData = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
	}
	check.Must(t, clientcmd.WriteToFile(*kubeconfig, path))

	s.node.Flags = append(s.node.Flags, "--rotate-certificates")
	s.node.StartAgent(t)
	s.waitLocally("web")
	check.Contains(t, "the log", s.node.AgentLog(t), "running the saved ones")
}
