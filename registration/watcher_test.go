package registration

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// failures fails that many calls.
type failures struct{ atomic.Int32 }

func (f *failures) next() error {
	if f.Add(-1) >= 0 {
		return errors.New("not yet")
	}
	return nil
}

// journal is what a handler or a plugin has been told.
type journal chan string

func (j journal) expect(t *testing.T, lines ...string) {
	t.Helper()
	for _, want := range lines {
		select {
		case got := <-j:
			if !strings.HasPrefix(got, want) {
				t.Fatalf("got %q, want %q", got, want)
			}
		case <-time.After(time.Minute):
			t.Fatalf("still waiting for %q", want)
		}
	}
}

// rig is a watcher and its handler.
type rig struct {
	journal
	dir      string
	refusals failures
}

func newRig(t *testing.T) *rig {
	root, err := os.MkdirTemp("", "reg") // A test's own directory is too long for sockets.
	check.Must(t, err)
	t.Cleanup(func() { os.RemoveAll(root) })
	return &rig{journal: make(journal, 100), dir: filepath.Join(root, "plugins_registry")}
}

func (r *rig) run(t *testing.T) (stop func()) {
	w, err := New(filepath.Dir(r.dir), map[Type]Handler{DRAPlugin: r}, Options{})
	check.Must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := w.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-done }
	t.Cleanup(stop)
	return stop
}

func (r *rig) Register(ctx context.Context, p Plugin) (func(), error) {
	if err := r.refusals.next(); err != nil {
		return nil, err
	}
	r.journal <- "+" + p.Name + " " + filepath.Base(p.Endpoint)
	return func() {
		<-ctx.Done()
		r.journal <- "-" + p.Name
	}, nil
}

type plugin struct {
	registerapi.UnimplementedRegistrationServer
	name, kind, endpoint string
	infos, notices       failures
	hang                 bool
	told                 journal
}

func (p *plugin) GetInfo(ctx context.Context, _ *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	if p.hang {
		p.told <- "asked"
		<-ctx.Done()
	}
	return &registerapi.PluginInfo{Type: p.kind, Name: p.name, Endpoint: p.endpoint}, p.infos.next()
}

func (p *plugin) NotifyRegistrationStatus(_ context.Context, s *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	if s.GetPluginRegistered() {
		p.told <- "registered"
	} else {
		p.told <- "refused: " + s.GetError()
	}
	return &registerapi.RegistrationStatusResponse{}, p.notices.next()
}

func newPlugin(name string) *plugin {
	return &plugin{name: name, kind: registerapi.DRAPlugin, told: make(journal, 100)}
}

// serve leaves the socket behind when the server stops, as a crash does.
func (r *rig) serve(t *testing.T, file string, p *plugin) *grpc.Server {
	path := filepath.Join(r.dir, file)
	check.Must(t, os.MkdirAll(filepath.Dir(path), 0o750))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	check.Must(t, err)
	listener.SetUnlinkOnClose(false)
	server := grpc.NewServer()
	registerapi.RegisterRegistrationServer(server, p)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return server
}

func TestSocketsComeAndGo(t *testing.T) {
	r := newRig(t)
	early := newPlugin("early")
	early.endpoint = "/elsewhere/dra.sock"
	r.serve(t, "early.sock", early)
	r.serve(t, ".hidden.sock", newPlugin("hidden"))
	r.serve(t, ".dir/a.sock", newPlugin("hidden"))
	check.Must(t, os.WriteFile(filepath.Join(r.dir, "notes"), nil, 0o600))
	stop := r.run(t)
	r.expect(t, "+early dra.sock")
	early.told.expect(t, "registered")

	r.serve(t, "vendor/a %2f?#.sock", newPlugin("nested"))
	r.expect(t, "+nested a %2f?#.sock")
	check.Must(t, os.RemoveAll(filepath.Join(r.dir, "vendor")))
	r.expect(t, "-nested")

	stop()
	r.expect(t, "-early")
	if len(r.journal) > 0 {
		t.Errorf("also got %q", <-r.journal)
	}
}

func TestFailedRegistrationIsRetried(t *testing.T) {
	r, p := newRig(t), newPlugin("p")
	p.infos.Store(1)
	r.refusals.Store(1)
	p.notices.Store(2)
	r.serve(t, "p.sock", p)
	r.run(t)
	p.told.expect(t, "refused: not yet", "registered", "registered")
	r.expect(t, "+p", "-p", "+p")
}

func TestStaleSocketIsKeptUntilItIsReplaced(t *testing.T) {
	r := newRig(t)
	r.serve(t, "p.sock", newPlugin("dead")).Stop()
	hung := newPlugin("hung")
	hung.hang = true
	r.serve(t, "hung.sock", hung)
	r.run(t)
	hung.told.expect(t, "asked")

	for _, name := range []string{"first", "second"} {
		p := newPlugin(name)
		r.serve(t, ".staged", p)
		_, err := os.Stat(filepath.Join(r.dir, "p.sock"))
		check.Must(t, err)
		check.Must(t, os.Rename(filepath.Join(r.dir, ".staged"), filepath.Join(r.dir, "p.sock")))
		p.told.expect(t, "registered")
	}
	r.expect(t, "+first", "-first", "+second")
}

func TestUnknownTypeIsToldSo(t *testing.T) {
	r, p := newRig(t), newPlugin("disk")
	p.kind = registerapi.CSIPlugin
	r.serve(t, "p.sock", p)
	r.run(t)
	p.told.expect(t, `refused: "disk" is a "CSIPlugin": this node does not support`)
}

func TestDirectoryIsRemovedAndComesBack(t *testing.T) {
	r := newRig(t)
	r.serve(t, "a.sock", newPlugin("a"))
	r.run(t)
	r.expect(t, "+a")
	check.Must(t, os.Rename(r.dir, r.dir+".old"))
	r.expect(t, "-a")
	r.serve(t, "b.sock", newPlugin("b"))
	r.expect(t, "+b")
}
