package deviceplugin

import (
	"bytes"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// The checkpoint is as kubelet 1.34.3 wrote it.
func TestSamplesOpen(t *testing.T) {
	const holder, doubted = "0404c846-30de-431c-b2ed-aaa73d16643e", "7a1c2d9e-55b0-4f3a-9c58-0d6e1b2f4a77"
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata")); err != nil {
		t.Fatal(err)
	}
	m, err := New(Options{Dir: dir, RootDir: dir, NoSocket: true})
	if err != nil {
		t.Fatal(err)
	}
	if err := m.Load(t.Context()); err != nil {
		t.Fatal(err)
	}

	held := m.AllocatedDevices(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: holder}}, &v1.Container{Name: "main"})
	const zero = "nodekit.test/zero"
	want := []nodekit.PluginDevice{{Resource: zero, ID: "n0-a", Nodes: nodekit.NUMANode(0)}, {Resource: zero, ID: "zero-b"}, {Resource: zero, ID: "zero-c"}}
	if diff := cmp.Diff(want, held); diff != "" {
		t.Errorf("the container's devices:\n%s", diff)
	}
	current, noted := m.snapshot()
	if diff := cmp.Diff(notes{Resources: []v1.ResourceName{"example.com/gpu", zero}, DoubtedPods: []types.UID{doubted}}, noted); diff != "" {
		t.Errorf("the notes:\n%s", diff)
	}
	delete(current.RegisteredDevices, "example.com/gpu")
	if sample, _ := os.ReadFile("testdata/kubelet_internal_checkpoint"); !bytes.Equal(current.encode(), sample) {
		t.Errorf("the checkpoint would be written as\n%s\nwant\n%s", current.encode(), sample)
	}
}
