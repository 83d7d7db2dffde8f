package claims

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestOneCallForEachDriverAndNoneTwice(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a", "nic:n0:b")
	r.claim("y", "gpu:g1:a")
	first, second := r.newPod("first", "x", "y", "x"), r.newPod("second", "y")
	check.Must(t, r.preparePod(first))
	r.expectCalls("gpu prepare x y", "nic prepare x")
	r.expectDevices(first, "cdi=g0", "cdi=n0", "cdi=g1")

	r.absent["gpu"] = true
	check.Must(t, r.preparePod(first))
	check.Must(t, r.preparePod(second))
	r.expectCalls()
	r.absent["gpu"] = false

	clear(r.objects) // The rest needs no API server.
	check.Must(t, r.release("first"))
	r.expectCalls("gpu unprepare x", "nic unprepare x")
	r.expectDevices(second, "cdi=g1")
	check.Must(t, r.release("second"))
	check.Must(t, r.release("second"))
	r.expectCalls("gpu unprepare y")
	r.expectNothingLeft()
}

// journal is an observer that notes each call to a driver.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (*journal) Begin(ctx context.Context, _ nodekit.Operation) context.Context { return ctx }

func (j *journal) End(_ context.Context, op nodekit.Operation, _ nodekit.OperationResult) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if op.Kind == nodekit.OperationDRA {
		j.lines = append(j.lines, op.Provider+" "+op.Name)
	}
}

func TestCallsAreObservedAndClaimsCounted(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a", "nic:n0:b")
	r.claim("y", "gpu:g1:a")
	var j journal
	check.Must(t, observe.Do(t.Context(), &j, nodekit.Operation{Kind: nodekit.OperationHook}, func(ctx context.Context) error {
		return r.PreparePod(ctx, nodekit.PodArgs{Pod: r.newPod("pod", "x", "y")})
	}))
	slices.Sort(j.lines)
	equal(t, "calls", j.lines, []string{"gpu NodePrepareResources", "nic NodePrepareResources"})
	all, byDriver := r.CountClaims()
	equal(t, "claims", []int{all, byDriver["gpu"], byDriver["nic"]}, []int{2, 2, 1})
}

func TestChecksComeBeforeAnyEffect(t *testing.T) {
	fromTemplate := func(pod *v1.Pod) {
		pod.Spec.ResourceClaims[1] = v1.PodResourceClaim{Name: "c1", ResourceClaimTemplateName: new("template")}
	}
	for want, spoil := range map[string]func(*rig, *v1.Pod, *resourcev1.ResourceClaim){
		"reading ResourceClaim bad: not found": func(r *rig, _ *v1.Pod, _ *resourcev1.ResourceClaim) { delete(r.objects, "bad") },
		"bad is not allocated":                 func(_ *rig, _ *v1.Pod, c *resourcev1.ResourceClaim) { c.Status.Allocation = nil },
		"bad is not reserved":                  func(_ *rig, _ *v1.Pod, c *resourcev1.ResourceClaim) { c.Status.ReservedFor[0].UID = "other" },
		"nic is absent":                        func(r *rig, _ *v1.Pod, _ *resourcev1.ResourceClaim) { r.absent["nic"] = true },
		"not created yet":                      func(_ *rig, p *v1.Pod, _ *resourcev1.ResourceClaim) { fromTemplate(p) },
		"Pod is not owner": func(_ *rig, p *v1.Pod, _ *resourcev1.ResourceClaim) {
			fromTemplate(p)
			p.Status.ResourceClaimStatuses = []v1.PodResourceClaimStatus{{Name: "c1", ResourceClaimName: new("bad")}}
		},
		"recording claims": func(r *rig, _ *v1.Pod, _ *resourcev1.ResourceClaim) {
			check.Must(t, os.MkdirAll(filepath.Join(r.root, "dra_manager_state", "in the way"), 0o700))
		},
	} {
		r := newRig(t)
		r.claim("good", "gpu:g0:a")
		bad := r.claim("bad", "nic:n0:a")
		pod := r.newPod("pod", "good", "bad")
		spoil(r, pod, bad)
		err := r.preparePod(pod)
		fails(t, err, want)
		if wait, ok := errors.AsType[*nodekit.WaitError](err); !ok || wait.Reason != "FailedPrepareDynamicResources" {
			t.Errorf("%s: the error is %#v", want, err)
		}
		_, err = r.cdiDevices(pod)
		fails(t, err, "is not prepared")
		check.Must(t, r.release("pod"))
		r.expectCalls()
	}
}

func TestBadRepliesFailTheAttempt(t *testing.T) {
	type reply = map[string]*drav1.NodePrepareResourceResponse
	for want, test := range map[string]struct {
		tamper func(reply)
		retry  string
	}{
		"ResourceClaim y: on fire":      {func(r reply) { r["y"].Error = "on fire" }, "gpu prepare y"},
		"no answer for ResourceClaim y": {func(r reply) { delete(r, "y") }, "gpu prepare y"},
		`claim UID "z"`:                 {func(r reply) { r["z"] = nil }, "gpu prepare x y"},
	} {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		r.claim("y", "gpu:g1:a")
		pod := r.newPod("pod", "x", "y")
		r.tamper = test.tamper
		fails(t, r.preparePod(pod), want)
		r.expectCalls("gpu prepare x y")
		r.tamper = nil
		check.Must(t, r.preparePod(pod))
		r.expectCalls(test.retry)
		r.expectDevices(pod, "cdi=g0", "cdi=g1")
	}
}

