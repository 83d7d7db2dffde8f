//go:build e2e

package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	refreshPeriod = 2 * time.Second
	tokensKey     = "csi.storage.k8s.io/serviceAccount.tokens"
)

func (w *world) secret(name, password string) *v1.SecretReference {
	namespace := cluster.Namespace(w.T)
	testbed.Create(w, cluster.Client.CoreV1().Secrets(namespace), &v1.Secret{ObjectMeta: named(name), StringData: map[string]string{"password": password}})
	return &v1.SecretReference{Namespace: namespace, Name: name}
}

func (w *world) wantRecord(path string, want map[string]string) {
	w.Helper()
	var got map[string]string
	content, err := os.ReadFile(path)
	check.Must(w, errors.Join(err, json.Unmarshal(content, &got)))
	check.Equal(w, path, got, want)
}

func mountCapability(mount *csiapi.VolumeCapability_MountVolume) *csiapi.VolumeCapability {
	return &csiapi.VolumeCapability{
		AccessType: &csiapi.VolumeCapability_Mount{Mount: mount},
		AccessMode: &csiapi.VolumeCapability_AccessMode{Mode: csiapi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}
}

func TestRequestsAndFiles(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{PodInfoOnMount: new(true), TokenRequests: []storagev1.TokenRequest{{Audience: "vault"}}})
	w.driver.Intercept(func(_ context.Context, method string, _ proto.Message, proceed func() error) error {
		if strings.HasSuffix(method, "Volume") && !w.isInUse("data") {
			t.Errorf("at %s, the volume is not in volumesInUse", method)
		}
		return proceed()
	})
	pv := w.claim("data", func(pv *v1.PersistentVolume) {
		pv.Spec.MountOptions = []string{"noatime"}
		pv.Spec.CSI.FSType, pv.Spec.CSI.VolumeAttributes = "ext4", map[string]string{"tier": "gold"}
		pv.Spec.CSI.NodeStageSecretRef, pv.Spec.CSI.NodePublishSecretRef = w.secret("stage", "for-staging"), w.secret("publish", "for-publishing")
	})
	pod := w.run(podWith("first", "data"))
	pod.Expect(t, "main", testbed.Outputs{"cat /data/name": "data", "printf pod >/data/new": ""})

	attachmentName := "csi-" + hash("data"+w.driverName()+w.node.Name)
	attachment, err := cluster.Client.StorageV1().VolumeAttachments().Get(t.Context(), attachmentName, metav1.GetOptions{})
	check.Must(t, err)
	capability := mountCapability(&csiapi.VolumeCapability_MountVolume{FsType: "ext4", MountFlags: []string{"noatime"}})
	check.Equal(t, "staging", binddriver.Requests[*csiapi.NodeStageVolumeRequest](w.driver), []*csiapi.NodeStageVolumeRequest{{
		VolumeId: "data", PublishContext: attachment.Status.AttachmentMetadata, StagingTargetPath: w.stagingPath("data"), VolumeCapability: capability,
		Secrets: map[string]string{"password": "for-staging"}, VolumeContext: map[string]string{"tier": "gold"},
	}}, protocmp.Transform())
	published := binddriver.Requests[*csiapi.NodePublishVolumeRequest](w.driver)
	tokens := published[0].VolumeContext[tokensKey]
	check.Equal(t, "publishing", published, []*csiapi.NodePublishVolumeRequest{{
		VolumeId: "data", PublishContext: attachment.Status.AttachmentMetadata, StagingTargetPath: w.stagingPath("data"), VolumeCapability: capability,
		TargetPath: w.targetPath(pod, pv.Name), Secrets: map[string]string{"password": "for-publishing"},
		VolumeContext: map[string]string{
			"tier": "gold", tokensKey: tokens,
			"csi.storage.k8s.io/pod.name": "first", "csi.storage.k8s.io/pod.namespace": pod.Namespace, "csi.storage.k8s.io/pod.uid": string(pod.UID),
			"csi.storage.k8s.io/serviceAccount.name": "default", "csi.storage.k8s.io/ephemeral": "false",
		},
	}}, protocmp.Transform())
	w.wantTokenOf(pod, tokens)
	w.wantRecord(recordOf(w.stagingPath("data")), map[string]string{"driverName": w.driverName(), "volumeHandle": "data"})
	w.wantRecord(recordOf(w.targetPath(pod, pv.Name)), map[string]string{
		"driverName": w.driverName(), "volumeHandle": "data", "specVolID": pv.Name, "nodeName": w.node.Name,
		"attachmentID": attachmentName, "volumeLifecycleMode": "Persistent",
	})

	spec := podWith("second", "data")
	spec.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	second := w.run(spec)
	w.remove(pod)
	second.Expect(t, "main", testbed.Outputs{"cat /data/new": "pod", "touch /data/new": "touch: /data/new: Read-only file system"})
	check.Equal(t, "readonly", binddriver.Requests[*csiapi.NodePublishVolumeRequest](w.driver)[1].Readonly, true)
	check.Equal(t, "calls to unstage", len(binddriver.Requests[*csiapi.NodeUnstageVolumeRequest](w.driver)), 0)
	w.remove(second)
	w.waitReleased()
	check.Equal(t, "calls to stage", len(binddriver.Requests[*csiapi.NodeStageVolumeRequest](w.driver)), 1)
	w.wantFile(filepath.Join(w.driver.VolumeDir("data"), "new"), "pod")
}

