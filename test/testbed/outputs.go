package testbed

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"
)

// Outputs maps shell commands to what they print, errors included, with white space collapsed.
type Outputs map[string]string

// Expect runs the commands in a container, and fails the test if any prints something else.
func (p *Pod) Expect(t TB, container string, want Outputs) {
	t.Helper()
	if diff := p.diffOutputs(t, container, want); diff != "" {
		t.Errorf("in container %s of %s (-want +got):\n%s", container, p, diff)
	}
}

// WaitOutputs runs the commands in a container again and again, until all print what is wanted.
func (p *Pod) WaitOutputs(t TB, container string, want Outputs) {
	t.Helper()
	Eventually(t, fmt.Sprintf("outputs in container %s of %s", container, p), func(context.Context) error {
		if diff := p.diffOutputs(t, container, want); diff != "" {
			return errors.New("-want +got:\n" + diff)
		}
		return nil
	})
}

// diffOutputs runs all the commands in one exec.
func (p *Pod) diffOutputs(t TB, container string, want Outputs) string {
	t.Helper()
	commands := slices.Sorted(maps.Keys(want))
	var script strings.Builder
	for _, command := range commands {
		fmt.Fprintf(&script, "(%s) 2>&1; printf '\\0'\n", command)
	}
	got := Outputs{}
	for i, output := range strings.Split(p.Exec(t, container, script.String()), "\x00")[:len(commands)] {
		got[commands[i]] = strings.Join(strings.Fields(output), " ")
	}
	return cmp.Diff(want, got)
}
