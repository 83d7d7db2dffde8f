package source

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// rig runs a Source on real files. Only notifications can make it look at them.
type rig struct {
	t     *testing.T
	dir   string
	store *store.Store
	// news has "+name image", "-name image" and the messages of events.
	news chan string
	stop func()
}

func (r *rig) Event(_ runtime.Object, _, _, message string) { r.news <- message }

func start(t *testing.T, dir, rootDir string) *rig {
	return startWith(t, Options{ManifestPath: dir, RootDir: rootDir})
}

func startWith(t *testing.T, opts Options) *rig {
	r := launch(t, opts)
	<-r.store.AllSynced()
	return r
}

// launch doesn't wait for the sources to sync.
func launch(t *testing.T, opts Options) *rig {
	r := &rig{t: t, dir: opts.ManifestPath, store: store.New(nodekit.SourceAPI, nodekit.SourceFile), news: make(chan string, 100)}
	r.store.Subscribe(func(old, current *nodekit.PodSnapshot) {
		if current == nil {
			return
		}
		pod := strings.TrimSuffix(current.Pod.Name, "-node-1") + " " + current.Pod.Spec.Containers[0].Image
		if old == nil {
			r.news <- "+" + pod
		} else if current.Removed {
			r.news <- "-" + pod
		}
	})
	opts.RescanInterval, opts.Recorder = time.Hour, r
	source, err := New(testNode, r.store, opts)
	check.Must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- source.Run(ctx) }()
	r.stop = sync.OnceFunc(func() { cancel(); check.Must(t, <-done) })
	t.Cleanup(r.stop)
	return r
}

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	check.Must(t, os.MkdirAll(dir, 0o755))
	check.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
}

func startWithWeb(t *testing.T) (r *rig, path string) {
	t.Parallel()
	dir := t.TempDir()
	write(t, dir, "web.yaml", podText("web", "one"))
	r = start(t, dir, "")
	r.expect("+web one")
	return r, filepath.Join(dir, "web.yaml")
}

// expect requires that the next news contain these texts.
func (r *rig) expect(texts ...string) {
	r.t.Helper()
	for _, want := range texts {
		select {
		case got := <-r.news:
			if !strings.Contains(got, want) {
				r.t.Fatalf("got %q, want %q", got, want)
			}
		case <-time.After(time.Minute):
			r.t.Fatalf("got nothing, want %q", want)
		}
	}
}

// expectNothing adds a last file, and requires that its pod is the next news.
func (r *rig) expectNothing() {
	r.t.Helper()
	name := fmt.Sprint("zz", time.Now().UnixNano())
	write(r.t, r.dir, name, podText(name, "marker"))
	r.expect("+" + name)
}

func TestFileIsChangedAndRemoved(t *testing.T) {
	r, path := startWithWeb(t)
	write(t, r.dir, "web.yaml", podText("web", "two"))
	r.expect("-web one", "+web two")
	check.Must(t, os.Remove(path))
	r.expect("-web two")
}

func TestOnePodOfAFileChangesAlone(t *testing.T) {
	r, _ := startWithWeb(t)
	write(t, r.dir, "web.yaml", podsText("a:one", "web:one", "b:one"))
	r.expect("+a one", "+b one")
	write(t, r.dir, "web.yaml", listText("List", podText("b", "one"), podText("a", "two"), podText("web", "one")))
	r.expect("-a one", "+a two")
	r.expectNothing()
}

func TestRemovedAndPutStraightBack(t *testing.T) {
	r, path := startWithWeb(t)
	away := filepath.Join(t.TempDir(), "web.yaml")
	check.Must(t, os.Rename(path, away))
	check.Must(t, os.Rename(away, path))
	r.expect("-web one")
	r.expectNothing()
	r.store.Forget(parse(t, podText("web", "one")).pod.UID)
	r.expect("+web one")
}

func TestUpdateByUnlinkRestartsOnlyWhatChanged(t *testing.T) {
	r, path := startWithWeb(t)
	update := func(text string, news ...string) {
		t.Helper()
		write(t, r.dir, ".staged", text)
		check.Must(t, errors.Join(os.Remove(path), os.Rename(filepath.Join(r.dir, ".staged"), path)))
		r.expect(news...)
		r.expectNothing()
	}
	update(podsText("a:one", "web:one"), "+a one")
	update(podsText("a:two", "web:one"), "-a one", "+a two")
	update("# a comment\n" + podsText("a:two", "web:one"))
}

func TestSavingOrRenamingChangesNothing(t *testing.T) {
	r, path := startWithWeb(t)
	check.Must(t, os.Rename(path, path+"~"))
	write(t, r.dir, "web.yaml", "# saved by an editor\n"+podText("web", "one"))
	r.expectNothing()
	write(t, r.dir, ".staged", podText("web", "one"))
	check.Must(t, os.Rename(filepath.Join(r.dir, ".staged"), path))
	r.expectNothing()
	check.Must(t, os.Rename(path, filepath.Join(r.dir, "renamed.json")))
	r.expectNothing()
}

