package apiclient

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

// identity is a client certificate that can be absent at first, and replaced.
type identity struct {
	nodeName string
	opts     Options
	// server is the kubeconfig that New chose, with its credentials.
	server        *rest.Config
	bootstrapping bool
	onReplace     func()

	cert      atomic.Pointer[tls.Certificate]
	issued    chan struct{} // closed once cert is set
	issueOnce sync.Once
	failures  counter
}

// counter is what client-go's certificate manager counts failures with.
type counter struct{ atomic.Uint64 }

func (c *counter) Inc() { c.Add(1) }

func newIdentity(nodeName string, opts Options, server *rest.Config, bootstrapping bool, onReplace func()) *identity {
	id := &identity{
		nodeName: nodeName, opts: opts, server: server, bootstrapping: bootstrapping, onReplace: onReplace,
		issued: make(chan struct{}),
	}
	// A bootstrap kubeconfig's own certificate is good for asking, nothing more.
	if cert, err := tls.LoadX509KeyPair(id.pemFile(), id.pemFile()); err == nil && valid(&cert) {
		id.use(&cert)
	} else if cert := certificateOf(server); !bootstrapping && valid(cert) {
		id.use(cert)
	}
	return id
}

func (id *identity) pemFile() string {
	return filepath.Join(id.opts.CertDir, pairName+"-current.pem")
}

// use makes all requests from now on present cert.
func (id *identity) use(cert *tls.Certificate) {
	if old := id.cert.Swap(cert); old == nil || !old.Leaf.Equal(cert.Leaf) {
		id.onReplace()
	}
	id.issueOnce.Do(func() { close(id.issued) })
}

// transport returns a transport whose only credential is the current certificate.
func (id *identity) transport() (http.RoundTripper, error) {
	tlsConfig, err := rest.TLSConfigFor(rest.AnonymousClientConfig(id.server))
	if err != nil {
		return nil, err
	}
	if tlsConfig == nil {
		tlsConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return id.cert.Load(), nil
	}
	return &certifiedTransport{id, utilnet.SetTransportDefaults(&http.Transport{
		TLSClientConfig:     tlsConfig,
		DialContext:         id.server.Dial,
		Proxy:               id.server.Proxy,
		DisableCompression:  id.server.DisableCompression,
		MaxIdleConnsPerHost: 25,
	})}, nil
}

// certifiedTransport holds requests back until there is a certificate. Sent at
// once they would be refused, and their senders would be deep in back-off by the
// time that it is issued.
type certifiedTransport struct {
	identity *identity
	next     http.RoundTripper
}

func (t *certifiedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	select {
	case <-t.identity.issued:
		return t.next.RoundTrip(req)
	case <-req.Context().Done():
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, fmt.Errorf("%w: %w", errNoCertificate, context.Cause(req.Context()))
	}
}

var errNoCertificate = errors.New("the node has no client certificate yet")
