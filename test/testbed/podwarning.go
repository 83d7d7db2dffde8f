package testbed

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// WaitWarning waits for a warning event about the pod whose message holds the text.
func (p *Pod) WaitWarning(t TB, text string) {
	t.Helper()
	eventually(t, fmt.Sprintf("a warning about %s with %q", p, text), p.agent(), func(ctx context.Context) error {
		events, err := p.events(ctx)
		if err != nil {
			return err
		}
		var others []string
		for _, event := range events {
			if event.Type == v1.EventTypeWarning && strings.Contains(event.Message, text) {
				return nil
			}
			others = append(others, event.Message)
		}
		return fmt.Errorf("its events are %q", others)
	})
}
