package explain_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/node/explain"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// rig is an explainer whose waits and secrets are what a test says. A pod's UID is its name.
type rig struct {
	*explain.Explainer
	t       *testing.T
	pods    *store.Store
	waits   map[types.UID][]nodekit.Wait
	secrets [][]byte
}

func newRig(t *testing.T, socket string) *rig {
	r := &rig{t: t, pods: store.New(), waits: map[types.UID][]nodekit.Wait{}}
	var err error
	r.Explainer, err = explain.New("node", r.pods, explain.Options{Socket: socket, Secrets: func(types.UID) [][]byte { return r.secrets }})
	check.Must(t, err)
	r.AddWaits(func(uid types.UID) []nodekit.Wait { return r.waits[uid] })
	var running sync.WaitGroup
	running.Go(func() {
		if err := r.Run(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
	return r
}

func withRig(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "")
		synctest.Wait()
		test(t, r)
	})
}

// add returns the context for the new pod's operations.
func (r *rig) add(name string) context.Context {
	r.pods.Put(nodekit.SourceAPI, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name)}})
	return observe.For(r.t.Context(), nodekit.PodRef{UID: types.UID(name), Namespace: "ns", Name: name}, "")
}

func (r *rig) begin(ctx context.Context, op nodekit.Operation) (context.Context, func(error)) {
	return observe.Begin(ctx, r, op)
}

// run has an operation take some time.
func (r *rig) run(ctx context.Context, op nodekit.Operation, d time.Duration, err error) {
	_, end := r.begin(ctx, op)
	time.Sleep(d)
	end(err)
}

func (r *rig) get(path string) string {
	answer := httptest.NewRecorder()
	r.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
	return answer.Body.String()
}

func (r *rig) want(path, want string) {
	r.t.Helper()
	if diff := cmp.Diff(strings.TrimPrefix(want, "\n"), r.get(path)); diff != "" {
		r.t.Errorf("%s (-want +got):\n%s", path, diff)
	}
}

func step(name string) nodekit.Operation {
	return nodekit.Operation{Kind: nodekit.OperationStep, Name: name}
}

func hook(name, method string) nodekit.Operation {
	return nodekit.Operation{Kind: nodekit.OperationHook, Hook: name, Name: method}
}

func TestAFailingHookIsNamed(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		ctx, failure := r.add("web"), errors.New("no licence")
		r.run(ctx, step("Admit"), 2*time.Millisecond, nil)
		for range 3 {
			ctx, end := r.begin(ctx, step("Prepare"))
			r.run(ctx, hook("objects", "PreparePod"), 0, nil)
			r.run(ctx, hook("volume", "PreparePod"), 0, nil)
			r.run(ctx, hook("vendor", "PreparePod"), 4*time.Second, failure)
			end(failure)
		}
		r.waits["web"] = []nodekit.Wait{{For: "its preparation", Step: "Prepare", Err: failure, NextTry: time.Now().Add(1500 * time.Millisecond)}}
		r.want("/explain/ns/web", `
Pod ns/web is Pending. It waits for:
- its preparation, 12 s
    failed in:  hook vendor (PreparePod)
    last error: no licence
    next try:   in 1.5 s

Timeline of web, in UTC:
Jan 01 00:00:00.000     2 ms  Admit
Jan 01 00:00:08.002    4.0 s  Prepare, failed 3 times: no licence
                       4.0 s    hook vendor (PreparePod), failed
                       <1 ms    hooks objects, volume
`)
		var report struct {
			Pods []struct {
				Waits    []map[string]string
				Timeline []struct {
					Parts      []struct{ Hook string }
					QuickHooks []string
				}
			}
		}
		check.Must(r.t, json.Unmarshal([]byte(r.get("/explain/ns/web?format=json")), &report))
		check.Equal(r.t, "the wait in JSON", report.Pods[0].Waits[0]["failedIn"], "hook vendor (PreparePod)")
		check.Equal(r.t, "the hooks in JSON", fmt.Sprint(report.Pods[0].Timeline[1]), "{[{vendor}] [objects volume]}")
	})
}

