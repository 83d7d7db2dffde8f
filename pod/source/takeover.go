package source

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Takeover lets a static pod that another agent has started run on, under the UID that it
// has. A kubelet hashes its internal types into that UID, so nobody else can compute it. The
// pod keeps the UID until its manifest changes, and so a kubelet that returns keeps the pod.
//
// The pod is adopted only if its manifest has not changed. When the Source starts, the
// first of these that has an answer decides:
//
//  1. The manifests that the last Source has saved in [Options.RootDir].
//  2. The runtime, if its labels, images, commands or variables are not the manifest's.
//  3. The file, if neither it nor the way to it has changed since the pod was first seen.
//     That goes by the inodes' change times, which no program can set.
//  4. The mirror pod's spec. An API server that is away is waited for, for 15 seconds.
//
// Without an answer the pod is replaced, unless its manifest sets its UID, or describes
// a pod that the node can't run.
//
// A kubelet also runs pods from files that a Source skips as backups, or refuses. Such a
// backup counts until it is removed, or another manifest describes its pod. Refused content
// counts if it is known to be what the pod was started from, and until it changes.
//
// The files and the URL each count as synced only once the functions have answered for each
// of their pods.
type Takeover struct {
	// RunningUID returns the UID under which a static pod of this name runs or last ran, or "".
	// criruntime.Runtime.RunningStaticUID is such a function.
	RunningUID func(ctx context.Context, name types.NamespacedName) (types.UID, error)
	// Inspect returns how that pod was started, or nil. Without it, steps 2 and 3 have no
	// answer. criruntime.Runtime.InspectPod is such a function.
	Inspect func(ctx context.Context, uid types.UID) (*nodekit.StartedPod, error)
	// Supported returns a [*nodekit.RefusalError] for a pod that the node can never run,
	// and has no effect. compat.Guard.Check is such a function.
	Supported func(ctx context.Context, pod *v1.Pod) error
}

// adoptableUID matches what can be part of a file's name.
var adoptableUID = regexp.MustCompile(`^[0-9A-Za-z][-_.0-9A-Za-z]*$`)

// adoption is one attempt at a [Takeover].
type adoption struct {
	log     logr.Logger
	tracker *tracker
	opts    Options
	// patient makes it an error that the API server is away when only a mirror can decide.
	patient bool
	// replaced gets, by their UIDs, the reasons why pods in the runtime must go.
	replaced map[types.UID]string

	// Each of these does its work when it is first needed.
	mirrors func() ([]v1.Pod, error)
	strays  func() []strayFile
}

// strayFile has a backup's name, and would be a manifest to a kubelet.
type strayFile struct {
	path     string
	manifest *manifest
}

func newAdoption(ctx context.Context, log logr.Logger, t *tracker, opts Options) *adoption {
	a := &adoption{log: log, tracker: t, opts: opts, replaced: map[types.UID]string{}}
	a.mirrors = sync.OnceValues(func() ([]v1.Pod, error) { return listBoundPods(ctx, opts.Client, t.nodeName) })
	a.strays = sync.OnceValue(a.readStrays)
	return a
}

// run gives the source's pods their UIDs, but for those that are published already.
func (a *adoption) run(ctx context.Context, source nodekit.PodSource, isPublished func(*staticPod) bool) error {
	for _, o := range a.originsOf(source) {
		if err := a.admitRefused(ctx, o); err != nil {
			return fmt.Errorf("%s: %w", o.name, err)
		}
	}
	if source == nodekit.SourceFile {
		// Of several files for one pod, a kubelet runs the last.
		for _, file := range slices.Backward(a.strays()) {
			if err := a.admitStray(ctx, file); err != nil {
				return fmt.Errorf("%s: %w", file.path, err)
			}
		}
	}
	for _, o := range a.originsOf(source) {
		for _, p := range o.granted {
			if isPublished(p) {
				continue
			}
			if err := a.adoptOrReplace(ctx, o, p); err != nil {
				return fmt.Errorf("%s: %w", o.name, err)
			}
		}
	}
	return nil
}

func (a *adoption) originsOf(source nodekit.PodSource) []*origin {
	return slices.DeleteFunc(a.tracker.all(), func(o *origin) bool { return o.source != source })
}

// predecessor is a pod in the runtime that has the name of a manifest's.
type predecessor struct {
	uid     types.UID
	started *nodekit.StartedPod // nil if unknown
}

// findPredecessor returns nil if there is none, or if the pod is known to be that very one.
func (a *adoption) findPredecessor(ctx context.Context, p *staticPod) (*predecessor, error) {
	uid, err := a.opts.Takeover.RunningUID(ctx, nameOf(p.pod))
	if err != nil || !adoptableUID.MatchString(string(uid)) {
		return nil, err
	}
	isSaved := uid == p.pod.UID && a.tracker.earlier[uid] == p.hash
	if isSaved && a.tracker.outdated[p.hash] == "" {
		return nil, nil
	}
	old := &predecessor{uid: uid}
	if a.opts.Takeover.Inspect != nil && uid != types.UID(p.hash) {
		if old.started, err = a.opts.Takeover.Inspect(ctx, uid); err != nil {
			return nil, err
		}
	}
	if isSaved && !a.isOutdated(p, old) {
		return nil, nil
	}
	return old, nil
}

