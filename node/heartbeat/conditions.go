package heartbeat

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// wording is the kubelet's for one state of a condition. Alerts match on it. The
// reason is "Kubelet" and the state; the event's is "Node" and the state.
type wording struct{ state, message string }

type pressure struct {
	condition v1.NodeConditionType
	off, on   wording
}

var pressures = [...]pressure{
	{
		v1.NodeMemoryPressure,
		wording{"HasSufficientMemory", "kubelet has sufficient memory available"},
		wording{"HasInsufficientMemory", "kubelet has insufficient memory available"},
	},
	{
		v1.NodeDiskPressure,
		wording{"HasNoDiskPressure", "kubelet has no disk pressure"},
		wording{"HasDiskPressure", "kubelet has disk pressure"},
	},
	{
		v1.NodePIDPressure,
		wording{"HasSufficientPID", "kubelet has sufficient PID available"},
		wording{"HasInsufficientPID", "kubelet has insufficient PID available"},
	},
}

const reasonPrefix = "Kubelet"

func (w wording) condition(kind v1.NodeConditionType, status v1.ConditionStatus) v1.NodeCondition {
	return v1.NodeCondition{Type: kind, Status: status, Reason: reasonPrefix + w.state, Message: w.message}
}

// conditions returns the agent's conditions without times. Ready is last, where
// some tools expect it. A pressure that is not known yet stays as it is in current.
func (f *facts) conditions(current []v1.NodeCondition) []v1.NodeCondition {
	var conditions []v1.NodeCondition
	for i, p := range pressures {
		status := f.pressure[i]
		if c := findCondition(current, p.condition); status == "" && c != nil {
			status = c.Status
		}
		if status == v1.ConditionTrue {
			conditions = append(conditions, p.on.condition(p.condition, v1.ConditionTrue))
		} else {
			conditions = append(conditions, p.off.condition(p.condition, v1.ConditionFalse))
		}
	}
	if f.notReady != nil {
		return append(conditions, wording{"NotReady", f.notReady.Error()}.condition(v1.NodeReady, v1.ConditionFalse))
	}
	return append(conditions, wording{"Ready", "kubelet is posting ready status"}.condition(v1.NodeReady, v1.ConditionTrue))
}

func (f *facts) applyConditions(status *v1.NodeStatus, known []v1.NodeCondition, now time.Time) {
	for _, want := range f.conditions(status.Conditions) {
		have, own := findCondition(status.Conditions, want.Type), findCondition(known, want.Type)
		switch {
		case have != nil && have.Status == want.Status:
			want.LastTransitionTime = have.LastTransitionTime
		case have == nil && own != nil && own.Status == want.Status:
			want.LastTransitionTime = own.LastTransitionTime
		default:
			want.LastTransitionTime = metav1.NewTime(now.Truncate(time.Second))
		}
		if have == nil {
			status.Conditions = append(status.Conditions, want)
		} else {
			want.LastHeartbeatTime = have.LastHeartbeatTime
			*have = want
		}
	}
}

func findCondition(conditions []v1.NodeCondition, kind v1.NodeConditionType) *v1.NodeCondition {
	if i := slices.IndexFunc(conditions, func(c v1.NodeCondition) bool { return c.Type == kind }); i >= 0 {
		return &conditions[i]
	}
	return nil
}

func isOwn(kind v1.NodeConditionType) bool {
	return kind == v1.NodeReady || slices.ContainsFunc(pressures[:], func(p pressure) bool { return p.condition == kind })
}

func isReady(node *v1.Node) bool {
	ready := findCondition(node.Status.Conditions, v1.NodeReady)
	return ready != nil && ready.Status == v1.ConditionTrue
}

// stamped returns a copy of node whose own conditions were last checked now.
func stamped(node *v1.Node, now time.Time) *v1.Node {
	node = node.DeepCopy()
	for i, c := range node.Status.Conditions {
		if isOwn(c.Type) {
			node.Status.Conditions[i].LastHeartbeatTime = metav1.NewTime(now.Truncate(time.Second))
		}
	}
	return node
}
