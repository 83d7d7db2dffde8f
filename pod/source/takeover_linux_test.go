package source

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/typed/core/v1/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const kubeletsUID types.UID = "kubelets"

var (
	webText = podText("web\n  labels: {app: web}", "one") +
		"    imagePullPolicy: IfNotPresent\n    command: [serve, $(PORT)]\n    env: [{name: PORT, value: '80'}]\n"
	// quietEdit differs in nothing that a runtime keeps.
	quietEdit = webText + "  restartPolicy: OnFailure\n"
)

// handover is a node on which a kubelet has run the pod "web".
type handover struct {
	*testing.T
	// base holds the manifests' directory, and what may take its place.
	base, dir, path string
	rootDir         string

	uid     types.UID
	started *nodekit.StartedPod
	// mirror is nil for a node with no API server.
	mirror  *v1.Pod
	apiDown bool
}

func newHandover(t *testing.T) *handover {
	h := &handover{T: t, base: t.TempDir(), rootDir: t.TempDir(), uid: kubeletsUID}
	h.dir = filepath.Join(h.base, "manifests")
	h.path = filepath.Join(h.dir, "web.yaml")
	h.write("manifests/web.yaml", webText)
	return h
}

func (h *handover) write(name, text string) {
	write(h.T, filepath.Join(h.base, filepath.Dir(name)), filepath.Base(name), text)
}

func (h *handover) move(from, to string) {
	check.Must(h, os.Rename(filepath.Join(h.base, from), filepath.Join(h.base, to)))
}

func (h *handover) link(target, name string) {
	check.Must(h, os.RemoveAll(filepath.Join(h.base, name)))
	check.Must(h, os.Symlink(target, filepath.Join(h.base, name)))
}

// runKubelet starts the pod of a text, now. Files that change after it have later times.
func (h *handover) runKubelet(text string) {
	pod := parseLeniently([]byte(text), testNode, nodekit.SourceFile).pods[0].pod
	setUID(pod, h.uid)
	seen := time.Now()
	annotations := map[string]string{nodekit.SourceAnnotation: "file", nodekit.SeenAnnotation: seen.Format(time.RFC3339Nano)}
	maps.Copy(annotations, pod.Annotations)
	h.started = &nodekit.StartedPod{Ready: true, Labels: maps.Clone(pod.Labels), Annotations: annotations, Containers: map[string]nodekit.StartedContainer{
		"main": {
			SpecHash: nodekit.ContainerHash(&pod.Spec.Containers[0]),
			Process:  &nodekit.StartedProcess{Command: []string{"serve", "80"}, Env: map[string]string{"PORT": "80", "KUBERNETES_PORT": "443"}},
		},
	}}
	// This is what any API server adds, and what a user may.
	h.mirror = pod
	h.mirror.Annotations[v1.MirrorPodAnnotationKey] = string(h.uid)
	h.mirror.Labels["by"] = "a-user"
	h.mirror.Spec.Priority, h.mirror.Spec.PreemptionPolicy = new(int32(0)), new(v1.PreemptLowerPriority)

	// The files' clock is coarser than the program's.
	for probe := h.TempDir(); ; {
		write(h.T, probe, "probe", "")
		info, err := os.Stat(filepath.Join(probe, "probe"))
		check.Must(h, err)
		if changeTime(info).After(seen) {
			return
		}
	}
}

func (h *handover) options() Options {
	opts := Options{ManifestPath: h.dir, RootDir: h.rootDir, Takeover: &Takeover{
		RunningUID: func(_ context.Context, name types.NamespacedName) (types.UID, error) {
			if name.Name != "web-node-1" {
				return "", nil
			}
			return h.uid, nil
		},
		Inspect:   func(context.Context, types.UID) (*nodekit.StartedPod, error) { return h.started, nil },
		Supported: func(context.Context, *v1.Pod) error { return nil },
	}}
	if h.mirror != nil {
		client := &fake.FakeCoreV1{Fake: &clienttesting.Fake{}}
		client.AddReactor("list", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
			if h.apiDown {
				return true, nil, errors.New("unreachable")
			}
			return true, &v1.PodList{Items: []v1.Pod{*h.mirror}}, nil
		})
		opts.Client = client
	}
	return opts
}

// outcome is what a start would do to the kubelet's pod.
type outcome string

const (
	kept     outcome = "kept"
	replaced outcome = "replaced"
	stopped  outcome = "stopped"
)

func (h *handover) outcome() outcome {
	source, err := New(testNode, store.New(), h.options())
	check.Must(h, err)
	switch pods, _ := source.ReadManifests(); {
	case len(pods) == 0:
		return stopped
	case pods[0].UID == h.uid && pods[0].Annotations[nodekit.HashAnnotation] == string(h.uid):
		return kept
	default:
		return replaced
	}
}

