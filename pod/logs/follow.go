package logs

import (
	"context"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
	"github.com/go-logr/logr"
)

// exitCheckInterval is how often a follower asks whether its container has exited.
const exitCheckInterval = time.Second

// follow copies the log as it grows, until the container has exited.
func (c *cursor) follow(ctx context.Context, hasExited func() (bool, error)) error {
	var changes <-chan fsnotify.Event
	var overflows <-chan error
	if watcher, err := watchDir(filepath.Dir(c.path)); err != nil {
		// Nodes do run out of inotify instances. The ticker then paces the output.
		logr.FromContextOrDiscard(ctx).V(1).Info("Following a log by polling", "path", c.path, "err", err)
	} else {
		defer watcher.Close()
		changes, overflows = watcher.Events, watcher.Errors
	}
	ticker := time.NewTicker(exitCheckInterval)
	defer ticker.Stop()

	// Asking before reading means that an exited container's last words are read.
	exited, err := hasExited()
	for err == nil {
		if err := c.catchUp(ctx); err != nil || exited {
			return err
		}
		select {
		case <-changes:
		case <-overflows:
		case <-ticker.C:
			exited, err = hasExited()
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func watchDir(dir string) (*fsnotify.Watcher, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	if err := watcher.Add(dir); err != nil {
		watcher.Close()
		return nil, err
	}
	return watcher, nil
}
