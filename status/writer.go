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
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

var (
	// retryBackOff is the time from the start of a failed request to its retry.
	retryBackOff = backoff.Policy{Initial: 200 * time.Millisecond, Max: 4 * time.Second}
	// refusalBackOff takes its place once the server has refused a request for refusalGrace.
	refusalBackOff = backoff.Policy{Initial: retryBackOff.Max, Max: 30 * time.Second}
)

const (
	refusalGrace = time.Minute
	// watchLag is how long the watch may take to show what a request has done.
	watchLag = 10 * time.Second
)

// writer makes the requests for one UID, one at a time. It has a goroutine only
// while it has work. It outlasts a life of the pod, so that the next life's writes
// can't overtake its last.
type writer struct {
	manager *Manager
	uid     types.UID
	// woken, active and wait are guarded by manager.mu.
	woken, active bool
	// wait has when the writer last became active, and how it is failing.
	wait nodekit.Wait

	// adoptedLife is the life of a static pod that has taken its mirror's times.
	adoptedLife uint64
	remote      remote
	// A webhook may delay one kind of request and not the other.
	patchTimeout, deleteTimeout apicall.Timeout
	// recheck wakes the writer when the watch should have caught up. It may be nil.
	recheck *time.Timer
	// wokenAt is when woken was set, and is guarded like it. dueSince is the wokenAt that
	// led to the present attempt, or to the first of the failed ones before it.
	wokenAt, dueSince time.Time
}

// remote is what a writer has learnt about one API object from its own requests.
type remote struct {
	uid types.UID
	// answer is the object as the last write returned it, until the watch has caught
	// up. watched is the copy that the watch had delivered before that write.
	answer, watched *v1.Pod
	// laggingSince is when the watch first delivered a copy that is older than answer.
	laggingSince time.Time
	// deletedAt is when the object was last deleted with success.
	deletedAt time.Time
	// Sending sent left the server with held. If they differ, it dropped a field
	// that it does not know, and would do so again.
	sent, held digest
	// unsure is true while the object's status is unknown: no watch has shown it, a
	// write may or may not have been applied, or one was made from a stale copy.
	unsure bool
	// gone is true once the object has been deleted or replaced, if no watch will tell.
	gone bool
}

func (w *writer) run(ctx context.Context) {
	var delay time.Duration // zero unless the last request failed
	var failingSince time.Time
	w.patchTimeout.Least = w.manager.opts.WriteTimeout
	w.deleteTimeout.Least = w.manager.opts.WriteTimeout
	for w.proceed(ctx, delay > 0) {
		began := time.Now()
		err := w.syncInTurn(ctx)
		if err == nil || ctx.Err() != nil {
			delay = 0
			w.noteResult(nil, time.Time{})
			continue
		}
		if delay == 0 {
			failingSince = began
		}
		// Of a pod that has just been removed, the watch is about to tell.
		if log := logr.FromContextOrDiscard(ctx); delay == 0 && !isGone(err) {
			log.Error(err, "Request failed, retrying until it succeeds", "podUID", w.uid)
		} else {
			log.V(2).Info("Request failed again", "podUID", w.uid, "err", err)
		}
		// A newer status waits too, or a busy pod would hammer a failing server.
		policy := retryBackOff
		if isRefusal(err) && time.Since(failingSince) > refusalGrace {
			policy = refusalBackOff
		}
		delay = policy.Next(delay)
		nextTry := began.Add(backoff.Jitter(delay))
		w.noteResult(err, nextTry)
		_ = background.Sleep(ctx, time.Until(nextTry))
		w.noteResult(err, time.Time{})
	}
}

