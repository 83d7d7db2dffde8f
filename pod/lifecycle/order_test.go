package lifecycle

import (
	"context"
	"strings"
	"testing"

	"github.com/nodekit/nodekit"
)

type restorer struct{ name string }

func (r restorer) HookName() string                              { return r.name }
func (restorer) RestorePod(context.Context, nodekit.RestoreArgs) {}

type restoringResizer struct {
	restorer
	nodekit.Resizer
}

func TestResizerIsRestoredFirst(t *testing.T) {
	h, err := sortHooks([]nodekit.Hook{restorer{"a"}, restorer{"b"}, restoringResizer{restorer: restorer{"resizer"}}, restorer{"c"}}, nil)
	var names []string
	for _, link := range h.restorers.hooks {
		names = append(names, link.name)
	}
	if got := strings.Join(names, " "); err != nil || got != "resizer a b c" {
		t.Errorf("the order is %q (%v)", got, err)
	}
}
