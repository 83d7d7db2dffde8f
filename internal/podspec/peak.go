package podspec

import v1 "k8s.io/api/core/v1"

// Peak returns the most of something that a pod's containers need at one time.
func Peak(pod *v1.Pod, amountOf func(*v1.Container) int64) int64 {
	var peak, lasting int64
	for c := range All(pod) {
		switch c.Kind {
		case Init:
			peak = max(peak, lasting+amountOf(c.Container))
		case Sidecar, App:
			lasting += amountOf(c.Container)
		case Ephemeral:
		}
	}
	return max(peak, lasting)
}
