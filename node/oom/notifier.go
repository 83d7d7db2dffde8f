package oom

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
)

// A notifier stands in for the kernel's log. It has cgroups tell when a pod may have had
// a kill. Its methods are for one goroutine.
type notifier interface {
	// watch takes in the cgroups that a pod has now. It is called at each change of the pod.
	watch(podCgroup string) error
	forget(podCgroup string)
	close()
}

// everyPod is given to a notifier's alarm in place of a pod's cgroup, if it can't tell which.
const everyPod = ""

func newNotifier(h hierarchy, alarm func(podCgroup string)) (notifier, error) {
	if h.v2 {
		return newNotifierV2(h.mount, alarm)
	}
	return &notifierV1{mount: h.mount, alarm: alarm, pods: map[string]*subscription{}}, nil
}

// notifierV2 has one inotify watch for each pod, whose file changes with its containers'.
type notifierV2 struct {
	mount   string
	files   *fsnotify.Watcher
	stopped chan struct{}
}

func newNotifierV2(mount string, alarm func(podCgroup string)) (notifier, error) {
	files, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	n := &notifierV2{mount: mount, files: files, stopped: make(chan struct{})}
	go func() {
		defer close(n.stopped)
		for {
			select {
			case change, open := <-files.Events:
				if !open {
					return
				}
				cgroup, _ := filepath.Rel(mount, filepath.Dir(change.Name))
				alarm("/" + cgroup)
			case <-files.Errors:
				alarm(everyPod)
			}
		}
	}()
	return n, nil
}

func (n *notifierV2) file(podCgroup string) string {
	return filepath.Join(n.mount, podCgroup, counterFileV2)
}

func (n *notifierV2) watch(podCgroup string) error {
	if err := n.files.Add(n.file(podCgroup)); !isGone(err) {
		return err
	}
	return nil
}

func (n *notifierV2) forget(podCgroup string) {
	_ = n.files.Remove(n.file(podCgroup)) // It may never have existed.
}

func (n *notifierV2) close() {
	n.files.Close()
	<-n.stopped
}

// Cgroup v1 gives notice before it kills, and the kill may have to wait for a slow console.
// So a notice is repeated, at growing delays between these two.
const (
	firstEcho = 10 * time.Millisecond
	lastEcho  = 5 * time.Second
)

// notifierV1 has an eventfd for each pod, which each of its containers' cgroups signals.
// They do so for a limit that is reached above them, too.
type notifierV1 struct {
	mount     string
	alarm     func(podCgroup string)
	pods      map[string]*subscription
	listening sync.WaitGroup
}

type subscription struct {
	eventfd *os.File
	// fd is the eventfd's number, for which its Fd method would make it block.
	fd         int
	containers sets.Set[string]
}

func (n *notifierV1) watch(podCgroup string) error {
	s := n.pods[podCgroup]
	if s == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			return os.NewSyscallError("eventfd", err)
		}
		s = &subscription{eventfd: os.NewFile(uintptr(fd), "eventfd"), fd: fd}
		n.pods[podCgroup] = s
		n.listening.Go(func() { s.listen(func() { n.alarm(podCgroup) }) })
	}

	// The kernel ends a subscription when its cgroup goes.
	dir := filepath.Join(n.mount, podCgroup)
	subscribed := sets.New[string]()
	var errs []error
	for _, name := range children(dir) {
		var err error
		if !s.containers.Has(name) {
			err = s.subscribe(filepath.Join(dir, name))
		}
		if err == nil {
			subscribed.Insert(name)
		} else if !isGone(err) {
			errs = append(errs, err)
		}
	}
	s.containers = subscribed
	return errors.Join(errs...)
}

func (s *subscription) subscribe(dir string) error {
	subject, err := os.Open(filepath.Join(dir, counterFileV1))
	if err != nil {
		return err
	}
	defer subject.Close()
	return os.WriteFile(filepath.Join(dir, "cgroup.event_control"), fmt.Appendf(nil, "%d %d", s.fd, subject.Fd()), 0)
}

// listen returns when the eventfd is closed.
func (s *subscription) listen(alarm func()) {
	var count [8]byte
	var echo time.Duration
	for {
		switch _, err := s.eventfd.Read(count[:]); {
		case err == nil:
			echo = firstEcho
		case errors.Is(err, os.ErrDeadlineExceeded):
			echo *= 4
		default:
			return
		}
		alarm()
		var deadline time.Time
		if echo <= lastEcho {
			deadline = time.Now().Add(echo)
		}
		_ = s.eventfd.SetReadDeadline(deadline) // If it is closed, the next read says so.
	}
}

func (n *notifierV1) forget(podCgroup string) {
	if s := n.pods[podCgroup]; s != nil {
		s.eventfd.Close()
		delete(n.pods, podCgroup)
	}
}

func (n *notifierV1) close() {
	for podCgroup := range n.pods {
		n.forget(podCgroup)
	}
	n.listening.Wait()
}