func TestFailedPrepareIsStillUnprepared(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a")
	r.during = func(context.Context, string) error { return errors.New("connection lost") }
	fails(t, r.preparePod(r.newPod("pod", "x")), "DRA driver gpu: NodePrepareResources: connection lost")
	fails(t, r.release("pod"), "NodeUnprepareResources: connection lost")
	r.during = nil
	check.Must(t, r.release("pod"))
	r.expectCalls("gpu prepare x", "gpu unprepare x", "gpu unprepare x")
	r.expectNothingLeft()
}

func TestPodIsWokenWhenItsDriverComes(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a")
	r.absent["gpu"] = true
	fails(t, r.preparePod(r.newPod("pod", "x")), "gpu is absent")
	r.observer("nic")
	r.expectWoken()
	r.observer("gpu")
	r.expectWoken("pod")
}

func TestSuccessorOfTheSameNameWaits(t *testing.T) {
	for _, test := range []struct{ uid, device string }{{"x2", "g0"}, {"x", "g1"}} {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		check.Must(t, r.preparePod(r.newPod("old", "x")))
		r.claim("x", "gpu:"+test.device+":a").UID = types.UID(test.uid)
		pod := r.newPod("new", "x")
		fails(t, r.preparePod(pod), "the earlier one (UID x) is not yet unprepared")
		check.Must(t, r.release("old"))
		r.expectWoken("new")
		r.expectCalls("gpu prepare x", "gpu unprepare x")
		check.Must(t, r.preparePod(pod))
		r.expectCalls("gpu prepare " + test.uid)
		r.expectDevices(pod, "cdi="+test.device)
	}
}

func TestContainersGetOnlyWhatTheyName(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a", "gpu:g1:b/small", "gpu:common:")
	extended := r.claim("extended", "gpu:e0:r0", "gpu:e1:r1")
	pod := r.newPod("pod", "x", "extended")
	extended.OwnerReferences = []metav1.OwnerReference{{UID: pod.UID, Controller: new(true)}}
	pod.Spec.ResourceClaims[1] = v1.PodResourceClaim{Name: "unneeded", ResourceClaimTemplateName: new("template")}
	pod.Status.ResourceClaimStatuses = []v1.PodResourceClaimStatus{{Name: "unneeded"}}
	pod.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{
		ResourceClaimName: "extended", RequestMappings: []v1.ContainerExtendedResourceRequest{{ContainerName: "asks", RequestName: "r1"}},
	}
	check.Must(t, r.preparePod(pod))
	for _, test := range []struct {
		container string
		claims    []v1.ResourceClaim
		want      []string
	}{
		{"main", nil, nil},
		{"main", []v1.ResourceClaim{{Name: "unneeded"}}, nil},
		{"main", []v1.ResourceClaim{{Name: "c0"}}, []string{"cdi=g0", "cdi=g1", "cdi=common"}},
		{"main", []v1.ResourceClaim{{Name: "c0", Request: "b"}}, []string{"cdi=g1", "cdi=common"}},
		{"main", []v1.ResourceClaim{{Name: "c0", Request: "a"}, {Name: "c0", Request: "b"}}, []string{"cdi=g0", "cdi=g1", "cdi=common"}},
		{"asks", nil, []string{"cdi=e1"}},
	} {
		pod.Spec.Containers[0] = v1.Container{Name: test.container, Resources: v1.ResourceRequirements{Claims: test.claims}}
		r.expectDevices(pod, test.want...)
		var shown []string
		for _, claim := range r.DynamicResources(pod, &pod.Spec.Containers[0]) {
			for _, device := range claim.GetClaimResources() {
				shown = append(shown, device.GetCdiDevices()[0].GetName())
			}
		}
		equal(t, "devices in the PodResources API", shown, test.want)
	}
}

func TestUnsupportedPodsAreRefused(t *testing.T) {
	r := newRig(t)
	r.claim("x")
	admit := func(edit func(*v1.Pod)) error {
		pod := r.newPod("pod", "x")
		edit(pod)
		err := r.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: pod})
		if _, refused := errors.AsType[*nodekit.RefusalError](err); err != nil && !refused {
			t.Errorf("%v is no refusal", err)
		}
		return err
	}
	check.Must(t, admit(func(*v1.Pod) {}))
	fails(t, admit(func(p *v1.Pod) { p.Spec.ResourceClaims[0].ResourceClaimName = nil }), "spec.resourceClaims[0]")
	check.Must(t, admit(func(p *v1.Pod) {
		p.Status.NodeAllocatableResourceClaimStatuses = make([]v1.NodeAllocatableResourceClaimStatus, 1)
	}))
	r.get = nil
	fails(t, admit(func(*v1.Pod) {}), "no API server")
	check.Must(t, admit(func(p *v1.Pod) { p.Spec.ResourceClaims = nil }))
}

func TestCheckFindsWhatIsNotSupportedAndChangesNothing(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a")
	pod := r.newPod("pod", "x")
	check.Must(t, r.Check(t.Context(), pod))
	r.expectCalls()
	r.expectNothingLeft()

	check.Must(t, r.preparePod(pod))
	r.restart()
	r.opts.CheckCDI = func(context.Context) error { return errors.New("too old") }
	fails(t, r.Check(t.Context(), pod), "cdi=g0: too old")
}
