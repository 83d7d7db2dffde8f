package status

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

// retryBackOff is the time from the start of a failed request to its retry.
var retryBackOff = backoff.Policy{Initial: 200 * time.Millisecond, Max: 4 * time.Second}

// writer makes the requests for one UID, one at a time. It has a goroutine only
// while it has work. It outlasts a life of the pod, so that the next life's writes
// can't overtake its last.
type writer struct {
	manager *Manager
	uid     types.UID
	// woken and active are guarded by manager.mu.
	woken, active bool

	// adoptedLife is the life of a static pod that has taken its mirror's times.
	adoptedLife uint64
	remote      remote
}

// remote is what a writer has learnt about one API object from its own requests.
type remote struct {
	uid types.UID
	// answer is the object as the last write returned it, until the watch has caught
	// up. watched is the copy that the watch had delivered before that write.
	answer, watched *v1.Pod
	// Sending sent left the server with held. If they differ, it dropped or refused
	// something, and would do so again.
	sent, held digest
	// unsure is true while the object's status is unknown: no watch has shown it, a
	// write may or may not have been applied, or one was made from a stale copy.
	unsure bool
	// gone is true once the object has been deleted or replaced.
	gone bool
}

func (w *writer) run(ctx context.Context) {
	var delay time.Duration // zero unless the last request failed
	for w.proceed(ctx, delay > 0) {
		began := time.Now()
		err := w.syncInTurn(ctx)
		if err == nil || ctx.Err() != nil {
			delay = 0
			continue
		}
		if log := logr.FromContextOrDiscard(ctx); delay == 0 {
			log.Error(err, "Request failed, retrying until it succeeds", "podUID", w.uid)
		} else {
			log.V(2).Info("Request failed again", "podUID", w.uid, "err", err)
		}
		// A newer status waits too, or a busy pod would hammer a failing server.
		delay = retryBackOff.Next(delay)
		_ = background.Sleep(ctx, backoff.Jitter(delay)-time.Since(began))
	}
}

// proceed reports whether there is more to do, and otherwise retires the goroutine.
func (w *writer) proceed(ctx context.Context, again bool) bool {
	m := w.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	w.active = (w.woken || again) && ctx.Err() == nil
	w.woken = false
	if !w.active {
		if m.active--; m.active == 0 {
			close(m.idle)
		}
	}
	if !w.active && m.opts.Store.Get(w.uid) == nil {
		delete(m.writers, w.uid)
	}
	return w.active
}

