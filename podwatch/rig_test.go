package podwatch_test

import (
	"context"
	"fmt"
	"os"
	"sync"
	"testing"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const api = nodekit.SourceAPI

func newPod(uid types.UID, generation int64) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: string(uid), UID: uid, Generation: generation}}
}

func observed(generation int64) *v1.PodStatus { return &v1.PodStatus{ObservedGeneration: generation} }

// describe gives an event's type, UID, observed generation and generation.
func describe(e podwatch.Event) string {
	if e.Pod == nil {
		return string(e.Type)
	}
	return fmt.Sprintf("%s %s %d/%d", e.Type, e.Pod.UID, e.Pod.Status.ObservedGeneration, e.Pod.Generation)
}

const synced = string(podwatch.Synced)

// start runs a broadcaster until stop is called or the test ends.
func start(t testing.TB, options podwatch.Options) (b *podwatch.Broadcaster, stop func()) {
	b, err := podwatch.New(options)
	check.Must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- b.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		check.Equal(t, "Run", <-ended, nil)
	})
	t.Cleanup(stop)
	return b, stop
}

// newSocket avoids t.TempDir, whose path may be too long for a socket.
func newSocket(t testing.TB) string {
	root, err := os.MkdirTemp("", "pw")
	check.Must(t, err)
	t.Cleanup(func() { os.RemoveAll(root) })
	return podwatch.SocketPath(root)
}
