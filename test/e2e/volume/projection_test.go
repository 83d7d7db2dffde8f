//go:build e2e

package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

func TestProjectedFiles(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	publish(t, node, "app", map[string]string{"a": "1", ".b": "2"})
	testbed.Create(t, node.Cluster.Client.CoreV1().ConfigMaps(node.Cluster.Namespace(t)), &v1.ConfigMap{ObjectMeta: named("binary"), BinaryData: map[string][]byte{"bytes": {0, 0xff}}})

	items := secret("app", v1.KeyToPath{Key: "a", Path: "deep/er/a", Mode: new(int32(0o751))}, v1.KeyToPath{Key: ".b", Path: "b"})
	items.Secret.DefaultMode = new(int32(0o400))
	noMap, noKey := configMap("absent"), secret("app", v1.KeyToPath{Key: "absent", Path: "absent"}, v1.KeyToPath{Key: "a", Path: "a"})
	noMap.ConfigMap.Optional, noKey.Secret.Optional = new(true), new(true)
	spec := podWith("files", volumes{
		"config": configMap("app"), "binary": configMap("binary"), "items": items, "no-map": noMap, "no-key": noKey, "scratch": emptyDir(""),
		"downward": downwardAPI(field("labels", "metadata.labels"), field("note", "metadata.annotations['note']"), field("uid", "metadata.uid"),
			v1.DownwardAPIVolumeFile{Path: "cpu", ResourceFieldRef: &v1.ResourceFieldSelector{ContainerName: "main", Resource: "requests.cpu", Divisor: resource.MustParse("1m")}},
			v1.DownwardAPIVolumeFile{Path: "memory", ResourceFieldRef: &v1.ResourceFieldSelector{ContainerName: "main", Resource: "limits.memory"}}),
		"all": projected(
			v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: ref("app")}},
			v1.VolumeProjection{Secret: &v1.SecretProjection{LocalObjectReference: ref("app"), Items: []v1.KeyToPath{{Key: ".b", Path: "secret"}}}},
			v1.VolumeProjection{DownwardAPI: &v1.DownwardAPIProjection{Items: []v1.DownwardAPIVolumeFile{field("name", "metadata.name")}}}),
	}, v1.VolumeMount{Name: "scratch", MountPath: "/v/all/nested"})
	spec.Labels, spec.Annotations = map[string]string{"b": "2", "a": "1"}, map[string]string{"note": "text"}
	spec.Spec.Containers[0].Resources.Requests = v1.ResourceList{"cpu": resource.MustParse("15m")}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	pod.Expect(t, "main", testbed.Outputs{
		"cd /v/config; cat a .b":                         "12",
		"cd /v/config; readlink a; readlink .b":          "..data/a ..data/.b",
		"cd /v/config; ls -A | sed 's/[0-9]\\+/N/g'":     "..N_N_N_N_N_N.N ..data .b a",
		"cd /v/config; stat -L -c '%a %u:%g' . ..data a": "777 0:0 755 0:0 644 0:0",
		"touch /v/config/new":                            "touch: /v/config/new: Read-only file system",
		"od -An -tx1 /v/binary/bytes":                    "00 ff",

		"cd /v/items; ls; cat deep/er/a b; readlink deep":  "b deep 12..data/deep",
		"cd /v/items; stat -L -c %a . deep/er deep/er/a b": "1777 755 751 400",
		"ls /v/no-map": "",
		"ls /v/no-key": "a",

		"cat /v/downward/labels": `a="1" b="2"`,
		"cat /v/downward/note":   "text",
		"cat /v/downward/uid":    string(pod.UID),
		"cat /v/downward/cpu":    "15",
		"cat /v/downward/memory": strconv.FormatInt(node.Object(t).Status.Allocatable.Memory().Value(), 10),

		"cd /v/all; cat a secret name":            "12files",
		"touch /v/all/nested/file; ls /v/scratch": "file",

		"stat -f -c %T /v/items /v/downward /v/all " + serviceAccountDir: "tmpfs tmpfs tmpfs tmpfs",
	})
	for _, file := range []string{"configmap/config/a", "secret/no-key/a", "projected/all/a"} {
		wantFile(t, podDir(node, pod, "volumes/kubernetes.io~"+file), "1")
	}
	wantFile(t, podDir(node, pod, "volumes/kubernetes.io~downward-api/downward/note"), "text")
	pod.Delete(t)
	waitForRemoval(t, node, pod)
}

