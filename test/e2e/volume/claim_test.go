//go:build e2e

package volume

import (
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var claimSpec = v1.PersistentVolumeClaimSpec{
	AccessModes: []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
	Resources:   v1.VolumeResourceRequirements{Requests: v1.ResourceList{"storage": resource.MustParse("1Mi")}},
}

// bind does the controllers' work: it creates a claim, and a volume that is bound to it.
func bind(t *testing.T, node *testbed.Node, meta metav1.ObjectMeta, spec v1.PersistentVolumeSpec) v1.VolumeSource {
	t.Helper()
	api, namespace := node.Cluster.Client.CoreV1(), node.Cluster.Namespace(t)
	claim := &v1.PersistentVolumeClaim{ObjectMeta: meta, Spec: claimSpec}
	claim.Spec.VolumeName = namespace + "-" + meta.Name
	claim = testbed.Create(t, api.PersistentVolumeClaims(namespace), claim)
	spec.AccessModes, spec.Capacity = claimSpec.AccessModes, claimSpec.Resources.Requests
	spec.ClaimRef = &v1.ObjectReference{Namespace: namespace, Name: claim.Name, UID: claim.UID}
	testbed.Create(t, api.PersistentVolumes(), &v1.PersistentVolume{ObjectMeta: named(claim.Spec.VolumeName), Spec: spec})
	claim.Status = v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound, AccessModes: spec.AccessModes, Capacity: spec.Capacity}
	_, err := api.PersistentVolumeClaims(namespace).UpdateStatus(t.Context(), claim, metav1.UpdateOptions{})
	check.Must(t, err)
	return v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
}

func local(path, nodeName string) v1.PersistentVolumeSpec {
	return v1.PersistentVolumeSpec{
		PersistentVolumeSource: v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: path}},
		NodeAffinity: &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{nodeName}}},
		}}}},
	}
}

func TestClaims(t *testing.T) {
	t.Parallel()
	node, dir := testbed.SharedNode(t), t.TempDir()
	for _, name := range []string{"local", "read-only", "host", "ephemeral"} {
		testbed.WriteFile(t, filepath.Join(dir, name, "dir/file"), name)
	}
	check.Must(t, os.Symlink(filepath.Join(dir, "host/dir/file"), filepath.Join(dir, "local/link")))
	readOnly := bind(t, node, named("read-only"), local(filepath.Join(dir, "read-only"), node.Name))
	readOnly.PersistentVolumeClaim.ReadOnly = true
	spec := podWith("claims", volumes{
		"local": bind(t, node, named("local"), local(filepath.Join(dir, "local"), node.Name)), "read-only": readOnly,
		"host": bind(t, node, named("host"), v1.PersistentVolumeSpec{
			PersistentVolumeSource: v1.PersistentVolumeSource{HostPath: &v1.HostPathVolumeSource{Path: filepath.Join(dir, "host")}},
		}),
		"ephemeral": {Ephemeral: &v1.EphemeralVolumeSource{VolumeClaimTemplate: &v1.PersistentVolumeClaimTemplate{Spec: claimSpec}}},
	}, v1.VolumeMount{Name: "local", MountPath: "/part", SubPath: "dir"})
	spec.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(3000))}
	pod := node.CreatePod(t, spec)
	bind(t, node, metav1.ObjectMeta{Name: "claims-ephemeral", OwnerReferences: []metav1.OwnerReference{
		{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID, Controller: new(true)},
	}}, local(filepath.Join(dir, "ephemeral"), node.Name))
	pod.WaitReady(t)

	const stat = "stat -c '%a %g' "
	pod.Expect(t, "main", testbed.Outputs{
		"cat /v/*/dir/file /part/file":                   "ephemeralhostlocalread-onlylocal",
		stat + "/v/local /v/local/dir /v/local/dir/file": "2775 3000 2775 3000 664 3000",
		stat + "/v/host/dir/file /v/read-only/dir/file":  "644 0 644 0",
		"touch /v/read-only/new":                         "touch: /v/read-only/new: Read-only file system",
		"printf pod >/v/local/new":                       "",
	})
	wantFile(t, podDir(node, pod, "volumes/kubernetes.io~local-volume", pod.Namespace+"-local", "new"), "pod")
	pod.Delete(t)
	waitForRemoval(t, node, pod)
	wantFile(t, filepath.Join(dir, "local/new"), "pod")
	wantFile(t, filepath.Join(dir, "local/dir/file"), "local")
}

func TestClaimThatCannotBeUsed(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	testbed.Create(t, node.Cluster.Client.CoreV1().PersistentVolumeClaims(node.Cluster.Namespace(t)), &v1.PersistentVolumeClaim{ObjectMeta: named("unbound"), Spec: claimSpec})
	unbound := node.CreatePod(t, podWith("unbound", volumes{"data": {PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "unbound"}}}))
	elsewhere := node.CreatePod(t, podWith("elsewhere", volumes{"data": bind(t, node, named("elsewhere"), local(t.TempDir(), "another-node"))}))
	unbound.WaitWarning(t, "is not bound")
	elsewhere.WaitWarning(t, "odeAffinity")
	for _, pod := range []*testbed.Pod{unbound, elsewhere} {
		if len(node.Runtime.Sandboxes(t, pod.UID)) > 0 {
			t.Errorf("%s has a sandbox without its volume", pod)
		}
	}
}

func TestOtherKindsAreRefusedByName(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet lets a pod wait for a kind that it has no plugin for")
	node, disk := testbed.SharedNode(t), &v1.FlockerVolumeSource{DatasetName: "data"}
	inline := node.CreatePod(t, podWith("inline", volumes{"data": {Flocker: disk}}))
	claimed := node.CreatePod(t, podWith("claimed", volumes{"data": bind(t, node, named("flocker"), v1.PersistentVolumeSpec{
		PersistentVolumeSource: v1.PersistentVolumeSource{Flocker: disk},
	})}))
	check.Contains(t, "the refusal", inline.WaitPhase(t, v1.PodFailed).Status.Message, "spec.volumes[0].flocker is not supported")
	claimed.WaitWarning(t, "spec.flocker is not supported")
}
