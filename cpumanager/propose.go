package cpumanager

import (
	"context"
	"fmt"
	"maps"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

var _ nodekit.Proposer = (*Manager)(nil)

// ProposePod says whether a pod could have its exclusive CPUs once the leaving pods
// have given theirs back and the arriving pods have taken theirs. It assigns none to it.
func (m *Manager) ProposePod(ctx context.Context, args nodekit.ProposeArgs) error {
	if err := m.reclaimFromDeadPods(ctx, args.Pod); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.ledger.wants(args.Pod) {
		return nil
	}
	if err := m.catchUp(logr.FromContextOrDiscard(ctx), args.Pod); err != nil {
		return err
	}
	_, err := m.ledger.forecast(args).proposeNew(args.Pod)
	return err
}

// reclaimFromDeadPods takes back the CPUs of pods that only the state file tells of and
// that run nothing, if a new pod lacks CPUs otherwise.
func (m *Manager) reclaimFromDeadPods(ctx context.Context, pod *v1.Pod) error {
	if needed, err := m.needsUnclaimedCPUs(logr.FromContextOrDiscard(ctx), pod); !needed {
		return err
	}
	live, err := m.containers.LiveContainers(ctx)
	if err != nil {
		return fmt.Errorf("finding out which pods still need their CPUs: %w", err)
	}
	alive := sets.New(pod.UID)
	for _, c := range live {
		alive.Insert(c.PodUID)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, uid := range m.ledger.find((*account).isUnclaimed) {
		if !alive.Has(uid) {
			m.ledger.assign(m.ledger.pods[uid], nil)
			delete(m.ledger.pods, uid)
			m.wakeRun()
		}
	}
	return nil
}

func (m *Manager) needsUnclaimedCPUs(log logr.Logger, pod *v1.Pod) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.load(log); err != nil {
		return false, err
	}
	if !m.ledger.wants(pod) || len(m.ledger.find((*account).isUnclaimed)) == 0 {
		return false, nil
	}
	_, refusal := m.ledger.propose(pod)
	return refusal != nil, nil
}

// catchUp brings the ledger up to date for a decision about a new pod.
func (m *Manager) catchUp(log logr.Logger, pod *v1.Pod) error {
	if err := m.load(log); err != nil {
		return err
	}
	if !m.ledger.wants(pod) {
		return nil
	}
	if err := m.followTopology(log); err != nil {
		return err
	}
	// Pods that already run have the first claim.
	return m.mendAll(log)
}

// proposeNew returns all of a new pod's CPUs, or why it must wait or be refused.
func (l *ledger) proposeNew(pod *v1.Pod) (assignment, error) {
	assigned, refusal := l.propose(pod)
	if refusal == nil {
		return assigned, nil
	}
	return nil, l.unlessUnclaimed(pod, refusal)
}

// unlessUnclaimed puts a refusal off while a pod that may turn out to be unwanted holds CPUs.
func (l *ledger) unlessUnclaimed(pod *v1.Pod, refusal *nodekit.RefusalError) error {
	for _, uid := range l.find((*account).isUnclaimed) {
		if uid != pod.UID {
			return fmt.Errorf("waiting for pod %s, which still runs, to be restored or released: %s", uid, refusal.Message)
		}
	}
	return refusal
}

// forecast returns the ledger as args describe it. The result is only for reading.
func (l *ledger) forecast(args nodekit.ProposeArgs) *ledger {
	if len(args.Leaving) == 0 && len(args.Arriving) == 0 {
		return l
	}
	future := *l
	future.pods = maps.Clone(l.pods)
	for uid, a := range l.pods {
		future.pods[uid] = new(*a)
	}
	for uid := range args.Leaving {
		delete(future.pods, uid)
	}
	future.recount()
	// Running pods that lack CPUs have the first claim on those that are given back.
	for _, uid := range future.find((*account).isWanting) {
		a := future.pods[uid]
		assigned, _ := future.propose(a.pod)
		future.assign(a, assigned)
	}
	for _, pod := range args.Arriving {
		assigned, _ := future.propose(pod)
		a := future.account(pod.UID)
		a.pod = pod
		future.assign(a, assigned)
	}
	return &future
}
