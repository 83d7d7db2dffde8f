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
)

const (
	// settleTime is how long a file must stay the same, or absent, for that to count.
	settleTime = 250 * time.Millisecond
	// prefixSettleTime applies instead when only the end of the file is missing.
	prefixSettleTime = 10 * time.Second
)

var errCutShort = errors.New("the file breaks off within a line of its former content; if that is meant, end it with a newline")

// tracker decides, from successive readings of the files, which manifests are in
// force. It does no I/O.
type tracker struct {
	nodeName string
	files    map[string]*trackedFile
	// inherited has the UIDs of a [Takeover], by the manifests' hashes.
	inherited map[string]types.UID
}

type trackedFile struct {
	// seen is the latest reading, unchanged since the given time.
	seen    fingerprint
	since   time.Time
	settled bool

	// These describe the last reading that settled. If the file was there and
	// bad, wanted is nil and err says why.
	absent bool
	wanted *manifest
	err    error

	// inForce is the manifest whose pod should run, if any. It differs from wanted
	// if there is an err or a conflict with another file.
	inForce  *manifest
	conflict error
}

type fingerprint struct {
	present bool
	sum     [sha256.Size]byte
	err     string
}

func newTracker(nodeName string) *tracker {
	return &tracker{nodeName: nodeName, files: map[string]*trackedFile{}, inherited: map[string]types.UID{}}
}

func (t *tracker) parse(content []byte) (*manifest, error) {
	m, err := parseManifest(content, t.nodeName)
	if err == nil && t.inherited[m.hash] != "" {
		setUID(m.pod, t.inherited[m.hash])
	}
	return m, err
}

// inherit gives a UID to every manifest with this hash, now and later. A copy of a file
// may come to stand in for it.
func (t *tracker) inherit(hash string, uid types.UID) {
	t.inherited[hash] = uid
	for _, f := range t.files {
		for _, m := range []*manifest{f.wanted, f.inForce} {
			if m != nil && m.hash == hash {
				setUID(m.pod, uid)
			}
		}
	}
}

// restore puts in force what an earlier agent had in force.
func (t *tracker) restore(path string, content []byte) error {
	m, err := parseManifest(content, t.nodeName)
	if err == nil {
		t.files[path] = &trackedFile{seen: fingerprint{present: true, sum: sha256.Sum256(content)}, settled: true, wanted: m, inForce: m}
	}
	return err
}

// scan takes a reading of the files that exist. If it returns a positive
// duration, something is unsettled, and it should be called again by then.
func (t *tracker) scan(now time.Time, paths []string, read func(path string) ([]byte, error)) (again time.Duration) {
	within := func(d time.Duration) {
		if d > 0 && (again == 0 || d < again) {
			again = d
		}
	}
	present := map[string]bool{}
	for _, path := range paths {
		present[path] = true
		if t.files[path] == nil {
			t.files[path] = &trackedFile{}
		}
	}
	for path, f := range t.files {
		var seen fingerprint
		var content []byte
		var err error
		if present[path] {
			content, err = read(path)
			seen = fingerprint{present: true, sum: sha256.Sum256(content)}
		}
		if err != nil {
			seen.err = err.Error()
		}
		if errors.Is(err, errBeingWritten) {
			within(settleTime) // nothing announces that a file was closed
		}
		if seen != f.seen {
			f.seen, f.since, f.settled = seen, now, false
		}
		within(f.settle(now, content, err, t.parse))
	}
	maps.DeleteFunc(t.files, func(_ string, f *trackedFile) bool { return f.absent })
	t.resolve()
	return again
}

// settleAtOnce takes one reading of the files as final.
func (t *tracker) settleAtOnce(paths []string, read func(path string) ([]byte, error)) {
	for _, path := range paths {
		content, err := read(path)
		t.files[path] = &trackedFile{seen: fingerprint{present: true}} // and long unchanged
		t.files[path].settle(time.Now(), content, err, t.parse)
	}
	t.resolve()
}

// settle acts on the latest reading if it is old enough, or says how long to wait.
func (f *trackedFile) settle(now time.Time, content []byte, err error, parse func([]byte) (*manifest, error)) time.Duration {
	if f.settled {
		return 0
	}
	settle := settleTime
	if lost := f.lostEnd(content); len(lost) > 0 {
		if content[len(content)-1] != '\n' && lost[len(lost)-1] == '\n' && lost[0] != '\n' && lost[0] != '\r' {
			err = errCutShort
		} else {
			settle = prefixSettleTime
		}
	}
	if wait := f.since.Add(settle).Sub(now); wait > 0 {
		return wait
	}
	f.settled, f.absent, f.wanted, f.err = true, !f.seen.present, nil, err
	if !f.absent && err == nil {
		f.wanted, f.err = parse(content)
	}
	return 0
}

// lostEnd returns what content lacks if it is the start of the manifest in force.
func (f *trackedFile) lostEnd(content []byte) []byte {
	if f.inForce == nil || len(content) == 0 || !bytes.HasPrefix(f.inForce.content, content) {
		return nil
	}
	return f.inForce.content[len(content):]
}

// resolve gives each pod name and UID to one file.
func (t *tracker) resolve() {
	names, uids := map[types.NamespacedName]string{}, map[types.UID]string{}
	claim := func(path string, m *manifest) error {
		if other, taken := names[nameOf(m.pod)]; taken {
			return fmt.Errorf("metadata.name: pod %s is already described by %s", nameOf(m.pod), other)
		}
		if other, taken := uids[m.pod.UID]; taken {
			return fmt.Errorf("metadata.uid: %s is already used by %s", m.pod.UID, other)
		}
		names[nameOf(m.pod)], uids[m.pod.UID] = path, path
		return nil
	}
	// First come the files that go on with the pod that they have, then those that
	// want another. If they can't have it, they keep the old one.
	var staying, changing, refused []string
	// Of two new files the shorter name wins, since a copy's is the longer one.
	shortest := func(a, b string) int { return cmp.Or(len(a)-len(b), cmp.Compare(a, b)) }
	for _, path := range slices.SortedFunc(maps.Keys(t.files), shortest) {
		f := t.files[path]
		f.conflict = nil
		if t.keepsItsPod(f) {
			staying = append(staying, path)
		} else if f.wanted != nil {
			changing = append(changing, path)
		}
	}
	for _, path := range slices.Concat(staying, changing) {
		f := t.files[path]
		m := f.wanted
		fill(&m, f.inForce)
		if f.conflict = claim(path, m); f.conflict == nil {
			f.inForce = m
		} else {
			refused = append(refused, path)
		}
	}
	for _, path := range refused {
		if f := t.files[path]; f.inForce != nil && claim(path, f.inForce) != nil {
			f.inForce = nil
		}
	}
}

// takesUID reports whether f wants a UID that is in force for another file.
func (t *tracker) takesUID(f *trackedFile) bool {
	if f.wanted.pod.UID == f.inForce.pod.UID {
		return false
	}
	for _, other := range t.files {
		if other.inForce != nil && other.inForce.pod.UID == f.wanted.pod.UID {
			return true
		}
	}
	return false
}

// keepsItsPod reports whether a file goes on describing the pod that it has now.
func (t *tracker) keepsItsPod(f *trackedFile) bool {
	if f.inForce == nil {
		return false
	}
	if f.wanted == nil {
		return true
	}
	return nameOf(f.wanted.pod) == nameOf(f.inForce.pod) && !t.takesUID(f)
}
