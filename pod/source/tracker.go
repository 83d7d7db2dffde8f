package source

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

const (
	// settleTime is how long a file must stay the same, or absent, for that to count.
	settleTime = 250 * time.Millisecond
	// partSettleTime applies instead to what may be only a part of the manifest.
	partSettleTime = 10 * time.Second
)

var errCutShort = errors.New("the file breaks off within a line of its former content; if that is meant, end it with a newline")

// tracker decides, from successive readings of the files and the URL, which manifests
// are in force. It does no I/O.
type tracker struct {
	nodeName string
	files    map[string]*trackedFile
	url      *trackedFile // nil if there is none
	// inherited has the UIDs of a [Takeover], by the pods' hashes.
	inherited map[string]types.UID
}

// trackedFile is a file, or what the URL serves.
type trackedFile struct {
	// name is the path, or the URL without its secrets.
	name   string
	source nodekit.PodSource

	// seen is the latest reading, which has waited to settle since the given time.
	seen    fingerprint
	since   time.Time
	settled bool
	// mayBePart means that the last reading to be judged must wait for partSettleTime.
	mayBePart bool

	// These describe the last reading that settled. If the file was there and
	// bad, wanted is nil and err says why.
	absent bool
	wanted *manifest
	err    error

	// inForce is the manifest that counts, if any. It differs from wanted if there
	// is an err, and may if there is a conflict with another file.
	inForce *manifest
	// granted are those of its pods that should run, because no other file has them.
	granted  []*staticPod
	conflict error
}

type fingerprint struct {
	present bool
	sum     [sha256.Size]byte
	err     string
}

func fingerprintOf(content []byte, err error) fingerprint {
	seen := fingerprint{present: true, sum: sha256.Sum256(content)}
	if err != nil {
		seen.err = err.Error()
	}
	return seen
}

// newTracker takes a nil URL for none.
func newTracker(nodeName string, url *manifestURL) *tracker {
	t := &tracker{nodeName: nodeName, files: map[string]*trackedFile{}, inherited: map[string]types.UID{}}
	if url != nil {
		t.url = &trackedFile{name: url.name, source: nodekit.SourceHTTP, settled: true}
	}
	return t
}

// file returns the file at path, which it starts to track if need be.
func (t *tracker) file(path string) *trackedFile {
	if t.files[path] == nil {
		t.files[path] = &trackedFile{name: path, source: nodekit.SourceFile}
	}
	return t.files[path]
}

// all returns the files by path, and then the URL.
func (t *tracker) all() []*trackedFile {
	all := slices.SortedFunc(maps.Values(t.files), func(a, b *trackedFile) int { return cmp.Compare(a.name, b.name) })
	if t.url != nil {
		all = append(all, t.url)
	}
	return all
}

func (t *tracker) parse(content []byte, source nodekit.PodSource) (*manifest, error) {
	m, err := parseManifest(content, t.nodeName, source)
	if err == nil {
		t.setInheritedUIDs(m)
	}
	return m, err
}

// inherit gives a UID to every pod with this hash, now and later. A copy of a file
// may come to stand in for it.
func (t *tracker) inherit(hash string, uid types.UID) {
	t.inherited[hash] = uid
	for _, f := range t.all() {
		t.setInheritedUIDs(f.wanted)
		t.setInheritedUIDs(f.inForce)
	}
}

func (t *tracker) setInheritedUIDs(m *manifest) {
	if m == nil {
		return
	}
	for _, p := range m.pods {
		if uid := t.inherited[p.hash]; uid != "" && uid != p.pod.UID {
			setUID(p.pod, uid)
		}
	}
}

// scan takes a reading of the files that exist. If it returns a positive
// duration, something is unsettled, and it should be called again by then.
func (t *tracker) scan(now time.Time, paths []string, read func(path string) ([]byte, error)) (again time.Duration) {
	present := map[*trackedFile]bool{}
	for _, path := range paths {
		present[t.file(path)] = true
	}
	for path, f := range t.files {
		var seen fingerprint
		var content []byte
		var err error
		if present[f] {
			content, err = read(path)
			seen = fingerprintOf(content, err)
		}
		if errors.Is(err, errBeingWritten) {
			again = sooner(again, settleTime) // nothing announces that a file was closed
		}
		if seen != f.seen {
			f.seen, f.since, f.settled = seen, now, false
		}
		if wait := f.since.Add(settleTime).Sub(now); wait > 0 {
			again = sooner(again, wait)
		} else {
			again = sooner(again, t.settle(f, now, content, err))
		}
	}
	maps.DeleteFunc(t.files, func(_ string, f *trackedFile) bool { return f.absent })
	resolve(t.all())
	return again
}