// wantTokenOf has the API server judge the token that a driver was given.
func (w *world) wantTokenOf(pod *testbed.Pod, encoded string) {
	var tokens map[string]authenticationv1.TokenRequestStatus
	check.Must(w, json.Unmarshal([]byte(encoded), &tokens))
	review := testbed.Create(w, cluster.Client.AuthenticationV1().TokenReviews(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: tokens["vault"].Token, Audiences: []string{"vault"}},
	})
	check.Equal(w, "the token's pod", review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], authenticationv1.ExtraValue{string(pod.UID)})
	check.Equal(w, "its hours", time.Until(tokens["vault"].ExpirationTimestamp.Time).Round(time.Hour), time.Hour)
}

func TestGroupsAndSubPath(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.claim("typed", func(pv *v1.PersistentVolume) { pv.Spec.CSI.FSType = "ext4" })
	w.claim("untyped", func(pv *v1.PersistentVolume) { pv.Annotations = map[string]string{"pv.beta.kubernetes.io/gid": "4000"} })
	spec := podWith("grouped", "typed", "untyped")
	spec.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(3000)), RunAsUser: new(int64(1000))}
	spec.Spec.Containers[0].VolumeMounts = append(spec.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "typed", MountPath: "/part", SubPath: "dir"})
	pod := w.run(spec)
	pod.Expect(t, "main", testbed.Outputs{
		"stat -c '%a %g' /typed /typed/name /untyped/name": "2775 3000 664 3000 644 0",
		"id -G | tr ' ' '\\n' | grep 000 | sort":           "3000 4000",
		"printf part >/part/file && chmod 600 /part/file":  "",
	})

	if !testbed.IsKubelet() { // It applies the group again whenever it starts.
		w.node.KillAgent(t)
		w.node.StartAgent(t)
		w.restartContainer(pod)
		pod.Expect(t, "main", testbed.Outputs{"stat -c %a /part/file": "600"})
	}
	w.remove(pod)
	w.waitReleased()
	w.wantFile(filepath.Join(w.driver.VolumeDir("typed"), "dir/file"), "part")
}

// restartContainer ends a pod's container "main", and waits for its successor.
func (w *world) restartContainer(pod *testbed.Pod) {
	before := testbed.ContainerStatus(pod.Get(w), "main")
	_, id, _ := strings.Cut(before.ContainerID, "://")
	w.node.Runtime.Ctr(w, "tasks", "kill", "--signal=KILL", id)
	pod.WaitContainer(w, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount > before.RestartCount && s.Ready })
}

