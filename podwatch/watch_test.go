package podwatch_test

import (
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"weak"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/podstore"
	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// watch begins a watch in a bubble, and returns a function that requires exactly the given events.
// While stall is open, the reader is stuck in its Synced event.
func watch(t *testing.T, b *podwatch.Broadcaster, filter func(*v1.Pod) bool, stall <-chan struct{}) (expect func(...string)) {
	events := make(chan string, 100)
	go func() {
		for event := range b.Watch(t.Context(), filter) {
			if events <- describe(event); stall != nil && event.Type == podwatch.Synced {
				<-stall
			}
		}
		events <- "end"
	}()
	return func(want ...string) {
		t.Helper()
		synctest.Wait()
		var got []string
		for len(events) > 0 {
			got = append(got, <-events)
		}
		check.Equal(t, "events", got, want)
	}
}

func TestEventsOfOneLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := podstore.New(api)
		store.Put(api, newPod("b", 1))
		b, stop := start(t, podwatch.Options{Store: store})
		expect := watch(t, b, nil, nil)
		store.Put(api, newPod("a", 1))
		expect()
		store.MarkSynced(api)
		expect("ADDED a 0/1", "ADDED b 0/1", synced)

		store.SetStatus("a", observed(1))
		expect("MODIFIED a 1/1")
		store.Put(api, newPod("a", 2)) // The source's status is behind the node's.
		expect("MODIFIED a 1/2")
		store.SetStatus("a", observed(2))
		expect("MODIFIED a 2/2")

		echo := newPod("a", 2)
		echo.ResourceVersion, echo.Status = "9", *observed(2)
		store.Put(api, echo)
		store.SetStatus("a", observed(2))
		store.Remove("a")
		expect()
		store.Forget("a")
		expect("DELETED a 2/2")
		stop()
		expect("end")
	})
}

func TestStalledWatcherGetsTheLatestAndDelaysNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, _ := start(t, podwatch.Options{})
		check.Must(t, b.Put(newPod("busy", 1)))
		check.Must(t, b.Put(newPod("static", 1)))
		stall := make(chan struct{})
		slow, quick := watch(t, b, nil, stall), watch(t, b, func(p *v1.Pod) bool { return p.UID == "busy" }, nil)
		slow("ADDED busy 0/1", "ADDED static 0/1", synced)
		quick("ADDED busy 0/1", synced)

		for i := range int64(500) {
			check.Must(t, b.SetStatus("busy", observed(i+1)))
			check.Must(t, b.SetStatus("static", observed(7)))
			check.Must(t, b.Forget("static"))
			check.Must(t, b.Put(newPod("static", i+2)))
			quick(fmt.Sprintf("MODIFIED busy %d/1", i+1))
		}
		close(stall)
		slow("MODIFIED busy 500/1", "DELETED static 7/1", "ADDED static 0/501")
	})
}

func TestStalledWatcherHoldsOnlyTombstonesThatItIsOwed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, _ := start(t, podwatch.Options{})
		var statuses []weak.Pointer[v1.PodStatus]
		end := func(uid types.UID) {
			status := observed(1)
			statuses = append(statuses, weak.Make(status))
			check.Must(t, b.SetStatus(uid, status))
			synctest.Wait()
			check.Must(t, b.Forget(uid))
		}
		held := func() (n int) {
			synctest.Wait()
			runtime.GC()
			for _, status := range statuses {
				if status.Value() != nil {
					n++
				}
			}
			return n
		}
		check.Must(t, b.Put(newPod("known", 1)))
		stall := make(chan struct{})
		expect := watch(t, b, nil, stall)
		expect("ADDED known 0/1", synced)
		end("known")
		for i := range 200 {
			uid := types.UID(fmt.Sprint(i))
			check.Must(t, b.Put(newPod(uid, 1)))
			end(uid)
		}
		check.Equal(t, "held while stalled", held(), 1)
		close(stall)
		expect("DELETED known 1/1")
		check.Equal(t, "held after delivery", held(), 0)
	})
}

func TestPodsEnterAndLeaveAFilter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, _ := start(t, podwatch.Options{})
		expect := watch(t, b, func(p *v1.Pod) bool { return p.Generation%2 == 0 }, nil)
		check.Must(t, b.Put(newPod("a", 1)))
		expect(synced)
		check.Must(t, b.Put(newPod("a", 2)))
		expect("ADDED a 0/2")
		check.Must(t, b.Put(newPod("a", 3)))
		expect("DELETED a 0/3")
		check.Must(t, b.Forget("a"))
		expect()
	})
}

func TestMisuseIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		own, _ := start(t, podwatch.Options{})
		given, _ := start(t, podwatch.Options{Store: podstore.New()})
		synctest.Wait()
		_, abstract := podwatch.New(podwatch.Options{Socket: "@pods"})
		for name, err := range map[string]error{
			"no UID": own.Put(&v1.Pod{}), "second Run": own.Run(t.Context()), "abstract socket": abstract,
			"Put": given.Put(newPod("a", 1)), "SetStatus": given.SetStatus("a", observed(1)), "Forget": given.Forget("a"),
		} {
			check.Equal(t, name+" fails", err != nil, true)
		}
	})
}
