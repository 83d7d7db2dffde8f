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
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

const (
	// settleTime is how long a file must stay the same, or absent, for that to count.
	settleTime = 250 * time.Millisecond
	// partSettleTime applies instead to what may be only a part of the manifest.
	partSettleTime = 10 * time.Second
)

var errCutShort = errors.New("the manifest breaks off within a line of its former content; if that is meant, end it with a newline")

// tracker decides, from successive readings of the files and the URL, which manifests
// are in force. It does no I/O.
type tracker struct {
	nodeName string
	files    map[string]*origin
	url      *origin // nil if there is none
	// adopted has the UIDs of a [Takeover], by the pods' hashes.
	adopted map[string]types.UID
	// tolerated has the hashes of the pods that a kubelet ran from a manifest which
	// would otherwise be refused.
	tolerated sets.Set[string]
	// earlier has the hashes of the pods that the last agent had in force, by their UIDs.
	earlier map[types.UID]string
	// outdated has, by the hashes of pods that set their UIDs, the [nodekit.SeenAnnotation] of
	// a sandbox that other content started. Nothing else tells the next agent that it must go.
	outdated map[string]string
}

// origin is where a manifest comes from: a file, or the URL.
type origin struct {
	// name is the path, or the URL without its secrets.
	name   string
	source nodekit.PodSource
	// stray means a file with a backup's name, which counts because a kubelet ran its pod.
	stray bool

	// seen is the latest reading, which has waited to settle since the given time.
	seen    fingerprint
	since   time.Time
	settled bool
	// loss is that of the last reading to be judged.
	loss loss

	// These describe the last reading that settled. If the manifest was there and
	// bad, wanted is nil, err says why, and refused is its content.
	absent  bool
	wanted  *manifest
	err     error
	refused []byte

	// inForce is the manifest that counts, if any. It differs from wanted if there
	// is an err, and may if there is a conflict with another origin.
	inForce *manifest
	// granted are those of its pods that should run, because no other origin has them.
	granted  []*staticPod
	conflict error
	// published is what was in force when the store was last brought up to date.
	published *manifest
}

// loss is what a reading lacks of the manifest in force. A reading that lacks
// anything may be only a part, and must wait for partSettleTime.
type loss struct {
	// end means that the reading is the start of the manifest in force.
	end  bool
	pods sets.Set[types.NamespacedName]
}

func (l loss) isEmpty() bool { return !l.end && l.pods.Len() == 0 }

// verdict is what a reading would mean if it settled.
type verdict struct {
	wanted  *manifest
	err     error
	refused []byte
	loss    loss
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
	t := &tracker{
		nodeName: nodeName, files: map[string]*origin{},
		adopted: map[string]types.UID{}, tolerated: sets.New[string](),
		earlier: map[types.UID]string{}, outdated: map[string]string{},
	}
	if url != nil {
		t.url = &origin{name: url.name, source: nodekit.SourceHTTP, settled: true}
	}
	return t
}

// file returns the file at path, which it starts to track if need be.
func (t *tracker) file(path string) *origin {
	if t.files[path] == nil {
		t.files[path] = &origin{name: path, source: nodekit.SourceFile}
	}
	return t.files[path]
}

// all returns the files by path, and then the URL.
func (t *tracker) all() []*origin {
	all := slices.SortedFunc(maps.Values(t.files), func(a, b *origin) int { return cmp.Compare(a.name, b.name) })
	if t.url != nil {
		all = append(all, t.url)
	}
	return all
}

// isManifest reports whether a file of the directory is to be read.
func (t *tracker) isManifest(path string) bool { return !isStray(path) || t.files[path] != nil }

func (t *tracker) parse(content []byte, source nodekit.PodSource) (*manifest, error) {
	m, err := parseManifest(content, t.nodeName, source)
	if err != nil {
		if m = t.parseTolerated(content, source); m == nil {
			return nil, err
		}
		m.ignored = []error{fmt.Errorf("it is accepted only while it stays as a kubelet ran it: %w", err)}
	}
	t.setAdoptedUIDs(m)
	return m, nil
}

