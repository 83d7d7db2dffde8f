package allocation_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/criruntime"
)

// stopTime is how long the containers in these tests take to stop.
const stopTime = 50 * time.Second

// longEnough is time for many retries, and for a victim to stop after them.
const longEnough = 3 * stopTime

// admitter is a vendor's hook that keeps no account.
type admitter func(nodekit.AdmitArgs) error

func (admitter) HookName() string { return "vendor" }

func (a admitter) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error { return a(args) }

var refusesUnowned = admitter(func(args nodekit.AdmitArgs) error {
	if args.Pod.Labels["unowned"] != "" {
		return &nodekit.RefusalError{Reason: "Unowned", Message: "no team"}
	}
	return nil
})

// oneLicence allows one pod with the label at a time, going by the active pods.
var oneLicence = admitter(func(args nodekit.AdmitArgs) error {
	for other := range args.Active {
		if args.Pod.Labels["licence"] != "" && other.Labels["licence"] != "" {
			return &nodekit.RefusalError{Reason: "Unlicensed", Message: "the licence is in use"}
		}
	}
	return nil
})

// dongle is a vendor's hook that gives its one device to a pod with the label.
type dongle struct {
	mu     sync.Mutex
	holder types.UID
}

func (*dongle) HookName() string { return "dongle" }

func (d *dongle) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if args.Pod.Labels["dongle"] == "" {
		return nil
	}
	if d.holder != "" {
		return &nodekit.RefusalError{Reason: "NoDongle", Message: "the dongle is taken"}
	}
	d.holder = args.Pod.UID
	return nil
}

func (d *dongle) ReleasePod(_ context.Context, args nodekit.EndArgs) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.holder == args.UID {
		d.holder = ""
	}
	return nil
}

// withHooks runs a test on a node with four assignable CPUs, two to a core, and
// pods that are slow to stop. It does so twice: with the other hooks before the
// manager, and after it.
func withHooks(t *testing.T, cpuOption string, test func(*rig), vendors ...nodekit.Hook) {
	t.Helper()
	for _, position := range []string{"before", "after"} {
		t.Run(position, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.cri.SetBehavior(func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) critest.Behavior {
					return critest.Behavior{StopDelay: stopTime}
				})
				guard, err := compat.New(compat.Options{})
				r.must(err)
				hooks := append([]nodekit.Hook{r.cpuManager(cpuOption), guard, refusesUnowned, oneLicence, &dongle{}}, vendors...)
				if position == "before" {
					r.before = hooks
				} else {
					r.after = hooks
				}
				r.start()
				test(r)
			})
		})
	}
}

const (
	wholeCores = "full-pcpus-only"
	strict     = "strict-cpu-reservation"
)

func (r *rig) cpuManager(option string) *cpumanager.Manager {
	var cpus []cpumanager.CPU
	for id := range 6 {
		cpus = append(cpus, cpumanager.CPU{ID: id, Core: id / 2})
	}
	policy, err := cpumanager.NewPolicy(cpumanager.PolicyConfig{Name: "static", ReservedCPUs: cpuset.New(0, 1), Options: map[string]string{option: "true"}})
	r.must(err)
	dir := r.opts.RootDir
	runtime, err := criruntime.New(r.cri.Client(), criruntime.Options{RootDir: dir, PodLogsDir: dir + "/logs", LogLinksDir: dir + "/links"})
	r.must(err)
	manager, err := cpumanager.New(policy, runtime, cpumanager.Options{Topology: func() (*cpumanager.Topology, error) { return cpumanager.NewTopology(cpus) }})
	r.must(err)
	return manager
}

type edit = func(*v1.Pod)

func podWith(name, cpu string, edits ...edit) *v1.Pod {
	pod := newPod(name, "cpu="+cpu)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(600))
	for _, edit := range edits {
		edit(pod)
	}
	return pod
}

func critical(pod *v1.Pod) { pod.Spec.Priority = new(int32(2_000_000_000)) }

func mostCritical(pod *v1.Pod) { pod.Spec.Priority = new(int32(2_000_001_000)) }

func guaranteed(pod *v1.Pod) {
	resources := &pod.Spec.Containers[0].Resources
	resources.Requests[v1.ResourceMemory] = list("memory=1Mi")[v1.ResourceMemory]
	resources.Limits = resources.Requests
}

func labelled(key string) edit {
	return func(pod *v1.Pod) { pod.Labels = map[string]string{key: "yes"} }
}

func hostPort(port int32) edit {
	return func(pod *v1.Pod) { pod.Spec.Containers[0].Ports = []v1.ContainerPort{{HostPort: port}} }
}

func choosy(pod *v1.Pod) { pod.Spec.NodeSelector = map[string]string{"disk": "ssd"} }

func forbiddenSysctl(pod *v1.Pod) {
	pod.Spec.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "kernel.msgmax", Value: "1"}}}
}

