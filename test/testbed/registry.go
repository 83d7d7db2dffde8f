package testbed

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Registry is an image registry in the test's process, which every runtime can pull from.
type Registry struct {
	// Host is its address, with which the names of its images start.
	Host string

	pushHost string // serves the same images with nothing in front
}

// NewRegistry starts a registry that lasts as long as the test. Unless wrap is nil, pulls go
// through the handler that it returns, which may count, delay or refuse them.
func NewRegistry(t TB, wrap func(http.Handler) http.Handler) *Registry {
	t.Helper()
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	push := httptest.NewServer(handler)
	t.Cleanup(push.Close)
	if wrap != nil {
		handler = wrap(handler)
	}
	listener, pull := Listen(t), &http.Server{Handler: handler}
	go func() { _ = pull.Serve(listener) }() // It ends with Close.
	t.Cleanup(func() { pull.Close() })

	r := &Registry{Host: listener.Addr().String(), pushHost: push.Listener.Addr().String()}
	writeFile(t, filepath.Join(registryHostsDir(), r.Host, "hosts.toml"),
		fmt.Appendf(nil, "server = %[1]q\n[host.%[1]q]\n", "http://"+r.Host))
	return r
}

// Push stores an image, whose Name has no registry ("web:1"), and returns the name to pull it by.
func (r *Registry) Push(t TB, image Image) string {
	t.Helper()
	tag, err := name.NewTag(r.pushHost+"/"+image.Name, name.StrictValidation)
	must(t, err)
	must(t, remote.Write(tag, image.build(t)))
	return r.Host + "/" + image.Name
}

// registryHostsDir tells every runtime which registries speak plain HTTP.
func registryHostsDir() string { return filepath.Join(bed.Dir, "registries") }