func TestStrayFilesAreNotPods(t *testing.T) {
	r, _ := startWithWeb(t)
	for i, name := range strings.Fields(".a.yaml.swp a.yaml.swp a.yaml~ #a.yaml# .#a.yaml 4913 a.yaml.bak a.yaml.BAK.2024-01-02 a.yaml.orig a.tmp a.yaml.dpkg-old a.yaml.rpmsave a.yaml.save.1") {
		write(t, r.dir, name, podText(fmt.Sprint("stray", i), "x"))
	}
	write(t, filepath.Join(r.dir, "sub"), "a.yaml", podText("below", "x"))
	r.expectNothing()
	for _, name := range []string{"backup.yaml", "etcd.backup.yaml", "old", "web.manifest"} {
		check.Equal(t, name+" is stray", isStray(name), false)
	}
}

func TestBadFileIsReportedOnceAndKeepsItsPod(t *testing.T) {
	r, path := startWithWeb(t)
	write(t, r.dir, "web.yaml", podText("web", "''"))
	r.expect("its last good content stays in force: " + path + ": spec.containers[0].image: Required")
	r.expectNothing()
	write(t, r.dir, "web.yaml", podText("web", "one"))
	r.expectNothing()
}

func TestSizeLimit(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "big", "")
	path := filepath.Join(dir, "big")
	check.Must(t, os.Truncate(path, 10<<20))
	content, err := readManifest(path)
	check.Must(t, err)
	check.Equal(t, "bytes read", len(content), 10<<20)
	for _, size := range []int64{10<<20 + 1, 1 << 32} {
		check.Must(t, os.Truncate(path, size))
		_, err = readManifest(path)
		wantError(t, err, "larger than 10 MiB")
	}
}

func TestDirectoryAppearsLaterWithALink(t *testing.T) {
	t.Parallel()
	dir, elsewhere := filepath.Join(t.TempDir(), "etc", "manifests"), t.TempDir()
	r := start(t, dir, "")
	write(t, elsewhere, "target", podText("web", "one"))
	check.Must(t, os.MkdirAll(dir, 0o755))
	check.Must(t, os.Symlink(filepath.Join(elsewhere, "target"), filepath.Join(dir, "web.yaml")))
	r.expect("+web one")
	write(t, elsewhere, "target", podText("web", "two"))
	r.expect("-web one", "+web two")
}

func TestPathIsOneFile(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	write(t, dir, "web.yaml", podText("web", "one"))
	write(t, dir, "other.yaml", podText("other", "one"))
	r := start(t, filepath.Join(dir, "web.yaml"), "")
	write(t, dir, "web.yaml", podText("web", "two"))
	r.expect("+web one", "-web one", "+web two")
}

func TestOnlyABadFileFallsBackAfterARestart(t *testing.T) {
	t.Parallel()
	dir, state := t.TempDir(), t.TempDir()
	for _, name := range []string{"broken", "changed", "gone"} {
		write(t, dir, name, podText(name, "one"))
	}
	start(t, dir, state).stop()
	write(t, dir, "broken", "kind: [")
	write(t, dir, "changed", podText("changed", "two"))
	check.Must(t, os.Remove(filepath.Join(dir, "gone")))
	r := start(t, dir, state)
	r.expect("stays in force", "+broken one", "+changed two")
	r.expectNothing()
}

func TestTakeoverKeepsInDoubtOnlyWhatCannotBeReplaced(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for name, image := range map[string]string{"kept": "unsupported", "new": "unsupported", "replaced": "fine"} {
		write(t, dir, name, podText(name, image))
	}
	write(t, dir, "kept-copy", podText("kept", "unsupported"))
	runtimeAway, undecided := true, true
	r := startWith(t, Options{ManifestPath: dir, Takeover: &Takeover{
		RunningUID: func(_ context.Context, name types.NamespacedName) (types.UID, error) {
			if runtimeAway {
				runtimeAway = false
				return "", errors.New("the runtime is away")
			}
			return map[string]types.UID{"kept-node-1": "old-1", "replaced-node-1": "old-2"}[name.Name], nil
		},
		Supported: func(_ context.Context, pod *v1.Pod) error {
			switch {
			case pod.Spec.Containers[0].Image == "fine":
				return nil
			case undecided:
				undecided = false
				return errors.New("not yet known")
			}
			return &nodekit.RefusalError{Reason: "Unsupported"}
		},
	}})
	r.expect("+kept", "already described", "+new", "+replaced")
	for uid, want := range map[types.UID]string{
		"old-1": "kept-node-1", parse(t, podText("new", "unsupported")).pod.UID: "new-node-1", parse(t, podText("replaced", "fine")).pod.UID: "replaced-node-1",
	} {
		if got := r.store.Get(uid); got == nil || got.Pod.Name != want || got.Pod.Annotations[nodekit.HashAnnotation] != string(uid) {
			t.Errorf("UID %s is %+v, want pod %s", uid, got, want)
		}
	}

	check.Must(t, os.Remove(filepath.Join(dir, "kept")))
	r.expectNothing()
	write(t, dir, "kept-copy", "# saved again\n"+podText("kept", "unsupported"))
	r.expectNothing()
	write(t, dir, "kept-copy", podText("kept", "fine"))
	r.expect("-kept unsupported", "+kept fine")
}

