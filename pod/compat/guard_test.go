package compat_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/compat"
)

func Example() {
	guard, _ := compat.New(compat.Options{})
	pod := &v1.Pod{Spec: v1.PodSpec{HostUsers: new(false)}}
	fmt.Println(guard.Check(context.Background(), pod))
	// Output: spec.hostUsers: this node has no user namespaces
}

type recorder []string

func (r *recorder) Event(_ runtime.Object, _, reason, message string) {
	*r = append(*r, reason+": "+message)
}

type vetter struct{ err error }

func (v vetter) AdmitPod(context.Context, nodekit.AdmitArgs) error { return v.err }

func newGuard(t *testing.T, opts compat.Options) *compat.Guard {
	t.Helper()
	guard, err := compat.New(opts)
	if err != nil {
		t.Fatal(err)
	}
	return guard
}

func TestInheritedPodRunsOnButStartsNothing(t *testing.T) {
	var events recorder
	guard := newGuard(t, compat.Options{Recorder: &events, Vetters: []nodekit.Admitter{
		vetter{errors.New("the runtime is away")}, vetter{&nodekit.RefusalError{Message: "spec.volumes[0].csi"}},
	}})
	guard.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: &v1.Pod{}})
	if len(events) != 1 || !strings.Contains(events[0], "left running") || !strings.Contains(events[0], "spec.volumes[0].csi") {
		t.Errorf("events: %q", events)
	}
	err := guard.PreparePod(t.Context(), nodekit.PodArgs{Pod: &v1.Pod{}})
	if wait, ok := errors.AsType[*nodekit.WaitError](err); !ok || wait.Reason != "Unsupported" {
		t.Errorf("got %v", err)
	}
}

func TestUndecidedIsNoRefusal(t *testing.T) {
	away := errors.New("the runtime is away")
	var events recorder
	guard := newGuard(t, compat.Options{Recorder: &events, Vetters: []nodekit.Admitter{vetter{away}}})
	guard.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: &v1.Pod{}})
	if err := guard.PreparePod(t.Context(), nodekit.PodArgs{Pod: &v1.Pod{}}); err.Error() != away.Error() || len(events) > 0 {
		t.Errorf("got %v and the events %q", err, events)
	}
}

func asks(name v1.ResourceName) v1.PodSpec {
	return v1.PodSpec{Containers: []v1.Container{{Name: "c", Resources: v1.ResourceRequirements{Limits: v1.ResourceList{name: resource.MustParse("1")}}}}}
}

func TestAdmission(t *testing.T) {
	checkpoint := filepath.Join(t.TempDir(), "checkpoint")
	if err := os.WriteFile(checkpoint, []byte(`{"Data":{"PodDeviceEntries":[{"ResourceName":"example.com/nic"}],"RegisteredDevices":{"example.com/gpu":["0"]}},"Checksum":1}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(compat.DevicePluginResources(checkpoint)); got != "[example.com/gpu example.com/nic]" {
		t.Errorf("the plugins' resources are %s", got)
	}
	claims := v1.PodSpec{ResourceClaims: []v1.PodResourceClaim{{}}}
	for name, test := range map[string]struct {
		pod    v1.Pod
		claims bool
		want   string
	}{
		"host users":             {pod: v1.Pod{Spec: v1.PodSpec{HostUsers: new(true)}}},
		"another OS":             {pod: v1.Pod{Spec: v1.PodSpec{OS: &v1.PodOS{Name: "plan9"}}}, want: "spec.os.name"},
		"claims":                 {pod: v1.Pod{Spec: claims}, want: "spec.resourceClaims"},
		"provided claims":        {pod: v1.Pod{Spec: claims}, claims: true},
		"counted resource":       {pod: v1.Pod{Spec: asks("example.com/licence")}},
		"plugin's device":        {pod: v1.Pod{Spec: asks("example.com/gpu")}, want: "spec.containers[0].resources.limits[example.com/gpu]"},
		"former plugin's device": {pod: v1.Pod{Spec: asks("example.com/nic")}, want: "spec.containers[0].resources.limits[example.com/nic]"},
		"claimed device": {pod: v1.Pod{Spec: asks("example.com/gpu"), Status: v1.PodStatus{ExtendedResourceClaimStatus: &v1.PodExtendedResourceClaimStatus{
			RequestMappings: []v1.ContainerExtendedResourceRequest{{ContainerName: "c", ResourceName: "example.com/gpu"}},
		}}}},
	} {
		guard := newGuard(t, compat.Options{DeviceCheckpoint: checkpoint, ResourceClaims: test.claims})
		err := guard.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: &test.pod})
		if (err == nil) != (test.want == "") || err != nil && !strings.HasPrefix(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
}

// No checkpoint keeps ordinary pods from running, and a damaged one lets none run without its devices.
func FuzzDeviceCheckpoint(f *testing.F) {
	for _, seed := range []string{"", "\x00", "null", `{"Data":[]}`, `{"Data":{"RegisteredDevices":{"example.com/g`, `{"Data":{"RegisteredDevices":{"cpu":null}}}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		path := filepath.Join(t.TempDir(), "checkpoint")
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		guard := newGuard(t, compat.Options{DeviceCheckpoint: path})
		if err := guard.Check(t.Context(), &v1.Pod{Spec: asks("cpu")}); err != nil {
			t.Errorf("an ordinary pod is refused: %v", err)
		}
		for _, name := range compat.DevicePluginResources(path) {
			if guard.Check(t.Context(), &v1.Pod{Spec: asks(name)}) == nil {
				t.Errorf("%s is taken off the Node, though pods may have it", name)
			}
		}
		err := guard.Check(t.Context(), &v1.Pod{Spec: asks("example.com/gpu")})
		if !json.Valid(content) && !strings.Contains(fmt.Sprint(err), path) {
			t.Errorf("a pod that may need a device gives %v", err)
		}
	})
}
