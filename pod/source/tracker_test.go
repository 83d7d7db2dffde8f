package source

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// folder is a directory and a clock for a tracker.
type folder struct {
	*tracker
	now   time.Time
	texts map[string]string
}

func newFolder(texts map[string]string) *folder {
	f := &folder{tracker: newTracker(testNode, nil), now: time.Unix(1, 0), texts: texts}
	f.after(settleTime)
	return f
}

// after scans at once, and again when d has passed.
func (f *folder) after(d time.Duration) {
	for _, step := range []time.Duration{0, d} {
		f.now = f.now.Add(step)
		f.scan(f.now, slices.Collect(maps.Keys(f.texts)), func(path string) ([]byte, error) { return []byte(f.texts[path]), nil })
	}
}

// images lists, by file, the image of each pod in force.
func (f *folder) images() string {
	var list []string
	for _, path := range slices.Sorted(maps.Keys(f.files)) {
		for _, p := range f.files[path].granted {
			list = append(list, path+"="+p.pod.Spec.Containers[0].Image)
		}
	}
	return strings.Join(list, " ")
}

func (f *folder) problem(path string) error { return f.files[path].problem() }

func TestChangesCountOnceSettled(t *testing.T) {
	f := newFolder(map[string]string{"a": podText("a", "one")})
	f.texts["a"] = podText("a", "two")
	f.after(settleTime - 1)
	check.Equal(t, "before settling", f.images(), "a=one")
	f.after(1)
	check.Equal(t, "after settling", f.images(), "a=two")
	delete(f.texts, "a")
	f.after(settleTime - 1)
	check.Equal(t, "just after removal", f.images(), "a=two")
	f.after(1)
	check.Equal(t, "after removal", f.images(), "")
}

func TestNoPartOfAFileReplacesTheWhole(t *testing.T) {
	whole := podText("a", "one:1.27")
	for length := range len(whole) - 1 {
		f := newFolder(map[string]string{"a": whole})
		want := f.files["a"].inForce
		f.texts["a"] = whole[:length]
		wait := time.Hour
		if length > 0 && (whole[length-1] == '\n' || whole[length] == '\n') {
			wait = partSettleTime - 1 // Its last lines may have been deleted on purpose.
		}
		if f.after(wait); f.files["a"].inForce != want {
			t.Errorf("replaced by %q", whole[:length])
		}
		if wait == time.Hour && f.problem("a") == nil {
			t.Errorf("no message about %q", whole[:length])
		}
	}
}

func TestLastLineCanBeDeleted(t *testing.T) {
	f := newFolder(map[string]string{"a": podText("a", "one")})
	f.texts["a"] = strings.TrimSuffix(f.texts["a"], "    workingDir: /work\n")
	f.after(partSettleTime)
	check.Equal(t, "workingDir", f.files["a"].granted[0].pod.Spec.Containers[0].WorkingDir, "")
}

func TestOnePodInTwoFiles(t *testing.T) {
	f := newFolder(map[string]string{"web.yaml": podText("web", "one"), "web copy.yaml": podText("web", "copy")})
	check.Equal(t, "at first", f.images(), "web.yaml=one")
	wantError(t, f.problem("web copy.yaml"), "metadata.name: pod default/web-node-1 is already described by web.yaml")

	f.texts["a"], f.texts["web.yaml"] = podText("web", "late"), podText("web", "two")
	f.after(settleTime)
	check.Equal(t, "with a latecomer", f.images(), "web.yaml=two")

	delete(f.texts, "web.yaml")
	f.after(settleTime)
	check.Equal(t, "without the first", f.images(), "a=late")
}

func TestFileThatWantsAnothersPodKeepsItsOwn(t *testing.T) {
	for field, text := range map[string]string{"metadata.name": podText("b", "new"), "metadata.uid": podText("a\n  uid: b", "new")} {
		f := newFolder(map[string]string{"a": podText("a", "one"), "b": podText("b\n  uid: b", "two")})
		f.texts["a"] = text
		f.after(settleTime)
		check.Equal(t, "pods", f.images(), "a=one b=two")
		wantError(t, f.problem("a"), field)
	}
}

func TestFilesCanSwapPods(t *testing.T) {
	f := newFolder(map[string]string{"a": podText("a", "one"), "b": podText("b", "two")})
	f.texts["a"], f.texts["b"] = f.texts["b"], f.texts["a"]
	f.after(settleTime)
	check.Equal(t, "pods", f.images(), "a=two b=one")
}

func TestCutFileKeepsAllItsPods(t *testing.T) {
	whole := podsText("a:one", "b:two")
	// The second is cut while it is rewritten with a change, so no part of it is a prefix.
	for _, written := range []string{whole, podsText("b:new", "a:one")} {
		for length := range strings.LastIndex(written, "one") {
			f := newFolder(map[string]string{"f": whole})
			f.texts["f"] = written[:length]
			f.after(partSettleTime - 1)
			check.Equal(t, "pods with "+written[:length], f.images(), "f=one f=two")
		}
	}
}

func TestPodCanBeDeletedFromAFile(t *testing.T) {
	for text, want := range map[string]string{podsText("a:one"): "f=one", podsText("b:two"): "f=two", listText("List"): ""} {
		f := newFolder(map[string]string{"f": podsText("a:one", "b:two")})
		f.texts["f"] = text
		f.after(partSettleTime - 1)
		check.Equal(t, "while it may be a part", f.images(), "f=one f=two")
		f.after(1)
		check.Equal(t, "afterwards", f.images(), want)
	}
}

func TestOneBadPodLeavesTheFileAsItWas(t *testing.T) {
	f := newFolder(map[string]string{"f": podsText("a:one", "b:two")})
	f.texts["f"] = podsText("a:new", "b:''")
	f.after(time.Hour)
	check.Equal(t, "pods", f.images(), "f=one f=two")
	wantError(t, f.problem("f"), "f: document 2: spec.containers[0].image")
}

func TestOnlyThePodThatIsTakenIsLeftOut(t *testing.T) {
	f := newFolder(map[string]string{"first": podsText("a:first")})
	f.texts["f"] = podsText("a:second", "b:one", "c:one")
	f.after(settleTime)
	check.Equal(t, "at first", f.images(), "f=one f=one first=first")
	wantError(t, f.problem("f"), "pod default/a-node-1 is already described by first")

	f.texts["f"] = podsText("a:second", "b:two")
	f.after(partSettleTime)
	check.Equal(t, "after a change", f.images(), "f=two first=first")

	// The shorter name would win if the state did not say who was first.
	saved := f.state()
	f.tracker = newTracker(testNode, nil)
	for _, m := range saved {
		check.Must(t, f.restore(m))
	}
	f.after(settleTime)
	check.Equal(t, "after a restart", f.images(), "f=two first=first")

	delete(f.texts, "first")
	f.after(settleTime)
	check.Equal(t, "without the first", f.images(), "f=two f=second")
}

func TestPodRenamedToAnothersKeepsRunning(t *testing.T) {
	f := newFolder(map[string]string{"f": podsText("a:one", "b:two"), "g": podsText("c:three")})
	f.texts["f"], f.texts["h"] = podsText("a:one", "c:two"), podsText("b:late")
	f.after(time.Hour)
	check.Equal(t, "pods", f.images(), "f=one f=two g=three")
	wantError(t, f.problem("f"), "already described by g")
}
