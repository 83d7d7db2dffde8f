package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
)

// Client is the part of client-go's CoreV1Interface that a Source needs. The
// Node is read only to make it the owner of a new mirror pod.
type Client interface {
	corev1.PodsGetter
	corev1.NodesGetter
}

// Options configure a [Source]. With the zero value there are no pods.
type Options struct {
	// Client reaches the API server. Without one, [nodekit.SourceAPI] is empty
	// and synced from the start, and there are no mirror pods.
	Client Client
	// ManifestPath is a directory of manifests, or a single one. It need not exist
	// yet. Without it, [nodekit.SourceFile] is empty and synced from the start.
	ManifestPath string
	// RescanInterval is how often manifests are read in case a change went
	// unannounced, as on a network file system. The default is 20 seconds.
	RescanInterval time.Duration
	// RootDir is the agent's directory, where the last good manifests are kept in
	// nodekit/manifests.json. Without it, nothing is saved.
	RootDir string
	// Takeover may be nil.
	Takeover *Takeover
	// Recorder, if set, gets an InvalidManifest event for the node when a manifest
	// is refused. The message is logged in any case.
	Recorder nodekit.EventRecorder
}

const defaultRescanInterval = 20 * time.Second

// Source keeps a store up to date with a node's pods.
type Source struct {
	store    *store.Store
	nodeName string
	opts     Options
	mirrors  *mirrors
	feeds    sets.Set[nodekit.PodSource]
}

// New returns a Source of the named node's pods. It has the store wait for both
// [nodekit.SourceAPI] and [nodekit.SourceFile].
func New(nodeName string, pods *store.Store, opts Options) (*Source, error) {
	switch {
	case nodeName == "" || pods == nil:
		return nil, errors.New("source: a node name and a store are required")
	case opts.Takeover != nil && (opts.Takeover.RunningUID == nil || opts.Takeover.Supported == nil):
		return nil, errors.New("source: Options.Takeover needs both of its functions")
	case opts.RescanInterval < 0:
		return nil, fmt.Errorf("source: Options.RescanInterval is %v, but must not be negative", opts.RescanInterval)
	}
	opts.RescanInterval = cmp.Or(opts.RescanInterval, defaultRescanInterval)
	if opts.ManifestPath != "" {
		var err error
		if opts.ManifestPath, err = filepath.Abs(opts.ManifestPath); err != nil {
			return nil, fmt.Errorf("source: Options.ManifestPath: %w", err)
		}
	}
	pods.AddSource(nodekit.SourceAPI)
	pods.AddSource(nodekit.SourceFile)
	return &Source{pods, nodeName, opts, newMirrors(pods, opts.Client, nodeName), sets.New[nodekit.PodSource]()}, nil
}

// markSynced hands out the mirrors first, so that they are there whichever source syncs last.
func (s *Source) markSynced(source nodekit.PodSource) {
	s.mirrors.link()
	s.store.MarkSynced(source)
}

// Run feeds the store until ctx ends, and then returns nil and leaves the pods in
// it. It outlasts outages and bad files, and fails only if its state file can't be
// read or is from a later release. Call it once.
func (s *Source) Run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	if s.opts.ManifestPath == "" {
		s.markSynced(nodekit.SourceFile)
	} else {
		files, err := newFileSource(ctx, s.store, s.nodeName, s.opts)
		if err != nil {
			return fmt.Errorf("source: %w", err)
		}
		running.Go(func() { files.run(ctx, func() { s.markSynced(nodekit.SourceFile) }) })
	}
	if s.opts.Client == nil {
		s.markSynced(nodekit.SourceAPI)
	} else {
		api := newAPISource(ctx, s.store, s.mirrors, func() { s.markSynced(nodekit.SourceAPI) })
		running.Go(func() { api.run(ctx, s.opts.Client, s.nodeName) })
		running.Go(func() { s.mirrors.run(ctx) })
	}
	<-ctx.Done()
	return nil
}

// ReadManifests returns the static pods that the files describe now, and an error for
// each file that would be refused. It has no effect, and needs no call of [Source.Run].
func (s *Source) ReadManifests() (pods []*v1.Pod, refused []error) {
	if s.opts.ManifestPath == "" {
		return nil, nil
	}
	paths, err := listManifests(s.opts.ManifestPath)
	if err != nil {
		return nil, []error{err}
	}
	t := newTracker(s.nodeName)
	t.settleAtOnce(paths, readManifest)
	for _, path := range paths {
		if f := t.files[path]; f.inForce != nil {
			pods = append(pods, f.inForce.pod)
		} else {
			refused = append(refused, fmt.Errorf("%s: %w", path, cmp.Or(f.err, f.conflict)))
		}
	}
	return pods, refused
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}