// parseTolerated returns nil unless the manifest has only pods that are tolerated.
func (t *tracker) parseTolerated(content []byte, source nodekit.PodSource) *manifest {
	if t.tolerated.Len() == 0 {
		return nil
	}
	m := parseLeniently(content, t.nodeName, source)
	if m == nil || slices.ContainsFunc(m.pods, func(p *staticPod) bool { return !t.tolerated.Has(p.hash) }) {
		return nil
	}
	return m
}

func (t *tracker) tolerate(m *manifest) {
	for _, p := range m.pods {
		t.tolerated.Insert(p.hash)
	}
}

// adopt gives a UID to every pod with this hash, now and later. A copy of a file
// may come to stand in for it.
func (t *tracker) adopt(hash string, uid types.UID) {
	t.adopted[hash] = uid
	for _, o := range t.all() {
		t.setAdoptedUIDs(o.wanted)
		t.setAdoptedUIDs(o.inForce)
	}
}

// markOutdated notes that what runs under a pod's UID, if anything, is not that pod.
func (t *tracker) markOutdated(p *staticPod, started *nodekit.StartedPod) {
	if started != nil {
		t.outdated[p.hash] = started.Annotations[nodekit.SeenAnnotation]
	}
}

func (t *tracker) setAdoptedUIDs(m *manifest) {
	if m == nil {
		return
	}
	for _, p := range m.pods {
		if uid := t.adopted[p.hash]; uid != "" && uid != p.pod.UID {
			setUID(p.pod, uid)
		}
	}
}

// scan takes a reading of the files that exist. If it returns a positive
// duration, something is unsettled, and it should be called again by then.
func (t *tracker) scan(now time.Time, paths []string, read func(path string) ([]byte, error)) (again time.Duration) {
	present := map[*origin]bool{}
	for _, path := range paths {
		present[t.file(path)] = true
	}
	for path, o := range t.files {
		var seen fingerprint
		var content []byte
		var err error
		if present[o] {
			content, err = read(path)
			seen = fingerprintOf(content, err)
		}
		if errors.Is(err, errBeingWritten) {
			again = sooner(again, settleTime) // nothing announces that a file was closed
		}
		if seen != o.seen {
			o.seen, o.since, o.settled = seen, now, false
		}
		if wait := o.since.Add(settleTime).Sub(now); wait > 0 {
			again = sooner(again, wait)
		} else if !o.settled {
			again = sooner(again, o.settle(now, t.judge(o, content, err)))
		}
	}
	maps.DeleteFunc(t.files, func(_ string, o *origin) bool { return o.absent })
	resolve(t.all())
	t.dropIdleStrays()
	return again
}

// dropIdleStrays makes a mere backup again of each stray file that has no pod.
func (t *tracker) dropIdleStrays() {
	maps.DeleteFunc(t.files, func(_ string, o *origin) bool { return o.stray && len(o.granted) == 0 })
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
	defer resolve(t.all())
	o, seen := t.url, fingerprintOf(content, err)
	isNew := seen != o.seen
	if o.settled && !isNew {
		return 0
	}
	o.seen = seen
	v := t.judge(o, content, err)
	// A server may never give the same bytes twice, so a wait that has begun goes on,
	// unless the answer lacks something that the one before it had.
	lacksMore := v.loss.end || !o.loss.pods.IsSuperset(v.loss.pods)
	if o.settled || isNew && lacksMore {
		o.since = now
	}
	return o.settle(now, v)
}

// settleAtOnce takes one reading of the files as final.
func (t *tracker) settleAtOnce(paths []string, read func(path string) ([]byte, error)) {
	present := sets.New(paths...)
	maps.DeleteFunc(t.files, func(path string, _ *origin) bool { return !present.Has(path) })
	for _, path := range paths {
		content, err := read(path)
		t.settleNow(t.file(path), content, err)
	}
	resolve(t.all())
}

