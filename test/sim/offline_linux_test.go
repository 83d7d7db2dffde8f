package sim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/offline"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// edge is a calm world, in which a test cuts the node's link and its power.
type edge struct {
	*world
	// stopAgent returns when the agent has ended.
	stopAgent func()
	// runs counts the starts of each pod's container, and unhealthy is the pod whose next
	// probe fails. The world's lock guards both.
	runs      map[string]int
	unhealthy string
}

func atTheEdge(t *testing.T, attaches bool, test func(*edge)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		e := &edge{world: newWorld(t, 0), runs: map[string]int{}, stopAgent: func() {}}
		e.slowMethod, e.recovers = "", true
		e.driver.attaches, e.driver.stages, e.driver.republishes = attaches, true, true
		e.cri.SetBehavior(e.behavior)
		critest.Before(e.cri, func(ctx context.Context, _ *runtimeapi.PullImageRequest) error { return e.crossLink(ctx) })
		e.changeSettings()
		e.driver.install()
		e.driver.start()
		go e.driver.control(t.Context())
		t.Cleanup(func() {
			e.stopAgent()
			e.driver.lastProcess().server.Stop()
			e.cri.Close()
			time.Sleep(time.Hour) // client-go's goroutines finish their waits.
			if t.Failed() {
				t.Log(e.history())
			}
		})
		e.startAgent()
		test(e)
		check.Must(t, e.checkSafety())
	})
}

func (e *edge) behavior(sandbox *runtimeapi.PodSandboxConfig, c *runtimeapi.ContainerConfig) critest.Behavior {
	name := sandbox.Metadata.Name
	b := critest.Behavior{OnStart: func() {
		e.note("%s runs", name)
		e.checkMounts(name, c)
		e.mu.Lock()
		defer e.mu.Unlock()
		e.runs[name]++
	}}
	b.Exec = func(context.Context, []string) (*runtimeapi.ExecSyncResponse, error) {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.unhealthy != name {
			return &runtimeapi.ExecSyncResponse{}, nil
		}
		e.unhealthy = ""
		return &runtimeapi.ExecSyncResponse{ExitCode: 1}, nil
	}
	if name == "being-deleted" {
		b.StopDelay = time.Hour
	}
	return b
}

func (e *edge) startAgent() {
	e.stopAgent()
	e.note("the agent starts")
	l := &life{}
	l.connected, l.die = context.WithCancel(e.logging(context.Background()))
	e.life.Store(l)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := e.runAgent(l); err != nil && l.connected.Err() == nil {
			e.violate("the agent has given up: %v", err)
		}
	}()
	e.stopAgent = func() {
		l.die()
		<-ended
	}
}

// cutPower ends all that runs and is mounted. Some runtimes also forget their containers.
func (e *edge) cutPower(forgets bool) {
	e.stopAgent()
	e.note("the power is cut")
	for _, ids := range e.runningContainers() {
		check.Must(e, e.cri.Exit(ids[0], critest.Exit{Code: 255, Reason: "Unknown"}))
	}
	for _, sandbox := range e.cri.Sandboxes() {
		_ = e.cri.KillSandbox(sandbox.Status.Id) // It may have ended already.
		if forgets {
			_, err := e.cri.Client().RuntimeService().RemovePodSandbox(e.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.Status.Id})
			check.Must(e, errors.Join(err, os.RemoveAll(e.config.PodLogsDir)))
		}
	}
	for _, pattern := range []string{"pods/*/volumes/*projected/*", "pods/*/volumes/*csi/*/mount/" + marker, "plugins/*/csi/*/*/globalmount/" + marker} {
		for _, path := range must(filepath.Glob(filepath.Join(e.config.RootDir, pattern))) {
			check.Must(e, os.RemoveAll(path))
		}
	}
	e.driver.mu.Lock()
	defer e.driver.mu.Unlock()
	for _, k := range e.driver.disks {
		k.stagedAt, k.mayPublish, k.targets = "", false, map[string]bool{}
	}
}

