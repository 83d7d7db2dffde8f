//go:build unix

package image

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestChildrenOfAHungProgramAreKilled(t *testing.T) {
	for name, withScript := range map[string]func(t *testing.T, script string) *rig{
		"helper": func(t *testing.T, script string) *rig {
			return newHelpers(t, map[string]string{"h": script}).rig(`{"credsStore": "h"}`)
		},
		"plugin": func(t *testing.T, script string) *rig { return newRig(t, newProvider(t, script).options("")) },
	} {
		t.Run(name, func(t *testing.T) {
			// The child holds a pipe open for as long as it lives, and writes to it if that is long.
			path := filepath.Join(t.TempDir(), "pipe")
			check.Must(t, syscall.Mkfifo(path, 0o600))
			r := withScript(t, "(sleep 20; echo survived) >'"+path+"' & wait")
			ctx, cancel := context.WithTimeout(r.ctx, time.Minute)
			defer cancel()
			said := make(chan []byte, 1)
			go func() {
				defer close(said)
				if pipe, err := os.Open(path); err == nil {
					defer pipe.Close()
					cancel()
					words, _ := io.ReadAll(pipe)
					said <- words
				}
			}()
			_, err := r.configure(ctx, newPod("pod"), web, v1.PullAlways)
			if !errors.Is(err, context.Canceled) {
				t.Fatalf("got %v, want the context's error", err)
			}
			equal(t, "the child's last words", string(<-said), "")
		})
	}
}
