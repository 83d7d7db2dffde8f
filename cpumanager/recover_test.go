package cpumanager

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/statefile"
)

func TestRestartMovesNothing(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		owner := newPod("owner", "init=3", "app=2")
		r.run(newPod("gone", "app=2"), owner, sharer())
		check(t, r.end(r.m, "gone")) // A fresh choice would now differ.
		r.expect("owner/app 2,6 unlimited", "sharer/app 0-1,3,5,7")
		r.start(staticPolicy("0", optionWholeCores), sharer(), owner)
		r.expect("owner/app 2,6 unlimited", "sharer/app 0-1,3,5,7")
		r.expectEvents()
	})
}

func TestPodsFromBeforeARestartKeepTheirCPUsUntilReleased(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0,4"))
		r.run(newPod("old", "app=4"))
		r.start(staticPolicy("0,4"))
		r.expect("old/app 1-2,5-6 unlimited")

		next := newPod("next", "app=4")
		err := admit(r.m, next)
		if _, refused := errors.AsType[*nodekit.RefusalError](err); err == nil || refused {
			t.Errorf("admission gave %v, but the pod should wait", err)
		}
		if leftovers := must(r.m.ListLeftovers(t.Context())); !slices.Equal(leftovers, []types.UID{"old"}) {
			t.Errorf("leftovers are %v", leftovers)
		}
		check(t, r.end(r.m, "old"))
		r.run(next)
		r.expect("next/app 1-2,5-6 unlimited")
	})
}

func TestPolicyChange(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		owner := newPod("owner", "app=2")
		r.start(none{})
		r.run(owner, sharer())

		r.start(staticPolicy("0"), owner, sharer())
		r.expect("owner/app 1,5 unlimited", "sharer/app 0,2-4,6-7")
		r.expectEvents("owner ExclusiveCPUsAssigned: Container app now has 2 CPUs (1,5) to itself")

		// Until every container is free, the file must go on saying that some may not be.
		r.listErr = errors.New("runtime is away")
		r.start(none{})
		if saved := r.saved(); saved.policy != "static" {
			t.Errorf("saved %v", saved)
		}
		r.stop()
		r.listErr = nil
		r.start(none{}, owner, sharer())
		r.expect("owner/app 0-7 200ms", "sharer/app 0-7")
		r.expectEvents("owner ExclusiveCPUsLost: Container app moves from CPUs 1,5 to the shared ones")
		if saved := r.saved(); saved.policy != "none" || !saved.shared.IsEmpty() || len(saved.pods) > 0 {
			t.Errorf("saved %v", saved)
		}
	})
}

func TestReservationChangeKeepsWhatIsValid(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		owner := newPod("owner", "a=2", "b=2")
		r.start(staticPolicy("0,4"))
		r.run(owner)
		r.start(staticPolicy("0-1"), owner)
		r.expect("owner/a 3,7 unlimited", "owner/b 2,6 unlimited")
		r.expectEvents("owner ExclusiveCPUsMoved: Container a moves from CPUs 1,5 to 3,7")
	})
}

func TestHotplug(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		a, b := newPod("a", "app=2"), newPod("b", "app=2")
		r.start(staticPolicy("0,4"))
		r.run(a, b, sharer())

		r.plug("5")
		r.expect("a/app 1,3 unlimited", "b/app 2,6 unlimited", "sharer/app 0,4,7")
		r.expectEvents("a ExclusiveCPUsMoved: Container app moves from CPUs 1,5 to 1,3")

		r.stop()
		r.plug("3,5,7")
		r.start(staticPolicy("0,4"), a, b, sharer())
		time.Sleep(time.Minute)
		r.expect("a/app 0-1,4 200ms", "b/app 2,6 unlimited", "sharer/app 0-1,4")
		r.expectEvents(
			"a ExclusiveCPUsLost: Container app moves from CPUs 1,3 to the shared ones",
			"a ExclusiveCPUsUnavailable: spec.containers[0] (app) asks for 2 CPUs of its own, but too few are free. Free: 1 CPU (1)")

		r.plug("")
		r.expect("a/app 1,5 unlimited", "b/app 2,6 unlimited", "sharer/app 0,3-4,7")
		r.expectEvents("a ExclusiveCPUsAssigned: Container app now has 2 CPUs (1,5) to itself")
	})
}

// Its init container has probably finished, and CPUs kept for it would stand idle.
func TestPodThatMustShareHoldsNoCPUsForItsInitContainer(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		r.start(staticPolicy("0,4"))
		r.run(newPod("a", "init=4", "app=6"))
		r.plug("7")
		r.expect("a/app 0-6 600ms")
		r.plug("")
		r.expect("a/app 1-3,5-7 unlimited")
	})
}