func (r *rig) delete(uid types.UID) {
	pod := published(r.pods.Get(uid))
	pod.DeletionTimestamp = new(metav1.Now())
	r.pods.Put(nodekit.SourceAPI, pod)
	advance(0)
}

// wantPhases checks pods' phases, each followed by its reason if it has one.
func (r *rig) wantPhases(want map[types.UID]string) {
	r.Helper()
	for uid, want := range want {
		got, message := "Pending", ""
		if s := r.pods.Get(uid).Status; s != nil {
			got, message = string(s.Phase), s.Message
			if s.Reason != "" {
				got += " " + s.Reason
			}
		}
		if got != want {
			r.Errorf("%s is %q, want %q (%s)", uid, got, want, message)
		}
	}
}

func TestNoPreemptionForAPodThatIsRefused(t *testing.T) {
	for reason, pod := range map[string]*v1.Pod{
		"SysctlForbidden":   podWith("new", "3", forbiddenSysctl),
		"Unsupported":       podWith("new", "3", func(pod *v1.Pod) { pod.Spec.HostUsers = new(false) }),
		"Unowned":           podWith("new", "3", labelled("unowned")),
		"NoDongle":          podWith("new", "3", labelled("dongle")),
		"NodePorts":         podWith("new", "3", hostPort(80)),
		"NodeAffinity":      podWith("new", "3", choosy),
		"SMTAlignmentError": podWith("new", "3", guaranteed),
		"AppArmor": podWith("new", "3", func(pod *v1.Pod) {
			pod.Spec.SecurityContext = &v1.PodSecurityContext{AppArmorProfile: &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost}}
		}),
	} {
		critical(pod)
		t.Run(reason, func(t *testing.T) {
			withHooks(t, wholeCores, func(r *rig) {
				r.create(podWith("large", "3", hostPort(80)), podWith("small", "0", labelled("dongle")), pod)
				r.wantPhases(map[types.UID]string{"new": "Failed " + reason})
				advance(longEnough)
				r.wantPhases(map[types.UID]string{"large": "Running", "small": "Running"})
			})
		})
	}
}

func TestNoPreemptionWhileAHookIsUndecided(t *testing.T) {
	var undecided atomic.Bool
	hesitant := admitter(func(nodekit.AdmitArgs) error {
		if undecided.Load() {
			return errors.New("the licence server is away")
		}
		return nil
	})
	withHooks(t, wholeCores, func(r *rig) {
		r.create(podWith("victim", "3"))
		undecided.Store(true)
		r.create(podWith("new", "3", critical))
		advance(longEnough)
		r.wantPhases(map[types.UID]string{"victim": "Running", "new": "Pending"})
		undecided.Store(false)
		advance(longEnough)
		r.wantPhases(map[types.UID]string{"victim": "Failed Preempting", "new": "Running"})
	}, hesitant)
}

func TestPreemptorGetsItsVictimsCPUsAndNoMore(t *testing.T) {
	withHooks(t, wholeCores, func(r *rig) {
		r.create(podWith("1", "2", guaranteed), podWith("2", "2", guaranteed), podWith("new", "2", guaranteed, critical))
		advance(stopTime - 2*time.Second)
		r.wantPhases(map[types.UID]string{"1": "Failed Preempting", "new": "Running"})
		advance(longEnough)
		r.wantPhases(map[types.UID]string{"2": "Running"})
	})
}

// Each newcomer would leave the preemptor with nothing to show for its victim.
func TestRoomIsKeptForAPreemptor(t *testing.T) {
	for reason, test := range map[string]struct {
		asks     edit
		newcomer *v1.Pod
	}{
		"OutOfcpu":                 {func(*v1.Pod) {}, podWith("newcomer", "1001m")},
		"NodePorts":                {hostPort(80), podWith("newcomer", "0", hostPort(80))},
		"Unlicensed":               {labelled("licence"), podWith("newcomer", "0", labelled("licence"))},
		"NoDongle":                 {labelled("dongle"), podWith("newcomer", "0", labelled("dongle"))},
		"UnexpectedAdmissionError": {guaranteed, podWith("newcomer", "1", guaranteed)},
	} {
		t.Run(reason, func(t *testing.T) {
			withHooks(t, strict, func(r *rig) {
				r.create(podWith("victim", "2"), podWith("new", "3", critical, test.asks), test.newcomer, podWith("modest", "1"))
				r.wantPhases(map[types.UID]string{"newcomer": "Failed " + reason, "modest": "Running"})
				advance(longEnough)
				r.wantPhases(map[types.UID]string{"victim": "Failed Preempting", "new": "Running", "modest": "Running"})
			})
		})
	}
}

