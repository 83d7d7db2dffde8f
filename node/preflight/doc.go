// Package preflight has what a check of a node finds before an agent starts on it.
//
// Each [Finding] has one of three outcomes. The first two fail a [Report]:
//
//	WillNotStart        the agent exits, or waits for ever
//	BehavesDifferently  it starts, but not all is as under the kubelet, or as configured
//	NoEffect            a setting is ignored, and pods can't tell
//
// Package config reports on settings, and agent.Preflight on the host, the runtime, the
// cluster and the pods.
package preflight
