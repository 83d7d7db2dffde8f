//go:build e2e

package image

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	providerv1 "k8s.io/kubelet/pkg/apis/credentialprovider/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	providerConfig = `apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: provider
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: ["%[1]s/cloud"]
  defaultCacheDuration: 1h
  args: [cloud]
  env: [{name: REGISTRY, value: "%[1]s"}]
- name: exchanger
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: ["%[1]s/tenant"]
  defaultCacheDuration: 1h
  args: [tenant]
  env: [{name: REGISTRY, value: "%[1]s"}]
  tokenAttributes:
    serviceAccountTokenAudience: registry
    cacheType: ServiceAccount
    requireServiceAccount: true
    requiredServiceAccountAnnotationKeys: [example.com/role]
`
	providerScript = `#!/bin/sh
cat >>"$0.requests"
cat <<END
{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
 "auth": {"$REGISTRY": {"username": "$1", "password": "` + passwordPrefix + `$1"}}}
END
`
)

// site is a registry, and a node that has the login "node" in its Docker config, and gets "cloud"
// and "tenant" from plugins.
type site struct {
	registry    *testbed.Registry
	node        *testbed.Node
	providerDir string
}

func TestPulls(t *testing.T) {
	t.Parallel()
	s := site{registry: newRegistry(t), providerDir: t.TempDir()}
	writeFile(t, filepath.Join(s.providerDir, "provider"), providerScript)
	writeFile(t, filepath.Join(s.providerDir, "exchanger"), providerScript)
	s.node = stoppedNode(t, dockerConfig(s.registry.Host+"/node", "node"), testbed.NodeOptions{Flags: []string{
		"--image-credential-provider-bin-dir=" + s.providerDir,
		"--image-credential-provider-config=" + writeFile(t, filepath.Join(s.providerDir, "config.yaml"), fmt.Sprintf(providerConfig, s.registry.Host)),
	}})
	s.node.StartAgent(t)
	s.node.WaitReady(t)
	t.Cleanup(func() {
		events, err := s.node.Cluster.TryKubectl(t, "", "get", "events", "--all-namespaces", "--output=json")
		check.Must(t, err)
		if strings.Contains(events+s.node.AgentLog(t), passwordPrefix) {
			t.Error("a password is in an event or the agent's log")
		}
	})
	for name, test := range map[string]func(*testing.T){
		"policies": s.testPolicies, "never": s.testNever, "back-off": s.testBackOff, "invalid names": s.testInvalidNames,
		"secrets": s.testSecrets, "node config": s.testNodeConfig, "plugin": s.testPlugin, "plugin with a token": s.testPluginWithToken,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

func (s site) testPolicies(t *testing.T) {
	image := s.registry.Push(t, edition("public/moving:latest", "first"))
	pod := s.node.CreatePod(t, reader("absent", image, v1.PullIfNotPresent))
	digest := expectEdition(t, pod, "first").ImageID
	check.Contains(t, "imageID", digest, s.registry.Host+"/public/moving@sha256:")
	check.Contains(t, "event", pod.WaitEvent(t, "Pulled").Message, fmt.Sprintf("Successfully pulled image %q", image))

	s.registry.Push(t, edition("public/moving:latest", "second"))
	pod = s.node.CreatePod(t, reader("present", image, v1.PullIfNotPresent))
	expectEdition(t, pod, "first")
	check.Contains(t, "event", pod.WaitEvent(t, "Pulled").Message, "already present on machine")

	untagged := s.node.CreatePod(t, reader("untagged", strings.TrimSuffix(image, ":latest"), v1.PullAlways))
	byDigest := s.node.CreatePod(t, reader("by-digest", digest, v1.PullAlways))
	expectEdition(t, untagged, "second")
	expectEdition(t, byDigest, "first")
}

func (s site) testNever(t *testing.T) {
	image := s.registry.Push(t, edition("public/unpulled:1", "unpulled"))
	pod := s.node.CreatePod(t, reader("never", image, v1.PullNever))
	check.Equal(t, "message", waitingMessage(t, pod, "ErrImageNeverPull"), fmt.Sprintf("Container image %q is not present with pull policy of Never", image))
	check.Equal(t, "image on the node", imageID(t, s.node.Runtime, image), "")
}

func (s site) testBackOff(t *testing.T) {
	image := s.registry.Host + "/public/late:1"
	pod := s.node.CreatePod(t, reader("early", image, v1.PullIfNotPresent))
	check.Contains(t, "message", waitingMessage(t, pod, "ErrImagePull"), "not found")
	check.Contains(t, "message", waitingMessage(t, pod, "ImagePullBackOff"), fmt.Sprintf("Back-off pulling image %q", image))
	check.Equal(t, "subject of the event", pod.WaitEvent(t, "BackOff").InvolvedObject.FieldPath, "spec.containers{main}")
	s.registry.Push(t, edition("public/late:1", "late"))
	check.Equal(t, "restart count", expectEdition(t, pod, "late").RestartCount, 0)
}

func (s site) testInvalidNames(t *testing.T) {
	var pod *testbed.Pod
	for i, image := range []string{s.registry.Host + "/public/Capital:1", s.registry.Host + "/public/short@sha256:abc"} {
		pod = s.node.CreatePod(t, reader(fmt.Sprint("invalid-", i), image, v1.PullIfNotPresent))
		check.Contains(t, "message", waitingMessage(t, pod, "InvalidImageName"), image)
	}
	mended := s.registry.Push(t, edition("public/mended:1", "mended"))
	pod.Update(t, func(p *v1.Pod) { p.Spec.Containers[0].Image = mended })
	expectEdition(t, pod, "mended")
}

func (s site) testSecrets(t *testing.T) {
	image, cluster := s.registry.Push(t, edition("alice/web:1", "private")), s.node.Cluster
	for _, user := range []string{"alice", "bob"} {
		_, err := cluster.Client.CoreV1().Secrets(cluster.Namespace(t)).Create(t.Context(), &v1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: user}, Type: v1.SecretTypeDockerConfigJson,
			StringData: map[string]string{v1.DockerConfigJsonKey: dockerConfig(s.registry.Host, user)},
		}, metav1.CreateOptions{})
		check.Must(t, err)
	}
	create := func(name string, secrets ...string) *testbed.Pod {
		pod := reader(name, image, v1.PullAlways)
		for _, secret := range secrets {
			pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: secret})
		}
		return s.node.CreatePod(t, pod)
	}
	entitled := create("entitled", "missing", "bob", "alice")
	expectEdition(t, entitled, "private")
	check.Contains(t, "event", entitled.WaitEvent(t, "FailedToRetrieveImagePullSecret").Message, "(missing)")

	// That the image is on the node by now helps neither.
	anonymous, stranger := create("anonymous"), create("stranger", "bob")
	check.Contains(t, "message", waitingMessage(t, anonymous, "ErrImagePull"), image)
	check.Contains(t, "message", waitingMessage(t, stranger, "ErrImagePull"), "401 Unauthorized")
}

func (s site) testNodeConfig(t *testing.T) {
	image := s.registry.Push(t, edition("node/web:1", "for the node"))
	expectEdition(t, s.node.CreatePod(t, reader("plain", image, v1.PullIfNotPresent)), "for the node")
}

func (s site) testPlugin(t *testing.T) {
	for _, name := range []string{"first", "second"} {
		image := s.registry.Push(t, edition("cloud/"+name+":1", name+" from the cloud"))
		expectEdition(t, s.node.CreatePod(t, reader(name, image, v1.PullIfNotPresent)), name+" from the cloud")
	}
	requests, err := os.ReadFile(filepath.Join(s.providerDir, "provider.requests"))
	check.Must(t, err)
	check.Equal(t, "requests, the second image being served from the cache", strings.TrimSpace(string(requests)),
		`{"kind":"CredentialProviderRequest","apiVersion":"credentialprovider.kubelet.k8s.io/v1","image":"`+s.registry.Host+`/cloud/first"}`)
}

func (s site) testPluginWithToken(t *testing.T) {
	client, namespace := s.node.Cluster.Client, s.node.Cluster.Namespace(t)
	meta := metav1.ObjectMeta{Name: "puller", Annotations: map[string]string{"example.com/role": "reader"}}
	_, err := client.CoreV1().ServiceAccounts(namespace).Create(t.Context(), &v1.ServiceAccount{ObjectMeta: meta}, metav1.CreateOptions{})
	check.Must(t, err)
	pod := reader("tenant", s.registry.Push(t, edition("tenant/web:1", "for a tenant")), v1.PullIfNotPresent)
	pod.Spec.ServiceAccountName = meta.Name
	// A node may ask for tokens of the audiences that a pod's volumes name.
	pod.Spec.Volumes = []v1.Volume{{Name: "token", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		Sources: []v1.VolumeProjection{{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Audience: "registry", Path: "token"}}},
	}}}}
	expectEdition(t, s.node.CreatePod(t, pod), "for a tenant")

	data, err := os.ReadFile(filepath.Join(s.providerDir, "exchanger.requests"))
	check.Must(t, err)
	var request providerv1.CredentialProviderRequest
	check.Must(t, json.Unmarshal(data, &request))
	check.Equal(t, "annotations", request.ServiceAccountAnnotations, meta.Annotations)
	review, err := client.AuthenticationV1().TokenReviews().Create(t.Context(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: request.ServiceAccountToken, Audiences: []string{"registry"}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	check.Equal(t, "the token's user", review.Status.User.Username, "system:serviceaccount:"+namespace+":puller")
	check.Equal(t, "the token's pod", review.Status.User.Extra["authentication.kubernetes.io/pod-name"], authenticationv1.ExtraValue{pod.Name})
}

func TestPrivateSandboxImage(t *testing.T) {
	testbed.DiffersFromKubelet(t, "it leaves the sandbox image to the runtime, which pulls without credentials")
	t.Parallel()
	registry := newRegistry(t)
	pause := edition("node/pause:1", "pause")
	pause.Config.Entrypoint = []string{"sleep", "2147483647"}
	image := registry.Push(t, pause)
	node := stoppedNode(t, dockerConfig(registry.Host, "node"), testbed.NodeOptions{Flags: []string{"--pod-infra-container-image=" + image}})

	node.Runtime.Stop(t)
	file := filepath.Join(filepath.Dir(strings.TrimPrefix(node.Runtime.Endpoint, "unix://")), "config.toml")
	config, err := os.ReadFile(file)
	check.Must(t, err)
	writeFile(t, file, strings.Replace(string(config), testbed.PauseImage, image, 1))
	node.Runtime.Start(t)

	pod := node.CreatePod(t, testbed.NewPod("first", testbed.Idle("main")))
	node.StartAgent(t)
	pod.WaitReady(t)
	check.Contains(t, "the runtime's containers", node.Runtime.Ctr(t, "containers", "list"), image)
}
