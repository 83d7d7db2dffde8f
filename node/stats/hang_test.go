package stats_test

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestAFilesystemThatHangsCostsOnlyItsOwnSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.write("proc", map[string]string{"self/mountinfo": fmt.Sprintf(mounts+"4 1 0:50 / %[1]s/sys rw - zfs pool rw\n", m.dir)})
		var hung atomic.Int32
		release := make(chan struct{})
		m.BeforeStatfs(func(path string) {
			if filepath.Base(path) == "sys" {
				hung.Add(1)
				<-release
			}
		})
		for range 3 {
			var text strings.Builder
			err := m.ContainerMetrics().(server.TextCollector).CollectText(&text)
			check.Contains(t, "the error", fmt.Sprint(err), "measuring pool")
			check.Contains(t, "the page", text.String(), `device="/dev/sda1"`)
			check.Contains(t, "the page", text.String(), "container_scrape_error 1")
		}
		check.Equal(t, "the wait of three scrapes", time.Since(bubbleStart), 2*time.Second)
		check.Equal(t, "calls that hang", hung.Load(), 1)

		close(release)
		synctest.Wait()
		check.Equal(t, "its series once it answers", len(m.cadvisor(t, `limit_bytes{device="pool"`)), 1)
	})
}

func TestAVolumeThatHangsIsLeftOutOfTheSummary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoard(t, 1)
		h.BeforeWalks(func(dir string, _ bool) {
			if filepath.Base(dir) == "big" {
				<-h.release
			}
		})
		for range 3 {
			check.Equal(t, "inodes", h.ask(), map[string]uint64{"small": 2})
		}
		check.Equal(t, "the wait of three summaries", time.Since(bubbleStart), 2*time.Second)

		close(h.release)
		synctest.Wait()
		check.Equal(t, "inodes once it answers", h.ask(), map[string]uint64{"big": 2, "small": 2, "total": 4})
	})
}

func TestAVolumeThatHangsDoesNotStopEviction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoard(t, 1)
		defer close(h.release)
		h.BeforeStatfs(func(dir string) {
			if filepath.Base(dir) == "big" {
				<-h.release
			}
		})
		pod, err := h.PodStorage(t.Context(), h.pod)
		check.Contains(t, "the error", fmt.Sprint(err), "big: there was no answer")
		check.Equal(t, "inodes", inodesOf(pod), map[string]uint64{"small": 2, "total": 2})
	})
}

func TestAWalkThatHangsDoesNotStopTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHoard(t, 200)
		defer close(h.release)
		h.fill(emptyDirs+"/small", 150)
		h.BeforeWalks(func(dir string, inBackground bool) {
			if inBackground && filepath.Base(dir) == "big" {
				<-h.release
			}
		})
		h.ask()
		time.Sleep(61 * time.Second)
		check.Equal(t, "inodes", h.ask(), map[string]uint64{"small": 151})
	})
}

func TestASummaryWaitsOnceForARuntimeThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.addPod("in-a-vm", "vm")
		m.addUsualPod("web", "web")
		critest.Before(m.runtime, func(ctx context.Context, _ proto.Message) error { return critest.Hang(ctx) })
		pod := m.summary("").Pods[1]
		check.Equal(t, "the wait", time.Since(bubbleStart), 5*time.Second)
		check.Equal(t, "the pod's memory", pod.Memory.WorkingSetBytes, n(400))
		check.Equal(t, "a total without the writable layers", pod.EphemeralStorage, nil)
	})
}
