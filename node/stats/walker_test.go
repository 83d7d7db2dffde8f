package stats_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// fill gives a directory so many empty files.
func (m *machine) fill(dir string, files int) {
	dir = filepath.Join(m.dir, dir)
	check.Must(m.t, os.RemoveAll(dir))
	check.Must(m.t, os.MkdirAll(dir, 0o755))
	for i := range files {
		check.Must(m.t, os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), nil, 0o644))
	}
}

// hoard is a machine with one pod, whose volume "big" has many files and "small" one.
type hoard struct {
	*machine
	pod *v1.Pod
	// Walks in the background wait until release is closed.
	release chan struct{}
	// These count the files that were looked at.
	inRequests, inBackground atomic.Int64
}

func newHoard(t testing.TB, files int) *hoard {
	h := &hoard{machine: newMachine(t, v2Systemd), release: make(chan struct{})}
	h.pod, _ = h.addPod("web", "uid", emptyDir("big", ""), emptyDir("small", ""))
	h.fill(emptyDirs+"/big", files)
	h.fill(emptyDirs+"/small", 1)
	h.ObserveWalks(func(ctx context.Context) {
		select {
		case <-h.release:
		case <-ctx.Done():
		}
	}, func(inBackground bool, files int) {
		if inBackground {
			h.inBackground.Add(int64(files))
		} else {
			h.inRequests.Add(int64(files))
		}
	})
	return h
}

// ask returns the inodes in a summary, once the walks that it started have ended or are held.
func (h *hoard) ask() map[string]uint64 {
	pod := h.summary("").Pods[0]
	synctest.Wait()
	return inodesOf(pod)
}

func inodesOf(pod statsapi.PodStats) map[string]uint64 {
	inodes := map[string]uint64{}
	for _, volume := range pod.VolumeStats {
		inodes[volume.Name] = *volume.InodesUsed
	}
	if pod.EphemeralStorage != nil {
		inodes["total"] = *pod.EphemeralStorage.InodesUsed
	}
	return inodes
}

func TestTenTimesTheFilesAreNoMoreWorkForASummary(t *testing.T) {
	for _, files := range []uint64{200, 2000} {
		synctest.Test(t, func(t *testing.T) {
			h := newHoard(t, int(files))
			check.Equal(t, "inodes before the first walk", h.ask(), map[string]uint64{"small": 2})
			check.Equal(t, "files that the first request looked at", h.inRequests.Swap(0), 100+2)
			h.ask()

			close(h.release)
			synctest.Wait()
			check.Equal(t, "inodes after it", h.ask(), map[string]uint64{"big": files + 1, "small": 2, "total": files + 3})
			check.Equal(t, "files that two more requests looked at", h.inRequests.Load(), 2+2)
			check.Equal(t, "files that were looked at in the background", h.inBackground.Load(), int64(files+1))
		})
	}
}

func TestALargeVolumeIsWalkedAgainOnlyOnRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoard(t, 200)
		close(h.release)
		h.ask()
		h.fill(emptyDirs+"/big", 300)
		h.fill(emptyDirs+"/small", 2)
		time.Sleep(59 * time.Second)
		check.Equal(t, "inodes within the period", h.ask(), map[string]uint64{"big": 201, "small": 3, "total": 204})
		pod := h.summary("").Pods[0]
		check.Equal(t, "the time of the figure", pod.VolumeStats[0].Time.UTC(), bubbleStart)
		check.Equal(t, "the time of the total", pod.EphemeralStorage.Time.UTC(), bubbleStart)

		fresh, err := h.PodStorage(t.Context(), h.pod)
		check.Must(t, err)
		check.Equal(t, "inodes for eviction", inodesOf(fresh), map[string]uint64{"big": 301, "small": 3, "total": 304})

		time.Sleep(time.Hour)
		check.Equal(t, "files that were looked at while nobody asked", h.inBackground.Load(), 201)
		check.Equal(t, "the figure that starts a walk", h.ask()["big"], 201)
		check.Equal(t, "the next", h.ask()["big"], 301)

		h.fill(emptyDirs+"/big", 5)
		time.Sleep(time.Minute)
		h.ask()
		h.fill(emptyDirs+"/big", 6)
		check.Equal(t, "the figure of a volume that has become small", h.ask()["big"], 7)
	})
}

func TestAWalkEndsWithItsPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoard(t, 200)
		h.ask()
		h.pods.Remove("uid")
		h.pods.Forget("uid")
		h.summary("")
		synctest.Wait()
		check.Equal(t, "files that the walk looked at", h.inBackground.Load(), 1)
	})
}

func TestManyLogsAreNotShownInPart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.addPod("web", "uid")
		m.fill("logs/ns_web_uid/main", 200)
		m.fill("root/pods/uid/containers/main", 1)
		if pod := m.summary("").Pods[0]; pod.Containers[0].Logs != nil || pod.EphemeralStorage != nil {
			t.Errorf("before the walk, the logs are %+v and the total is %+v", pod.Containers[0].Logs, pod.EphemeralStorage)
		}
		synctest.Wait()
		for range 2 {
			check.Equal(t, "the logs' inodes", m.summary("").Pods[0].Containers[0].Logs.InodesUsed, n(203))
		}
	})
}
