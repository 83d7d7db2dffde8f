//go:build e2e

package growth

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// gauge measures the agent's process, and nothing of the runtime's or the test's.
type gauge struct {
	*node
	client    *http.Client
	size      int
	profiling errgroup.Group
}

// cpu is what all its threads have used, in the kernel too.
func (g *gauge) cpu() time.Duration {
	const schedulerClock = 2 // as clock_getcpuclockid(3) encodes it
	var used unix.Timespec
	check.Must(g.t, unix.ClockGettime(int32(^g.AgentPID()<<3|schedulerClock), &used))
	return time.Duration(used.Nano())
}

var heapAlloc = regexp.MustCompile(`(?m)^# HeapAlloc = (\d+)$`)

// liveHeap is in MiB.
func (g *gauge) liveHeap() float64 {
	// Pools survive one collection.
	_, err := g.profile("heap?gc=1")
	check.Must(g.t, err)
	text, err := g.profile("heap?gc=1&debug=1")
	check.Must(g.t, err)
	match := heapAlloc.FindSubmatch(text)
	if match == nil {
		g.t.Fatalf("the heap profile has no HeapAlloc")
	}
	bytes, err := strconv.ParseFloat(string(match[1]), 64)
	check.Must(g.t, err)
	return bytes / (1 << 20)
}

// awaitLastEvent returns when a second has brought no event. They trail the statuses.
func (g *gauge) awaitLastEvent() {
	watcher, err := g.Cluster.Client.CoreV1().Events("").Watch(g.t.Context(), metav1.ListOptions{})
	check.Must(g.t, err)
	defer watcher.Stop()
	for {
		select {
		case _, open := <-watcher.ResultChan():
			if !open {
				g.t.Fatalf("the watch of events ended")
			}
		case <-time.After(time.Second):
			return
		}
	}
}

// profileCPU saves a profile of the coming period, if profiles are wanted.
func (g *gauge) profileCPU(name string, period time.Duration) {
	if *profileDir == "" {
		return
	}
	g.awaitProfile()
	g.profiling.Go(func() error {
		return g.saveProfile(name, fmt.Sprint("profile?seconds=", max(int(period.Seconds()), 1)))
	})
}

func (g *gauge) awaitProfile() { check.Must(g.t, g.profiling.Wait()) }

func (g *gauge) saveProfile(name, query string) error {
	content, err := g.profile(query)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(*profileDir, fmt.Sprintf("%s-%d.pprof", name, g.size)), content, 0o644)
}

func (g *gauge) profile(query string) ([]byte, error) {
	response, err := g.client.Get(g.URL() + "/debug/pprof/" + query)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", response.Request.URL, response.Status)
	}
	return io.ReadAll(response.Body)
}