// settleNow takes a reading of one origin as final.
func (t *tracker) settleNow(o *origin, content []byte, err error) {
	o.seen, o.since = fingerprintOf(content, err), time.Time{}
	o.settle(time.Now(), t.judge(o, content, err))
}

// judge parses the origin's latest reading, and compares it with the manifest in force.
func (t *tracker) judge(o *origin, content []byte, err error) verdict {
	lost := o.lostEnd(content)
	if len(lost) > 0 && breaksWithinLine(content, lost) {
		return verdict{err: errCutShort}
	}
	v := verdict{err: err}
	if o.seen.present && err == nil {
		v.wanted, v.err = t.parse(content, o.source)
	}
	if v.err != nil {
		v.refused = content
	}
	v.loss = loss{end: len(lost) > 0, pods: o.lostPods(v.wanted)}
	return v
}

// settle acts on the latest reading, or says how long to wait because it may be a part.
func (o *origin) settle(now time.Time, v verdict) time.Duration {
	o.loss = v.loss
	if wait := o.since.Add(partSettleTime).Sub(now); !v.loss.isEmpty() && wait > 0 {
		o.settled = false
		return wait
	}
	o.settled, o.absent = true, !o.seen.present
	o.wanted, o.err, o.refused = v.wanted, v.err, v.refused
	return 0
}

// awaitsRest reports whether any file is unsettled because it may be only a part.
func (t *tracker) awaitsRest() bool {
	for _, o := range t.files {
		if !o.settled && !o.loss.isEmpty() {
			return true
		}
	}
	return false
}

// awaitsFirstContent reports whether any file is being written, and has no earlier content.
func (t *tracker) awaitsFirstContent() bool {
	for _, o := range t.files {
		isWritten := !o.settled || errors.Is(o.err, errBeingWritten)
		if isWritten && o.inForce == nil {
			return true
		}
	}
	return false
}

// lostEnd returns what content lacks if it is the start of the manifest in force.
func (o *origin) lostEnd(content []byte) []byte {
	if len(o.granted) == 0 || len(content) == 0 || !bytes.HasPrefix(o.inForce.content, content) {
		return nil
	}
	return o.inForce.content[len(content):]
}

// breaksWithinLine reports whether text that ended with a newline was cut in the middle of a line.
func breaksWithinLine(kept, lost []byte) bool {
	return kept[len(kept)-1] != '\n' && lost[len(lost)-1] == '\n' && lost[0] != '\n' && lost[0] != '\r'
}

// lostPods returns the origin's running pods that a manifest, which may be nil, lacks. One
// that was edited and then cut between two documents lacks some, though it is no prefix.
func (o *origin) lostPods(next *manifest) sets.Set[types.NamespacedName] {
	if next == nil || len(o.granted) == 0 {
		return nil
	}
	if len(o.inForce.pods) == 1 && len(next.pods) == 1 {
		return nil // The only pod was renamed.
	}
	return namesOf(o.granted).Difference(namesOf(next.pods))
}

// isAsPublished reports whether the origin has settled on the very bytes that were last published.
func (o *origin) isAsPublished() bool {
	return o.settled && o.wanted != nil && o.published != nil && bytes.Equal(o.wanted.content, o.published.content)
}

// withheld returns the pods of the manifest in force that another origin has.
func (o *origin) withheld() []*staticPod {
	if o.inForce == nil {
		return nil
	}
	granted := namesOf(o.granted)
	return slices.DeleteFunc(slices.Clone(o.inForce.pods), func(p *staticPod) bool { return granted.Has(nameOf(p.pod)) })
}

// problem returns why the manifest is refused in whole or in part, or nil.
func (o *origin) problem() error {
	if err := cmp.Or(o.err, o.conflict); err != nil {
		return fmt.Errorf("%s: %w", o.name, err)
	}
	return nil
}
