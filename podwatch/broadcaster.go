package podwatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/podstore"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

// Store is what a [Broadcaster] reads. Package pod/store has one, and gives the
// methods' contracts. A snapshot's Revision is never 0.
type Store interface {
	Get(uid types.UID) *nodekit.PodSnapshot
	Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func())
	AllSynced() <-chan struct{}
}

// Options configure a [Broadcaster]. All are optional.
type Options struct {
	// Store holds the pods. By default the broadcaster has one of its own.
	Store Store
	// Socket is where to serve the gRPC API, usually a [SocketPath]. If it is
	// empty, only watchers in this process are served.
	Socket string
}

// Broadcaster sends the changes of a node's pods to any number of watchers. It is
// safe for concurrent use.
type Broadcaster struct {
	store  Store
	own    *podstore.Store // the store, if none was given
	socket string

	ran        atomic.Bool
	subscribed chan struct{} // closed once lives is filled
	stopped    chan struct{}
	wake       chan struct{} // signals that pending is not empty

	mu       sync.Mutex
	lives    map[types.UID]*life
	newest   serial
	pending  []*life    // changed, and not yet in the watchers' queues
	watchers []*watcher // elements are never overwritten, so it can be read unlocked
}

// New returns a broadcaster that serves nobody until it is run.
func New(opts Options) (*Broadcaster, error) {
	if err := unixsocket.Check(opts.Socket); err != nil {
		return nil, fmt.Errorf("podwatch: Options.Socket %w", err)
	}
	b := &Broadcaster{
		store:      opts.Store,
		socket:     opts.Socket,
		subscribed: make(chan struct{}),
		stopped:    make(chan struct{}),
		wake:       make(chan struct{}, 1),
		lives:      map[types.UID]*life{},
	}
	if b.store == nil {
		b.own = podstore.New()
		b.store = b.own
	}
	return b, nil
}

// CheckStart returns why [Broadcaster.Run] could not make its socket. It changes nothing.
func (b *Broadcaster) CheckStart(context.Context) error {
	if b.socket == "" {
		return nil
	}
	return unixsocket.CheckListen(b.socket)
}

// Run serves watchers until ctx ends or the socket fails. It then ends every watch
// and removes the socket. Call it once.
func (b *Broadcaster) Run(ctx context.Context) error {
	if b.ran.Swap(true) {
		return errors.New("podwatch: Run was called twice")
	}
	defer close(b.stopped)
	unsubscribe := b.store.Subscribe(b.observe)
	defer unsubscribe()
	close(b.subscribed)

	var failed <-chan error
	if b.socket != "" {
		s, err := serve(b)
		if err != nil {
			return err
		}
		defer s.stop()
		failed = s.failed
	}
	for {
		select {
		case <-b.wake:
			b.fanOut()
		case err := <-failed:
			return err
		case <-ctx.Done():
			return nil
		}
	}
}

// observe runs within the store's write, so its cost must not depend on the watchers.
func (b *Broadcaster) observe(old, current *nodekit.PodSnapshot) {
	b.mu.Lock()
	defer b.mu.Unlock()
	uid := cmp.Or(current, old).Pod.UID
	l, watched := b.lives[uid], len(b.watchers) > 0
	switch {
	case old == nil:
		b.newest++
		l = &life{uid: uid, id: current.Life, serial: b.newest}
		l.changed.Store(current.Revision)
		b.lives[uid] = l
	case current == nil:
		l.tombstone.Store(old)
		delete(b.lives, uid)
	case watched && sameView(old, current):
		return
	default:
		l.changed.Store(current.Revision)
	}
	if watched && !l.pending {
		l.pending = true
		b.pending = append(b.pending, l)
		background.Notify(b.wake)
	}
}

// fanOut moves the pending lives to the watchers. Every queue keeps a life where
// it first entered, so a life's end always stands before its successor's start.
func (b *Broadcaster) fanOut() {
	b.mu.Lock()
	batch, watchers := b.pending, b.watchers
	b.pending = nil
	for _, l := range batch {
		l.pending = false
	}
	b.mu.Unlock()
	for _, w := range watchers {
		w.enqueue(batch)
	}
}
