package certs

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	certificates "k8s.io/api/certificates/v1beta1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/nodekit/nodekit/internal/wallclock"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// cluster is an API server that has one version of both resources, and a manager on its node.
type cluster struct {
	*testing.T
	*Manager
	ctx     context.Context
	objects *dynamicfake.FakeDynamicClient
	pod     *v1.Pod
	// suspended is how far the wall clock is ahead.
	suspended atomic.Int64
	changes   atomic.Int32

	mu       sync.Mutex
	version  string
	requests int
	events   []string
}

func inCluster(t *testing.T, version string, test func(c *cluster)) {
	synctest.Test(t, func(t *testing.T) {
		lists := map[schema.GroupVersionResource]string{}
		for _, v := range versions {
			lists[schema.GroupVersionResource{Group: group, Version: v, Resource: requestResource}] = "PodCertificateRequestList"
			lists[schema.GroupVersionResource{Group: group, Version: v, Resource: "clustertrustbundles"}] = "ClusterTrustBundleList"
		}
		c := &cluster{T: t, version: version, objects: dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), lists)}
		c.ctx = wallclock.WithOffset(t.Context(), func() time.Duration { return time.Duration(c.suspended.Load()) })
		c.objects.PrependReactor("create", requestResource, func(action clienttesting.Action) (bool, runtime.Object, error) {
			request := action.(clienttesting.CreateAction).GetObject().(*unstructured.Unstructured)
			c.locked(func() { c.requests++; request.SetName(fmt.Sprint("req-", c.requests)) })
			request.SetCreationTimestamp(metav1.Now())
			return false, nil, nil
		})
		c.pod = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web", UID: "uid"}, Spec: v1.PodSpec{ServiceAccountName: "default"}}
		accounts := fake.NewClientset(&v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "default", UID: "account"}}).CoreV1()
		node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", UID: "node"}}
		c.Manager = newManager(api{c.objects, c.resourcesOf}, accounts, func() *v1.Node { return node },
			Options{Recorder: c, Wake: func(types.UID) { c.changes.Add(1) }})
		// The bubble fails if this leaves a goroutine.
		defer c.Forget(c.pod.UID)
		test(c)
	})
}

func (c *cluster) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *cluster) resourcesOf(_ context.Context, groupVersion string) (*metav1.APIResourceList, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch groupVersion {
	case group + "/" + c.version:
		return &metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: requestResource}, {Name: "clustertrustbundles"}}}, nil
	case group + "/v1":
		return &metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: "certificatesigningrequests"}}}, nil
	default:
		return nil, apierrors.NewNotFound(schema.GroupResource{}, "")
	}
}

func (c *cluster) Event(_ runtime.Object, _, reason, _ string) {
	c.locked(func() { c.events = append(c.events, reason) })
}

func (c *cluster) resource(name string) schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: group, Version: c.version, Resource: name}
}

func (c *cluster) advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (c *cluster) wantRequests(want int) {
	c.Helper()
	synctest.Wait()
	c.locked(func() { check.Equal(c, "requests", c.requests, want) })
}

// credentials returns the key, if the chain is for it, or else the error.
func (c *cluster) credentials() string {
	volume := &v1.Volume{Name: "v", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{PodCertificate: &v1.PodCertificateProjection{SignerName: "example.com/signer", KeyType: "ED25519"}},
	}}}}
	key, chain, err := c.Credentials(c.ctx, c.pod, volume, 0)
	if err != nil {
		return err.Error()
	}
	_, err = tls.X509KeyPair(chain, key)
	check.Must(c, err)
	return string(key)
}

