package allocation_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/allocation"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// A pipe stands for a disk that hangs. If anything waits for it, the test never ends.
func TestHungSaveHoldsUpNoOtherPod(t *testing.T) {
	r := &rig{T: t}
	dir, ctx := t.TempDir(), context.Background()
	pipe := filepath.Join(dir, "nodekit", ".allocations.json.new")
	r.must(errors.Join(os.Mkdir(filepath.Dir(pipe), 0o700), syscall.Mkfifo(pipe, 0o600)))
	node := &v1.Node{Status: v1.NodeStatus{Allocatable: list("cpu=4 pods=5")}}
	m, err := allocation.New(func() *v1.Node { return node }, new(lifecycle.Control), allocation.Options{
		RootDir: dir, Containers: struct{ nodekit.ContainerUpdater }{},
	})
	r.must(err)
	resized, other := newPod("resized", "cpu=1"), newPod("other", "cpu=1")
	for i := range 40 { // Its record must not fit in the pipe.
		resized.Spec.Containers = append(resized.Spec.Containers, v1.Container{Name: fmt.Sprint(i, strings.Repeat("x", 32<<10))})
	}
	r.must(errors.Join(m.AdmitPod(ctx, nodekit.AdmitArgs{Pod: resized}), m.AdmitPod(ctx, nodekit.AdmitArgs{Pod: other})))

	resized = resized.DeepCopy()
	resized.Spec.Containers[0].Resources = asking("cpu=2")
	var saving sync.WaitGroup
	defer saving.Wait()
	saving.Go(func() { m.AllocatePod(ctx, nodekit.AllocateArgs{Pod: resized, State: &nodekit.PodState{}}) })
	reader, err := os.Open(pipe) // It returns once the save has begun.
	r.must(err)
	defer reader.Close()

	if got := m.AllocatePod(ctx, nodekit.AllocateArgs{Pod: other, State: &nodekit.PodState{}}); got.Pod != other {
		t.Errorf("the other pod got %v", got)
	}
	r.must(m.BeforeContainerStart(ctx, nodekit.StartArgs{Pod: other, Container: &other.Spec.Containers[0]}))
	var status v1.PodStatus
	if m.AmendStatus(nodekit.StatusArgs{Pod: resized, Status: &status}); len(status.Conditions) > 0 {
		t.Errorf("before it is saved, the resize shows as %v", status.Conditions)
	}
}
