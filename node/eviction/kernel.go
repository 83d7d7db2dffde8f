package eviction

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
)

// notificationGap spaces out the measurements that notifications cause, for a
// node that only turns over its page cache would cause them without end.
const notificationGap = time.Second

// MemoryNotifier tells when to measure memory ahead of time. See [CgroupNotifier].
type MemoryNotifier interface {
	// WaitForShortage returns nil once memory may have run short, which it has when
	// pods use headroom more bytes than at the call. A false alarm does no harm.
	// It returns an error when ctx is done. Calls don't overlap.
	WaitForShortage(ctx context.Context, headroom int64) error
}

// watchKernel looks after memory and process IDs.
func (m *Manager) watchKernel(ctx context.Context) {
	var notified time.Time
	for ctx.Err() == nil {
		values := m.checkKernel(ctx)
		headroom, ok := m.kernel.alarms.headroom(values)
		if !ok || m.opts.Notifier == nil {
			m.kernel.sleep(ctx, m.opts.Interval)
			continue
		}
		if wait := time.Until(notified.Add(notificationGap)); wait > 0 {
			m.kernel.sleep(ctx, min(wait, m.opts.Interval))
			continue
		}
		waitCtx, cancel := context.WithCancel(ctx)
		result := make(chan error)
		go func() {
			err := m.opts.Notifier.WaitForShortage(waitCtx, headroom)
			if err == nil {
				notified = time.Now()
				m.kernel.wake()
			} else if waitCtx.Err() != nil {
				err = nil
			}
			result <- err
		}()
		m.kernel.sleep(ctx, m.opts.Interval)
		cancel()
		m.kernel.report(ctx, <-result, "The kernel won't report a shortage of memory; it will be noticed later")
	}
}

func (m *Manager) checkKernel(ctx context.Context) readings {
	mark := m.mark()
	node, err := m.stats.NodeUsage()
	m.kernel.report(ctx, err, "Can't measure all of the node for eviction")
	values := readKernel(node)
	if due := m.judge(ctx, m.kernel, values); due != nil && m.mayEvict(due.urgency(), mark) {
		m.announce(due)
		if m.kernel.postpone(m.isAdopting()) {
			return values
		}
		candidates := m.rank(*due, func(pod *v1.Pod) candidate {
			stats, err := m.stats.PodUsage(pod)
			logUnmeasured(ctx, pod, err)
			return weigh(pod, stats, due.Signal.resource(), contents{})
		})
		m.evictFirst(ctx, *due, values[due.Signal], mark, candidates)
	}
	return values
}

// logUnmeasured is quiet, since any pod that is starting or ending may cause an error.
func logUnmeasured(ctx context.Context, pod *v1.Pod, err error) {
	if err != nil {
		logr.FromContextOrDiscard(ctx).V(2).Info("Can't measure all of a pod", "pod", pod.Namespace+"/"+pod.Name, "err", err)
	}
}
