//go:build e2e

// Package certs tests the projection of trust bundles and pod certificates.
package certs

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	certificates "k8s.io/api/certificates/v1beta1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const signerName = "example.com/signer"

func TestProjections(t *testing.T) {
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{APIServerFlags: []string{
		"--feature-gates=ClusterTrustBundle=true,ClusterTrustBundleProjection=true,PodCertificateRequest=true",
		"--runtime-config=certificates.k8s.io/v1beta1=true,certificates.k8s.io/v1alpha1=true",
	}})
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.FeatureGates["ClusterTrustBundleProjection"], c.FeatureGates["PodCertificateRequest"] = true, true
		c.SyncFrequency.Duration = 5 * time.Second
	}})
	for name, test := range map[string]func(*testing.T, *testbed.Node){"bundles": testBundles, "certificates": testCertificates, "denied": testDenied} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, node)
		})
	}
}

// authority signs certificates.
type authority struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
	pem         string
}

func newAuthority(t *testing.T, name string) authority {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check.Must(t, err)
	a := authority{key: key, certificate: &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour),
	}}
	a.pem = a.sign(t, a.certificate, key.Public())
	return a
}

func (a authority) sign(t *testing.T, template *x509.Certificate, key any) string {
	der, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key, a.key)
	check.Must(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func podWith(name string, sources ...v1.VolumeProjection) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Idle("main"))
	pod.Spec.Volumes = []v1.Volume{{Name: "certs", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}}}}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "certs", MountPath: "/certs"}}
	return pod
}

// waitForAnchors waits until a file has just these certificates, each once, in any order.
func waitForAnchors(t *testing.T, pod *testbed.Pod, file string, want ...authority) {
	t.Helper()
	testbed.Eventually(t, "the content of "+file, func(context.Context) error {
		rest := strings.TrimSpace(pod.Exec(t, "main", "cat /certs/"+file)) + "\n"
		for _, a := range want {
			if !strings.Contains(rest, a.pem) {
				return fmt.Errorf("it lacks %s", a.certificate.Subject)
			}
			rest = strings.Replace(rest, a.pem, "", 1)
		}
		if strings.TrimSpace(rest) != "" {
			return fmt.Errorf("it also has %q", rest)
		}
		return nil
	})
}

func testBundles(t *testing.T, node *testbed.Node) {
	bundles := node.Cluster.Client.CertificatesV1beta1().ClusterTrustBundles()
	put := func(name, signer, track, content string) {
		testbed.Create(t, bundles, &certificates.ClusterTrustBundle{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"track": track}},
			Spec:       certificates.ClusterTrustBundleSpec{SignerName: signer, TrustBundle: content},
		})
	}
	a, b, c := newAuthority(t, "a"), newAuthority(t, "b"), newAuthority(t, "c")
	put("example.com:signer:one", signerName, "live", "a note\n"+a.pem)
	put("example.com:signer:two", signerName, "live", a.pem+b.pem)
	put("example.com:signer:old", signerName, "old", c.pem)

	source := func(p v1.ClusterTrustBundleProjection) v1.VolumeProjection {
		return v1.VolumeProjection{ClusterTrustBundle: &p}
	}
	live := &metav1.LabelSelector{MatchLabels: map[string]string{"track": "live"}}
	pod := node.CreatePod(t, podWith("trusting",
		source(v1.ClusterTrustBundleProjection{Path: "named", Name: new("late")}),
		source(v1.ClusterTrustBundleProjection{Path: "live", SignerName: new(signerName), LabelSelector: live}),
		source(v1.ClusterTrustBundleProjection{Path: "all", SignerName: new(signerName), LabelSelector: &metav1.LabelSelector{}}),
		source(v1.ClusterTrustBundleProjection{Path: "none", SignerName: new(signerName), Optional: new(true)}),
	))
	check.Contains(t, "the event", pod.WaitEvent(t, "FailedMount").Message, `"late" not found`)
	put("late", "", "", c.pem)
	pod.WaitReady(t)
	waitForAnchors(t, pod, "named", c)
	waitForAnchors(t, pod, "live", a, b)
	waitForAnchors(t, pod, "all", a, b, c)
	pod.Expect(t, "main", testbed.Outputs{"stat -Lc %a /certs/live": "644"})

	testbed.DiffersFromKubelet(t, "the kubelet takes minutes to follow a change, and its cache mixes up a missing selector with an empty one")
	waitForAnchors(t, pod, "none")
	check.Must(t, bundles.Delete(t.Context(), "example.com:signer:two", metav1.DeleteOptions{}))
	waitForAnchors(t, pod, "live", a)
}