// proceed reports whether there is more to do, and otherwise retires the goroutine.
func (w *writer) proceed(ctx context.Context, again bool) bool {
	m := w.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	w.active = (w.woken || again) && ctx.Err() == nil
	w.woken = false
	if !again {
		w.dueSince = w.wokenAt
	}
	if !w.active {
		if m.active--; m.active == 0 {
			close(m.idle)
		}
	}
	if !w.active && m.opts.Store.Get(w.uid) == nil {
		delete(m.writers, w.uid)
		if w.recheck != nil {
			w.recheck.Stop()
		}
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

// sync does what the pod's snapshot calls for. No answer is final: a proxy or a
// passing policy may have given it.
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
	err := w.deleteIfDue(ctx, w.newest(snapshot.APICopy))
	if apicall.IsAbsent(err) && m.private != nil && w.confirmGone(ctx, snapshot) {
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
	pod, current := snapshot.APICopy, &w.newest(snapshot.APICopy).Status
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
	var answer *v1.Pod
	err := w.patchTimeout.Do(ctx, func(ctx context.Context) (err error) {
		answer, err = m.pods.Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, wanted.patch(pod.UID, held), metav1.PatchOptions{}, "status")
		return err
	})
	if err == nil && !keepsEssentials(&answer.Status, status) {
		err = errUndone
	}
	switch {
	case err == nil:
		log.V(3).Info("Wrote status", "phase", status.Phase)
		if m.opts.OnWrite != nil {
			m.opts.OnWrite(time.Since(w.dueSince))
		}
		r.watched, r.laggingSince = pod, time.Time{}
		r.answer = &v1.Pod{Status: answer.Status, ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
			ResourceVersion: answer.ResourceVersion, DeletionTimestamp: answer.DeletionTimestamp,
			DeletionGracePeriodSeconds: answer.DeletionGracePeriodSeconds, Finalizers: answer.Finalizers,
		}}
		stored := newNodeFields(&answer.Status, owns)
		if wanted.overlooked(held, stored) {
			// The server had something that the watch had not shown. That takes another write.
			r.unsure = true
			m.mu.Lock()
			defer m.mu.Unlock()
			m.wake(w.uid)
			return nil
		}
		heldDigest = stored.digest()
	case isGone(err) && m.private != nil:
		log.V(2).Info("Pod is gone from the API server")
		r.gone = true
	default:
		r.unsure = true
		return fmt.Errorf("write status of pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	r.sent, r.held, r.unsure = wantedDigest, heldDigest, false
	return nil
}

// deleteIfDue deletes a pod that has ended, and again if the watch goes on showing it.
func (w *writer) deleteIfDue(ctx context.Context, pod *v1.Pod) error {
	if pod.DeletionTimestamp == nil || !isTerminal(pod.Status.Phase) {
		return nil
	}
	m, r := w.manager, &w.remote
	if !r.deletedAt.IsZero() {
		awaitsFinalizers := len(pod.Finalizers) > 0 && ptr.Deref(pod.DeletionGracePeriodSeconds, 0) == 0
		if awaitsFinalizers || m.private != nil {
			return nil
		}
		if wait := watchLag - time.Since(r.deletedAt); wait > 0 {
			w.recheckAfter(wait)
			return nil
		}
	}
	err := w.deleteTimeout.Do(ctx, func(ctx context.Context) error {
		return m.pods.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
			GracePeriodSeconds: new(int64(0)),
			Preconditions:      metav1.NewUIDPreconditions(string(pod.UID)),
		})
	})
	// A conflict is the precondition failing: the name is another pod's by now.
	isOtherPod := apierrors.IsConflict(err) && !apierrors.IsUnexpectedServerError(err)
	if err != nil && !isOtherPod {
		return fmt.Errorf("delete pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	r.deletedAt = time.Now()
	w.recheckAfter(watchLag)
	return nil
}

func (w *writer) recheckAfter(d time.Duration) {
	if w.recheck != nil {
		w.recheck.Reset(d)
		return
	}
	w.recheck = time.AfterFunc(d, func() {
		w.manager.mu.Lock()
		defer w.manager.mu.Unlock()
		w.manager.wake(w.uid)
	})
}

// newest returns the later of the watched copy and the last write's answer. A watch
// lags, and its echo of an earlier write is no outside edit. But one that stays behind
// shows that etcd was restored from a backup, and the write is lost.
func (w *writer) newest(watched *v1.Pod) *v1.Pod {
	r := &w.remote
	if r.answer == nil {
		return watched
	}
	if watched == r.watched {
		return r.answer
	}
	order, err := resourceversion.CompareResourceVersion(watched.ResourceVersion, r.answer.ResourceVersion)
	if err == nil && order < 0 {
		if r.laggingSince.IsZero() {
			r.laggingSince = time.Now()
		}
		if wait := watchLag - time.Since(r.laggingSince); wait > 0 {
			w.recheckAfter(wait)
			return r.answer
		}
	}
	r.answer, r.watched = nil, nil
	return watched
}

var errUndone = errors.New("the API server accepted it, but did not keep its phase or readiness")

// keepsEssentials reports whether a stored status has those fields of a sent one that
// every server knows. If not, a webhook has changed them, and may cease to.
func keepsEssentials(stored, sent *v1.PodStatus) bool {
	isReady := func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue }
	if isTerminal(stored.Phase) {
		return true
	}
	return stored.Phase == sent.Phase && slices.ContainsFunc(stored.Conditions, isReady) == slices.ContainsFunc(sent.Conditions, isReady)
}

func isGone(err error) bool { return apicall.IsAbsent(err) || isOtherUID(err) }

// isRefusal reports whether the request was answered, but is not welcome.
func isRefusal(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err) || errors.Is(err, errUndone)
}

// isOtherUID recognises the answer to a patch whose UID is not the object's.
func isOtherUID(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || status.ErrStatus.Details == nil {
		return false
	}
	return slices.ContainsFunc(status.ErrStatus.Details.Causes, func(cause metav1.StatusCause) bool { return cause.Field == "metadata.uid" })
}
