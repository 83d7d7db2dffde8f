package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstore"
)

// door is an admission with one hook, on a store that counts its reads.
type door struct {
	*podstore.Store
	admission admission
	decide    func() error
	reads     int
}

func newDoor() *door {
	d := &door{Store: podstore.New(), decide: func() error { return nil }}
	d.admission.init(d, &hooks{admitters: chain[nodekit.Admitter]{hooks: []link[nodekit.Admitter]{{hook: d}}}}, func(types.UID) {})
	return d
}

func (d *door) Get(uid types.UID) *nodekit.PodSnapshot {
	d.reads++
	return d.Store.Get(uid)
}

func (d *door) AdmitPod(context.Context, nodekit.AdmitArgs) error { return d.decide() }

func (d *door) knock(uid types.UID) error {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}
	d.Put(nodekit.SourceAPI, pod)
	return d.admission.admit(context.Background(), pod)
}

func TestAdmissionReadsNoOtherPod(t *testing.T) {
	d := newDoor()
	for i := range 100 {
		if err := d.knock(types.UID(fmt.Sprint(i))); err != nil || d.reads > 0 {
			t.Fatalf("admitting pod %d: %d reads of the store, error %v", i, d.reads, err)
		}
	}
}

func TestPodThatLeavesDuringARefusalEarnsAnotherTry(t *testing.T) {
	d := newDoor()
	if err := d.knock("old"); err != nil {
		t.Fatal(err)
	}
	d.Remove("old")
	d.decide = func() error {
		d.decide = func() error { return nil }
		return errors.Join(&nodekit.RefusalError{Reason: "OutOfpods"}, d.admission.release(t.Context(), "old"))
	}
	if err := d.knock("new"); isRefusal(err) {
		t.Fatalf("the pod is refused: %v", err)
	}
	if err := d.knock("new"); err != nil {
		t.Errorf("on the second try: %v", err)
	}
}
