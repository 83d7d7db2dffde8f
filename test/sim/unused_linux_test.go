package sim

import (
	"context"
	"net/http"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// unusedFeatures has the code of features that a node with default settings and one
// plain pod does not use.
var unusedFeatures = map[string][]string{
	"node shutdown":      {"node/shutdown/", "agent/core/shutdown.go"},
	"user namespaces":    {"pod/userns/"},
	"pod certificates":   {"pod/certs/"},
	"trust bundles":      {"pod/certs/bundle.go"},
	"staticPodURL":       {"pod/source/url.go", "pod/source/fetch.go"},
	"volume health":      {"csi/health.go"},
	"qosReserved":        {"node/cgroup/qosreserved.go"},
	"offline recovery":   {"pod/offline/", "agent/core/offline.go"},
	"quotas":             {"internal/projectquota/"},
	"credential helpers": {"pod/image/helper.go", "pod/image/plugin.go", "pod/image/command.go"},
}

// It is not parallel, because the profiles are the whole process's.
func TestUnusedFeaturesCostNothing(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	timersBefore := timersMade()

	requests := &requestLog{watched: sets.New[string](), asked: sets.New[string]()}
	var goroutines, timers []string
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 0)
		w.slowMethod = ""
		w.changeSettings()
		w.createPod(server)

		l := &life{}
		l.connected, l.die = context.WithCancel(context.Background())
		w.life.Store(l)
		requests.next = apiConnection{w, l}
		api := &rest.Config{Host: "http://api", Transport: requests}
		node, err := agent.New(l.connected, w.config, api, agent.Options{Unprivileged: true, NoLocalSockets: true, Dial: w.cri.Dial})
		check.Must(t, err)
		done := make(chan error)
		go func() { done <- node.Run(l.connected) }()

		time.Sleep(6 * time.Minute)
		synctest.Wait()
		check.Equal(t, "the pod's phase", w.apiPods()[0].Status.Phase, v1.PodRunning)
		buffer := make([]byte, 4<<20)
		goroutines = strings.Split(string(buffer[:runtime.Stack(buffer, true)]), "\n\n")
		for stack, count := range timersMade() {
			if count > timersBefore[stack] {
				timers = append(timers, stack)
			}
		}

		l.die()
		check.Must(t, <-done)
		w.cri.Close()
		time.Sleep(time.Hour) // client-go's goroutines finish their waits.
	})

	for kind, stacks := range map[string][]string{"goroutine": goroutines, "timer": timers} {
		if findStack(stacks, "node/heartbeat/") == "" {
			t.Errorf("the profile lacks the heartbeat's %s, so it proves nothing", kind)
		}
		for feature, files := range unusedFeatures {
			for _, file := range files {
				_, err := os.Stat(path.Join("../..", file))
				check.Must(t, err)
				if stack := findStack(stacks, file); stack != "" {
					t.Errorf("there is a %s for %s:\n%s", kind, feature, stack)
				}
			}
		}
	}
	check.Equal(t, "what is watched", sets.List(requests.watched), []string{"configmaps", "nodes", "pods", "services"})
	check.Equal(t, "what else is asked for", sets.List(requests.asked.Difference(requests.watched)),
		[]string{"csinodes", "events", "leases", "resourceslices", "serviceaccounts"})
}

// findStack returns the first that has a frame in the file or directory, or "".
func findStack(stacks []string, file string) string {
	if i := slices.IndexFunc(stacks, func(stack string) bool { return strings.Contains(stack, "/"+file) }); i >= 0 {
		return stacks[i]
	}
	return ""
}

// timersMade counts the timers that the process has allocated, by the files of their stacks.
func timersMade() map[string]int64 {
	// The profile lags by up to two collections.
	runtime.GC()
	runtime.GC()
	size, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, size+1000)
	size, _ = runtime.MemProfile(records, true)

	made := map[string]int64{}
	for _, record := range records[:size] {
		frames := runtime.CallersFrames(record.Stack())
		var files []string
		isTimer := false
		for more := true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			files = append(files, frame.File)
			isTimer = isTimer || frame.Function == "time.newTimer" || frame.Function == "time.Sleep"
		}
		if isTimer {
			made[strings.Join(files, "\n")] += record.AllocObjects
		}
	}
	return made
}

// requestLog notes the resources that an agent asks the API server for.
type requestLog struct {
	next http.RoundTripper

	mu             sync.Mutex
	watched, asked sets.Set[string]
}

func (l *requestLog) RoundTrip(request *http.Request) (*http.Response, error) {
	resource := request.URL.Path // as for discovery
	if route.MatchString(resource) {
		resource = keyOf(request).resource
	}
	l.mu.Lock()
	l.asked.Insert(resource)
	if request.URL.Query().Has("watch") {
		l.watched.Insert(resource)
	}
	l.mu.Unlock()
	if _, isServed := kinds[resource]; !isServed {
		return respond(http.StatusNotFound, "text/plain", http.NoBody), nil
	}
	return l.next.RoundTrip(request)
}
