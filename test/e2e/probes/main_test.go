//go:build e2e

// Package probes tests what startup, liveness and readiness probes do to real containers, also
// across restarts of the agent.
package probes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// board is a directory that a test shares with its pod, which sees it as /board. Its files steer
// the probes and record their attempts.
type board string

// newBoard returns a board with the given flags raised.
func newBoard(t *testing.T, flags ...string) board {
	b := board(testbed.HostDir(t))
	for _, flag := range flags {
		b.raise(t, flag)
	}
	return b
}

func (b board) path(name string) string { return filepath.Join(string(b), name) }

func (b board) raise(t *testing.T, flag string) {
	check.Must(t, os.WriteFile(b.path(flag), nil, 0o644))
}
func (b board) lower(t *testing.T, flag string) { check.Must(t, os.Remove(b.path(flag))) }

func (b board) raised(flag string) bool {
	_, err := os.Stat(b.path(flag))
	return err == nil
}

// words returns what has been written to a file.
func (b board) words(t *testing.T, name string) []string {
	content, err := os.ReadFile(b.path(name))
	if !errors.Is(err, fs.ErrNotExist) {
		check.Must(t, err)
	}
	return strings.Fields(string(content))
}

// waitWords returns the first n words of a file.
func (b board) waitWords(t *testing.T, name string, n int) []string {
	t.Helper()
	testbed.Eventually(t, fmt.Sprint(n, " words in ", name), func(context.Context) error {
		if words := b.words(t, name); len(words) < n {
			return fmt.Errorf("it has %v", words)
		}
		return nil
	})
	return b.words(t, name)[:n]
}

// waitAttempts waits until a [flagProbe] has made n more attempts.
func (b board) waitAttempts(t *testing.T, n int) {
	t.Helper()
	b.waitWords(t, "attempts", len(b.words(t, "attempts"))+n)
}

// mount gives the board to all of a pod's containers.
func (b board) mount(pod *v1.Pod) *v1.Pod {
	testbed.MountHostDir(pod, "board", string(b))
	return pod
}

// never is a failure threshold that no test reaches.
const never = 10000

// probe runs every second, and load doesn't make it time out.
func probe(handler v1.ProbeHandler, failureThreshold int32) *v1.Probe {
	return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: failureThreshold}
}

func shell(script string) v1.ProbeHandler {
	return v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", script}}}
}

// flagProbe passes while a flag is raised, and records its attempts.
func flagProbe(flag string, failureThreshold int32) *v1.Probe {
	return probe(shell("echo "+flag+" >>/board/attempts; test -e /board/"+flag), failureThreshold)
}

func started(s v1.ContainerStatus) bool   { return s.Started != nil && *s.Started }
func running(s v1.ContainerStatus) bool   { return s.State.Running != nil }
func restarted(s v1.ContainerStatus) bool { return s.RestartCount > 0 }

// waitEvent waits for an event about a container, whose message holds the text.
func waitEvent(t *testing.T, pod *testbed.Pod, container, reason, text string) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("%s about %s, saying %q", reason, container, text), func(context.Context) error {
		if !hasEvent(t, pod, container, reason, text) {
			return errors.New("there is none")
		}
		return nil
	})
}

func hasEvent(t *testing.T, pod *testbed.Pod, container, reason, text string) bool {
	return slices.ContainsFunc(pod.Events(t), func(e v1.Event) bool {
		return e.InvolvedObject.FieldPath == "spec.containers{"+container+"}" && e.Reason == reason && strings.Contains(e.Message, text)
	})
}
