package apiclient

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/nodekit/nodekit/test/testbed/check"
)

const asNode = "CN=system:node:n1,O=system:nodes"

var token = &clientcmdapi.AuthInfo{Token: "secret"}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func newClient(t *testing.T, opts Options) *Client {
	t.Helper()
	c, err := New("n1", opts)
	check.Must(t, err)
	return c
}

func run(t *testing.T, c *Client) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- c.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		check.Must(t, <-done)
	})
	t.Cleanup(stop)
	return stop
}

func get(ctx context.Context, c *Client, path string) (io.ReadCloser, error) {
	client, err := rest.HTTPClientFor(c.Config())
	if err != nil {
		return nil, err
	}
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, c.Config().Host+path, nil)
	response, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// whoami tries a few times, since a new certificate ends the requests in flight.
func whoami(t *testing.T, c *Client) string {
	t.Helper()
	var err error
	for range 3 {
		var body io.ReadCloser
		if body, err = get(t.Context(), c, "/whoami"); err == nil {
			var who []byte
			who, err = io.ReadAll(body)
			if body.Close(); err == nil {
				return string(who)
			}
		}
	}
	t.Fatal(err)
	return ""
}

// watch opens a long request, and returns a function that waits for it to be cut off.
func watch(t *testing.T, c *Client) (waitClosed func()) {
	t.Helper()
	body, err := get(t.Context(), c, "/watch")
	check.Must(t, err)
	return func() {
		defer body.Close()
		if _, err := io.ReadAll(body); err == nil {
			t.Error("the watch ended by itself")
		}
	}
}

func (s *server) bootstrapOptions() Options {
	return Options{
		Kubeconfig:          filepath.Join(s.dir, "etc", "kubelet.conf"),
		BootstrapKubeconfig: s.kubeconfig("bootstrap.conf", token),
		CertDir:             filepath.Join(s.dir, "pki"),
	}
}

func TestKubeconfigIsUsedAsItIs(t *testing.T) {
	s := newServer(t)
	for want, user := range map[string]*clientcmdapi.AuthInfo{"Bearer secret": token, "CN=static": s.user("static", time.Hour)} {
		opts := s.bootstrapOptions()
		opts.Kubeconfig = s.kubeconfig("kubelet.conf", user)
		c := newClient(t, opts)
		run(t, c)
		equal(t, "identity", whoami(t, c), want)

		waitClosed := watch(t, c)
		c.CloseConnections()
		waitClosed()
		equal(t, "identity on a new connection", whoami(t, c), want)
	}
}

func TestBootstrap(t *testing.T) {
	for name, prepare := range map[string]func(*server, Options){
		"first start":         func(*server, Options) {},
		"expired certificate": func(s *server, _ Options) { s.kubeconfig("etc/kubelet.conf", s.user("old", -time.Second)) },
		"damaged store": func(s *server, opts Options) {
			check.Must(s.t, os.Mkdir(opts.CertDir, 0o700))
			check.Must(s.t, os.WriteFile(filepath.Join(opts.CertDir, "old.pem"), []byte("-----BEGIN"), 0o600))
			check.Must(s.t, os.Symlink("old.pem", filepath.Join(opts.CertDir, "kubelet-client-current.pem")))
		},
		"restart while the request is pending": func(s *server, opts Options) {
			check.Must(s.t, writeKubeconfig(opts.Kubeconfig, &rest.Config{Host: s.URL}, filepath.Join(opts.CertDir, "kubelet-client-current.pem")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t)
			opts := s.bootstrapOptions()
			prepare(s, opts)
			c := newClient(t, opts)
			stop := run(t, c)

			ended, cancel := context.WithCancel(t.Context())
			cancel()
			if _, err := get(ended, c, "/whoami"); !errors.Is(err, errNoCertificate) {
				t.Errorf("before the certificate is issued, a request gives %v", err)
			}
			equal(t, "asker", <-s.askers, "Bearer secret")
			equal(t, "identity", whoami(t, c), asNode)
			stop()

			info, err := os.Stat(opts.Kubeconfig)
			check.Must(t, err)
			equal(t, "the kubeconfig's mode", info.Mode(), 0o600)
			equal(t, "identity from the written files alone", whoami(t, newClient(t, Options{Kubeconfig: opts.Kubeconfig})), asNode)
			check.Must(t, os.Remove(opts.BootstrapKubeconfig))
			equal(t, "identity after a restart", whoami(t, newClient(t, opts)), asNode)
		})
	}
}

func TestRotationClosesConnections(t *testing.T) {
	s := newServer(t)
	c := newClient(t, Options{Kubeconfig: s.kubeconfig("kubelet.conf", s.user("embedded", time.Hour)), RotateCertificates: true, CertDir: s.dir})
	equal(t, "identity before Run", whoami(t, c), "CN=embedded")
	waitClosed := watch(t, c)
	run(t, c)
	equal(t, "asker", <-s.askers, "CN=embedded")
	waitClosed()
	equal(t, "identity", whoami(t, c), asNode)
}

func TestFreshBootstrapTokenRevivesAnExpiredNode(t *testing.T) {
	s := newServer(t)
	opts := s.bootstrapOptions()
	check.Must(t, os.Remove(opts.BootstrapKubeconfig))
	opts.Kubeconfig, opts.RotateCertificates = s.kubeconfig("kubelet.conf", s.user("old", -time.Second)), true
	c := newClient(t, opts)
	s.kubeconfig("bootstrap.conf", &clientcmdapi.AuthInfo{Token: "fresh"})
	run(t, c)
	equal(t, "asker", <-s.askers, "Bearer fresh")
	equal(t, "identity", whoami(t, c), asNode)
}

func TestFailedRequestForACertificateIsCounted(t *testing.T) {
	s := newServer(t)
	opts := s.bootstrapOptions()
	check.Must(t, os.Remove(opts.BootstrapKubeconfig))
	opts.Kubeconfig, opts.RotateCertificates = s.kubeconfig("kubelet.conf", s.user("old", -time.Second)), true
	c := newClient(t, opts)
	run(t, c)
	check.Must(t, wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		_, failures := c.Certificate()
		return failures > 0, nil
	}))
}

func TestNewNeedsNoServerAndWritesNothing(t *testing.T) {
	s := newServer(t)
	opts := s.bootstrapOptions()
	s.Close()
	c := newClient(t, opts)
	entries, err := os.ReadDir(s.dir)
	check.Must(t, err)
	equal(t, "files", len(entries), 1)
	run(t, c)()
}

func TestStandalone(t *testing.T) {
	c := newClient(t, Options{RotateCertificates: true})
	equal(t, "config", c.Config(), nil)
	run(t, c)()
}

func TestBadKubeconfig(t *testing.T) {
	dir := t.TempDir()
	empty, junk := filepath.Join(dir, "empty"), filepath.Join(dir, "junk")
	check.Must(t, os.WriteFile(empty, nil, 0o600))
	check.Must(t, os.WriteFile(junk, []byte("clusters: ["), 0o600))
	for opts, want := range map[Options]string{
		{Kubeconfig: dir + "/missing"}: dir + "/missing",
		{Kubeconfig: empty}:            empty + ": its current-context names no cluster",
		{Kubeconfig: empty, BootstrapKubeconfig: junk, CertDir: dir}: junk,
		{Kubeconfig: empty, RotateCertificates: true}:                "certificate directory",
		{Burst: -1}:                 "must not be negative",
		{BootstrapKubeconfig: junk}: "needs a kubeconfig",
	} {
		if _, err := New("n1", opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", opts, err, want)
		}
	}
}