func TestTheNodeListsItsTroublesAndStuckPods(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		born := time.Now()
		r.AddTroubles(func() []nodekit.Trouble {
			return []nodekit.Trouble{{What: "Can't renew the lease", Since: born, Err: errors.New("refused")}}
		})
		admission := []nodekit.Wait{{For: "admission", Step: "Admit"}}
		ctx, _ := r.begin(r.add("a-hung"), step("Admit"))
		r.begin(ctx, hook("vendor", "AdmitPod"))
		r.add("b-behind")
		r.begin(r.add("c-amending"), hook("vendor", "AmendStatus"))
		r.add("d-stopping")
		r.add("well")
		time.Sleep(12 * time.Second)
		r.add("young")
		r.waits = map[types.UID][]nodekit.Wait{
			"a-hung": admission, "b-behind": admission, "young": admission,
			"d-stopping": {{For: "its preStop hook", Since: born, Deadline: born.Add(100 * time.Second)}},
		}
		r.want("/explain", `
Node node has 1 trouble and 4 stuck pods, of 6.

Can't renew the lease.
  since:      12 s ago, at 2000-01-01 00:00:00 UTC
  last error: refused

Pod ns/a-hung is Pending. It waits for:
- admission, 12 s
    under way:  hook vendor (AdmitPod), 12 s

Pod ns/b-behind is Pending. It waits for:
- admission, after pod ns/a-hung, 12 s
    under way:  hook vendor (AdmitPod), 12 s

Pod ns/c-amending is Pending. It waits for:
- a call to return, 12 s
    under way:  hook vendor (AmendStatus), 12 s

Pod ns/d-stopping is Pending. It waits for:
- its preStop hook, 12 s of 100 s
`)
	})
}

func TestHistoryIsBoundedAndGoesWithItsPod(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		ctx := r.add("web")
		for i := range 500 {
			ctx, end := r.begin(ctx, step("Prepare"))
			for range 100 {
				r.run(ctx, hook("vendor", "PreparePod"), time.Millisecond, nil)
			}
			end(errors.New(strconv.Itoa(i) + strings.Repeat("x", 5000)))
		}
		var report struct {
			Pods []struct {
				OmittedSteps int
				Timeline     []struct {
					Error        string
					Parts        []struct{}
					OmittedParts int
				}
			}
		}
		check.Must(t, json.Unmarshal([]byte(r.get("/explain/ns/web?format=json")), &report))
		pod := report.Pods[0]
		last := pod.Timeline[len(pod.Timeline)-1]
		check.Equal(t, "what is kept", fmt.Sprint(len(pod.Timeline), pod.OmittedSteps, len(last.Parts), last.OmittedParts, len(last.Error)), "50 450 64 36 1003")
		check.Equal(t, "the last failure", last.Error[:3], "499")

		_, endLate := r.begin(ctx, step("RemoveGarbage"))
		r.pods.Remove("web")
		r.pods.Forget("web")
		endLate(nil)
		r.run(ctx, hook("vendor", "AmendStatus"), 0, nil)
		orphan := observe.For(t.Context(), nodekit.PodRef{UID: "orphan"}, "")
		r.run(orphan, step("CleanUp"), 0, nil)
		r.want("/explain", "Node node has 0 troubles and 0 stuck pods, of 1.\n")
		r.run(orphan, step("Purge"), 0, nil)
		r.want("/explain", "Node node has 0 troubles and 0 stuck pods, of 0.\n")
	})
}

func volume(name string) nodekit.Operation {
	return nodekit.Operation{Kind: nodekit.OperationVolume, Name: "SetUp", Subject: name}
}

func TestCallsSideBySideStayUnderTheirCallers(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		ctx, endStep := r.begin(r.add("web"), step("Prepare"))
		slow, endSlow := r.begin(ctx, volume("slow"))
		_, endOther := r.begin(ctx, volume("other"))
		r.run(ctx, volume("instant"), 0, nil)
		r.run(slow, nodekit.Operation{Kind: nodekit.OperationCRI, Name: "PullImage"}, time.Second, nil)
		endOther(nil)
		endSlow(nil)
		endStep(nil)
		r.want("/explain/ns/web", `
Pod ns/web is Pending. It waits for nothing.

Timeline of web, in UTC:
Jan 01 00:00:00.000    1.0 s  Prepare
                       1.0 s    Volume SetUp slow
                       1.0 s      CRI PullImage
                       1.0 s    Volume SetUp other
`)
	})
}

func TestWhatMattersOutlastsAFlood(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := r.add("web")
		ctx, end := r.begin(pod, step("Prepare"))
		for i := range 200 {
			r.run(ctx, volume(strconv.Itoa(i)), 2*time.Millisecond, nil)
		}
		r.run(ctx, volume("broken"), 0, errors.New("no"))
		r.run(ctx, hook("vendor", "PreparePod"), time.Minute, nil)
		end(nil)
		for range 200 {
			r.run(pod, step("Update"), 0, nil)
		}
		for _, want := range []string{"SetUp broken, failed\n", "60 s    hook vendor (PreparePod)\n", "(138 more calls not kept)\n", "Update 200 times\n"} {
			check.Contains(t, "the timeline", r.get("/explain/ns/web"), want)
		}
	})
}

func TestWorkThatOutlastsAPodDoesNotBringItBack(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		ctx, end := r.begin(r.add("web"), step("StartContainer"))
		end(context.Canceled)
		r.pods.Remove("web")
		r.pods.Forget("web")
		_, endPull := r.begin(ctx, nodekit.Operation{Kind: nodekit.OperationCRI, Name: "PullImage"})
		defer endPull(nil)
		time.Sleep(time.Minute)
		r.want("/explain", "Node node has 0 troubles and 0 stuck pods, of 0.\n")
	})
}