// isOutdated reports whether the last agent stopped before it had replaced this very sandbox.
func (a *adoption) isOutdated(p *staticPod, old *predecessor) bool {
	seen := a.tracker.outdated[p.hash]
	return seen != "" && old.started != nil && old.started.Annotations[nodekit.SeenAnnotation] == seen
}

// seen returns when the pod's agent read its manifest, or the zero time.
func (old *predecessor) seen() time.Time {
	if old.started == nil {
		return time.Time{}
	}
	seen, _ := time.Parse(time.RFC3339Nano, old.started.Annotations[nodekit.SeenAnnotation]) // Zero if malformed.
	return seen
}

func (a *adoption) adoptOrReplace(ctx context.Context, o *origin, p *staticPod) error {
	old, err := a.findPredecessor(ctx, p)
	if err != nil || old == nil {
		return err
	}
	found, err := a.compare(o, o.inForce, p, old)
	if err != nil {
		return err
	}
	keep := found.likeness == same
	if found.likeness == unknown {
		if keep, err = a.keepsInDoubt(ctx, p, old); err != nil {
			return err
		}
	}
	p.renew = !keep && old.uid == p.ownUID
	if p.renew {
		a.tracker.markOutdated(p, old.started)
	}
	log := a.log.WithValues("pod", nameOf(p.pod), "uid", old.uid, "manifest", o.name, "reason", found.reason)
	if keep {
		log.V(2).Info("Adopting a static pod")
		a.tracker.adopt(p.hash, old.uid)
		return nil
	}
	log.Info("Replacing a static pod that was started before this agent")
	a.tracker.adopt(p.hash, p.ownUID)
	a.replaced[old.uid] = found.reason
	return nil
}

// keepsInDoubt reports whether a pod stays of which nobody can say if its manifest has changed.
func (a *adoption) keepsInDoubt(ctx context.Context, p *staticPod, old *predecessor) (bool, error) {
	if old.uid == p.ownUID {
		// With its UID, the manifest says that it is this pod. Only the last agent may know better.
		return !a.wasInForce(old), nil
	}
	err := a.opts.Takeover.Supported(ctx, p.pod)
	if _, refused := errors.AsType[*nodekit.RefusalError](err); refused {
		return true, nil
	}
	return false, err
}

// wasInForce reports whether the last agent had a pod of that UID.
func (a *adoption) wasInForce(old *predecessor) bool { return a.tracker.earlier[old.uid] != "" }

// admitRefused puts a refused manifest in force if another agent has started all its pods from it.
func (a *adoption) admitRefused(ctx context.Context, o *origin) error {
	if !o.settled || o.refused == nil {
		return nil
	}
	m := parseLeniently(o.refused, a.tracker.nodeName, o.source)
	if m == nil {
		return nil
	}
	for _, p := range m.pods {
		old, err := a.findPredecessor(ctx, p)
		if err != nil || old == nil || a.wasInForce(old) {
			return err
		}
		if found, err := a.compare(o, m, p, old); err != nil || found.likeness != same {
			return err
		}
	}
	a.tracker.tolerate(m)
	a.tracker.settleNow(o, m.content, nil)
	resolve(a.tracker.all())
	return nil
}

// admitStray makes a manifest of a stray file, if a kubelet has left a pod that only it describes.
func (a *adoption) admitStray(ctx context.Context, file strayFile) error {
	p := file.manifest.pods[0]
	hasThePod := func(o *origin) bool { return namesOf(o.granted).Has(nameOf(p.pod)) }
	if slices.ContainsFunc(a.tracker.all(), hasThePod) {
		return nil
	}
	old, err := a.findPredecessor(ctx, p)
	if err != nil || old == nil || a.wasInForce(old) {
		return err
	}
	// An older pod is one that the last agent had yet to clean up, and a backup must not revive it.
	if !old.seen().After(lastSaved(a.opts.RootDir)) {
		return nil
	}
	defer a.tracker.dropIdleStrays()
	o := a.tracker.file(file.path)
	o.stray = true
	a.tracker.settleNow(o, file.manifest.content, nil)
	resolve(a.tracker.all())
	return a.admitRefused(ctx, o)
}

func (a *adoption) readStrays() (strays []strayFile) {
	if a.opts.ManifestPath == "" {
		return nil
	}
	// The scan of the manifests reports a directory that can't be listed.
	paths, _ := listFiles(a.opts.ManifestPath, func(path string) bool { return isStray(path) && !isHidden(path) })
	for _, path := range paths {
		if a.tracker.files[path] != nil {
			continue
		}
		content, err := readManifest(path)
		if err != nil {
			continue
		}
		if m := parseLeniently(content, a.tracker.nodeName, nodekit.SourceFile); m != nil {
			strays = append(strays, strayFile{path, m})
		}
	}
	return strays
}
