package oom

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	web, a1 = "/kubepods/web", "/kubepods/web/a1"

	onMain    = "web/spec.containers{main} ProcessOOMKilled: "
	oneKill   = onMain + "A process of container main was killed for lack of memory"
	namedKill = oneKill + `: "tail" (pid 7), at the container's limit`
)

func TestKillThatEverySourceShowsIsReportedOnce(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.kill(a1)
		time.Sleep(gatherTime)
		check.Equal(r, "the events", r.takeEvents(), []string{namedKill})
		r.log(killedRecord(cgroupFull, "other", 8))
		r.show(oomKilled("a1", 137))
		r.restart()
		r.expect()
	})
}

func TestEventNamesTheLimit(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.log(chosenRecord(web, web+"/cri-containerd-a1.scope/inner", "tail", 7))
		r.expect(oneKill + `: "tail" (pid 7), at the pod's limit`)
		r.log(chosenRecord("/kubepods", a1, "tail", 7), killedRecord(cgroupFull, "tail", 7))
		r.expect(oneKill + `: "tail" (pid 7), at the limit that the node's pods share; 2 in this pod so far`)
		r.log(chosenRecord("", a1, "tail", 7), killedRecord(machineFull, "tail", 7), groupRecord, killedRecord(machineFull, "sh", 6))
		r.expect("node/ SystemOOM: System OOM encountered, victim process: tail, pid: 7",
			oneKill+`: "tail" (pid 7), when the machine ran out; 3 in this pod so far`)
	})
}

func TestPodsLimitThatIsItsOnlyContainers(t *testing.T) {
	withRig(t, true, func(r *rig) {
		limits := v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse("24Mi")}}
		main := v1.Container{Name: "main", Resources: limits}
		for _, c := range []struct {
			spec v1.PodSpec
			want string
		}{
			{v1.PodSpec{Containers: []v1.Container{main}}, "at the container's limit"},
			{v1.PodSpec{Containers: []v1.Container{main}, Resources: &limits}, "at the pod's limit"},
			{v1.PodSpec{Containers: []v1.Container{main, {Name: "other", Resources: limits}}}, "at the pod's limit"},
		} {
			pod := r.pods.Get("web").Pod.DeepCopy()
			pod.Spec = c.spec
			r.pods.Put(nodekit.SourceAPI, pod)
			r.log(chosenRecord(web, a1, "tail", 7))
			time.Sleep(time.Hour)
			check.Contains(r, "the event", fmt.Sprint(r.takeEvents()), c.want)
		}
	})
}

func TestKillsOutsideTheNodesPodsAreNotTheirs(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		for _, cgroup := range []string{"/other" + a1, web + "2/a1", "/kubepods", "/"} {
			r.log(chosenRecord(cgroup, cgroup, "tail", 7), killedRecord(cgroupFull, "tail", 7))
		}
		r.expect()
	})
}

func TestContainerThatIsGoneAtOnce(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.log(chosenRecord(web+"/a2", web+"/a2", "tail", 7), killedRecord(cgroupFull, "tail", 7))
		time.Sleep(3 * time.Second)
		r.show(oomKilled("a2", 137))
		r.expect(namedKill)

		r.log(killedRecord(cgroupFull, "tail", 8))
		r.show(oomKilled("a3", 137))
		r.expect(oneKill + "; 2 in this pod so far")
	})
}

func TestKillThatNoStatusPlacesIsThePods(t *testing.T) {
	withRig(t, true, func(r *rig) {
		r.count(web, counter{Kills: 1})
		r.log(killedRecord(cgroupFull, "tail", 7))
		r.expect("web/ ProcessOOMKilled: A process of the pod was killed for lack of memory")
		r.show(oomKilled("a1", 137))
		r.expect()
	})
}

func TestGroupKillIsOneEvent(t *testing.T) {
	withRig(t, true, func(r *rig) {
		r.kill(a1)
		r.count(a1, counter{Kills: 2, Groups: 1})
		r.removeCgroup(a1)
		r.log(groupRecord, killedRecord(cgroupFull, "sh", 6), killedRecord(cgroupFull, "tail", 7))
		r.show(oomKilled("a1", 137))
		r.expect(onMain + `2 processes of container main were killed for lack of memory, among them "tail" (pid 7), at the container's limit`)
	})
}

func TestBystanderThatTheRuntimeCallsKilledHasNoEvent(t *testing.T) {
	withRig(t, false, func(r *rig) {
		r.show(oomKilled("a1", 137))
		r.restart()
		r.show(oomKilled("a2", 0))
		r.expect()
	})
}

func TestOverrunLogLosesNoKill(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.count(a1+"/inner", counter{Kills: 1})
		r.mu.Lock()
		r.overrun = true
		r.mu.Unlock()
		r.log()
		r.expect(oneKill)
	})
}

