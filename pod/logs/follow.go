package logs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
	"github.com/go-logr/logr"
)

// exitCheckInterval is how often a follower asks whether its container has exited.
const exitCheckInterval = time.Second

// liveLog is a place in a container's log.
type liveLog struct {
	path    string
	file    *os.File // was at path once, and may have been rotated since
	offset  int64
	decoder *decoder
	block   []byte
}

// follow copies the log as it grows, until the container has exited.
func (l *liveLog) follow(ctx context.Context, hasExited func() (bool, error)) error {
	var changes <-chan fsnotify.Event
	var overflows <-chan error
	if watcher, err := watchDir(filepath.Dir(l.path)); err != nil {
		// Nodes do run out of inotify instances. The ticker then paces the output.
		logr.FromContextOrDiscard(ctx).V(1).Info("Following a log by polling", "path", l.path, "err", err)
	} else {
		defer watcher.Close()
		changes, overflows = watcher.Events, watcher.Errors
	}
	ticker := time.NewTicker(exitCheckInterval)
	defer ticker.Stop()

	// Asking before reading means that an exited container's last words are read.
	exited, err := hasExited()
	for err == nil {
		if err := l.catchUp(exited); err != nil || exited {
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

// catchUp copies what is new, and moves on to the next file after a rotation.
func (l *liveLog) catchUp(exited bool) error {
	for {
		// The runtime makes the next file before it has done with this one, so the
		// next counts only once it is in use, and is looked at first.
		next, err := os.Stat(l.path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		inUse := err == nil && (next.Size() > 0 || exited)
		current, err := l.file.Stat()
		if err != nil {
			return err
		}
		if current.Size() < l.offset { // truncated, as by logrotate
			l.rewind()
		}
		if err := l.copyUpTo(current.Size()); err != nil || !inUse || os.SameFile(current, next) {
			return err
		}
		file, _, err := openLog(l.path)
		if err != nil {
			return err
		}
		l.file.Close()
		l.file = file
		l.rewind()
	}
}

func (l *liveLog) rewind() {
	l.offset = 0
	l.decoder.endRecord()
}

func (l *liveLog) copyUpTo(size int64) error {
	if l.block == nil {
		l.block = make([]byte, blockSize)
	}
	n, err := io.CopyBuffer(l.decoder, io.NewSectionReader(l.file, l.offset, size-l.offset), l.block)
	l.offset += n
	if err != nil {
		return err
	}
	return l.decoder.checkFormat()
}