func TestAdmissionSeesAnOfflineCPUAtOnce(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		r.start(staticPolicy("0,4"))
		r.change(func() { r.topology = without(r.topology, set("1,5")) })
		r.run(newPod("owner", "app=2"))
		r.expect("owner/app 2,6 unlimited")
	})
}

func TestLosingEverySharedCPUCostsAnOwner(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		r.start(staticPolicy("0,4"))
		r.run(newPod("a", "app=4"), newPod("b", "app=2"), sharer())
		r.plug("0,4")
		r.expect("a/app 1-2,5-6 unlimited", "b/app 3,7 200ms", "sharer/app 3,7")
	})
}

func TestDamagedStateIsRebuilt(t *testing.T) {
	for name, damage := range map[string]func(string) string{
		"empty":     func(string) string { return "" },
		"truncated": func(s string) string { return s[:len(s)/2] },
		"edited":    func(s string) string { return strings.Replace(s, `"1,5"`, `"2,6"`, 1) },
		"null":      func(string) string { return "null" },
	} {
		t.Run(name, func(t *testing.T) {
			inRig(t, func(t *testing.T, r *rig) {
				owner := newPod("owner", "app=2")
				r.start(staticPolicy("0"))
				r.run(owner, sharer())
				r.stop()
				whole := string(must(os.ReadFile(r.file)))
				check(t, os.WriteFile(r.file, []byte(damage(whole)), 0o600))
				r.start(staticPolicy("0"), owner, sharer())
				r.expect("owner/app 1,5 unlimited", "sharer/app 0,2-4,6-7")
				if now, aside := must(os.ReadFile(r.file)), must(os.ReadFile(r.file+".damaged")); string(now) != whole || string(aside) != damage(whole) {
					t.Errorf("the file is %s, and %s was set aside", now, aside)
				}
			})
		})
	}
}

func TestEditedStateWithoutChecksumIsChecked(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		check(t, os.WriteFile(r.file, []byte(`{"policyName": "static", "defaultCpuSet": "0-7", "checksum": 0,
			"entries": {"a": {"x": "3,7", "y": "3,7"}, "b": {"app": "2,7"}}}`), 0o600))
		r.containers["a/x"], r.containers["a/y"], r.containers["b/app"] = nodekit.CgroupValues{}, nodekit.CgroupValues{}, nodekit.CgroupValues{}
		r.start(staticPolicy("0,4"), newPod("a", "x=2", "y=2"), newPod("b", "app=2"))
		r.expect("a/x 3,7 unlimited", "a/y 1,5 unlimited", "b/app 2,6 unlimited")
	})
}

// Version 4 repeats the fields of version 2, so that older kubelets can read it.
func TestLaterKubeletsStateIsTakenOver(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		const fields = `"policyName":"static","defaultCpuSet":"0-2,4-6","entries":{"owner":{"app":"3,7"}}`
		check(t, os.WriteFile(r.file, fmt.Appendf(nil, `{%s,"checksum":0,"data":%q,"dataChecksum":1}`, fields, "{"+fields+"}"), 0o600))
		r.containers["owner/app"] = nodekit.CgroupValues{}
		r.start(staticPolicy("0"), newPod("owner", "app=2"))
		r.expect("owner/app 3,7 unlimited")
		r.expectEvents()
	})
}

func TestNewerStateIsLeftAlone(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		const newer = `{"policyName":"static","defaultCpuSet":"0-7","checksum":0,"podEntries":{"p":{"cpuSet":"1"}}}`
		check(t, os.WriteFile(r.file, []byte(newer), 0o600))
		r.build(staticPolicy("0"))
		for _, err := range []error{admit(r.m, newPod("p", "app=1")), r.m.Run(t.Context())} {
			if !errors.Is(err, statefile.ErrNewer) || !strings.Contains(err.Error(), r.file) {
				t.Errorf("got %v", err)
			}
		}
		if now := must(os.ReadFile(r.file)); string(now) != newer {
			t.Errorf("the file became %s", now)
		}
	})
}

// A pod may be restored in the middle of a pass, after the pass has saved.
func TestRestoredPodIsSavedBeforeItMoves(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		owner := newPod("owner", "app=2")
		r.start(staticPolicy("0"))
		r.run(owner)
		r.build(staticPolicy("0"))
		check(t, os.WriteFile(r.file, nil, 0o600))
		r.m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: owner})
		check(t, r.m.enforceAll(t.Context()))
		if got := r.saved().pods[owner.UID]["app"]; got.String() != "1,5" {
			t.Errorf("the file gives it %q", got)
		}
	})
}
