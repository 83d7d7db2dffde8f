package heartbeat

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/time/rate"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nodekit/nodekit/internal/apicall"
)

// dropUnknown keeps a server that is older than status.declaredFeatures from warning at every write.
const dropUnknown = metav1.FieldValidationIgnore

const (
	// watchLifetime bounds how long a watch that died in silence can go unnoticed.
	watchLifetime = 10 * time.Minute
	// After a burst, writes are this far apart.
	writeInterval, writeBurst = time.Second, 10
	// Those that an amender asks for may be this close.
	urgentInterval = 50 * time.Millisecond
)

// writer makes the API server's Node agree with the facts. One goroutine both
// watches and writes, so it never has to order two sources of updates.
type writer struct {
	*Heartbeat
	// node is the API server's copy, or nil if it has none.
	node *v1.Node
	// watched is the Node's resource version as far as the watch has come.
	watched   string
	lastWrite time.Time
	reportDue time.Time
	// refused is the part of the last write that the server didn't keep, such as
	// a field that it doesn't know. Sending it again would never end.
	refused string
	// inDoubt holds from the start of a write until it is known whether it was applied.
	inDoubt bool
	// pace slows down a fight with another writer of the same fields.
	pace *rate.Limiter
	// urgent holds from an amender's change until it is written. A pod may be waiting for it.
	urgent bool
	// writeTimeout grows while a webhook makes writes slow.
	writeTimeout apicall.Timeout
}

func (h *Heartbeat) keepNode(ctx context.Context) {
	w := &writer{Heartbeat: h, pace: rate.NewLimiter(rate.Every(writeInterval), writeBurst)}
	w.writeTimeout.Least = requestTimeout
	w.scheduleReport()
	retry := retrier{task: "update the Node", trouble: &h.nodeTrouble}
	for {
		start := time.Now()
		err := w.follow(ctx)
		if time.Since(start) > 2*requestTimeout {
			retry.reset()
		}
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsResourceExpired(err) {
			err = nil // someone else was quicker, and the next list shows it
		}
		if !retry.wait(ctx, err) {
			return
		}
	}
}

// follow reads the Node, and keeps it right for as long as one watch lasts.
func (w *writer) follow(outer context.Context) error {
	ctx, cancel := context.WithTimeout(outer, wait.Jitter(watchLifetime, 0.5))
	defer cancel()
	options, err := w.list(ctx)
	if err != nil {
		return err
	}
	unanswered := time.AfterFunc(requestTimeout, cancel)
	watcher, err := w.nodes.Watch(ctx, options)
	unanswered.Stop()
	if err != nil {
		// A proxy that breaks every watch must not keep the Node from being written.
		if w.nextWrite() != nil && !w.upToDate() {
			err = cmp.Or(w.write(outer), err)
		}
		return err
	}
	defer watcher.Stop()
	if w.nextWrite() == nil || w.upToDate() {
		w.nodeTrouble.Clear()
	}

	for {
		changed := w.Changed()
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-w.woken:
			w.urgent = true
		case <-w.nextWrite():
			if err = w.write(ctx); apierrors.IsConflict(err) {
				err = w.reload(ctx)
			}
			if err == nil {
				w.nodeTrouble.Clear()
			}
		case e, ok := <-watcher.ResultChan():
			if !ok {
				return nil
			}
			err = w.handle(ctx, e)
		}
		if err != nil {
			return err
		}
	}
}

// list reads the Node, and returns the options with which to watch it from there.
func (w *writer) list(ctx context.Context) (metav1.ListOptions, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	options := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, w.name).String()}
	list, err := w.nodes.List(ctx, options)
	if err != nil {
		return options, err
	}
	if len(list.Items) > 0 {
		w.observe(&list.Items[0])
		w.watched = w.node.ResourceVersion
	} else {
		w.observeAbsence(ctx)
	}
	options.ResourceVersion = list.ResourceVersion
	return options, nil
}

