package main

import (
	"context"

	"github.com/nodekit/nodekit"
)

// ownedOnly is a hook that refuses a pod for which no team answers.
type ownedOnly struct{}

func (ownedOnly) HookName() string { return "owned-only" }

func (ownedOnly) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	if args.Pod.Labels["example.com/team"] == "" {
		return &nodekit.RefusalError{Reason: "Unowned", Message: "metadata.labels has no example.com/team"}
	}
	return nil
}