func TestReadManifests(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "web", podText("web", "one"))
	write(t, dir, "web-copy", podText("web", "two"))
	write(t, dir, "web~", "stray")
	write(t, dir, "bad", podText("bad", "''"))
	source, err := New(testNode, store.New(), Options{ManifestPath: dir})
	check.Must(t, err)
	pods, refused := source.ReadManifests()
	check.Equal(t, "pods", pods, []*v1.Pod{parse(t, podText("web", "one")).pod})
	check.Equal(t, "refusals", len(refused), 2)
	wantError(t, refused[0], filepath.Join(dir, "bad")+": spec.containers[0].image: Required")
	wantError(t, refused[1], filepath.Join(dir, "web-copy")+": metadata.name: pod default/web-node-1 is already described")
}

func TestUnlistableDirectoryFallsBackAfterARestart(t *testing.T) {
	t.Parallel()
	dir, state := filepath.Join(t.TempDir(), "manifests"), t.TempDir()
	write(t, dir, "web.yaml", podText("web", "one"))
	start(t, dir, state).stop()
	check.Must(t, os.RemoveAll(dir))
	check.Must(t, os.Symlink(dir, dir)) // a loop, which not even root can list
	source, err := New(testNode, store.New(), Options{ManifestPath: dir, RootDir: state})
	check.Must(t, err)
	preview := source.Preview(t.Context())
	check.Equal(t, "whether a preview knows the files", preview.FilesUnknown, true)
	check.Equal(t, "its pods", len(preview.Pods), 1)
	start(t, dir, state).expect("+web one")
}

func TestStateFile(t *testing.T) {
	open := func(content string) (*staticPods, error) {
		dir := t.TempDir()
		check.Must(t, os.Mkdir(filepath.Join(dir, "nodekit"), 0o700))
		write(t, dir, "nodekit/manifests.json", content)
		source, err := New(testNode, store.New(), Options{RootDir: dir, ManifestPath: "/etc/kubernetes/manifests", ManifestURL: "http://pods.test"})
		check.Must(t, err)
		return newStaticPods(t.Context(), source)
	}
	first := sample(t, "state/v1/manifests.json")
	s, err := open(first)
	check.Must(t, err)
	check.Equal(t, "pod of the sample", s.tracker.files["/etc/kubernetes/manifests/web.yaml"].granted[0].pod, parse(t, sample(t, "valid/minimal.yaml")).pod)

	s, err = open(sample(t, "state/v1/manifests-with-url.json"))
	check.Must(t, err)
	check.Equal(t, "pods of the URL", namesOf(s.tracker.url.granted).UnsortedList(), []types.NamespacedName{{Namespace: "default", Name: "b-node-1"}})
	// If this changes, upgrading the agent restarts every pod from a URL.
	check.Equal(t, "UID", s.tracker.url.granted[0].pod.UID, "74e3f57a4d5c304ed37c1e09412d2d22")

	adopted := sample(t, "state/v1/manifests-adopted.json")
	s, err = open(adopted)
	check.Must(t, err)
	check.Equal(t, "adopted UID", s.tracker.all()[0].granted[0].pod.UID, "5b1c0e2f7a9d4c3b8e6f1a2d3c4b5a69")
	check.Equal(t, "state to be saved again", s.tracker.state(), s.saved)

	s, err = open(first[:len(first)/2])
	check.Must(t, err)
	check.Equal(t, "pods of a damaged file", len(s.tracker.files), 0)

	_, err = open(`{"version": 2}`)
	wantError(t, err, statefile.ErrNewer.Error())
}

func TestDirectoryMayBeReplacedInSteps(t *testing.T) {
	r, path := startWithWeb(t)
	dir := filepath.Dir(path)
	check.Must(t, errors.Join(os.Rename(dir, filepath.Join(t.TempDir(), "old")), os.Mkdir(dir, 0o755)))
	time.Sleep(4 * settleTime)
	write(t, dir, filepath.Base(path), podText("web", "one"))
	r.expectNothing()
}

func TestSavedCopyStartsNothingWhileTheDirectoryIsAway(t *testing.T) {
	t.Parallel()
	dir, state := filepath.Join(t.TempDir(), "manifests"), t.TempDir()
	write(t, dir, "web.yaml", podText("web", "one"))
	start(t, dir, state).stop()
	check.Must(t, os.RemoveAll(dir))
	time.AfterFunc(4*settleTime, func() { check.Must(t, os.Mkdir(dir, 0o755)) })
	start(t, dir, state).expectNothing()
}

func TestSavedCopyStartsNoPodThatItsFileHasDropped(t *testing.T) {
	t.Parallel()
	dir, state := t.TempDir(), t.TempDir()
	write(t, dir, "pods.yaml", podsText("a:one", "b:one"))
	start(t, dir, state).stop()
	write(t, dir, "pods.yaml", podsText("b:two"))
	r := start(t, dir, state)
	r.expect("+b two")
	r.expectNothing()
}