func TestOwnersOfFiles(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	publish(t, node, "app", map[string]string{"a": "1"})
	private := v1.KeyToPath{Key: "a", Path: "dir/a", Mode: new(int32(0o400))}
	start := func(name string, security v1.PodSecurityContext) *testbed.Pod {
		spec := podWith(name, volumes{
			"disk": emptyDir(""), "memory": emptyDir(v1.StorageMediumMemory), "config": configMap("app", private), "secret": secret("app", private),
			"host": hostPath(t.TempDir(), v1.HostPathDirectory),
		}, v1.VolumeMount{Name: "disk", MountPath: "/part", SubPath: "part"})
		spec.Spec.SecurityContext = &security
		return node.CreatePod(t, spec)
	}
	group := start("group", v1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(3000))})
	user := start("user", v1.PodSecurityContext{RunAsUser: new(int64(1000))})

	const stat = "stat -L -c '%a %u:%g' "
	group.WaitReady(t)
	group.Expect(t, "main", testbed.Outputs{
		stat + "/v/disk /v/memory /part":                 "2777 0:3000 3777 0:3000 2777 0:3000",
		stat + "/v/config /v/config/dir /v/config/dir/a": "2777 0:3000 2755 0:3000 440 0:3000",
		stat + "/v/secret /v/secret/dir /v/secret/dir/a": "3777 0:3000 2755 0:3000 440 0:3000",
		stat + serviceAccountDir + "/token":              "640 1000:3000",
		"stat -c %g /v/host":                             "0",
		"cat /v/secret/dir/a":                            "1",
		"touch /v/disk/file; stat -c %u:%g /v/disk/file": "1000:3000",
	})
	user.WaitReady(t)
	user.Expect(t, "main", testbed.Outputs{
		stat + serviceAccountDir + "/token": "600 1000:0",
		"cat /v/secret/dir/a":               "cat: can't open '/v/secret/dir/a': Permission denied",
	})
}

func TestPodWaitsForItsObjects(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	publish(t, node, "app", map[string]string{"a": "1"})
	late := node.CreatePod(t, podWith("late", volumes{"secret": secret("late")}))
	noKey := node.CreatePod(t, podWith("no-key", volumes{"config": configMap("app", v1.KeyToPath{Key: "b", Path: "b"})}))
	late.WaitWarning(t, `MountVolume.SetUp failed for volume "secret" : secret "late" not found`)
	noKey.WaitWarning(t, "configmap references non-existent config key: b")

	publish(t, node, "late", map[string]string{"key": "here"})
	late.WaitReady(t)
	late.Expect(t, "main", testbed.Outputs{"cat /v/secret/key": "here"})
}

func TestTokenIsBoundToThePod(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	pod := node.CreatePod(t, podWith("token", volumes{"vault": projected(v1.VolumeProjection{
		ServiceAccountToken: &v1.ServiceAccountTokenProjection{Audience: "vault", ExpirationSeconds: new(int64(600)), Path: "token"},
	})}))
	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{"cd " + serviceAccountDir + "; ls; cat namespace": "ca.crt namespace token " + pod.Namespace})

	review := func(token string, audiences ...string) authenticationv1.TokenReviewStatus {
		spec := authenticationv1.TokenReviewSpec{Token: token, Audiences: audiences}
		return testbed.Create(t, node.Cluster.Client.AuthenticationV1().TokenReviews(), &authenticationv1.TokenReview{Spec: spec}).Status
	}
	forAPI, forVault := pod.Exec(t, "main", "cat "+serviceAccountDir+"/token"), pod.Exec(t, "main", "cat /v/vault/token")
	for _, status := range []authenticationv1.TokenReviewStatus{review(forAPI), review(forVault, "vault")} {
		user := status.User
		if user.Username != "system:serviceaccount:"+pod.Namespace+":default" || !slices.Contains(user.Extra["authentication.kubernetes.io/pod-uid"], string(pod.UID)) {
			t.Errorf("a token is not that of the pod: %+v", status)
		}
	}
	if review(forVault).Authenticated {
		t.Error("the API server accepts a token for another audience")
	}
}