// reload reads the Node after a write showed that the watch is behind.
func (w *writer) reload(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	node, err := w.nodes.Get(ctx, w.name, metav1.GetOptions{})
	if err == nil {
		w.observe(node)
	}
	return err
}

func (w *writer) handle(ctx context.Context, e watch.Event) error {
	node, ok := e.Object.(*v1.Node)
	if !ok {
		return apierrors.FromObject(e.Object)
	}
	previous := w.watched
	w.watched = node.ResourceVersion
	if w.node != nil {
		// An answer can overtake the watch, which must then come by that version too.
		switch order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, w.node.ResourceVersion); {
		case err != nil:
		case order < 0:
			return nil
		case order > 0 && previous != w.node.ResourceVersion:
			return apierrors.NewResourceExpired("the watch is from before a restore of etcd")
		}
	}
	if e.Type == watch.Deleted {
		w.observeAbsence(ctx)
	} else {
		w.observe(node)
	}
	return nil
}

// observeAbsence takes in that the server has no Node. Readers keep the last copy.
func (w *writer) observeAbsence(ctx context.Context) {
	if w.node != nil {
		logr.FromContextOrDiscard(ctx).Info("The Node has been deleted, and is not registered again until the agent restarts", "node", w.name)
	}
	w.node = nil
	w.update(func() {
		w.deleted = w.stored != nil
		w.confirmLocked()
	})
}

// observe takes in the server's copy.
func (w *writer) observe(node *v1.Node) {
	w.node = node
	node.ManagedFields = nil
	var wasUnschedulable bool
	w.update(func() {
		wasUnschedulable = w.stored != nil && w.stored.Spec.Unschedulable
		w.stored = node
		w.startup.noteStored(node)
		w.deleted = false
		w.confirmLocked()
	})
	if wasUnschedulable != node.Spec.Unschedulable {
		state := "NodeSchedulable"
		if node.Spec.Unschedulable {
			state = "NodeNotSchedulable"
		}
		w.announce(state)
	}
}

// confirmLocked shows the server's copy to those who wait for it, unless it is in doubt.
func (w *writer) confirmLocked() {
	w.confirmed = w.node
	if w.inDoubt {
		w.confirmed = nil
	}
}

// nextWrite returns a channel that fires when the Node is due to be registered or
// patched. It is nil if only a change can make it so.
func (w *writer) nextWrite() <-chan time.Time {
	// A Node is deleted to retire its machine. A new one would lack its cordon and taints.
	if w.node == nil && (w.opts.SkipRegistration || w.deleted) {
		return nil
	}
	if w.node != nil && w.holding() {
		return nil
	}
	delay := time.Duration((1 - w.pace.Tokens()) * float64(writeInterval))
	if w.upToDate() {
		w.urgent = false
		delay = max(delay, time.Until(w.reportDue))
	}
	if w.urgent {
		delay = min(delay, urgentInterval-time.Since(w.lastWrite))
	}
	return time.After(delay)
}

// upToDate reports whether the API server is known to have all that it will take.
func (w *writer) upToDate() bool {
	if w.node == nil || w.inDoubt {
		return false
	}
	wanted := *w.Node()
	if w.seemsToDropFeatures() {
		wanted.Status.DeclaredFeatures = nil
	}
	patch, err := mergePatch(w.node, &wanted)
	if err != nil {
		return false
	}
	return patch == nil || string(patch) == w.refused
}

// seemsToDropFeatures stands in for refused until the first write. A Node without declared
// features is likely on a server that is too old for them, so they alone are not worth a write.
func (w *writer) seemsToDropFeatures() bool {
	return w.lastWrite.IsZero() && len(w.node.Status.DeclaredFeatures) == 0
}

// holding reports whether a Ready Node is left alone because the agent has just
// restarted, and not yet found out that it is still ready.
func (w *writer) holding() bool {
	v := w.view.Load()
	return v.settling && isReady(w.node) && w.node.Status.NodeInfo.BootID == v.node.Status.NodeInfo.BootID
}