func TestStormIsCountedInFewEvents(t *testing.T) {
	for seed := range uint64(3) {
		onBothVersions(t, func(r *rig) {
			const kills = 200
			random := rand.New(rand.NewPCG(seed, 0))
			for range kills {
				switch random.IntN(100) {
				case 0:
					r.stop()
					r.kill(a1)
					r.start()
				case 1, 2, 3, 4, 5, 6, 7, 8, 9:
					r.kill(a1)
				default:
					r.killQuietly(a1)
				}
				time.Sleep(time.Duration(random.IntN(1000)) * time.Millisecond)
			}
			time.Sleep(maxGap)
			events := r.takeEvents()
			var sum int
			for _, e := range events {
				n, err := strconv.Atoi(strings.Fields(strings.TrimPrefix(e, onMain))[0])
				if err != nil {
					n = 1
				}
				sum += n
			}
			check.Equal(r, "the kills", sum, kills)
			check.Contains(r, "the last event", events[len(events)-1], fmt.Sprint(kills, " in this pod so far"))
			if len(events) > 25 {
				r.Errorf("there are %d events", len(events))
			}
		})
	}
}

func TestStormOnTheMachineIsCounted(t *testing.T) {
	withRig(t, true, func(r *rig) {
		var want []string
		for pid := 1; pid <= 30; pid++ {
			r.log(killedRecord(machineFull, "java", pid))
			if pid > 20 {
				r.log(groupRecord, killedRecord(machineFull, "sh", 100+pid))
			}
			want = append(want, fmt.Sprint("node/ SystemOOM: System OOM encountered, victim process: java, pid: ", pid))
		}
		r.expect(append(want[:5], "node/ SystemOOM: System OOM encountered, further victim processes: 25")...)
	})
}

func TestFirstWatcherLeavesEarlierKillsAlone(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.stop()
		r.opts.RootDir = r.TempDir()
		r.kill(a1)
		status := running("a1")
		status.LastTerminationState = oomKilled("a0", 137).State
		r.show(status)
		time.Sleep(time.Minute)
		r.start()
		r.restart()
		r.expect()
		r.kill(a1)
		r.expect(namedKill + "; 2 in this pod so far")
	})
}

// A watcher that is behind learns of a new pod only after its kill.
func TestFirstWatcherReportsAKillInANewPod(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.kill("/kubepods/late/c1")
		r.put("late")
		r.expect("late/ ProcessOOMKilled: A process of the pod was killed for lack of memory")
	})
}

func TestKillsBetweenWatchersAreReported(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.stop()
		r.kill(a1)
		r.removeCgroup(a1)
		r.show(oomKilled("a1", 137))
		time.Sleep(time.Hour)
		r.start()
		r.expect(oneKill)

		// After a reboot, the cgroups count from 0.
		r.stop()
		r.removeCgroup(web)
		clear(r.counters)
		r.start()
		r.restart()
		r.show(running("a2"))
		r.killQuietly(web + "/a2")
		r.expect(oneKill + "; 2 in this pod so far")
	})
}

func TestPodThatGoesHasItsEventAndLeavesNoState(t *testing.T) {
	onBothVersions(t, func(r *rig) {
		r.kill(a1)
		r.removeCgroup(web)
		r.pods.Remove("web")
		r.pods.Forget("web")
		check.Equal(r, "the events", r.takeEvents(), []string{namedKill})

		r.kill("/kubepods/db/b1")
		r.stop()
		r.pods.Remove("db")
		r.pods.Forget("db")
		r.start()
		content, err := os.ReadFile(r.stateFile())
		check.Must(r, err)
		check.Equal(r, "the file", string(content), `{"version":1,"state":{"since":"`+time.Now().Add(-time.Hour).Format(time.RFC3339)+`"}}`+"\n")
	})
}

func TestCrashLoopKeepsTheStateSmall(t *testing.T) {
	withRig(t, false, func(r *rig) {
		for i := range 2 * keptInstances {
			id := fmt.Sprint("c", i)
			r.log(chosenRecord(web, web+"/"+id, "tail", 7))
			r.show(oomKilled(id, 137))
			time.Sleep(5 * time.Minute)
		}
		check.Equal(r, "the events", len(r.takeEvents()), 2*keptInstances)
		content, err := os.ReadFile(r.stateFile())
		check.Must(r, err)
		check.Equal(r, "the instances", strings.Count(string(content), `"id"`), keptInstances)
	})
}

func (r *rig) stateFile() string { return filepath.Join(r.opts.RootDir, "nodekit", "oom.json") }

func TestStateFiles(t *testing.T) {
	sample, err := os.ReadFile("testdata/oom-v1.json")
	check.Must(t, err)
	withRig(t, true, func(r *rig) {
		startWith := func(content string) {
			r.stop()
			check.Must(r, os.WriteFile(r.stateFile(), []byte(content), 0o600))
			r.start()
		}
		r.count(web, counter{Kills: 3, Groups: 1})
		r.show(oomKilled("a1", 137))
		startWith(string(sample))
		r.expect(oneKill + "; 3 in this pod so far")

		for _, damaged := range []string{"{", `{"version":1,"state":{"since":"1999-12-31T00:00:00Z","pods":{"web":{"instances":[null]}}}}`} {
			startWith(damaged)
			r.expect()
		}

		r.stop()
		check.Must(r, os.WriteFile(r.stateFile(), []byte(`{"version":2}`), 0o600))
		w, err := New("node", r.pods, r, r.opts)
		check.Must(r, err)
		if err := w.Run(r.Context()); !errors.Is(err, statefile.ErrNewer) {
			r.Errorf("a later release's file gives %v", err)
		}
	})
}