// syncInTurn reads the pod only when its turn has come, so that it writes the newest status.
func (w *writer) syncInTurn(ctx context.Context) error {
	select {
	case w.manager.turns <- struct{}{}:
		defer func() { <-w.manager.turns }()
		return w.sync(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sync does what the pod's snapshot calls for. It returns only errors that a
// retry can mend.
func (w *writer) sync(ctx context.Context) error {
	m := w.manager
	snapshot := m.opts.Store.Get(w.uid)
	if snapshot == nil || snapshot.APICopy == nil {
		return nil
	}
	static := snapshot.Source != nodekit.SourceAPI
	if static && snapshot.Status != nil && w.adoptedLife != snapshot.Life {
		w.adoptedLife = snapshot.Life
		m.adoptTimes(w.uid)
		return w.sync(ctx)
	}
	if w.remote.uid != snapshot.APICopy.UID {
		w.remote = remote{uid: snapshot.APICopy.UID, unsure: !m.isObserved(snapshot.APICopy)}
	}
	if snapshot.Status != nil && !w.remote.gone {
		if err := w.write(ctx, snapshot); err != nil {
			return err
		}
	}
	if static {
		return nil
	}
	if w.remote.gone {
		m.Forget(snapshot.Pod)
		return nil
	}
	m.mu.Lock()
	finished := m.finished[w.uid] == snapshot.Life
	m.mu.Unlock()
	// Finish follows the last SetStatus, which this snapshot may predate.
	if !finished || m.Status(w.uid) != snapshot.Status {
		return nil
	}
	err := w.deleteIfDue(ctx, w.remote.newest(snapshot.APICopy))
	if apierrors.IsNotFound(err) && w.confirmGone(ctx, snapshot) {
		m.Forget(snapshot.Pod)
		return nil
	}
	return err
}

// confirmGone checks a deletion's NotFound with a write, whose answer comes from storage.
// A node's deletion is admitted from a cache, which is empty as the API server starts.
func (w *writer) confirmGone(ctx context.Context, snapshot *nodekit.PodSnapshot) bool {
	w.remote.unsure = true
	return snapshot.Status != nil && w.write(ctx, snapshot) == nil && w.remote.gone
}

func (w *writer) write(ctx context.Context, snapshot *nodekit.PodSnapshot) error {
	m, r := w.manager, &w.remote
	pod, current := snapshot.APICopy, &r.newest(snapshot.APICopy).Status
	status := editable(snapshot.Status)
	// A mirror's terminal phase may be that of an earlier life.
	if snapshot.Source == nodekit.SourceAPI && isTerminal(current.Phase) {
		keepEnd(status, current)
		unreadyIfEnded(status)
		keepTimes(status, current)
		fillTimes(status, time.Now())
	}
	owns := m.ownership(w.uid)
	wanted, held := newNodeFields(status, owns), newNodeFields(current, owns)
	wantedDigest, heldDigest := wanted.digest(), held.digest()
	// The API server may hold something other than it was sent, and would do so again.
	alreadySent := wantedDigest == r.sent && heldDigest == r.held
	if !r.unsure && (wantedDigest == heldDigest || alreadySent) {
		return nil
	}

	log := logr.FromContextOrDiscard(ctx).WithValues("pod", pod.Namespace+"/"+pod.Name)
	ctx, cancel := context.WithTimeout(ctx, m.opts.WriteTimeout)
	defer cancel()
	answer, err := m.pods.Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, wanted.patch(pod.UID, held), metav1.PatchOptions{}, "status")
	switch {
	case err == nil:
		log.V(3).Info("Wrote status", "phase", status.Phase)
		r.watched = pod
		r.answer = &v1.Pod{Status: answer.Status, ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
			ResourceVersion: answer.ResourceVersion, DeletionTimestamp: answer.DeletionTimestamp,
		}}
		stored, removed := newNodeFields(&answer.Status, owns), wanted.surplus(held)
		if slices.ContainsFunc(wanted.surplus(stored), func(t v1.PodConditionType) bool { return !slices.Contains(removed, t) }) {
			// The server had a condition that the watch had not shown. That takes another write.
			r.unsure = true
			m.mu.Lock()
			defer m.mu.Unlock()
			m.wake(w.uid)
			return nil
		}
		heldDigest = stored.digest()
	case apierrors.IsNotFound(err) || isOtherUID(err):
		log.V(2).Info("Pod is gone from the API server")
		r.gone = true
	case apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err):
		log.Error(err, "The API server refused a status")
	default:
		r.unsure = true
		return fmt.Errorf("write status of pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	r.sent, r.held, r.unsure = wantedDigest, heldDigest, false
	return nil
}

func (w *writer) deleteIfDue(ctx context.Context, pod *v1.Pod) error {
	if pod.DeletionTimestamp == nil || !isTerminal(pod.Status.Phase) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, w.manager.opts.WriteTimeout)
	defer cancel()
	err := w.manager.pods.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
		GracePeriodSeconds: new(int64(0)),
		Preconditions:      metav1.NewUIDPreconditions(string(pod.UID)),
	})
	// A conflict is the precondition failing: the name is another pod's by now.
	if err != nil && !apierrors.IsConflict(err) {
		return fmt.Errorf("delete pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	// The object may linger for its finalizers, and is not to be deleted again.
	w.manager.mu.Lock()
	defer w.manager.mu.Unlock()
	delete(w.manager.finished, w.uid)
	return nil
}

// newest returns the later of the watched copy and the last write's answer. A
// watch lags, and its echo of an earlier write is no outside edit.
func (r *remote) newest(watched *v1.Pod) *v1.Pod {
	if r.answer == nil {
		return watched
	}
	order, err := resourceversion.CompareResourceVersion(watched.ResourceVersion, r.answer.ResourceVersion)
	watchLags := err == nil && order < 0
	if watched == r.watched || watchLags {
		return r.answer
	}
	r.answer, r.watched = nil, nil
	return watched
}

// isOtherUID recognises the answer to a patch whose UID is not the object's.
func isOtherUID(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || status.ErrStatus.Details == nil {
		return false
	}
	return slices.ContainsFunc(status.ErrStatus.Details.Causes, func(cause metav1.StatusCause) bool { return cause.Field == "metadata.uid" })
}