// answer has the signer decide on that many new requests of a pod.
func answer(t *testing.T, node *testbed.Node, pod *testbed.Pod, count int, decide func(*certificates.PodCertificateRequest)) {
	t.Helper()
	// The API server has only v1alpha1, whose JSON fits the types of v1beta1.
	client, path := node.Cluster.Client.CoreV1().RESTClient(), "/apis/certificates.k8s.io/v1alpha1/namespaces/"+pod.Namespace+"/podcertificaterequests"
	testbed.Eventually(t, "the requests of "+pod.Name, func(ctx context.Context) error {
		var list certificates.PodCertificateRequestList
		listed, err := client.Get().AbsPath(path).SetHeader("Accept", "application/json").DoRaw(ctx)
		if err = errors.Join(err, json.Unmarshal(listed, &list)); err != nil {
			return err
		}
		for _, request := range list.Items {
			if len(request.Status.Conditions) > 0 {
				continue
			}
			check.Equal(t, "the request's owner", request.OwnerReferences[0].UID, pod.UID)
			decide(&request)
			patch, err := json.Marshal(map[string]certificates.PodCertificateRequestStatus{"status": request.Status})
			check.Must(t, err)
			check.Must(t, client.Patch("application/merge-patch+json").AbsPath(path, request.Name, "status").Body(patch).Do(ctx).Error())
			count--
		}
		if count > 0 {
			return fmt.Errorf("%d are missing", count)
		}
		return nil
	})
}

func verdict(kind string) []metav1.Condition {
	return []metav1.Condition{{Type: kind, Status: metav1.ConditionTrue, Reason: "Policy", Message: "as decided", LastTransitionTime: metav1.Now()}}
}

func testCertificates(t *testing.T, node *testbed.Node) {
	keyTypes := []string{"ED25519", "ECDSAP256", "ECDSAP521", "RSA3072"}
	var sources []v1.VolumeProjection
	for _, keyType := range keyTypes {
		sources = append(sources, v1.VolumeProjection{PodCertificate: &v1.PodCertificateProjection{
			SignerName: signerName, KeyType: keyType, CredentialBundlePath: keyType, KeyPath: keyType + ".key", CertificateChainPath: keyType + ".crt",
		}})
	}
	spec := podWith("certified", sources...)
	spec.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1000))}
	pod, ca := node.CreatePod(t, spec), newAuthority(t, "ca")

	answer(t, node, pod, len(keyTypes), func(request *certificates.PodCertificateRequest) {
		key, err := x509.ParsePKIXPublicKey(request.Spec.PKIXPublicKey) //nolint:staticcheck // It is all that v1alpha1 has.
		check.Must(t, err)
		now := time.Now().Truncate(time.Second)
		leaf := &x509.Certificate{Subject: pkix.Name{CommonName: request.Spec.PodName}, NotBefore: now, NotAfter: now.Add(2 * time.Hour)}
		request.Status = certificates.PodCertificateRequestStatus{
			Conditions: verdict("Issued"), CertificateChain: ca.sign(t, leaf, key) + ca.pem,
			NotBefore: new(metav1.NewTime(now)), BeginRefreshAt: new(metav1.NewTime(now.Add(time.Hour))), NotAfter: new(metav1.NewTime(leaf.NotAfter)),
		}
	})
	pod.WaitReady(t)
	for _, keyType := range keyTypes {
		bundle := []byte(pod.Exec(t, "main", "cat /certs/"+keyType))
		pair, err := tls.X509KeyPair(bundle, bundle)
		check.Must(t, err)
		if !strings.HasPrefix(string(bundle), "-----BEGIN PRIVATE KEY") || len(pair.Certificate) != 2 || pair.Leaf.Subject.CommonName != pod.Name {
			t.Errorf("the bundle of %s has %d certificates, the first for %s", keyType, len(pair.Certificate), pair.Leaf.Subject)
		}
		pod.Expect(t, "main", testbed.Outputs{
			fmt.Sprintf("cd /certs; cat %[1]s.key %[1]s.crt | cmp - %[1]s; stat -Lc %%u:%%a %[1]s.key", keyType): "1000:600",
		})
	}
}

func testDenied(t *testing.T, node *testbed.Node) {
	pod := node.CreatePod(t, podWith("denied", v1.VolumeProjection{PodCertificate: &v1.PodCertificateProjection{
		SignerName: signerName, KeyType: "ED25519", CredentialBundlePath: "bundle",
	}}))
	answer(t, node, pod, 1, func(request *certificates.PodCertificateRequest) { request.Status.Conditions = verdict("Denied") })
	pod.WaitWarning(t, "as decided")
	check.Equal(t, "the phase", pod.Get(t).Status.Phase, v1.PodPending)
	pod.Delete(t)
	pod.WaitGone(t)
}
