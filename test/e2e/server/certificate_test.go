//go:build e2e

package server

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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// served returns the certificate that a client gets if it connects by IP, and so sends no server name.
func served(ctx context.Context, node *testbed.Node) (*x509.Certificate, error) {
	dialer := tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}
	conn, err := dialer.DialContext(ctx, "tcp", strings.TrimPrefix(node.URL(), "https://"))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.(*tls.Conn).ConnectionState().PeerCertificates[0], nil
}

func noCertificate(c *kubeletconfig.KubeletConfiguration) {
	c.TLSCertFile, c.TLSPrivateKeyFile = "", ""
}

func TestSelfSignedCertificateIsKeptUntilReplaced(t *testing.T) {
	t.Parallel()
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{Config: noCertificate})
	certFile, keyFile := filepath.Join(node.RootDir, "pki/kubelet.crt"), filepath.Join(node.RootDir, "pki/kubelet.key")
	first, err := served(t.Context(), node)
	check.Must(t, err)
	check.Must(t, first.VerifyHostname(node.Name))
	node.KillAgent(t)
	node.StartAgent(t)
	second, err := served(t.Context(), node)
	check.Must(t, err)
	check.Equal(t, "the certificate after a restart", second.Raw, first.Raw)

	testbed.DiffersFromKubelet(t, "the kubelet does not promise a replaced certificate to the very next connection")
	certPEM, keyPEM, err := certutil.GenerateSelfSignedCertKey("replacement", nil, nil)
	check.Must(t, err)
	check.Must(t, errors.Join(os.WriteFile(certFile, certPEM, 0o600), os.WriteFile(keyFile, keyPEM, 0o600)))
	third, err := served(t.Context(), node)
	check.Must(t, err)
	check.Equal(t, "the names in the next connection's certificate", third.DNSNames, []string{"replacement"})
}

func TestServerTLSBootstrap(t *testing.T) {
	t.Parallel()
	// The signer backdates by five minutes, so these certificates are due for renewal within seconds.
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{Controllers: true, ControllerManagerFlags: []string{"--cluster-signing-duration=50s"}})
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		noCertificate(c)
		c.ServerTLSBootstrap = true
	}})
	pod := node.CreatePod(t, testbed.NewPod("hello", testbed.Shell("main", "echo hello; "+testbed.IdleScript)))
	pod.WaitReady(t)
	if certificate, err := served(t.Context(), node); err == nil {
		t.Fatalf("a certificate for %s is served before any was approved", certificate.Subject)
	}

	// approveUntil approves the node's requests until it serves a certificate other than old.
	approveUntil := func(old *x509.Certificate) (current *x509.Certificate) {
		testbed.Eventually(t, "a new certificate to be served", func(ctx context.Context) (err error) {
			if current, err = served(ctx, node); err == nil && !current.Equal(old) {
				return nil
			}
			list, err := cluster.Client.CertificatesV1().CertificateSigningRequests().List(ctx, metav1.ListOptions{})
			if err != nil {
				return err
			}
			for _, request := range list.Items {
				if request.Spec.SignerName == certificatesv1.KubeletServingSignerName && len(request.Status.Conditions) == 0 {
					cluster.Kubectl(t, "certificate", "approve", request.Name)
				}
			}
			return fmt.Errorf("there are %d requests", len(list.Items))
		})
		return current
	}
	issued := approveUntil(nil)
	check.Equal(t, "subject", issued.Subject.String(), "CN=system:node:"+node.Name+",O=system:nodes")
	check.Must(t, errors.Join(issued.VerifyHostname(node.IP), issued.VerifyHostname(node.Name)))
	waitLog(t, node, pod, "main", "hello\n") // The API server checks the certificate.

	renewed := approveUntil(issued)
	kept, err := certutil.CertsFromFile(filepath.Join(node.RootDir, "pki/kubelet-server-current.pem"))
	check.Must(t, err)
	if kept[0].NotAfter.Before(renewed.NotAfter) {
		t.Errorf("the certificate on disk ends at %v, before the one served", kept[0].NotAfter)
	}
}