func TestInlineVolumeIsRepublished(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{RequiresRepublish: new(true), VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral}})
	secret := w.secret("publish", "first")
	spec := podWith("inline", "data")
	spec.Spec.Volumes[0].VolumeSource = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: w.driverName(), NodePublishSecretRef: &v1.LocalObjectReference{Name: secret.Name}}}
	pod := w.run(spec)
	pod.Exec(t, "main", "printf kept >/data/file")
	check.Equal(t, "publishing", binddriver.Requests[*csiapi.NodePublishVolumeRequest](w.driver)[0], &csiapi.NodePublishVolumeRequest{
		VolumeId: "csi-" + hash(string(pod.UID)+"data"), TargetPath: w.targetPath(pod, "data"),
		VolumeCapability: mountCapability(&csiapi.VolumeCapability_MountVolume{}), Secrets: map[string]string{"password": "first"},
	}, protocmp.Transform())

	cluster.Kubectl(t, "patch", "secret", secret.Name, "-p", `{"stringData": {"password": "second"}}`)
	testbed.Eventually(t, "the new secret to be published", func(context.Context) error {
		requests := binddriver.Requests[*csiapi.NodePublishVolumeRequest](w.driver)
		if got := requests[len(requests)-1].Secrets["password"]; got != "second" {
			return fmt.Errorf("the last was %q", got)
		}
		return nil
	})
	w.claim("persistent")
	w.create(podWith("persistent", "persistent")).WaitWarning(t, `volume mode "Persistent" not supported by driver`)

	w.on("NodePublishVolume", func(context.Context, func() error) error { return status.Error(codes.Internal, "the vault is sealed") })
	pod.WaitWarning(t, "the vault is sealed")
	w.wantFile(filepath.Join(w.targetPath(pod, "data"), "file"), "kept")
	testbed.DiffersFromKubelet(t, "after a failed republish, the kubelet deletes the record of a mounted volume")
	w.remove(pod)
	check.Equal(t, "calls to unpublish", len(binddriver.Requests[*csiapi.NodeUnpublishVolumeRequest](w.driver)), 1)
}

func TestReadWriteOncePod(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{}, csiapi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	w.claim("data", func(pv *v1.PersistentVolume) { pv.Spec.AccessModes[0] = v1.ReadWriteOncePod })
	first := w.run(podWith("first", "data"))
	check.Equal(t, "the mode", binddriver.Requests[*csiapi.NodePublishVolumeRequest](w.driver)[0].VolumeCapability.AccessMode.Mode,
		csiapi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER)
	second := w.create(podWith("second", "data"))
	second.WaitWarning(t, "ReadWriteOncePod access mode and is already in use by another pod")
	w.wantNotStarted(second)
	w.remove(first)
	second.WaitReady(t)
}

