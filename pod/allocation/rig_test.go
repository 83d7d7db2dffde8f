package allocation_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/pod/allocation"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
)

// rig is an agent with the manager under test, on a fake runtime and a fake clock.
// It also plays the cgroup hook.
type rig struct {
	*testing.T
	cri   *critest.Runtime
	opts  allocation.Options
	node  atomic.Pointer[v1.Node]
	usage atomic.Int64
	pods  *store.Store
	// noResize turns resizing off at the next start.
	noResize bool
	// before and after are further hooks for the next start, on either side of the manager.
	before, after []nodekit.Hook
	control       *lifecycle.Control
	stop          func()

	mu     sync.Mutex
	writes []string
}

func withRig(t *testing.T, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, cri: critest.Start(critest.Options{Images: []string{"app"}}), pods: store.New(), stop: func() {}}
		r.opts = allocation.Options{RootDir: t.TempDir(), Cgroups: r}
		r.node.Store(&v1.Node{ObjectMeta: metav1.ObjectMeta{UID: "node"}, Status: v1.NodeStatus{Allocatable: list("cpu=4 memory=4Gi pods=5")}})
		critest.After(r.cri, func(_ context.Context, u *runtimeapi.UpdateContainerResourcesRequest) error {
			for _, c := range r.cri.Containers() {
				if c.Status.Id == u.ContainerId {
					r.note("%s=%d", c.Config.Metadata.Name, cmp.Or(u.Linux.MemoryLimitInBytes>>20, u.Linux.CpuShares))
				}
			}
			return nil
		})
		defer r.cri.Close()
		defer func() { r.stop() }()
		r.start()
		test(r)
	})
}

// start replaces the agent. The new one finds the pods as the API server would have them.
func (r *rig) start() {
	r.stop()
	old := r.pods
	r.pods = store.New(nodekit.SourceAPI)
	for s := range old.All() {
		r.pods.Put(s.Source, published(s))
	}
	r.pods.MarkSynced(nodekit.SourceAPI)
	dir, control, opts := r.opts.RootDir, new(lifecycle.Control), r.opts
	runtime, err := criruntime.New(r.cri.Client(), criruntime.Options{RootDir: dir, PodLogsDir: dir + "/logs", LogLinksDir: dir + "/links"})
	r.must(err)
	if !r.noResize {
		opts.Containers = runtime
	}
	allocator, err := allocation.New(r.node.Load, control, opts)
	r.must(err)
	statuses, _ := status.New(nil, status.Options{Store: r.pods})
	r.control = control
	hooks := slices.Concat(r.before, []nodekit.Hook{allocator, runtime, r}, r.after)
	manager, err := lifecycle.New(r.pods, runtime, statuses, lifecycle.Options{Hooks: hooks, Control: control})
	r.must(err)
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	for _, run := range []func(context.Context) error{allocator.Run, statuses.Run, manager.Run} {
		running.Go(func() { r.must(run(ctx)) })
	}
	r.stop = func() { cancel(); running.Wait() }
	advance(0)
}

func published(s *nodekit.PodSnapshot) *v1.Pod {
	pod := s.Pod.DeepCopy()
	pod.Status = *cmp.Or(s.Status, &pod.Status)
	return pod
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

func (r *rig) note(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.writes = append(r.writes, fmt.Sprintf(format, args...))
}

func (r *rig) takeWrites() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer func() { r.writes = nil }()
	return strings.Join(r.writes, " ")
}

func (*rig) HookName() string { return "cgroup" }

func (*rig) ConfigureCgroup(_ context.Context, args nodekit.CgroupArgs) error {
	args.Values.CPUShares = args.Container.Resources.Requests.Cpu().MilliValue() * 1024 / 1000
	limits := podspec.Limits(args.Pod, args.Container)
	args.Values.MemoryLimit = limits.Memory().Value()
	if shared := args.Pod.Spec.Resources; shared != nil {
		args.Values.MemoryLimit = cmp.Or(args.Values.MemoryLimit, shared.Limits.Memory().Value())
	}
	return nil
}

func (*rig) ConfigureSandbox(_ context.Context, args nodekit.SandboxArgs) error {
	args.Options.Resources, args.Options.Overhead = &nodekit.CgroupValues{}, &nodekit.CgroupValues{MemoryLimit: 1 << 20}
	for _, c := range args.Pod.Spec.Containers {
		args.Options.Resources.MemoryLimit += c.Resources.Limits.Memory().Value()
	}
	return nil
}

func (r *rig) GrowPod(_ context.Context, _ *v1.Pod, name v1.ResourceName) error {
	r.note("grow-%s", name)
	return nil
}

func (r *rig) ShrinkPod(_ context.Context, _ *v1.Pod, name v1.ResourceName) error {
	r.note("shrink-%s", name)
	return nil
}

func (r *rig) ContainerMemoryUsage(*v1.Pod, nodekit.ContainerID) (int64, error) {
	return r.usage.Load(), nil
}

func list(text string) v1.ResourceList {
	amounts := v1.ResourceList{}
	for pair := range strings.FieldsSeq(text) {
		name, amount, _ := strings.Cut(pair, "=")
		amounts[v1.ResourceName(name)] = resource.MustParse(amount)
	}
	return amounts
}

// asking requests the amounts, and limits memory alone.
func asking(text string) v1.ResourceRequirements {
	asked := v1.ResourceRequirements{Requests: list(text)}
	if memory, ok := asked.Requests[v1.ResourceMemory]; ok {
		asked.Limits = v1.ResourceList{v1.ResourceMemory: memory}
	}
	return asked
}

// newPod has containers named a, b and so on.
func newPod(name string, resources ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name), Generation: 1}}
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	for i, text := range resources {
		pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: string(rune('a' + i)), Image: "app", Resources: asking(text)})
	}
	return pod
}

func (r *rig) create(pods ...*v1.Pod) {
	for _, pod := range pods {
		r.pods.Put(nodekit.SourceAPI, pod)
		advance(2 * time.Second)
	}
}

func (r *rig) resize(uid types.UID, resources ...string) {
	pod := published(r.pods.Get(uid))
	pod.Generation++
	for i, text := range resources {
		pod.Spec.Containers[i].Resources = asking(text)
	}
	r.pods.Put(nodekit.SourceAPI, pod)
	advance(0)
}

// want checks a pod's phase and reason, its resize conditions, and for each running
// container the CPU allocated, the CPU in force, the memory limit in force and the restarts.
func (r *rig) want(uid types.UID, want string) {
	r.Helper()
	s := r.pods.Get(uid).Status
	if s == nil {
		s = &v1.PodStatus{Phase: "Unseen"}
	}
	words := []string{string(s.Phase), s.Reason}
	for _, c := range s.Conditions {
		if kind, ok := strings.CutPrefix(string(c.Type), "PodResize"); ok {
			words = append(words, kind, c.Reason)
		}
	}
	for _, c := range s.ContainerStatuses {
		if c.State.Running != nil {
			words = append(words, fmt.Sprintf("%s/%s/%s#%d", c.AllocatedResources.Cpu(), c.Resources.Requests.Cpu(), c.Resources.Limits.Memory(), c.RestartCount))
		}
	}
	if got := strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == "" }), " "); got != want {
		r.Errorf("%s is %q, want %q (%s)", uid, got, want, s.Message)
	}
}