func TestResizeTakesNothingFromAPreemptorThatIsPutOff(t *testing.T) {
	var undecided atomic.Bool
	hesitant := admitter(func(nodekit.AdmitArgs) error {
		if undecided.Load() {
			return errors.New("the licence server is away")
		}
		return nil
	})
	withHooks(t, wholeCores, func(r *rig) {
		r.create(podWith("victim", "3"), podWith("growing", "1"), podWith("new", "3", critical))
		r.resize("growing", "cpu=2")
		undecided.Store(true)
		advance(longEnough)
		undecided.Store(false)
		advance(longEnough)
		r.wantPhases(map[types.UID]string{"new": "Running"})
		r.want("growing", "Running Pending Deferred 1/1/0#0")
	}, hesitant)
}

func TestDeletedPreemptorFreesWhatItHeld(t *testing.T) {
	withHooks(t, wholeCores, func(r *rig) {
		r.create(podWith("victim", "2"), podWith("growing", "500m"), podWith("new", "3", critical, labelled("dongle"), hostPort(80)))
		r.resize("growing", "cpu=1")
		r.delete("new")
		r.want("growing", "Running 1/1/0#0")
		r.create(podWith("next", "3", labelled("dongle"), hostPort(80)))
		advance(stopTime)
		r.wantPhases(map[types.UID]string{"next": "Running"})
	})
}

func TestTwoPreemptors(t *testing.T) {
	t.Run("each has its own victim", func(t *testing.T) {
		withHooks(t, wholeCores, func(r *rig) {
			r.create(podWith("1", "1300m"), podWith("2", "1300m"), podWith("3", "1300m"), podWith("a", "1300m", critical), podWith("b", "1300m", critical))
			advance(longEnough)
			r.wantPhases(map[types.UID]string{"1": "Failed Preempting", "2": "Failed Preempting", "3": "Running", "a": "Running", "b": "Running"})
		})
	})
	t.Run("the higher takes the place of the lower", func(t *testing.T) {
		withHooks(t, wholeCores, func(r *rig) {
			r.create(podWith("victim", "3"), podWith("low", "3", critical), podWith("high", "3", mostCritical))
			advance(longEnough)
			r.wantPhases(map[types.UID]string{"victim": "Failed Preempting", "low": "Failed Preempting", "high": "Running"})
		})
	})
}

func TestWaitOnlyForWhatALeavingPodFrees(t *testing.T) {
	const waits = ""
	for name, test := range map[string]struct {
		pod    *v1.Pod
		reason string
	}{
		"selector":            {podWith("new", "2", choosy), "NodeAffinity"},
		"too large":           {podWith("new", "3001m"), "OutOfcpu"},
		"port that stays":     {podWith("new", "2", hostPort(81)), "NodePorts"},
		"sysctl":              {podWith("new", "2", forbiddenSysctl), "SysctlForbidden"},
		"vendor":              {podWith("new", "0", labelled("unowned")), "Unowned"},
		"half a core":         {podWith("new", "1", guaranteed), "SMTAlignmentError"},
		"cpu":                 {podWith("new", "3"), waits},
		"cpu, and critical":   {podWith("new", "2", critical), waits},
		"exclusive CPUs":      {podWith("new", "2", guaranteed), waits},
		"port that is freed":  {podWith("new", "0", hostPort(80)), waits},
		"licence":             {podWith("new", "0", labelled("licence")), waits},
		"a vendor's reserved": {podWith("new", "0", labelled("dongle")), waits},
	} {
		t.Run(name, func(t *testing.T) {
			withHooks(t, wholeCores, func(r *rig) {
				leaving := podWith("leaving", "2", guaranteed, hostPort(80))
				leaving.Labels = map[string]string{"licence": "yes", "dongle": "yes"}
				r.pods.Put(nodekit.SourceFile, leaving)
				r.create(podWith("staying", "1", hostPort(81)))
				r.pods.Remove("leaving")
				r.create(test.pod)
				if test.reason != waits {
					r.wantPhases(map[types.UID]string{"new": "Failed " + test.reason})
					return
				}
				advance(stopTime - 3*time.Second)
				r.wantPhases(map[types.UID]string{"new": "Pending"})
				advance(time.Second)
				r.wantPhases(map[types.UID]string{"new": "Running", "staying": "Running"})
			})
		})
	}
}

func TestNoPreemptionForWhatAnEndingPodFrees(t *testing.T) {
	for how, end := range map[string]func(*rig){
		"deleted": func(r *rig) { r.delete("ending") },
		"evicted": func(r *rig) {
			go func() {
				_ = r.control.EndPod(r.Context(), "ending", nodekit.Termination{Reason: "Evicted", Grace: time.Hour})
			}()
			advance(0)
		},
	} {
		t.Run(how, func(t *testing.T) {
			withHooks(t, wholeCores, func(r *rig) {
				r.create(podWith("bystander", "2"), podWith("ending", "2", guaranteed))
				end(r)
				r.create(podWith("new", "2", critical))
				advance(longEnough)
				r.wantPhases(map[types.UID]string{"bystander": "Running", "new": "Running"})
			})
		})
	}
}