// start runs a Source that has no API server.
func (h *handover) start() *rig {
	h.mirror = nil
	return startWith(h.T, h.options())
}

func TestTakeoverTellsWhetherAManifestHasChanged(t *testing.T) {
	type step = func(*handover)
	writes := func(name, text string) step { return func(h *handover) { h.write(name, text) } }
	edits := func(old, edited string) step {
		return writes("manifests/web.yaml", strings.Replace(webText, old, edited, 1))
	}
	without := func(value string) string { return strings.Replace(webText, value, "null", 1) }
	movesInAndAdds := func(h *handover) {
		h.move("manifests", "gone")
		h.move("old", "manifests")
		h.write("manifests/.other", "")
	}
	// The first step is the last before the kubelet starts, and the second comes after its end.
	for name, c := range map[string]struct {
		before, after     step
		alone, withMirror outcome
	}{
		"nothing":            {nil, nil, kept, kept},
		"another file added": {nil, writes("manifests/.other", ""), kept, kept},
		"work in /etc":       {nil, writes("other", ""), kept, kept},
		"same bytes":         {nil, writes("manifests/web.yaml", webText), replaced, kept},
		"a default spelt":    {nil, writes("manifests/web.yaml", webText+"  restartPolicy: Always\n"), replaced, kept},
		"edited":             {nil, writes("manifests/web.yaml", quietEdit), replaced, replaced},
		"field dropped":      {nil, edits("    workingDir: /work\n", ""), replaced, replaced},
		"label dropped":      {nil, edits("{app: web}", "{}"), replaced, replaced},
		"UID set":            {nil, edits("  labels", "  uid: mine\n  labels"), replaced, replaced},
		"edited, with its old time": {nil, func(h *handover) {
			h.write("manifests/web.yaml", quietEdit)
			check.Must(h, os.Chtimes(h.path, time.Unix(1, 0), time.Unix(1, 0)))
		}, replaced, replaced},
		"older file moved in": {writes("old", quietEdit), func(h *handover) { h.move("old", "manifests/web.yaml") }, replaced, replaced},
		"older directory moved in": {writes("old/web.yaml", quietEdit), func(h *handover) {
			h.move("manifests", "gone")
			h.move("old", "manifests")
		}, replaced, replaced},
		"link to an older directory": {writes("old/web.yaml", quietEdit), func(h *handover) { h.link("old", "manifests") }, replaced, replaced},
		"link to the same content":   {writes("old/web.yaml", webText), func(h *handover) { h.link("old", "manifests") }, replaced, kept},
		"links left alone": {func(h *handover) {
			h.write("v1/web", webText)
			h.link("v1", "current")
			h.link("../current/web", "manifests/web.yaml")
		}, nil, kept, kept},
		"link on the way switched": {func(h *handover) {
			h.write("v1/web", webText)
			h.write("v2/web", quietEdit)
			h.link("v1", "current")
			h.link("../current/web", "manifests/web.yaml")
		}, func(h *handover) { h.link("v2", "current") }, replaced, replaced},
		"the pod is a backup's": {func(h *handover) {
			h.move("manifests/web.yaml", "manifests/web.yaml.bak")
			h.write("manifests/web.yaml", quietEdit)
		}, nil, replaced, replaced},
		"the pod's file is gone, and another has its name": {writes("manifests/other.yaml", quietEdit), func(h *handover) {
			check.Must(h, os.Remove(h.path))
		}, kept, replaced}, // Only the mirror can know.
		"a backup that can't be what runs": {writes("manifests/web.yaml.bak", podText("web", "older")), nil, kept, kept},
		"clock set back": {nil, func(h *handover) {
			h.write("manifests/web.yaml", quietEdit)
			h.started.Annotations[nodekit.SeenAnnotation] = time.Now().Add(time.Hour).Format(time.RFC3339Nano)
		}, replaced, replaced},
		"mirror of another life": {nil, func(h *handover) {
			h.write("manifests/web.yaml", webText)
			h.mirror.Annotations[v1.MirrorPodAnnotationKey] = "another"
		}, replaced, replaced},
		"mirror that a webhook has added to": {nil, func(h *handover) {
			h.write("manifests/.other", "")
			main := &h.mirror.Spec.Containers[0]
			main.Image, main.Env = "proxy/one", append(main.Env, v1.EnvVar{Name: "HTTP_PROXY"})
		}, kept, kept},
		"mirror that admission has put things in front of": {nil, func(h *handover) {
			h.write("manifests/.other", "")
			spec := &h.mirror.Spec
			spec.Containers[0].Env = slices.Insert(spec.Containers[0].Env, 0, v1.EnvVar{Name: "KUBERNETES_PORT", Value: "443"})
			spec.Containers = slices.Insert(spec.Containers, 0, v1.Container{Name: "proxy"})
			spec.Tolerations = append(spec.Tolerations, v1.Toleration{Operator: v1.TolerationOpEqual, Value: "first"})
		}, kept, kept},
		"mirror under AlwaysPullImages": {nil, func(h *handover) {
			h.write("manifests/.other", "")
			h.mirror.Spec.Containers[0].ImagePullPolicy = v1.PullAlways
		}, kept, kept},
		// A new file hides the move.
		"older directory with a label less":    {writes("old/web.yaml", without("{app: web}")), movesInAndAdds, kept, replaced},
		"older directory with a variable less": {writes("old/web.yaml", without("[{name: PORT, value: '80'}]")), movesInAndAdds, kept, replaced},

		"older directory with a field less": {writes("old/web.yaml", without("[{name: PORT, value: '80'}]")), func(h *handover) {
			movesInAndAdds(h)
			h.mirror.Spec.Containers[0].Env[0] = v1.EnvVar{Name: "PORT", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{}}}
		}, kept, replaced},

		// The file is older than the pod, as after a change of staticPodPath.
		"other image":      {edits("one", "two"), nil, replaced, replaced},
		"other command":    {edits("serve", "serve, -v"), nil, replaced, replaced},
		"other variable":   {edits("'80'", "'81'"), nil, replaced, replaced},
		"other label":      {edits("app: web", "app: db"), nil, replaced, replaced},
		"other annotation": {edits("  labels", "  annotations: {a: b}\n  labels"), nil, replaced, replaced},
		"other container":  {edits("name: main", "name: next"), nil, replaced, replaced},
		"other source":     {nil, func(h *handover) { h.started.Annotations[nodekit.SourceAnnotation] = "http" }, replaced, replaced},

		// By itself, a Source would not run these.
		"only a backup":      {func(h *handover) { h.move("manifests/web.yaml", "manifests/web.yaml~") }, nil, kept, kept},
		"only a hidden file": {func(h *handover) { h.move("manifests/web.yaml", "manifests/.web.yaml") }, nil, stopped, stopped},
		"second document":    {writes("manifests/web.yaml", webText+"---\nkind: ["), nil, kept, kept},
		"service account":    {writes("manifests/web.yaml", webText+"  serviceAccountName: a\n"), nil, kept, kept},
		"made invalid":       {nil, writes("manifests/web.yaml", webText+"  restartPolicy: Often\n"), stopped, stopped},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHandover(t)
			if c.before != nil {
				c.before(h)
			}
			h.runKubelet(webText)
			if c.after != nil {
				c.after(h)
			}
			check.Equal(t, "with a mirror", h.outcome(), c.withMirror)
			h.mirror = nil
			check.Equal(t, "with no API server", h.outcome(), c.alone)
			written, err := os.ReadDir(h.rootDir)
			check.Must(t, err)
			check.Equal(t, "files that ReadManifests has written", len(written), 0)
		})
	}
}

