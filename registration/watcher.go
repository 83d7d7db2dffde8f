package registration

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/writable"
)

// rescanDelay follows a scan that failed, and so may have left a directory unwatched.
const rescanDelay = 5 * time.Second

// Options configure a [Watcher]. There are none at present.
type Options struct{}

// Watcher registers the plugins of one directory.
type Watcher struct {
	dir      string
	handlers map[Type]Handler

	mu sync.Mutex
	// found and registered have a 1 for each such socket.
	found, registered map[string]int
}

// New returns a watcher for <rootDir>/plugins_registry. A plugin whose type has
// no handler is told that it is not supported.
func New(rootDir string, handlers map[Type]Handler, _ Options) (*Watcher, error) {
	if rootDir == "" {
		return nil, errors.New("registration: the root directory is empty")
	}
	for kind, handler := range handlers {
		if handler == nil {
			return nil, fmt.Errorf("registration: the handler for %s is nil", kind)
		}
	}
	return &Watcher{
		dir:        filepath.Join(rootDir, "plugins_registry"),
		handlers:   maps.Clone(handlers),
		found:      map[string]int{},
		registered: map[string]int{},
	}, nil
}

// CountPlugins returns, by the socket's path, the plugins that the watcher attends to, and
// those of them that are registered.
func (w *Watcher) CountPlugins() (found, registered map[string]int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.found), maps.Clone(w.registered)
}

// count adds a socket to one of the watcher's counts, until remove is called.
func (w *Watcher) count(counts map[string]int, socket string) (remove func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	counts[socket] = 1
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(counts, socket)
	}
}

// Run watches the directory until ctx ends, and then deregisters every plugin.
// It also makes the directory, and <rootDir>/plugins, where plugins expect to put
// their endpoints. It fails only if it can't do that or can't begin to watch.
func (w *Watcher) Run(ctx context.Context) error {
	for _, dir := range w.dirsToMake() {
		if err := os.MkdirAll(dir, 0o750); err != nil {
			return fmt.Errorf("registration: %w", err)
		}
	}
	events, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("registration: watching %s: %w", w.dir, err)
	}
	defer events.Close()
	sessions := sessions{serve: w.serve, bySocket: map[string]*session{}}
	defer sessions.running.Wait()

	// Events are only hints: the directory is the truth, also after an overflow.
	for {
		var rescan <-chan time.Time
		found, err := w.scan(events)
		if err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not search all of the plugin directory")
			rescan = time.After(rescanDelay)
		}
		sessions.match(ctx, found, err == nil)
		select {
		case <-ctx.Done():
			return nil
		case <-events.Events:
		case <-events.Errors:
		case <-rescan:
		}
	}
}

// scan returns the sockets by path. It watches each directory before it reads it.
func (w *Watcher) scan(events *fsnotify.Watcher) (map[string]fs.FileInfo, error) {
	found := map[string]fs.FileInfo{}
	problems := []error{os.MkdirAll(w.dir, 0o750)}
	// The final separator has the walk follow a link to the directory.
	root := w.dir + string(filepath.Separator)
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error { // Errors are collected.
		switch {
		case err != nil:
		case strings.HasPrefix(entry.Name(), ".") && entry.IsDir():
			return fs.SkipDir
		case strings.HasPrefix(entry.Name(), "."):
		case entry.IsDir():
			err = events.Add(path)
		default:
			var info fs.FileInfo
			if info, err = os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				found[path] = info
			}
		}
		if path == root || !errors.Is(err, fs.ErrNotExist) {
			problems = append(problems, err)
		}
		return nil
	})
	return found, errors.Join(problems...)
}

// sessions has a goroutine for each socket.
type sessions struct {
	serve    func(ctx context.Context, socket string, file socketFile)
	bySocket map[string]*session
	running  sync.WaitGroup
	// newest is the latest since of any socket so far.
	newest time.Time
}

// socketFile is a socket as it was found.
type socketFile struct {
	info fs.FileInfo
	// since is when it was made, but later than those of earlier scans even if the clock was set back.
	since time.Time
}

type session struct {
	// file is nil once the socket has gone.
	file   fs.FileInfo
	cancel context.CancelFunc
	done   chan struct{}
}

// match starts and ends sessions. Only a complete scan shows that a socket has gone.
func (s *sessions) match(ctx context.Context, found map[string]fs.FileInfo, complete bool) {
	for path, old := range s.bySocket {
		mayBeUnseen := !complete && !missing(path)
		if found[path] != nil || mayBeUnseen {
			continue
		}
		old.cancel()
		old.file = nil
		select {
		case <-old.done:
			delete(s.bySocket, path)
		default: // A successor will have to wait for it.
		}
	}
	earliest := s.newest.Add(time.Nanosecond)
	for path, file := range found {
		old := s.bySocket[path]
		if old != nil && sameSocket(old.file, file) {
			continue
		}
		since := slices.MaxFunc([]time.Time{file.ModTime(), earliest}, time.Time.Compare)
		if since.After(s.newest) {
			s.newest = since
		}
		ctx, cancel := context.WithCancel(ctx)
		next := &session{file: file, cancel: cancel, done: make(chan struct{})}
		s.bySocket[path] = next
		s.running.Go(func() {
			defer close(next.done)
			if old != nil {
				old.cancel()
				<-old.done
			}
			s.serve(ctx, path, socketFile{file, since})
		})
	}
}

// sameSocket compares times too, because a new socket often gets the inode number of the one that it replaces.
func sameSocket(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.ModTime().Equal(b.ModTime())
}

func missing(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}

func (w *Watcher) dirsToMake() []string {
	return []string{w.dir, filepath.Join(filepath.Dir(w.dir), "plugins")}
}

// CheckStart returns why [Watcher.Run] could not make its directories. It changes nothing.
func (w *Watcher) CheckStart(context.Context) error {
	for _, dir := range w.dirsToMake() {
		if info, err := os.Stat(dir); err == nil && info.IsDir() {
			continue
		}
		if err := writable.Dir(dir); err != nil {
			return err
		}
	}
	return nil
}
