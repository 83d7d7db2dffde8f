package deviceplugin_test

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit/deviceplugin"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/registration"
)

// serveAt serves a plugin on a real socket, which stays when the plugin stops.
func (n *node) serveAt(name string, p *plugin) *plugin {
	must(n.t, os.MkdirAll(n.opts.Dir, 0o750))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(n.opts.Dir, name)})
	must(n.t, err)
	listener.SetUnlinkOnClose(false)
	p.serve(n.t, listener)
	return p
}

// beginOnSocket runs a manager, and returns a way to register once kubelet.sock answers.
func (n *node) beginOnSocket() (register func(version, name, endpoint string) error) {
	n.begin()
	conn, err := localgrpc.NewClient(filepath.Join(n.opts.Dir, "kubelet.sock"))
	must(n.t, err)
	n.t.Cleanup(func() { conn.Close() })
	register = func(version, name, endpoint string) error {
		ctx, cancel := context.WithTimeout(n.t.Context(), time.Minute)
		defer cancel()
		request := &api.RegisterRequest{Version: version, ResourceName: name, Endpoint: endpoint}
		_, err := api.NewRegistrationClient(conn).Register(ctx, request, grpc.WaitForReady(true))
		return err
	}
	fails(n.t, register("", "", ""), "version")
	return register
}

func (n *node) awaitOffer(want string) {
	n.t.Helper()
	deadline := time.After(30 * time.Second)
	for n.offered(gpu) != want {
		select {
		case <-n.amended:
		case <-deadline:
			n.t.Fatalf("the Node has %s, want %s", n.offered(gpu), want)
		}
	}
}

func TestRegisterOnSocket(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.serveAt("earlier.sock", newPlugin(""))
	must(t, os.WriteFile(filepath.Join(n.opts.Dir, "file"), nil, 0o600))
	register := n.beginOnSocket()
	if _, err := os.Stat(filepath.Join(n.opts.Dir, "earlier.sock")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a socket from before the start gives %v", err)
	}
	_, err := os.Stat(filepath.Join(n.opts.Dir, "file"))
	must(t, err)

	first := n.serveAt("gpu.sock", newPlugin("a !b"))
	must(t, register(api.Version, gpu, "gpu.sock"))
	n.awaitOffer("1/2")

	// Its successor takes over the socket's name while it still runs.
	must(t, os.Remove(filepath.Join(n.opts.Dir, "gpu.sock")))
	second := n.serveAt("gpu.sock", newPlugin("a b c"))
	must(t, register(api.Version, gpu, "/gpu.sock"))
	n.awaitOffer("3/3")
	first.server.GracefulStop() // This returns only if the manager has hung up.

	second.server.Stop()
	n.awaitOffer("0/3")
}

// Agents on one host share the default directory. The last to start has the socket.
func TestManagersThatStartTogetherAllRun(t *testing.T) {
	t.Parallel()
	dir := newNode(t).opts.Dir
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	var managers sync.WaitGroup
	for range 8 {
		managers.Go(func() {
			for range 200 {
				m, err := deviceplugin.New(deviceplugin.Options{Dir: dir})
				if err == nil {
					err = m.Run(ended)
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	managers.Wait()
}

func TestBadRegistrationsOnSocket(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	register := n.beginOnSocket()
	n.serveAt("gpu.sock", newPlugin("a"))
	fails(t, register("v1alpha", gpu, "gpu.sock"), `"v1alpha" is not supported`)
	for _, name := range []string{"", "gpu", "kubernetes.io/gpu", "requests.example.com/gpu", "example.com/a b"} {
		fails(t, register(api.Version, name, "gpu.sock"), "not the name of an extended resource")
	}
	fails(t, register(api.Version, gpu, ""), "endpoint is empty")
	fails(t, register(api.Version, gpu, "../plugins/gpu.sock"), "is not in")
	fails(t, register(api.Version, gpu, strings.Repeat("x", 200)), "the endpoint of")
	fails(t, register(api.Version, gpu, "kubelet.sock"), "GetDevicePluginOptions")
	equal(t, len(n.AllocatableDevices()), 0)
}

func TestBadRegistrationsFromRegistry(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		found := registration.Plugin{Name: gpu, Endpoint: filepath.Join(n.opts.Dir, "nobody"), Versions: []string{"v2"}}
		_, err := n.Register(t.Context(), found)
		fails(t, err, "needs v1beta1")

		found.Versions = append(found.Versions, api.Version)
		began := time.Now()
		_, err = n.Register(t.Context(), found)
		fails(t, err, "GetDevicePluginOptions")
		equal(t, time.Since(began), 10*time.Second)
	})
}

func TestDirTooLongForSocket(t *testing.T) {
	t.Parallel()
	_, err := deviceplugin.New(deviceplugin.Options{Dir: filepath.Join(t.TempDir(), strings.Repeat("x", 200))})
	fails(t, err, "deviceplugin: ")
}

// kubernetes/kubernetes#121994
func TestUpgrade(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		old := n.plug(newPlugin("a"))
		failed := n.plug(newPlugin("a b c"))
		equal(t, n.offered(gpu), "3/3")
		n.unplug(failed)
		equal(t, n.offered(gpu), "1/1")

		next := n.plug(newPlugin("a b"))
		n.relist(old, "!a")
		equal(t, n.offered(gpu), "2/2")
		n.unplug(old)
		pass(2 * grace)
		equal(t, n.offered(gpu), "2/2")
		n.run(newPod("p", "app=1"))
		equal(t, next.takeCalls(), []string{"allocate [a]"})
	})
}
