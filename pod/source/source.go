package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/trouble"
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
	// ManifestURL is an http or https URL that serves a manifest. Its pods have the
	// source [nodekit.SourceHTTP]. Its user, password and query are never shown or saved.
	ManifestURL string
	// ManifestURLHeader is sent to that URL's host, and to no other. It is as secret.
	ManifestURLHeader http.Header
	// PollInterval is how often the URL is fetched. The default is 20 seconds.
	PollInterval time.Duration
	// RunningUIDs returns the pods of a source that run on the node, as does
	// criruntime.Runtime.RunningUIDs. It tells whether a URL that is down must be
	// waited for. Without it, the URL is waited for unless an answer was saved.
	RunningUIDs func(ctx context.Context, source nodekit.PodSource) ([]types.UID, error)
	// RootDir is the agent's directory, where the last good manifests and adopted UIDs are
	// kept in nodekit/manifests.json. Without it, nothing is saved.
	RootDir string
	// Takeover adopts the static pods that another agent has started. It may be nil.
	Takeover *Takeover
	// Recorder, if set, gets an InvalidManifest event for the node when a manifest
	// is refused. The message is logged in any case.
	Recorder nodekit.EventRecorder
}

// defaultInterval is that of both rescans and polls.
const defaultInterval = 20 * time.Second

// Source keeps a store up to date with a node's pods.
type Source struct {
	store    *store.Store
	nodeName string
	opts     Options
	url      *manifestURL // nil if there is none
	mirrors  *mirrors
	feeds    sets.Set[nodekit.PodSource]

	apiTrouble trouble.Latch
	// fileProblems are with the directory, and manifestProblems with what is in it or at the URL.
	fileProblems, manifestProblems problemLog
}

// New returns a Source of the named node's pods. It has the store wait for
// [nodekit.SourceAPI], [nodekit.SourceFile] and, if there is a URL, [nodekit.SourceHTTP].
func New(nodeName string, pods *store.Store, opts Options) (*Source, error) {
	switch {
	case nodeName == "" || pods == nil:
		return nil, errors.New("source: a node name and a store are required")
	case opts.Takeover != nil && (opts.Takeover.RunningUID == nil || opts.Takeover.Supported == nil):
		return nil, errors.New("source: Options.Takeover needs RunningUID and Supported")
	case opts.RescanInterval < 0:
		return nil, fmt.Errorf("source: Options.RescanInterval is %v, but must not be negative", opts.RescanInterval)
	case opts.PollInterval < 0:
		return nil, fmt.Errorf("source: Options.PollInterval is %v, but must not be negative", opts.PollInterval)
	}
	opts.RescanInterval = cmp.Or(opts.RescanInterval, defaultInterval)
	opts.PollInterval = cmp.Or(opts.PollInterval, defaultInterval)
	if opts.ManifestPath != "" {
		var err error
		if opts.ManifestPath, err = filepath.Abs(opts.ManifestPath); err != nil {
			return nil, fmt.Errorf("source: Options.ManifestPath: %w", err)
		}
	}
	s := &Source{
		store: pods, nodeName: nodeName, opts: opts,
		mirrors: newMirrors(pods, opts.Client, nodeName), feeds: sets.New[nodekit.PodSource](),
	}
	if opts.ManifestURL != "" {
		var err error
		if s.url, err = newManifestURL(opts.ManifestURL, opts.ManifestURLHeader); err != nil {
			return nil, fmt.Errorf("source: Options.ManifestURL: %w", err)
		}
		pods.AddSource(nodekit.SourceHTTP)
	}
	pods.AddSource(nodekit.SourceAPI)
	pods.AddSource(nodekit.SourceFile)
	return s, nil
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
	static, err := newStaticPods(ctx, s)
	if err != nil {
		return fmt.Errorf("source: %w", err)
	}
	files := newFileSource(static, &s.fileProblems)
	if s.opts.ManifestPath == "" {
		s.markSynced(nodekit.SourceFile)
		files.markTried()
	} else {
		running.Go(func() { files.run(ctx) })
	}
	if s.url != nil {
		running.Go(func() { urlSource{static, s.url}.run(ctx, files.tried) })
	}
	if s.opts.Client == nil {
		s.markSynced(nodekit.SourceAPI)
	} else {
		api := newAPISource(ctx, s)
		running.Go(func() { api.run(ctx, s.opts.Client, s.nodeName) })
		running.Go(func() { s.mirrors.run(ctx) })
	}
	<-ctx.Done()
	return nil
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}
