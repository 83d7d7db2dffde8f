package deviceplugin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit/registration"
)

const (
	socketName = "kubelet.sock"
	// handshakeTimeout is also how long a silent client can delay a shutdown.
	handshakeTimeout = 3 * time.Second
)

var _ registration.Handler = (*Manager)(nil)

// Register takes in a plugin from plugins_registry. See [registration.Handler].
func (m *Manager) Register(ctx context.Context, found registration.Plugin) (deregister func(), err error) {
	if !slices.Contains(found.Versions, pluginapi.Version) {
		return nil, fmt.Errorf("it offers %q, but this node needs %s", found.Versions, pluginapi.Version)
	}
	if err := m.Load(ctx); err != nil {
		return nil, err
	}
	p, err := m.connect(ctx, endpoint{v1.ResourceName(found.Name), found.Endpoint}, found.Since)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		m.follow(ctx, p, func() bool { return true })
	}()
	return func() {
		cancel()
		<-done
	}, nil
}

// listen takes kubelet.sock, whoever has it.
func (m *Manager) listen() (net.Listener, error) {
	// The directory's mode is the kubelet's. It is what keeps others from the socket.
	if err := os.MkdirAll(m.opts.Dir, 0o750); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(m.opts.Dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if entry.Type() != fs.ModeSocket {
			continue
		}
		if err := os.Remove(filepath.Join(m.opts.Dir, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return listenAs(filepath.Join(m.opts.Dir, socketName))
}

// listenAs makes a socket under another name and renames it, so that a plugin which sees it
// can connect at once.
func listenAs(path string) (net.Listener, error) {
	for {
		// This name is no longer than kubelet.sock, whose length New has checked.
		draft := filepath.Join(filepath.Dir(path), "."+rand.Text()[:len(socketName)-1])
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: draft})
		if err != nil {
			return nil, err
		}
		listener.SetUnlinkOnClose(false)
		err = os.Rename(draft, path)
		if err == nil {
			return listener, nil
		}
		listener.Close()
		// Another agent that is starting deletes the directory's sockets, but only once.
		if !errors.Is(err, fs.ErrNotExist) {
			return nil, errors.Join(err, os.Remove(draft))
		}
	}
}

func (m *Manager) serve(ctx context.Context, listener net.Listener) {
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.ConnectionTimeout(handshakeTimeout))
	pluginapi.RegisterRegistrationServer(server, &registrar{manager: m, log: logr.FromContextOrDiscard(ctx)})
	defer server.Stop()
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); ctx.Err() == nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Device plugins can no longer register")
		m.socketErr.Store(new(fmt.Errorf("device plugins can no longer register: %w", err)))
	}
}

// Healthy returns an error once kubelet.sock has stopped taking connections, which only
// a restart cures. No plugin's fault fails it. It does not block.
func (m *Manager) Healthy() error {
	if err := m.socketErr.Load(); err != nil {
		return *err
	}
	return nil
}

// registrar answers on kubelet.sock.
type registrar struct {
	pluginapi.UnimplementedRegistrationServer
	manager *Manager
	log     logr.Logger
}

func (r *registrar) Register(ctx context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	if err := r.manager.registerOnSocket(ctx, request); err != nil {
		r.log.Error(err, "Refused a device plugin")
		return nil, err
	}
	return &pluginapi.Empty{}, nil
}

// A session lasts until the plugin's socket goes, or it registers again.
type session struct{ end context.CancelFunc }

func (m *Manager) registerOnSocket(ctx context.Context, request *pluginapi.RegisterRequest) error {
	if request.Version != pluginapi.Version {
		return fmt.Errorf("version: %.63q is not supported, only %s", request.Version, pluginapi.Version)
	}
	if request.Endpoint == "" {
		return errors.New("endpoint is empty")
	}
	// Some plugins put a slash in front.
	if !filepath.IsLocal("./" + request.Endpoint) {
		return fmt.Errorf("endpoint: %.255q is not in %s", request.Endpoint, m.opts.Dir)
	}
	at := endpoint{v1.ResourceName(request.ResourceName), filepath.Join(m.opts.Dir, request.Endpoint)}
	p, err := m.connect(ctx, at, time.Now())
	if err != nil {
		return err
	}
	socket, _ := os.Stat(at.path)
	isThere := func() bool {
		current, err := os.Stat(at.path)
		return err == nil && os.SameFile(socket, current) && socket.ModTime().Equal(current.ModTime())
	}
	m.tasks.Go(func(ctx context.Context) {
		ctx, end := context.WithCancel(ctx)
		defer end()
		s := &session{end}
		m.mu.Lock()
		p.replaces, m.sessions[at] = m.sessions[at], s
		m.mu.Unlock()

		m.follow(ctx, p, isThere)

		m.mu.Lock()
		defer m.mu.Unlock()
		if m.sessions[at] == s {
			delete(m.sessions, at)
		}
	})
	return nil
}
