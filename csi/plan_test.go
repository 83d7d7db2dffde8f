package csi

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"
)

// planModel plays the worker, and keeps apart from the planner's state what the driver may really have done.
type planModel struct {
	volumeState
	facts
	exclusive bool

	attachedOnce, mayBeStaged, surelyStaged bool
	stagedLabel                             string
	mayBePublished                          map[*publication]bool
	released                                bool
}

// TestPlan lets pods come and go while any step may fail. No step may be out of order, and
// once failures end, each pod must get the volume or have a rival to wait for.
func TestPlan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		flip := func(name string) bool { return rapid.Bool().Draw(t, name) }
		m := &planModel{exclusive: flip("exclusive"), mayBePublished: map[*publication]bool{}}
		m.staged, m.now, m.recovered = undone, time.Unix(1, 0), true
		m.driver = offer{true, true, flip("attaches"), flip("stages"), flip("expands"), flip("republishes"), flip("labels")}

		for range rapid.IntRange(0, 80).Draw(t, "events") {
			switch event := rapid.IntRange(0, 9).Draw(t, "event"); {
			case event == 0 || m.released:
				m.addPod(rapid.SampledFrom([]string{"", "red", "blue"}).Draw(t, "label"))
			case event == 1 && len(m.publications) > 0:
				m.publications[rapid.IntRange(0, len(m.publications)-1).Draw(t, "pod")].intent = unwanted
			case event == 2:
				m.driver.present = flip("present")
			case event == 3:
				m.now = m.now.Add(time.Minute)
			default:
				failed := errors.New("made up")
				m.step(t, rapid.SampledFrom([]outcome{{}, {}, {err: failed}, withoutEffect(failed)}).Draw(t, "outcome"))
			}
		}

		m.settle(t)
		for _, p := range m.publications {
			mayWait := len(m.mayBePublished) > 0 && (m.exclusive || m.labelFor(p, m.driver) != m.label)
			if p.intent != wanted || (!p.isUsable() && !mayWait) {
				t.Fatalf("it has settled with %+v", p)
			}
			p.intent = unwanted
		}
		if m.settle(t); !m.released {
			t.Fatal("the volume is never released")
		}
	})
}

func (m *planModel) addPod(label string) {
	s := &source{exclusive: m.exclusive, label: label, claim: types.NamespacedName{Name: "claim"}}
	m.publications = append(m.publications, &publication{intent: wanted, published: undone, source: s})
	m.attached, m.released = false, false
}

func (m *planModel) settle(t *rapid.T) {
	m.driver.present, m.now = true, m.now.Add(time.Hour)
	for steps := 0; m.step(t, outcome{}); steps++ {
		if steps > 500 {
			t.Fatal("the planner spins")
		}
	}
}

// step reports whether there is more to do at once.
func (m *planModel) step(t *rapid.T, o outcome) bool {
	m.dropFinished()
	a, wakeAt := plan(&m.volumeState, m.facts)
	if !wakeAt.IsZero() && !wakeAt.After(m.now) {
		t.Fatalf("it wakes at %v, which has passed", wakeAt)
	}
	before := m.begin(a, m.driver)
	if err := m.check(a); err != nil {
		t.Fatalf("%s: %v", a.step, err)
	}
	switch {
	case a.step == nothing:
		return false
	case a.step == release:
		m.released, m.attachedOnce = true, false
		return false
	case o.err == nil:
		m.succeed(a, m.driver, before, m.now.Add(time.Minute))
	default:
		m.fail(a, before, o, m.now)
	}
	m.apply(a, o)
	return true
}

func (m *planModel) check(a action) error {
	mounts := a.step == stage || a.step == publish
	hasRival := slices.ContainsFunc(m.publications, func(p *publication) bool { return p != a.publication && m.mayBePublished[p] })
	switch {
	case a.step == nothing:
		return nil
	case a.step != release && !m.driver.present:
		return errors.New("the driver is absent")
	case mounts && m.driver.attaches && !m.attachedOnce:
		return errors.New("it is not attached")
	case mounts && (m.mayBeStaged || hasRival) && m.label != m.stagedLabel:
		return fmt.Errorf("it may be mounted with context %q", m.stagedLabel)
	case a.step == publish && m.driver.stages && !m.surelyStaged:
		return errors.New("it may not be staged")
	case a.step == publish && m.exclusive && hasRival:
		return errors.New("another pod may have it")
	case (a.step == unstage || a.step == release) && len(m.mayBePublished) > 0:
		return errors.New("it may be published")
	case a.step == release && m.mayBeStaged:
		return errors.New("it may be staged")
	default:
		return nil
	}
}

func (m *planModel) apply(a action, o outcome) {
	worked := o.err == nil
	switch {
	case a.step == attach && worked:
		m.attachedOnce = true
	case a.step == stage && !o.hadNoEffect:
		m.mayBeStaged, m.surelyStaged, m.stagedLabel = true, worked, m.label
	case a.step == publish && !o.hadNoEffect:
		m.mayBePublished[a.publication], m.stagedLabel = true, m.label
	case a.step == unpublish && worked:
		delete(m.mayBePublished, a.publication)
	case a.step == unstage:
		m.mayBeStaged, m.surelyStaged = m.mayBeStaged && !worked, false
	}
}
