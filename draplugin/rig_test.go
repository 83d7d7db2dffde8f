package draplugin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/runtime"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/registration"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const driverName = "gpu.test"

// rig is a registry with a publisher and a recorder that note their calls.
type rig struct {
	*Registry
	t     *testing.T
	dir   string
	calls chan string
}

func newRig(t *testing.T) *rig {
	dir, err := os.MkdirTemp("", "dra") // A test's own directory is too long for sockets.
	check.Must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	r := &rig{t: t, dir: dir, calls: make(chan string, 100)}
	r.Registry, err = New("node", Options{Publisher: r, Recorder: r})
	check.Must(t, err)
	return r
}

func (r *rig) Arrived(string)  { r.calls <- "arrived" }
func (r *rig) Cede(string)     { r.calls <- "ceded" }
func (r *rig) Departed(string) { r.calls <- "departed" }

func (r *rig) Publish(_ context.Context, _ string, pools ...inventory.Pool) error {
	if pools[0].Name == "invalid" {
		return errors.New("a bad device")
	}
	r.calls <- "published " + pools[0].Name
	return nil
}

func (r *rig) Event(_ runtime.Object, _, reason, message string) {
	r.calls <- fmt.Sprint(reason, ": ", message)
}

func (r *rig) expect(calls ...string) {
	r.t.Helper()
	for _, want := range calls {
		select {
		case got := <-r.calls:
			if !strings.Contains(got, want) {
				r.t.Fatalf("got %q, want %q", got, want)
			}
		case <-time.After(time.Minute):
			r.t.Fatalf("still waiting for %q", want)
		}
	}
}

func (r *rig) path(socket string) string { return filepath.Join(r.dir, socket) }

func (r *rig) serve(socket string, add func(grpc.ServiceRegistrar), options ...grpc.ServerOption) (stop func()) {
	listener, err := net.Listen("unix", r.path(socket))
	check.Must(r.t, err)
	server := grpc.NewServer(options...)
	add(server)
	go func() { _ = server.Serve(listener) }()
	r.t.Cleanup(server.Stop)
	return server.Stop
}

// register adds an instance whose socket is the given number of seconds old.
func (r *rig) register(socket string, age int64, versions ...string) (deregister func()) {
	deregister, err := r.Register(r.t.Context(), registration.Plugin{
		Name: driverName, Endpoint: r.path(socket), Versions: append(versions, drav1.DRAPluginService), Since: time.Unix(1000-age, 0),
	})
	check.Must(r.t, err)
	r.t.Cleanup(deregister)
	return deregister
}

func (r *rig) inventoryOf(pool string) *inventory.Server {
	server := new(inventory.Server)
	check.Must(r.t, server.Set(inventory.Pool{Name: pool}))
	return server
}