// sooner returns the shorter of two waits, of which 0 is none.
func sooner(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// readURL is scan for an answer from the URL. That counts at once, unless it may be a part.
func (t *tracker) readURL(now time.Time, content []byte, err error) (again time.Duration) {
	f := t.url
	if seen := fingerprintOf(content, err); seen != f.seen {
		// A server may never give the same bytes twice, so a wait that has begun goes on.
		if f.settled {
			f.since = now
		}
		f.seen, f.settled = seen, false
	}
	again = t.settle(f, now, content, err)
	resolve(t.all())
	return again
}

// settleAtOnce takes one reading of the files as final.
func (t *tracker) settleAtOnce(paths []string, read func(path string) ([]byte, error)) {
	for _, path := range paths {
		content, err := read(path)
		f := t.file(path)
		f.seen = fingerprintOf(content, err)
		t.settle(f, time.Now(), content, err)
	}
	resolve(t.all())
}

// settle acts on the latest reading, or says how long to wait because it may be a part.
func (t *tracker) settle(f *trackedFile, now time.Time, content []byte, err error) time.Duration {
	if f.settled {
		return 0
	}
	lost := f.lostEnd(content)
	mayBePart := len(lost) > 0
	if mayBePart && breaksWithinLine(content, lost) {
		mayBePart, err = false, errCutShort
	}
	var wanted *manifest
	if f.seen.present && err == nil {
		wanted, err = t.parse(content, f.source)
	}
	f.mayBePart = mayBePart || f.losesPodsTo(wanted)
	if wait := f.since.Add(partSettleTime).Sub(now); f.mayBePart && wait > 0 {
		return wait
	}
	f.settled, f.absent, f.wanted, f.err = true, !f.seen.present, wanted, err
	return 0
}

// awaitsRest reports whether any file is unsettled because it may be only a part.
func (t *tracker) awaitsRest() bool {
	for _, f := range t.files {
		if f.mayBePart && !f.settled {
			return true
		}
	}
	return false
}

// lostEnd returns what content lacks if it is the start of the manifest in force.
func (f *trackedFile) lostEnd(content []byte) []byte {
	if len(f.granted) == 0 || len(content) == 0 || !bytes.HasPrefix(f.inForce.content, content) {
		return nil
	}
	return f.inForce.content[len(content):]
}

// breaksWithinLine reports whether text that ended with a newline was cut in the middle of a line.
func breaksWithinLine(kept, lost []byte) bool {
	return kept[len(kept)-1] != '\n' && lost[len(lost)-1] == '\n' && lost[0] != '\n' && lost[0] != '\r'
}

// losesPodsTo reports whether a manifest, which may be nil, lacks a pod that the file runs.
// So does one that was edited and then cut between two documents, though it is no prefix.
func (f *trackedFile) losesPodsTo(next *manifest) bool {
	if next == nil || len(f.granted) == 0 {
		return false
	}
	if len(f.inForce.pods) == 1 && len(next.pods) == 1 {
		return false // The only pod was renamed.
	}
	return !namesOf(next.pods).IsSuperset(namesOf(f.granted))
}

// withheld returns the pods of the manifest in force that another file has.
func (f *trackedFile) withheld() []*staticPod {
	if f.inForce == nil {
		return nil
	}
	granted := namesOf(f.granted)
	return slices.DeleteFunc(slices.Clone(f.inForce.pods), func(p *staticPod) bool { return granted.Has(nameOf(p.pod)) })
}

// problem returns why the file is refused in whole or in part, or nil.
func (f *trackedFile) problem() error {
	if err := cmp.Or(f.err, f.conflict); err != nil {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	return nil
}
