package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/trouble"
	"github.com/nodekit/nodekit/pod/store"
)

const (
	defaultPatience = 10 * time.Second
	// slowListWait is the further time that a server gets for its list of pods, if it answers at all.
	slowListWait = time.Minute
)

// Options configure a [Cache]. The zero value works.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet. The files are in
	// nodekit/offline below it.
	RootDir string
	// Cipher, if set, encrypts the files. See [ReadKeyFile].
	Cipher Cipher
	// Patience is how long the API server may be away before the cache stands in for it. The
	// default is 10 s.
	Patience time.Duration
	// RecallNode, if set, is given the saved Node just before the pods are recalled. The
	// method Recall of package node/heartbeat takes it.
	RecallNode func(*v1.Node)
	// Wake, if set, is called for each recalled pod when the API server is back. It must not block.
	Wake func(types.UID)
}

// Cache keeps a node's pods on disk, with what they need. It is safe for concurrent use.
type Cache struct {
	nodeName string
	pods     *store.Store
	api      *rest.Config
	opts     Options
	dir      directory

	// synced is closed once the API server has listed the pods.
	synced <-chan struct{}
	// gaveUp ends when the cache stops waiting for that, if it ever does.
	gaveUp context.Context
	giveUp context.CancelFunc
	// unsubscribe is nil until Load.
	unsubscribe func()

	// Each of these wakes a loop of Run.
	entryChanged, entryEnded, flushFailed, listChanged, claimMissing chan struct{}

	apiTrouble, diskTrouble trouble.Latch
	// slowFlushes are those that hooks have given up waiting for, by UID.
	slowFlushes background.Stragglers

	// mu guards what follows, and the entries. The store calls the cache under its own lock,
	// so it is never written to under this one.
	mu      sync.Mutex
	entries map[types.UID]*entry
	// users has the entries that need an object for their own.
	users   map[ref]sets.Set[*entry]
	cluster cluster
	link    link
	// replayed has the lists that clients got from the disk, and have not read again since.
	replayed sets.Set[ref]
	// touched has the entries whose files may be out of date, and failing those whose files
	// could not be updated.
	touched, failing sets.Set[*entry]
	// syncedAt is zero until Run has seen synced.
	syncedAt time.Time
	// listeners are told of pods whose certificates may have changed.
	listeners []func(types.UID)
}

// New returns a cache of the pods that the store gets from the API server. It reads and writes nothing.
func New(nodeName string, pods *store.Store, api *rest.Config, opts Options) (*Cache, error) {
	if nodeName == "" || pods == nil || api == nil {
		return nil, errors.New("offline: a node name, a store and an API server are required")
	}
	if opts.Patience < 0 {
		return nil, fmt.Errorf("offline: Options.Patience is %v, but must not be negative", opts.Patience)
	}
	opts.Patience = cmp.Or(opts.Patience, defaultPatience)
	pods.AddSource(nodekit.SourceAPI)
	c := &Cache{
		nodeName: nodeName,
		pods:     pods,
		api:      rest.CopyConfig(api),
		opts:     opts,
		dir:      newDirectory(cmp.Or(opts.RootDir, poddir.DefaultRoot), opts.Cipher),
		synced:   pods.Synced(nodekit.SourceAPI),

		entryChanged: make(chan struct{}, 1),
		entryEnded:   make(chan struct{}, 1),
		flushFailed:  make(chan struct{}, 1),
		listChanged:  make(chan struct{}, 1),
		claimMissing: make(chan struct{}, 1),

		entries:  map[types.UID]*entry{},
		users:    map[ref]sets.Set[*entry]{},
		cluster:  newCluster(),
		replayed: sets.New[ref](),
		touched:  sets.New[*entry](),
		failing:  sets.New[*entry](),
	}
	c.gaveUp, c.giveUp = context.WithCancel(context.Background())
	c.api.Wrap(c.transport)
	return c, nil
}

// Config returns a configuration for the node's clients, which the caller may change.
func (c *Cache) Config() *rest.Config { return rest.CopyConfig(c.api) }

// CheckStart returns the error that [Cache.Load] would. It changes nothing.
func (c *Cache) CheckStart(context.Context) error {
	_, err := c.dir.load(logr.Discard())
	return err
}

// Load reads what an earlier agent saved. Call it once, before any client or source runs.
//
// It fails, and leaves the files as they are, if they are from a later release or were
// encrypted with another key. A file that is damaged costs only its own pod.
func (c *Cache) Load(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx).WithName("offline")
	files, err := c.dir.load(log)
	if err != nil {
		return err
	}
	c.change(func() {
		for _, f := range files {
			e := &entry{uid: f.uid, onDisk: true}
			c.entries[f.uid] = e
			// The disk may be a copy of another node's.
			if f.record != nil && f.record.Pod.Spec.NodeName == c.nodeName {
				e.restore(f)
				c.setNeeds(e, needsOf(e.pod, e.objects))
				c.cluster.restore(f.record)
			}
		}
	})
	c.unsubscribe = c.pods.Subscribe(c.observe)
	return nil
}

// Run recalls the pods if the API server is away, and keeps the files current until ctx
// ends. It then returns nil. Call it once, after [Cache.Load].
func (c *Cache) Run(ctx context.Context) error {
	if c.unsubscribe == nil {
		return errors.New("offline: Load must be called before Run")
	}
	defer c.unsubscribe()
	ctx = logr.NewContext(ctx, logr.FromContextOrDiscard(ctx).WithName("offline"))
	var loops sync.WaitGroup
	loops.Go(func() { c.keepWriting(ctx) })
	loops.Go(func() { c.keepErasing(ctx) })
	loops.Go(func() { c.keepRetrying(ctx) })
	loops.Go(func() { c.spreadListChanges(ctx) })

	if c.listIsOverdue(ctx) {
		c.recall(ctx)
	}
	select {
	case <-c.synced:
		c.endRecall(ctx)
		c.fetchMissingClaims(ctx)
	case <-ctx.Done():
	}
	loops.Wait()
	c.change(c.touchAll) // A list may have changed during its pause.
	c.flushTouched(ctx)
	_ = c.flushFailing(ctx) // It has logged the failure.
	return nil
}

// Troubles says whether the node runs on the cache, and whether that can't be kept current.
func (c *Cache) Troubles() []nodekit.Trouble { return trouble.Of(&c.apiTrouble, &c.diskTrouble) }

// observe is told of every change in the store.
func (c *Cache) observe(old, current *nodekit.PodSnapshot) {
	snapshot := cmp.Or(current, old)
	uid := snapshot.Pod.UID
	if snapshot.Source != nodekit.SourceAPI || poddir.CheckName(string(uid)) != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[uid]
	if e == nil {
		e = &entry{uid: uid}
		c.entries[uid] = e
	}
	if podChanged := e.observe(current); podChanged {
		c.updateNeeds(e)
	}
	c.touch(e)
}

// touch has an entry's file brought up to date. The caller holds the lock.
func (c *Cache) touch(e *entry) {
	c.touched.Insert(e)
	if e.isUnwanted() {
		background.Notify(c.entryEnded)
	} else {
		background.Notify(c.entryChanged)
	}
}

// change calls edit under the lock.
func (c *Cache) change(edit func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
}