// add creates a pod with probes, a ConfigMap, a Secret and a token, whose image is always pulled.
func (e *edge) add(name string, policy v1.RestartPolicy, claims ...string) {
	probe := &v1.Probe{PeriodSeconds: 5, FailureThreshold: 1, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}}
	main := v1.Container{
		Name: "main", Image: "app:latest", ImagePullPolicy: v1.PullAlways, LivenessProbe: probe,
		EnvFrom:      []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "key"}}}},
		VolumeMounts: []v1.VolumeMount{{Name: "files", MountPath: "/files"}},
	}
	spec := v1.PodSpec{NodeName: nodeName, RestartPolicy: policy, ServiceAccountName: "default", Volumes: []v1.Volume{projectedFiles()}}
	for _, claim := range claims {
		main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: claim, MountPath: "/csi/" + claim})
		spec.Volumes = append(spec.Volumes, v1.Volume{Name: claim, VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}})
	}
	spec.Containers = []v1.Container{main}
	e.api.edit(key{"pods", name}, func(object) object {
		return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name), Generation: 1}, Spec: spec}
	})
}

func (e *edge) editPod(name string, edit func(*v1.Pod)) {
	e.api.edit(key{"pods", name}, func(o object) object {
		edit(o.(*v1.Pod))
		return o
	})
}

func (e *edge) forceDelete(name string) {
	e.api.edit(key{"pods", name}, func(object) object { return nil })
}

func (e *edge) pod(name string) *v1.Pod { return e.api.get(key{"pods", name}).(*v1.Pod) }

func (e *edge) finish(name string) {
	e.Helper()
	running := e.runningContainers()[name]
	if len(running) == 0 {
		e.Fatalf("%s does not run", name)
	}
	check.Must(e, e.cri.Exit(running[0], critest.Exit{}))
}

func (e *edge) evict(name string) {
	check.Must(e, e.life.Load().parts.Load().Control.EndPod(e.Context(), types.UID(name), nodekit.Termination{Reason: "Evicted"}))
}

// expect lets time pass, and checks which pods run, each with how often it has been started.
func (e *edge) expect(when string, after time.Duration, want map[string]int) {
	e.Helper()
	time.Sleep(after)
	synctest.Wait()
	got := map[string]int{}
	running := e.runningContainers()
	e.mu.Lock()
	for name := range running {
		got[name] = e.runs[name]
	}
	e.mu.Unlock()
	check.Equal(e, "what runs "+when, got, want)
}

func (e *edge) allRuns() map[string]int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.runs)
}

func (e *edge) explain(path string) string {
	answer := httptest.NewRecorder()
	e.life.Load().parts.Load().Explainer.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/explain"+path, nil))
	return answer.Body.String()
}

func (e *edge) savedPods() (names []string) {
	for _, path := range must(filepath.Glob(filepath.Join(e.config.RootDir, "nodekit/offline/*"))) {
		names = append(names, strings.TrimSuffix(filepath.Base(path), ".json"))
	}
	return names
}

// recoveryTime is the cache's patience, and a little for pods to start. It is less than any request's timeout.
const recoveryTime = 15 * time.Second

func TestOfflineRecovery(t *testing.T) {
	for name, link := range map[string]linkState{"refusing": linkRefusing, "black-holed": linkBlackHoled} {
		for _, forgets := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, runtime forgets: %t", name, forgets), func(t *testing.T) {
				atTheEdge(t, false, func(e *edge) { e.recoverTwice(link, forgets) })
			})
		}
	}
}