func TestAdoptedUIDLastsAsLongAsItsManifest(t *testing.T) {
	t.Parallel()
	h := newHandover(t)
	h.runKubelet(webText)
	h.start().stop()

	h.write("manifests/web.yaml", "# saved again\n"+webText)
	check.Equal(t, "after a restart", h.outcome(), kept)
	h.uid = "" // The runtime has lost the pod.
	r := h.start()
	r.expect("+web one")
	if r.store.Get(kubeletsUID) == nil {
		t.Error("the pod has lost its UID")
	}
	r.stop()

	// Not even a file that seems older than the sandbox outweighs the saved one.
	h.uid = kubeletsUID
	h.write("manifests/web.yaml", quietEdit)
	h.runKubelet(quietEdit)
	check.Equal(t, "after an edit", h.outcome(), replaced)
}

func TestLaterKubeletsUIDTakesThePlaceOfTheAdoptedOne(t *testing.T) {
	t.Parallel()
	h := newHandover(t)
	h.runKubelet(webText)
	h.start().stop()
	h.uid = "next-kubelets"
	h.runKubelet(webText)
	check.Equal(t, "outcome", h.outcome(), kept)
}

func withUID(text string) string {
	return strings.Replace(text, "  labels", "  uid: kubelets\n  labels", 1)
}