// write registers or patches the Node, and takes in the answer.
func (w *writer) write(ctx context.Context) error {
	if w.urgent {
		w.pace.Allow() // It takes a token if there is one, and leaves no debt.
	} else {
		w.pace.Reserve()
	}
	w.lastWrite = time.Now()
	request := w.patch
	if w.node == nil {
		request = w.register
	}
	before := w.node
	w.inDoubt = true
	w.update(w.confirmLocked)
	var sent, answer *v1.Node
	err := w.writeTimeout.Do(ctx, func(ctx context.Context) (err error) {
		sent, answer, err = request(ctx)
		return err
	})
	if err != nil {
		return err
	}
	// An earlier write that is still on its way names a resource version that has passed.
	w.inDoubt, w.urgent = false, false
	w.scheduleReport()
	w.observe(answer)
	if before == nil {
		logr.FromContextOrDiscard(ctx).Info("Registered the node", "node", w.name)
		before = new(v1.Node)
	}
	w.recordChanges(before, answer)

	// Compare only what a patch can set: the server adds to the rest.
	kept := *answer
	kept.Labels, kept.Annotations, kept.Status = sent.Labels, sent.Annotations, sent.Status
	refused, err := mergePatch(answer, &kept)
	w.refused = string(refused)
	return err
}

func (w *writer) scheduleReport() {
	w.reportDue = time.Now().Add(wait.Jitter(w.opts.ReportInterval, 0.04))
}

func (w *writer) register(ctx context.Context) (sent, answer *v1.Node, err error) {
	sent = newNode(w.name, w.opts)
	w.mu.Lock()
	w.startup.attempted = cmp.Or(w.startup.attempted, time.Now())
	w.completeLocked(sent, nil)
	w.mu.Unlock()
	sent = stamped(sent, time.Now())
	answer, err = w.nodes.Create(ctx, sent, metav1.CreateOptions{FieldValidation: dropUnknown})
	return sent, answer, err
}

// patch writes the status, labels and annotations. A merge patch replaces lists
// whole, which a strategic one can't do for addresses. It is conditional on the
// resource version, so it can't undo what others added meanwhile.
func (w *writer) patch(ctx context.Context) (sent, answer *v1.Node, err error) {
	sent = stamped(w.Node(), time.Now())
	base := *w.node
	base.ResourceVersion = ""
	patch, err := mergePatch(&base, sent)
	if err != nil {
		return nil, nil, err
	}
	answer, err = w.nodes.Patch(ctx, w.name, types.MergePatchType, patch, metav1.PatchOptions{FieldValidation: dropUnknown}, "status")
	return sent, answer, err
}

// mergePatch returns what turns from into to, or nil if they are the same.
func mergePatch(from, to *v1.Node) ([]byte, error) {
	if equality.Semantic.DeepEqual(from, to) {
		return nil, nil
	}
	fromJSON, err := json.Marshal(from)
	if err != nil {
		return nil, fmt.Errorf("encode Node: %w", err)
	}
	toJSON, err := json.Marshal(to)
	if err != nil {
		return nil, fmt.Errorf("encode Node: %w", err)
	}
	return jsonpatch.CreateMergePatch(fromJSON, toJSON)
}

// recordChanges records the events that the kubelet would for one write.
func (w *writer) recordChanges(before, after *v1.Node) {
	if was, is := before.Status.NodeInfo.BootID, after.Status.NodeInfo.BootID; was != "" && was != is {
		w.events.Warningf("Rebooted", "Node %s has been rebooted, boot id: %s", w.name, is)
	}
	for _, c := range after.Status.Conditions {
		old := findCondition(before.Status.Conditions, c.Type)
		startsUnready := old == nil && c.Type == v1.NodeReady && c.Status != v1.ConditionTrue
		if isOwn(c.Type) && !startsUnready && (old == nil || old.Status != c.Status) {
			w.announce("Node" + strings.TrimPrefix(c.Reason, reasonPrefix))
		}
	}
}

func (w *writer) announce(state string) {
	w.events.Normalf(state, "Node %s status is now: %s", w.name, state)
}
