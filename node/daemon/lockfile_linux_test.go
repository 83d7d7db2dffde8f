package daemon

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestLockFileIsHandedOver(t *testing.T) {
	path, contended := filepath.Join(t.TempDir(), "lock"), make(chan struct{})
	release, err := AwaitLockFile(t.Context(), path, func() { close(contended) })
	check.Must(t, err)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := AwaitLockFile(ended, path, nil); !errors.Is(err, context.Canceled) {
		t.Fatalf("while the lock is held, got %v", err)
	}
	<-contended
	release()
	release, err = AwaitLockFile(t.Context(), path, nil)
	check.Must(t, err)
	release()
}
