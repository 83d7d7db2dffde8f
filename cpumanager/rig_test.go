package cpumanager

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

const period = 100 * time.Millisecond

// rig runs one manager after another on a host, in a synctest bubble.
type rig struct {
	*host
	t    *testing.T
	file string
	m    *Manager
	stop func()
}

// inRig has the machine of 4 cores whose threads are {0,4}, {1,5}, {2,6} and {3,7}.
func inRig(t *testing.T, test func(*testing.T, *rig)) {
	file := filepath.Join(t.TempDir(), "cpu_manager_state")
	synctest.Test(t, func(t *testing.T) {
		r := &rig{host: newHost(machine(1, 1, 1, 4, 2)), t: t, file: file, stop: func() {}}
		defer func() { r.stop() }()
		test(t, r)
	})
}

// build replaces the manager with one that is not yet running.
func (r *rig) build(policy Policy) {
	r.stop()
	r.m = must(New(policy, r.host, Options{RootDir: filepath.Dir(r.file), Topology: r.currentTopology, QuotaPeriod: period, Recorder: r.host}))
}

// start replaces the manager, and restores the pods once it has made a first pass.
func (r *rig) start(policy Policy, running ...*v1.Pod) {
	r.build(policy)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- r.m.Run(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Error(err)
		}
	})
	synctest.Wait()
	for _, pod := range running {
		r.m.RestorePod(ctx, nodekit.RestoreArgs{Pod: pod})
	}
	synctest.Wait()
}

func (r *rig) run(pods ...*v1.Pod) {
	r.t.Helper()
	for _, pod := range pods {
		check(r.t, r.launch(r.m, pod))
	}
}

// expect waits for the manager to rest, and compares every container, given as
// "pod/name cpus", followed by the quota if one was set.
func (r *rig) expect(want ...string) {
	r.t.Helper()
	synctest.Wait()
	var got []string
	r.change(func() {
		for id, values := range r.containers {
			line := id + " " + values.CPUs.String()
			if values.CPUQuota < 0 {
				line += " unlimited"
			} else if values.CPUQuota > 0 {
				line += " " + values.CPUQuota.String()
			}
			got = append(got, strings.TrimSpace(line))
		}
	})
	slices.Sort(got)
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Errorf("containers (-want +got):\n%s", diff)
	}
}

// expectEvents compares the events since its last call.
func (r *rig) expectEvents(want ...string) {
	r.t.Helper()
	synctest.Wait()
	if diff := cmp.Diff(want, r.events); diff != "" {
		r.t.Errorf("events (-want +got):\n%s", diff)
	}
	r.events = nil
}

func (r *rig) saved() checkpoint {
	synctest.Wait()
	return must(decodeCheckpoint(must(os.ReadFile(r.file))))
}

// plug changes the online CPUs, and waits for the manager to look.
func (r *rig) plug(offline string) {
	r.change(func() { r.topology = without(machine(1, 1, 1, 4, 2), set(offline)) })
	time.Sleep(10 * time.Second)
}