func TestUpdatesAreAtomic(t *testing.T) {
	t.Parallel()
	node := stoppedNode(t)
	node.StartAgent(t)
	node.WaitReady(t)
	version := func(n int) map[string]string {
		large := strings.Repeat(strconv.Itoa(n), 200<<10)
		return map[string]string{"a": large, "b": large, "only-" + strconv.Itoa(n): "here"}
	}
	publish(t, node, "app", version(0))
	optional := configMap("late")
	optional.ConfigMap.Optional = new(true)
	pod := node.CreatePod(t, podWith("updates", volumes{
		"config": configMap("app"), "secret": secret("app"), "optional": optional, "downward": downwardAPI(field("labels", "metadata.labels")),
	}, v1.VolumeMount{Name: "config", MountPath: "/pinned", SubPath: "a"}))
	pod.WaitReady(t)

	ctx, stop := context.WithCancel(t.Context())
	var reader sync.WaitGroup
	defer reader.Wait()
	defer stop()
	reader.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			if err := checkWhole(podDir(node, pod, "volumes/kubernetes.io~configmap/config/..data")); err != nil {
				t.Error(err)
				return
			}
		}
	})
	for n := 1; n <= 3; n++ {
		publish(t, node, "app", version(n))
		want := fmt.Sprintf("a b only-%d 5 %d", n, n)
		pod.WaitOutputs(t, "main", testbed.Outputs{"cd /v/config; ls; ls -A | wc -l; head -c1 a": want, "cd /v/secret; ls; ls -A | wc -l; head -c1 a": want})
	}

	publish(t, node, "late", map[string]string{"key": "here"})
	pod.Update(t, func(p *v1.Pod) { p.Labels = map[string]string{"new": "label"} })
	pod.WaitOutputs(t, "main", testbed.Outputs{"cat /v/optional/key": "here", "cat /v/downward/labels": `new="label"`, "head -c1 /pinned": "0"})

	// A required volume outlives its source. An optional one is emptied.
	configMaps := node.Cluster.Client.CoreV1().ConfigMaps(pod.Namespace)
	check.Must(t, configMaps.Delete(t.Context(), "app", metav1.DeleteOptions{}))
	check.Must(t, configMaps.Delete(t.Context(), "late", metav1.DeleteOptions{}))
	pod.WaitWarning(t, `configmap "app" not found`)
	pod.WaitOutputs(t, "main", testbed.Outputs{"ls /v/optional": "", "head -c1 /v/config/a": "3"})
}

// checkWhole reads the files a and b as a careful program does, from one version of the directory.
func checkWhole(dataLink string) error {
	version, err := os.Readlink(dataLink)
	if err != nil {
		return err
	}
	a, errA := os.ReadFile(dataLink + "/a")
	b, errB := os.ReadFile(dataLink + "/b")
	if now, err := os.Readlink(dataLink); err != nil || now != version {
		return err
	}
	if err := errors.Join(errA, errB); err != nil {
		return err
	}
	if len(a) != 200<<10 || string(a) != string(b) {
		return fmt.Errorf("version %s is torn: a has %d bytes of %.1q, b has %d of %.1q", version, len(a), a, len(b), b)
	}
	return nil
}
