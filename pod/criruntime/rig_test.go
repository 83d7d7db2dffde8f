package criruntime_test

import (
	"context"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
)

// rig is a lifecycle manager on the runtime under test, over a fake CRI server and a fake clock.
type rig struct {
	*testing.T
	cri     *critest.Runtime
	opts    criruntime.Options
	runtime *criruntime.Runtime
	pods    *store.Store
	stop    func()
}

func withRig(t *testing.T, opts critest.Options, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		opts.Images = []string{"app"}
		r := &rig{T: t, cri: critest.Start(opts), stop: func() {}, opts: criruntime.Options{
			RootDir: filepath.Join(dir, "root"), PodLogsDir: filepath.Join(dir, "pods"), LogLinksDir: filepath.Join(dir, "links"),
		}}
		defer r.cri.Close()
		defer func() { r.stop() }()
		test(r)
	})
}

// start starts an agent that wants these pods, in place of any other.
func (r *rig) start(pods ...*v1.Pod) {
	r.Helper()
	r.stop()
	var err error
	r.runtime, err = criruntime.New(r.cri.Client(), r.opts)
	r.must(err)
	r.pods = store.New(nodekit.SourceAPI)
	for _, pod := range pods {
		r.pods.Put(nodekit.SourceAPI, pod)
	}
	r.pods.MarkSynced(nodekit.SourceAPI)
	statuses, _ := status.New(nil, status.Options{Store: r.pods})
	manager, err := lifecycle.New(r.pods, r.runtime, statuses, lifecycle.Options{Hooks: []nodekit.Hook{r.runtime}})
	r.must(err)
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	running.Go(func() { r.must(statuses.Run(ctx)) })
	running.Go(func() { r.must(manager.Run(ctx)) })
	r.stop = func() { cancel(); running.Wait() }
	advance(time.Second)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) status(pod *v1.Pod) *v1.PodStatus { return r.pods.Get(pod.UID).Status }

func (r *rig) main(pod *v1.Pod) v1.ContainerStatus { return r.status(pod).ContainerStatuses[0] }

func (r *rig) exit(pod *v1.Pod, code int32) {
	r.Helper()
	id, _ := nodekit.ParseContainerID(r.main(pod).ContainerID)
	r.must(r.cri.Exit(id.ID, critest.Exit{Code: code}))
}

// files lists what matches a pattern below the rig's directories.
func (r *rig) files(pattern string) []string {
	base := filepath.Dir(r.opts.RootDir)
	paths, err := filepath.Glob(filepath.Join(base, pattern))
	r.must(err)
	for i := range paths {
		paths[i] = paths[i][len(base)+1:]
	}
	return paths
}

func newPod(name string, policy v1.RestartPolicy, edits ...func(*v1.PodSpec)) *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID("uid-" + name[:1])},
		Spec: v1.PodSpec{RestartPolicy: policy, Containers: []v1.Container{{
			Name: "main", Image: "app", TerminationMessagePath: v1.TerminationMessagePathDefault,
		}}},
	}
	for _, edit := range edits {
		edit(&pod.Spec)
	}
	return pod
}