func TestPodThatSetsItsUID(t *testing.T) {
	t.Parallel()
	h := newHandover(t)
	h.runKubelet(withUID(webText))
	h.write("manifests/web.yaml", withUID(webText))
	r := h.start()
	r.expect("+web one")
	r.expectNothing()
	r.stop()

	h.write("manifests/web.yaml", withUID(quietEdit))
	r = h.start()
	r.expect("+web one", "-web one", "+zz") // The last is the marker of expectNothing.
	r.store.Forget(kubeletsUID)
	r.expect("+web one")
}

// The state file has the new content before the old pod has stopped, and both have one UID.
func TestNextAgentFinishesTheReplacementOfAPodThatSetsItsUID(t *testing.T) {
	t.Parallel()
	for _, editedUnderAgent := range []bool{false, true} {
		h := newHandover(t)
		h.write("manifests/web.yaml", withUID(webText))
		h.runKubelet(withUID(webText))
		r := h.start()
		r.expect("+web one")
		if editedUnderAgent {
			h.write("manifests/web.yaml", withUID(quietEdit))
		} else {
			r.stop()
			h.write("manifests/web.yaml", withUID(quietEdit))
			r = h.start()
			r.expect("+web one")
		}
		r.expect("-web one")
		r.stop()

		isReplaced := func() bool {
			r := h.start()
			defer r.stop()
			return r.store.Get(kubeletsUID).Removed
		}
		check.Equal(t, "whether the old sandbox is replaced", isReplaced(), true)
		h.runKubelet(withUID(quietEdit))
		check.Equal(t, "whether the new sandbox is replaced", isReplaced(), false)
	}
}

func TestKubeletsBackupCountsUntilItIsNotNeeded(t *testing.T) {
	t.Parallel()
	h := newHandover(t)
	h.move("manifests/web.yaml", "manifests/web.yaml.bak")
	h.runKubelet(webText)
	h.start().stop()
	r := h.start()
	r.expect("+web one")
	h.write("manifests/web.yaml", podText("web", "two"))
	r.expect("-web one", "+web two")
	check.Must(t, os.Remove(h.path))
	r.expect("-web two")
	r.stop()
	check.Equal(t, "with the old sandbox still there", h.outcome(), stopped)
}

func TestRenamingToABackupStopsAnAdoptedPod(t *testing.T) {
	t.Parallel()
	h := newHandover(t)
	h.runKubelet(webText)
	h.start().stop()
	h.runKubelet(webText) // The sandbox is newer than the state file.
	h.move("manifests/web.yaml", "manifests/web.yaml.bak")
	check.Equal(t, "outcome", h.outcome(), stopped)
}

func TestKubeletsInvalidManifestCountsUntilItChanges(t *testing.T) {
	t.Parallel()
	h, text := newHandover(t), webText+"  serviceAccountName: a\n"
	h.write("manifests/web.yaml", text)
	h.runKubelet(text)
	h.start().stop()
	h.uid = ""
	r := h.start()
	r.expect("+web one")
	h.write("manifests/web.yaml", strings.Replace(text, "one", "two", 1))
	r.expect("its last good content stays in force: " + h.path + ": spec.serviceAccountName")
	h.write("manifests/web.yaml", podText("web", "two"))
	r.expect("-web one", "+web two")
}

func TestTakeoverWaitsForAFileThatIsBeingWritten(t *testing.T) {
	t.Parallel()
	h := newHandover(t)
	h.runKubelet(webText)
	h.mirror = nil
	file, err := os.OpenFile(h.path, os.O_WRONLY, 0)
	check.Must(t, err)
	time.AfterFunc(4*settleTime, func() { file.Close() })
	if h.start().store.Get(kubeletsUID) == nil {
		t.Error("the files have synced without the pod")
	}
}

func TestTakeoverWaitsForTheMirrorButNotForEver(t *testing.T) {
	for outage, want := range map[time.Duration]outcome{mirrorPatience / 2: kept, time.Hour: replaced} {
		h := newHandover(t)
		h.runKubelet(webText)
		h.write("manifests/web.yaml", webText)
		synctest.Test(t, func(t *testing.T) {
			source, err := New(testNode, store.New(), h.options())
			check.Must(t, err)
			static, err := newStaticPods(t.Context(), source)
			check.Must(t, err)
			static.tracker.settleAtOnce([]string{h.path}, readManifest)
			began := time.Now()
			for h.apiDown = true; !static.publish(t.Context(), nodekit.SourceFile, nil); h.apiDown = time.Since(began) < outage {
				time.Sleep(takeoverRetry)
			}
			check.Equal(t, "whether the pod is kept", source.store.Get(kubeletsUID) != nil, want == kept)
			check.Equal(t, "whether the wait was bounded", time.Since(began) <= mirrorPatience, true)
		})
	}
}
