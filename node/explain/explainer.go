package explain

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

// Pods is the part of pod/store that an [Explainer] reads.
type Pods interface {
	All() iter.Seq[*nodekit.PodSnapshot]
	Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func())
}

// Options configure an [Explainer]. The zero value works.
type Options struct {
	// Socket is where to answer the agent's own user, usually [SocketPath]. If it is
	// empty, there is no socket.
	Socket string
	// Secrets returns the values to keep out of a pod's errors. It must not block.
	Secrets func(pod types.UID) [][]byte
}

// An Explainer explains the pods of one node. It is safe for concurrent use, once its
// sources of waits and troubles have been added.
type Explainer struct {
	nodeName string
	pods     Pods
	opts     Options
	mux      *http.ServeMux

	waits    []func(types.UID) []nodekit.Wait
	troubles []func() []nodekit.Trouble

	mu        sync.Mutex
	histories map[types.UID]*history
}

// New returns an explainer that has seen nothing yet.
func New(nodeName string, pods Pods, opts Options) (*Explainer, error) {
	if nodeName == "" || pods == nil {
		return nil, errors.New("explain: a node name and pods are required")
	}
	if err := unixsocket.Check(opts.Socket); err != nil {
		return nil, fmt.Errorf("explain: Options.Socket: %w", err)
	}
	if opts.Secrets == nil {
		opts.Secrets = func(types.UID) [][]byte { return nil }
	}
	e := &Explainer{nodeName: nodeName, pods: pods, opts: opts, histories: map[types.UID]*history{}}
	e.addRoutes()
	return e, nil
}

// AddWaits adds a part that may keep pods waiting. It is asked at each question, and must not block.
func (e *Explainer) AddWaits(waits func(pod types.UID) []nodekit.Wait) {
	e.waits = append(e.waits, waits)
}

// AddTroubles adds a part that knows of the node's own troubles. It must not block either.
func (e *Explainer) AddTroubles(troubles func() []nodekit.Trouble) {
	e.troubles = append(e.troubles, troubles)
}

// Run follows the pods and serves the socket until ctx ends, and then returns nil. Without
// it, the histories of pods that are gone may stay.
func (e *Explainer) Run(ctx context.Context) error {
	defer e.pods.Subscribe(e.podChanged)()
	if e.opts.Socket == "" {
		<-ctx.Done()
		return nil
	}
	return e.serveSocket(ctx)
}

func (e *Explainer) podChanged(old, current *nodekit.PodSnapshot) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case current == nil:
		delete(e.histories, old.Pod.UID)
	case old == nil:
		e.historyOf(refOf(current)).inStore = true
	}
}

func refOf(s *nodekit.PodSnapshot) nodekit.PodRef {
	return nodekit.PodRef{UID: s.Pod.UID, Namespace: s.Pod.Namespace, Name: s.Pod.Name}
}
