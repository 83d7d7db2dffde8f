package volume

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// boundClaim returns the claim of claimVolume and a volume that is bound to it.
func boundClaim(source v1.PersistentVolumeSource) (*v1.PersistentVolumeClaim, *v1.PersistentVolume) {
	claim := &v1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "claim"}}
	claim.Spec.VolumeName, claim.Status.Phase = "disk", v1.ClaimBound
	return claim, &v1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "disk"},
		Spec:       v1.PersistentVolumeSpec{PersistentVolumeSource: source, ClaimRef: &v1.ObjectReference{UID: claim.UID}},
	}
}

func TestClaims(t *testing.T) {
	type objects struct {
		pod   *v1.Pod
		claim *v1.PersistentVolumeClaim
		bound *v1.PersistentVolume
	}
	dir := t.TempDir()
	for want, edit := range map[string]func(objects){
		"": func(o objects) {
			o.claim.DeletionTimestamp, o.claim.Finalizers = new(metav1.Now()), []string{protectionFinalizer}
			o.bound.Annotations = map[string]string{gidAnnotation: "7"}
		},
		"is not bound":                func(o objects) { o.claim.Status.Phase = v1.ClaimPending },
		"is being deleted":            func(o objects) { o.claim.DeletionTimestamp = new(metav1.Now()) },
		"spec.claimRef":               func(o objects) { o.bound.Spec.ClaimRef.UID = "earlier" },
		"spec.volumeMode Block":       func(o objects) { o.bound.Spec.VolumeMode = new(v1.PersistentVolumeBlock) },
		"spec.nodeAffinity":           func(o objects) { o.bound.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{}} },
		"spec.iscsi is not supported": func(o objects) { o.bound.Spec.HostPath, o.bound.Spec.ISCSI = nil, &v1.ISCSIPersistentVolumeSource{} },
		"nfs.server must be":          func(o objects) { o.bound.Spec.HostPath, o.bound.Spec.NFS = nil, &v1.NFSVolumeSource{Server: "-o"} },
		"is specified in volumeMounts": func(o objects) {
			o.bound.Spec.HostPath, o.bound.Spec.Local, o.bound.Spec.VolumeMode = nil, &v1.LocalVolumeSource{}, new(v1.PersistentVolumeBlock)
		},
		"is specified in volumeDevices": func(o objects) { o.pod.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "v0"}} },
		"is not a file":                 func(o objects) { o.bound.Spec.HostPath.Type = new(v1.HostPathFile) },
		"local.path": func(o objects) {
			o.bound.Spec.HostPath, o.bound.Spec.Local = nil, &v1.LocalVolumeSource{Path: dir + "/absent"}
		},
		"was not created for pod": func(o objects) {
			o.claim.Name, o.pod.Spec.Volumes[0].VolumeSource = "web-v0", v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{}}
		},
	} {
		claim, bound := boundClaim(v1.PersistentVolumeSource{HostPath: &v1.HostPathVolumeSource{Path: dir}})
		pod := podWith(v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data", ReadOnly: true}})
		edit(objects{pod, claim, bound})
		r := newRig(t, Options{Client: fake.NewSimpleClientset(claim, bound).CoreV1()})
		if want != "" {
			wantError(t, r.prepare(pod), want)
			continue
		}
		check.Equal(t, "mounts", r.start(pod), []nodekit.Mount{{ContainerPath: "/v0", HostPath: dir, ReadOnly: true}})
		var sandbox nodekit.SandboxOptions
		check.Must(t, r.ConfigureSandbox(t.Context(), nodekit.SandboxArgs{Pod: pod, Options: &sandbox}))
		check.Equal(t, "groups", sandbox.SupplementalGroups, []int64{7})
	}
}

// blockPlugin provides a file as every claim's device.
type blockPlugin struct {
	csiPlugin
	setUps int
}

func (*blockPlugin) Provides(spec Spec) bool { return spec.PersistentVolume != nil }

func (p *blockPlugin) SetUpDevice(_ context.Context, args SetUpArgs) (Source, error) {
	p.setUps++
	path := filepath.Join(args.Dir, args.PersistentVolume.Name)
	return Source{Path: path, External: true}, os.WriteFile(path, nil, 0o600)
}

func (p *blockPlugin) TearDownDevices(ctx context.Context, args TearDownArgs) error {
	return p.TearDown(ctx, args)
}

func TestBlockPlugin(t *testing.T) {
	claim, bound := boundClaim(v1.PersistentVolumeSource{FC: &v1.FCVolumeSource{}})
	bound.Spec.VolumeMode = new(v1.PersistentVolumeBlock)
	pod := podWith(v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}})
	main := &pod.Spec.Containers[0]
	main.VolumeMounts, main.VolumeDevices = nil, []v1.VolumeDevice{{Name: "v0", DevicePath: "/dev/disk"}}
	plugin, client := &blockPlugin{}, fake.NewSimpleClientset(claim, bound).CoreV1()

	r := newRig(t, Options{Client: client, Plugins: map[string]Plugin{"example.com/disks": struct{ Plugin }{plugin}}})
	wantError(t, r.prepare(pod), "spec.volumeMode Block")

	r = newRig(t, Options{Client: client, Plugins: map[string]Plugin{"example.com/disks": plugin}})
	check.Must(t, r.prepare(pod))
	var options nodekit.ContainerOptions
	check.Must(t, r.ConfigureContainer(t.Context(), nodekit.ContainerArgs{Pod: pod, Container: main, Options: &options}))
	dir := r.path("volumeDevices/example.com~disks")
	check.Equal(t, "devices", options.Devices, []nodekit.Device{{ContainerPath: "/dev/disk", HostPath: dir + "/disk", Permissions: "mrw"}})
	check.Equal(t, "set-ups", plugin.setUps, 2)
	check.Must(t, r.cleanUp())
	check.Equal(t, "teardowns", plugin.tornDown, []string{dir})
}