func TestSecretsAreHidden(t *testing.T) {
	for _, secret := range []string{"hunter2", "hunter2\n", "hunter2\"'\\", "line one of hunter2\nline two", "hunter2\x00nul", "<hunter2>"} {
		inJSON, _ := json.Marshal(secret)
		for _, failure := range []error{
			fmt.Errorf("exec: %s: not found", secret),
			fmt.Errorf("exec: %q: not found", "KEY="+secret),
			fmt.Errorf(`{"command":%s}: not found`, inJSON),
		} {
			withRig(t, func(t *testing.T, r *rig) {
				// One secret lies within the other.
				r.secrets = [][]byte{[]byte("hunt"), []byte(secret), []byte("1")}
				r.run(r.add("web"), step("StartContainer"), 0, failure)
				r.waits["web"] = []nodekit.Wait{{For: "a probe", Err: failure}}
				r.pods.SetStatus("web", &v1.PodStatus{Reason: "Refused", Message: failure.Error()})
				before := r.get("/explain/ns/web")
				r.pods.SetStatus("web", &v1.PodStatus{})
				r.secrets = nil // The Secret is deleted.
				r.waits["web"] = []nodekit.Wait{{For: "a start", Step: "StartContainer", Err: failure}}
				for _, answer := range []string{before, r.get("/explain/ns/web"), r.get("/explain?format=json")} {
					if strings.Contains(answer, "er2") || !strings.Contains(answer, "[redacted]") || !strings.Contains(answer, "not found") {
						t.Errorf("%q is shown as:\n%s", secret, answer)
					}
				}
			})
		}
	}
}

// TestPodTextStaysText puts random text wherever a pod, a hook or a runtime can.
func TestPodTextStaysText(t *testing.T) {
	pieces := []string{"\n", "\r", "\x1b[2J", "\u009b", "\u202e", "\u2028", "\u3164", "\xff", "\t", "\b", "   ", "%s", "- forged", "é"}
	answers := func(text string) (all string) {
		withRig(t, func(_ *testing.T, r *rig) {
			failure := errors.New(text)
			r.AddTroubles(func() []nodekit.Trouble { return []nodekit.Trouble{{What: text, Err: failure}} })
			op := nodekit.Operation{Kind: nodekit.OperationStep, Name: text, Container: text}
			ctx, end := r.begin(r.add(text), op)
			r.run(ctx, hook(text, text), 0, failure)
			r.run(ctx, hook(text, text), 0, nil)
			r.run(ctx, nodekit.Operation{Kind: nodekit.OperationKind(text), Name: text, Subject: text}, time.Second, nil)
			end(failure)
			r.pods.SetStatus(types.UID(text), &v1.PodStatus{Reason: text, Message: text})
			r.waits[types.UID(text)] = []nodekit.Wait{{For: text, Err: failure, Step: text, Container: text}}
			name := url.QueryEscape(text)
			for _, path := range []string{"/explain", "/explain?pod=" + name, "/explain?format=json&pod=" + name, "/explain?pod=x" + name, "/explain?format=" + name} {
				all += r.get(path)
			}
		})
		return all
	}
	lines := strings.Count(answers("plain"), "\n")
	dice := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		text := "a"
		for range 4 {
			text += pieces[dice.IntN(len(pieces))]
		}
		all := answers(text)
		isUnsafe := func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) || r == '\u3164' }
		if strings.Count(all, "\n") != lines || strings.ContainsFunc(all, isUnsafe) || !utf8.ValidString(all) || strings.Contains(all, "%!") {
			t.Fatalf("%q gives %q", text, all)
		}
	}
}

func TestAsk(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	ask := func(pod string) string {
		answer, err := explain.Ask(t.Context(), socket, pod, explain.Text)
		return fmt.Sprint(answer, err)
	}
	if answer := ask(""); !strings.HasPrefix(answer, "no agent answers at "+socket) {
		t.Fatalf("with no agent, the answer is %q", answer)
	}
	r := newRig(t, socket)
	r.add("etcd-node")
	for strings.HasPrefix(ask(""), "no agent") {
		runtime.Gosched()
	}
	const found = "Pod ns/etcd-node is Pending. It waits for nothing.\n<nil>"
	for pod, want := range map[string]string{
		"":             "Node node has 0 troubles and 0 stuck pods, of 1.\n<nil>",
		"ns/etcd-node": found, "etcd-node": found, "etcd": found,
		"other/etcd-node": `Node node has no pod "other/etcd-node".`,
		"ns/a?b#c":        `Node node has no pod "ns/a?b#c".`,
	} {
		check.Equal(t, "the answer for "+pod, ask(pod), want)
	}
}
