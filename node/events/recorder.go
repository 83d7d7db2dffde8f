package events

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/tools/reference"

	"github.com/nodekit/nodekit/internal/event"
)

const (
	queueLength    = 1000
	requestTimeout = 30 * time.Second
)

// Options configure a [Recorder]. The zero value works, and only logs.
type Options struct {
	// API says how to reach the API server. Its own rate limit is not used.
	API *rest.Config
	// QPS limits the writes of events. Zero means no limit.
	QPS float32
	// Burst is how many writes may exceed QPS at once. Zero means 100.
	Burst int
}

// A Recorder logs events and sends them to the API server. It is safe for
// concurrent use.
type Recorder struct {
	source  v1.EventSource
	client  corev1.EventInterface // nil without an API server
	queue   chan queued
	dropped atomic.Int64
}

type queued struct {
	object                     runtime.Object
	eventType, reason, message string
}

// New returns a recorder for the named node. Events wait for [Recorder.Run].
func New(nodeName string, opts Options) (*Recorder, error) {
	if nodeName == "" {
		return nil, errors.New("events: the node name is empty")
	}
	if opts.QPS < 0 || opts.Burst < 0 {
		return nil, fmt.Errorf("events: QPS %v and burst %d must not be negative", opts.QPS, opts.Burst)
	}
	r := &Recorder{
		source: v1.EventSource{Component: "kubelet", Host: nodeName},
		queue:  make(chan queued, queueLength),
	}
	if opts.API == nil {
		return r, nil
	}
	const unlimited = -1
	config := rest.CopyConfig(opts.API)
	config.RateLimiter, config.QPS, config.Burst = nil, cmp.Or(opts.QPS, unlimited), cmp.Or(opts.Burst, 100)
	config.Timeout = requestTimeout
	client, err := corev1.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("events: %w", err)
	}
	r.client = client.Events(v1.NamespaceAll)
	return r, nil
}

// Event records an event about a *v1.ObjectReference or an object of a built-in
// kind, which must not change afterwards. It never blocks.
func (r *Recorder) Event(object runtime.Object, eventType, reason, message string) {
	select {
	case r.queue <- queued{object, eventType, reason, message}:
	default:
		r.dropped.Add(1)
	}
}

// Run publishes events until ctx ends, and then returns nil. Call it once.
func (r *Recorder) Run(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx).WithName("events")
	var publisher record.EventRecorder
	if r.client != nil {
		broadcaster := record.NewBroadcaster(
			record.WithContext(logr.NewContext(ctx, log)),
			record.WithCorrelatorOptions(record.CorrelatorOptions{SpamKeyFunc: floodKey}))
		defer broadcaster.Shutdown()
		broadcaster.StartRecordingToSink(sink{ctx, r.client})
		publisher = broadcaster.NewRecorder(scheme.Scheme, r.source).WithLogger(log)
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case e := <-r.queue:
			if n := r.dropped.Swap(0); n > 0 {
				log.Info("Dropped events because too many were waiting", "count", n)
			}
			ref, err := reference.GetReference(scheme.Scheme, e.object)
			if err != nil {
				log.Error(err, "Dropped an event about an unknown object", "reason", e.reason)
				continue
			}
			r.log(log, ref, e)
			if publisher != nil {
				publisher.Event(ref, e.eventType, e.reason, e.message)
			}
		}
	}
}

// floodKey is the same for the events that share an allowance: those of one type about one
// object. A pod that is short of memory soon uses that up, so each OOM event has its own.
func floodKey(e *v1.Event) string {
	about := e.InvolvedObject
	key := []string{about.APIVersion, about.Kind, about.Namespace, about.Name, string(about.UID), e.Type}
	if e.Reason == event.ProcessOOMKilled || e.Reason == event.SystemOOM {
		key = append(key, e.Message)
	}
	return strings.Join(key, "/")
}

// log shows a warning by default only if it will be seen nowhere else.
func (r *Recorder) log(log logr.Logger, ref *v1.ObjectReference, e queued) {
	if r.client != nil || e.eventType == v1.EventTypeNormal {
		log = log.V(2)
	}
	log.Info("Event", "kind", ref.Kind, "object", path.Join(ref.Namespace, ref.Name), "fieldPath", ref.FieldPath,
		"type", e.eventType, "reason", e.reason, "message", e.message)
}

// sink gives the broadcaster's requests a context, so that they end with it.
type sink struct {
	ctx    context.Context
	client corev1.EventInterface
}

func (s sink) Create(e *v1.Event) (*v1.Event, error) {
	return s.client.CreateWithEventNamespaceWithContext(s.ctx, e)
}

func (s sink) Update(e *v1.Event) (*v1.Event, error) {
	return s.client.UpdateWithEventNamespaceWithContext(s.ctx, e)
}

func (s sink) Patch(e *v1.Event, patch []byte) (*v1.Event, error) {
	return s.client.PatchWithEventNamespaceWithContext(s.ctx, e, patch)
}