func (e *edge) recoverTwice(link linkState, forgets bool) {
	for _, name := range []string{"being-deleted", "deleted-meanwhile", "evicted", "evicted-offline", "opts-out", "web"} {
		e.add(name, v1.RestartPolicyAlways)
	}
	e.add("database", v1.RestartPolicyAlways, "plain")
	e.add("job", v1.RestartPolicyOnFailure)
	e.add("job-offline", v1.RestartPolicyOnFailure)
	e.add("payment", v1.RestartPolicyNever)
	time.Sleep(time.Minute)
	started := e.pod("web").Status.StartTime
	e.finish("job")
	e.evict("evicted")
	e.editPod("opts-out", func(pod *v1.Pod) { pod.Annotations = map[string]string{offline.Annotation: "false"} })
	e.editPod("being-deleted", func(pod *v1.Pod) {
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), new(int64(600))
	})
	time.Sleep(time.Minute)

	e.cutPower(forgets)
	e.setLink(link)
	time.Sleep(3 * time.Hour) // Every token expires.
	e.forceDelete("deleted-meanwhile")
	e.changeSettings()
	e.startAgent()
	want := map[string]int{"database": 2, "deleted-meanwhile": 2, "evicted-offline": 2, "job-offline": 2, "web": 2}
	e.expect("after the reboot", recoveryTime, want)
	check.Contains(e, "the node's explanation", e.explain(""), "offline recovery")
	check.Contains(e, "a pod's explanation", e.explain("/default/web"), "whether it still wants the pod")

	time.Sleep(15 * time.Minute)
	e.finish("job-offline")
	e.evict("evicted-offline")
	e.mu.Lock()
	e.unhealthy = "web"
	e.mu.Unlock()
	want = map[string]int{"database": 2, "deleted-meanwhile": 2, "web": 3}
	e.expect("after a probe has failed", 15*time.Minute, want)
	e.startAgent()
	e.expect("after a restart of the agent", 15*time.Minute, want)
	_, err := os.Stat(filepath.Join(e.config.RootDir, "pods/opts-out"))
	check.Must(e, err) // Only the API server can say that it is an orphan.

	e.cutPower(forgets)
	e.startAgent()
	e.expect("after the second reboot", time.Minute, map[string]int{"database": 3, "deleted-meanwhile": 3, "web": 4})

	e.setLink(linkUp)
	e.add("newcomer", v1.RestartPolicyAlways)
	e.expect("once the API server is back", 2*time.Minute, map[string]int{"database": 3, "newcomer": 1, "opts-out": 2, "web": 4})
	check.Equal(e, "all starts", e.allRuns(), map[string]int{
		"being-deleted": 1, "database": 3, "deleted-meanwhile": 3, "evicted": 1, "evicted-offline": 2,
		"job": 1, "job-offline": 2, "newcomer": 1, "opts-out": 2, "payment": 1, "web": 4,
	})
	shown := map[string]string{}
	for _, pod := range e.apiPods() {
		shown[pod.Name] = strings.TrimSpace(fmt.Sprintf("%s %s", pod.Status.Phase, pod.Status.Reason))
		if isReady(&pod.Status) {
			shown[pod.Name] = fmt.Sprint("ready after ", pod.Status.ContainerStatuses[0].RestartCount)
			check.Must(e, e.checkFiles(pod))
		}
	}
	check.Equal(e, "statuses", shown, map[string]string{
		"database": "ready after 2", "newcomer": "ready after 0", "opts-out": "ready after 1", "web": "ready after 3",
		"evicted": "Failed Evicted", "evicted-offline": "Failed Evicted", "job": "Succeeded", "job-offline": "Succeeded", "payment": "Failed",
	})
	check.Equal(e, "the start time", e.pod("web").Status.StartTime, started)
	check.Equal(e, "the saved pods", e.savedPods(), []string{"database", "newcomer", "web"})
	for _, left := range e.traces() {
		if shown[left.pod] == "" {
			e.Errorf("%s is left of %s", left.what, left.pod)
		}
	}
}

func TestAttachedVolumeWaitsForTheAPIServer(t *testing.T) {
	atTheEdge(t, true, func(e *edge) {
		e.add("database", v1.RestartPolicyAlways, "plain")
		e.add("web", v1.RestartPolicyAlways)
		e.expect("at first", time.Minute, map[string]int{"database": 1, "web": 1})
		e.cutPower(false)
		e.setLink(linkRefusing)
		e.startAgent()
		e.expect("offline", time.Hour, map[string]int{"web": 2})
		check.Contains(e, "the explanation", e.explain("/default/database"), `volume "plain" needs attaching`)
		e.setLink(linkUp)
		e.expect("online", time.Minute, map[string]int{"database": 2, "web": 2})
	})
}

func TestStalePodDoesNotStartIfTheAPIServerAnswers(t *testing.T) {
	atTheEdge(t, false, func(e *edge) {
		e.add("stale", v1.RestartPolicyAlways)
		e.add("web", v1.RestartPolicyAlways)
		time.Sleep(time.Minute)
		e.cutPower(false)
		e.forceDelete("stale")
		e.setLink(linkRefusing) // The agent is up a moment before the network.
		e.startAgent()
		time.Sleep(5 * time.Second)
		e.setLink(linkUp)
		time.Sleep(time.Minute)
		check.Equal(e, "all starts", e.allRuns(), map[string]int{"stale": 1, "web": 2})
		check.Equal(e, "the saved pods", e.savedPods(), []string{"web"})
	})
}

func TestEndThatOthersHaveWrittenWins(t *testing.T) {
	atTheEdge(t, false, func(e *edge) {
		e.add("web", v1.RestartPolicyAlways)
		time.Sleep(time.Minute)
		e.cutPower(false)
		e.setLink(linkRefusing)
		e.editPod("web", func(pod *v1.Pod) { pod.Status.Phase = v1.PodFailed })
		e.startAgent()
		e.expect("offline", time.Minute, map[string]int{"web": 2})
		e.setLink(linkUp)
		e.expect("online", time.Minute, map[string]int{})
		check.Equal(e, "the phase", e.pod("web").Status.Phase, v1.PodFailed)
	})
}