func TestInTreeSourcesGoToTheirDriver(t *testing.T) {
	w := newWorld(t)
	const name = "ebs.csi.aws.com"
	w.describeDriver(name, storagev1.CSIDriverSpec{})
	w.driver = binddriver.Start(t, w.node, binddriver.Options{Name: name})
	w.waitRegistered(name, true)
	w.claim("vol-1", func(pv *v1.PersistentVolume) {
		pv.Spec.CSI, pv.Spec.AWSElasticBlockStore = nil, &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://zone/vol-1"}
	})
	testbed.WriteFile(t, filepath.Join(w.driver.VolumeDir("vol-2"), "name"), "vol-2")
	spec := podWith("in-tree", "vol-1", "inline")
	spec.Spec.Volumes[1].VolumeSource = v1.VolumeSource{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-2"}}
	pod := w.run(spec)
	pod.Expect(t, "main", testbed.Outputs{"cat /vol-1/name /inline/name": "vol-1vol-2"})
	w.wantFile(filepath.Join(w.targetPath(pod, name+"-vol-2"), "name"), "vol-2")
	w.remove(pod)
	w.waitReleased()
}

func (w *world) get(path string) string {
	response, err := w.node.HTTPClient(w, "admin", "system:masters").Get(w.node.URL() + path)
	check.Must(w, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check.Must(w, err)
	return string(body)
}

func TestStats(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{AttachRequired: new(false)})
	w.claim("data")
	pod := w.run(podWith("first", "data"))
	w.run(podWith("second", "data"))
	check.Equal(t, "volumesInUse", w.node.Object(t).Status.VolumesInUse, nil)

	var got statsapi.VolumeStats
	testbed.Eventually(t, "the volume's stats", func(context.Context) error {
		var summary statsapi.Summary
		err := json.Unmarshal([]byte(w.get("/stats/summary")), &summary)
		for _, p := range summary.Pods {
			if i := slices.IndexFunc(p.VolumeStats, func(v statsapi.VolumeStats) bool { return v.Name == "data" }); i >= 0 {
				got = p.VolumeStats[i]
				return nil
			}
		}
		return errors.Join(err, errors.New("the summary has none"))
	})
	check.Equal(t, "the claim", got.PVCRef, &statsapi.PVCReference{Namespace: pod.Namespace, Name: "data"})
	check.Equal(t, "the figures", []uint64{*got.CapacityBytes, *got.UsedBytes, *got.AvailableBytes, *got.Inodes, *got.InodesUsed, *got.InodesFree}, []uint64{1000, 300, 600, 50, 20, 30})
	metrics := w.get("/metrics")
	for name, value := range map[string]int{"capacity_bytes": 1000, "used_bytes": 300, "available_bytes": 600, "inodes": 50, "inodes_used": 20, "inodes_free": 30} {
		check.Contains(t, "/metrics", metrics, fmt.Sprintf("kubelet_volume_stats_%s{namespace=%q,persistentvolumeclaim=\"data\"} %d\n", name, pod.Namespace, value))
	}

	w.on("NodeGetVolumeStats", hang)
	asked := len(binddriver.Requests[*csiapi.NodeGetVolumeStatsRequest](w.driver))
	testbed.Eventually(t, "a summary while the driver hangs", func(context.Context) error {
		check.Contains(t, "the summary", w.get("/stats/summary"), `"second"`)
		if len(binddriver.Requests[*csiapi.NodeGetVolumeStatsRequest](w.driver)) == asked {
			return errors.New("the driver has not been asked again")
		}
		return nil
	})
	w.remove(pod)
}

func TestSecretsStaySecret(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet passes a driver's message on as it is")
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{TokenRequests: []storagev1.TokenRequest{{Audience: "vault"}}})
	w.driver.Intercept(func(_ context.Context, _ string, request proto.Message, proceed func() error) error {
		if _, ok := request.(*csiapi.NodePublishVolumeRequest); ok {
			return status.Errorf(codes.Aborted, "can't serve %v", request)
		}
		return proceed()
	})
	w.claim("data", func(pv *v1.PersistentVolume) {
		pv.Spec.CSI.NodePublishSecretRef = w.secret("publish", "sesame\"seed\n")
	})
	pod := w.create(podWith("quoted", "data"))
	pod.WaitWarning(t, "can't serve")

	var tokens map[string]authenticationv1.TokenRequestStatus
	check.Must(t, json.Unmarshal([]byte(binddriver.Requests[*csiapi.NodePublishVolumeRequest](w.driver)[0].VolumeContext[tokensKey]), &tokens))
	texts := map[string]string{"the log": w.node.AgentLog(t), "the events": fmt.Sprint(pod.Events(t)), "the pod": fmt.Sprint(pod.Get(t))}
	check.Must(t, filepath.WalkDir(w.node.RootDir, func(path string, entry fs.DirEntry, err error) error {
		// The pod's own token begins as any other does.
		if err == nil && entry.Type().IsRegular() && !strings.Contains(path, "~projected") {
			content, _ := os.ReadFile(path)
			texts[path] = string(content)
		}
		return nil
	}))
	for where, text := range texts {
		if strings.Contains(text, "sesame") || strings.Contains(text, tokens["vault"].Token[:40]) {
			t.Errorf("a secret is in %s", where)
		}
	}
}