func certificateFor(t testing.TB, key any) string {
	_, signer, _ := ed25519.GenerateKey(rand.Reader)
	if key == nil {
		key = signer.Public()
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, key, signer)
	check.Must(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

// decide answers the newest request, if the verdict is not "", and then deletes it.
func (c *cluster) decide(verdict string) {
	c.Helper()
	synctest.Wait()
	var name string
	c.locked(func() { name = fmt.Sprint("req-", c.requests) })
	client := c.objects.Resource(c.resource(requestResource)).Namespace("ns")
	object, err := client.Get(c.ctx, name, metav1.GetOptions{})
	check.Must(c, err)
	decoded, err := decode[certificates.PodCertificateRequest]([]any{object})
	check.Must(c, err)

	if verdict != "" {
		object.Object["status"], err = runtime.DefaultUnstructuredConverter.ToUnstructured(&certificates.PodCertificateRequestStatus{
			Conditions:       []metav1.Condition{{Type: verdict, Message: "as decided"}},
			CertificateChain: certificateFor(c, c.provenKey(decoded[0].Spec)),
			BeginRefreshAt:   new(metav1.NewTime(object.GetCreationTimestamp().Add(time.Hour))),
		})
		check.Must(c, err)
		_, err = client.Update(c.ctx, object, metav1.UpdateOptions{})
		check.Must(c, err)
		synctest.Wait()
	}
	check.Must(c, client.Delete(c.ctx, name, metav1.DeleteOptions{}))
	synctest.Wait()
}

//nolint:staticcheck // The deprecated fields are all that the earlier versions have.
func (c *cluster) provenKey(spec certificates.PodCertificateRequestSpec) any {
	if c.version == "v1" {
		request, err := x509.ParseCertificateRequest(spec.StubPKCS10Request)
		check.Must(c, err)
		check.Must(c, request.CheckSignature())
		check.Equal(c, "the old fields", slices.Concat(spec.PKIXPublicKey, spec.ProofOfPossession), nil)
		return request.PublicKey
	}
	key, err := x509.ParsePKIXPublicKey(spec.PKIXPublicKey)
	check.Must(c, err)
	check.Equal(c, "the proof", ed25519.Verify(key.(ed25519.PublicKey), []byte(c.pod.UID), spec.ProofOfPossession), true)
	return key
}

func TestCertificateIsIssuedAndRefreshed(t *testing.T) {
	for _, version := range versions {
		inCluster(t, version, func(c *cluster) {
			check.Equal(c, "before the signer answers", c.credentials(), errNotIssued.Error())
			c.decide("Issued")
			first := c.credentials()
			check.Contains(c, "the key", first, "BEGIN PRIVATE KEY")
			check.Equal(c, "changes", c.changes.Load(), 1)

			c.advance(time.Hour - patience - time.Second)
			c.wantRequests(1)
			c.advance(refreshSpread + time.Second)
			c.wantRequests(2)
			check.Equal(c, "the key meanwhile", c.credentials(), first)
			c.decide("Issued")
			if second := c.credentials(); second == first || c.changes.Load() != 2 {
				c.Errorf("after %d changes the key is %q", c.changes.Load(), second)
			}

			c.suspended.Store(int64(2 * time.Hour))
			c.advance(time.Minute)
			c.wantRequests(3)
		})
	}
}

func TestNoAnswerIsFinal(t *testing.T) {
	inCluster(t, "none", func(c *cluster) {
		check.Contains(c, "without the API", c.credentials(), "does not serve podcertificaterequests")
		c.locked(func() { c.version = "v1" })
		c.advance(retries.Max)
		c.wantRequests(1)

		c.decide("")
		c.advance(retries.Max)
		c.wantRequests(2)

		c.decide("Denied")
		check.Contains(c, "after a denial", c.credentials(), `is Denied: reason="" message="as decided"`)
		c.advance(refusalPause - time.Second)
		c.wantRequests(2)
		c.advance(time.Second)
		c.decide("Issued")
		key := c.credentials()

		c.advance(time.Hour + refreshSpread)
		c.decide("")
		c.advance(retries.Max)
		c.decide("Failed")
		check.Equal(c, "the key while no refresh works", c.credentials(), key)
		c.locked(func() {
			check.Equal(c, "events", c.events, []string{"Denied", "CertificateOverdueForRefresh", "Failed"})
		})
	})
}

func TestEachLateRefreshIsReported(t *testing.T) {
	inCluster(t, "v1", func(c *cluster) {
		c.credentials()
		c.decide("Issued")
		c.advance(time.Hour + refreshSpread + overdue)
		for range 2 {
			c.decide("")
			c.advance(retries.Max)
			c.decide("Issued")
			c.advance(time.Hour + refreshSpread)
		}
		c.locked(func() { check.Equal(c, "events", c.events, []string{overdueReason, overdueReason, overdueReason}) })
	})
}

func TestBundlesAreWatchedOnlyWhileAPodUsesThem(t *testing.T) {
	inCluster(t, "none", func(c *cluster) {
		anchors := func(pod types.UID) string {
			content, err := c.TrustAnchors(c.ctx, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: pod}}, &v1.ClusterTrustBundleProjection{Name: new("roots")})
			if err != nil {
				return err.Error()
			}
			return string(content)
		}
		check.Contains(c, "without the API", anchors("uid"), "does not serve clustertrustbundles")
		c.locked(func() { c.version = "v1alpha1" })
		c.advance(retries.Max)
		check.Contains(c, "without the bundle", anchors("uid"), `"roots" not found`)

		var content string
		for range 20 {
			content += certificateFor(c, nil)
		}
		bundle := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"trustBundle": content + "a note\n" + content}}}
		bundle.SetName("roots")
		before := c.changes.Load()
		_, err := c.objects.Resource(c.resource("clustertrustbundles")).Create(c.ctx, bundle, metav1.CreateOptions{})
		check.Must(c, err)
		synctest.Wait()
		check.Equal(c, "changes", c.changes.Load()-before, 1)

		sorted := func(text string) []string {
			return slices.Sorted(slices.Values(strings.SplitAfter(text, "END CERTIFICATE-----\n")))
		}
		own, others := anchors("uid"), anchors("other")
		check.Equal(c, "the certificates", sorted(own), sorted(content))
		if own == others || own != anchors("uid") {
			c.Error("the order is not the pod's own")
		}
		c.Forget("other")
		check.Equal(c, "after another pod has gone", anchors("uid"), own)
	})
}