func TestPodsOutliveAShutdownThatTheClusterMissed(t *testing.T) {
	atTheEdge(t, false, func(e *edge) {
		shutDown := func() {
			_ = e.life.Load().parts.Load().Shutdown.ShutDown(e.Context()) // Offline, it can't write the statuses.
			e.expect("after the shutdown", time.Second, map[string]int{})
			e.cutPower(false)
		}
		e.add("database", v1.RestartPolicyAlways, "plain")
		e.add("payment", v1.RestartPolicyNever)
		time.Sleep(time.Minute)
		e.setLink(linkRefusing)
		shutDown()
		e.startAgent()
		e.expect("after the reboot", time.Minute, map[string]int{"database": 2})
		e.setLink(linkUp)
		e.expect("online", time.Minute, map[string]int{"database": 2})
		check.Equal(e, "it is ready", isReady(&e.pod("database").Status), true)

		shutDown()
		e.setLink(linkRefusing)
		e.startAgent()
		e.expect("after a shutdown that the cluster saw", time.Minute, map[string]int{})
	})
}

func TestTurningRecoveryOffRemovesTheSecrets(t *testing.T) {
	atTheEdge(t, false, func(e *edge) {
		e.add("web", v1.RestartPolicyAlways)
		time.Sleep(time.Minute)
		check.Equal(e, "it is saved", slices.Contains(e.savedPods(), "web"), true)
		e.stopAgent()
		e.recovers = false
		e.startAgent()
		e.expect("without it", time.Minute, map[string]int{"web": 1})
		check.Equal(e, "the saved pods", e.savedPods(), nil)
	})
}

// keepSavedPods returns a function that puts the cache's files back as they are now.
func (e *edge) keepSavedPods() (putBack func()) {
	dir, kept := filepath.Join(e.config.RootDir, "nodekit/offline"), e.TempDir()
	check.Must(e, os.CopyFS(kept, os.DirFS(dir)))
	return func() {
		check.Must(e, os.RemoveAll(dir))
		check.Must(e, os.CopyFS(dir, os.DirFS(kept)))
	}
}

func TestPodsThatAnotherAgentHasEndedDoNotComeBack(t *testing.T) {
	atTheEdge(t, false, func(e *edge) {
		e.add("deleted", v1.RestartPolicyAlways)
		e.add("job", v1.RestartPolicyOnFailure)
		e.add("web", v1.RestartPolicyAlways)
		time.Sleep(time.Minute)
		e.stopAgent()
		putBack := e.keepSavedPods() // A kubelet leaves them as they are.
		e.recovers = false
		e.startAgent()
		e.finish("job")
		time.Sleep(time.Minute)
		e.forceDelete("job")
		e.forceDelete("deleted")
		time.Sleep(time.Minute)

		e.cutPower(false)
		putBack()
		e.recovers = true
		e.setLink(linkRefusing)
		e.startAgent()
		time.Sleep(time.Minute)
		check.Equal(e, "all starts", e.allRuns(), map[string]int{"deleted": 1, "job": 1, "web": 2})
		e.setLink(linkUp)
		e.expect("online", time.Minute, map[string]int{"web": 2})
		check.Equal(e, "the saved pods", e.savedPods(), []string{"web"})
	})
}

// The power goes before the cache has written anything of the pods' ends.
func TestEndsOutliveAStaleCache(t *testing.T) {
	atTheEdge(t, false, func(e *edge) {
		e.add("evicted", v1.RestartPolicyAlways)
		e.add("job", v1.RestartPolicyOnFailure)
		e.add("payment", v1.RestartPolicyNever)
		time.Sleep(time.Minute)
		putBack := e.keepSavedPods()
		e.finish("job")
		e.finish("payment")
		e.evict("evicted")
		time.Sleep(time.Minute)

		e.cutPower(true)
		putBack()
		for _, pod := range e.savedPods() { // Nor have their directories been removed.
			check.Must(e, os.MkdirAll(filepath.Join(e.config.RootDir, "pods", pod), 0o750))
		}
		e.setLink(linkRefusing)
		e.startAgent()
		time.Sleep(time.Minute)
		check.Equal(e, "all starts", e.allRuns(), map[string]int{"evicted": 1, "job": 1, "payment": 1})
		check.Equal(e, "the saved pods", e.savedPods(), nil)
	})
}
