package apiclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
)

// Options configure a [Client]. The zero value is a node without an API server.
type Options struct {
	// Config takes the place of the kubeconfig files, for a caller that has the node's
	// credentials already and renews them itself.
	Config *rest.Config
	// Kubeconfig is the file with the server's address and the node's credentials.
	Kubeconfig string
	// BootstrapKubeconfig is the file to use for TLS bootstrap if Kubeconfig is
	// missing, unusable or has an expired certificate. Kubeconfig is then replaced.
	BootstrapKubeconfig string
	// RotateCertificates renews the client certificate before it expires.
	RotateCertificates bool
	// CertDir holds the certificates. Bootstrap and rotation need it.
	CertDir string

	// QPS and Burst limit each client made from [Client.Config]. Zero means 50 and 100.
	QPS   float32
	Burst int
	// UserAgent names the agent in the server's audit log and in managedFields.
	// The default is client-go's.
	UserAgent string
	// Meter, if set, sees the requests of every client made from [Client.Config].
	Meter Meter
}

// A Meter measures requests. Package metrics has one.
type Meter interface {
	// Transport returns a transport that passes each request on to next.
	Transport(next http.RoundTripper) http.RoundTripper
}

// A Client holds a node's credentials and its connections to the API server. It
// is safe for concurrent use.
type Client struct {
	config   *rest.Config // nil without an API server
	dialer   *connrotation.Dialer
	identity *identity // nil if the kubeconfig's credentials are used as they are
}

// New reads the kubeconfig files. It writes nothing and contacts nobody.
func New(nodeName string, opts Options) (*Client, error) {
	dial := (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	if opts.Config != nil && opts.Config.Dial != nil {
		dial = opts.Config.Dial
	}
	c := &Client{dialer: connrotation.NewDialer(dial)}
	switch {
	case opts.QPS < 0 || opts.Burst < 0:
		return nil, fmt.Errorf("apiclient: QPS %v and burst %d must not be negative", opts.QPS, opts.Burst)
	case opts.Config != nil && (opts.Kubeconfig != "" || opts.BootstrapKubeconfig != "" || opts.RotateCertificates):
		return nil, errors.New("apiclient: a REST config can't be combined with a kubeconfig, or with rotation of certificates")
	case opts.Config != nil:
	case opts.Kubeconfig == "" && opts.BootstrapKubeconfig != "":
		return nil, errors.New("apiclient: a bootstrap kubeconfig needs a kubeconfig to write")
	case opts.Kubeconfig == "":
		return c, nil
	case (opts.RotateCertificates || opts.BootstrapKubeconfig != "") && (nodeName == "" || opts.CertDir == ""):
		return nil, errors.New("apiclient: bootstrap and rotation need a node name and a certificate directory")
	}

	var server *rest.Config
	var bootstrapping bool
	var err error
	if opts.Config != nil {
		server = rest.CopyConfig(opts.Config)
	} else if server, bootstrapping, err = chooseKubeconfig(opts); err != nil {
		return nil, err
	}
	server.Dial = c.dialer.DialContext
	c.config = &rest.Config{
		Host:      server.Host,
		UserAgent: cmp.Or(opts.UserAgent, rest.DefaultKubernetesUserAgent()),
		QPS:       cmp.Or(opts.QPS, 50),
		Burst:     cmp.Or(opts.Burst, 100),
		ContentConfig: rest.ContentConfig{
			ContentType:        runtime.ContentTypeProtobuf,
			AcceptContentTypes: runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON,
		},
	}
	var transport http.RoundTripper
	if bootstrapping || opts.RotateCertificates {
		c.identity = newIdentity(nodeName, opts, server, bootstrapping, c.CloseConnections)
		transport, err = c.identity.transport()
	} else {
		transport, err = rest.TransportFor(server)
	}
	if err != nil && opts.Config != nil {
		return nil, fmt.Errorf("apiclient: Options.Config: %w", err)
	}
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", opts.Kubeconfig, err)
	}
	if opts.Meter != nil {
		transport = opts.Meter.Transport(transport)
	}
	c.config.Transport = checkedTransport{transport}
	return c, nil
}

// Config returns a configuration for typed clients, which the caller may change.
// It is nil if there is no API server.
func (c *Client) Config() *rest.Config {
	if c.config == nil {
		return nil
	}
	return rest.CopyConfig(c.config)
}

// CloseConnections fails the requests in flight, and makes later ones connect
// afresh. Call it when heartbeats get no answer: a load balancer that drops a
// connection in silence would otherwise cut the node off for minutes.
func (c *Client) CloseConnections() { c.dialer.CloseAll() }

// Certificate returns when the client certificate expires, and how many requests for one have
// failed. The time is zero unless the client has a certificate that it looks after itself.
func (c *Client) Certificate() (expires time.Time, failures uint64) {
	if c.identity == nil {
		return time.Time{}, 0
	}
	if cert := c.identity.cert.Load(); cert != nil {
		expires = cert.Leaf.NotAfter
	}
	return expires, c.identity.failures.Load()
}

// AwaitsCertificate reports whether requests are held back until [Client.Run] has obtained a certificate.
func (c *Client) AwaitsCertificate() bool { return c.identity != nil && c.identity.cert.Load() == nil }

// CheckStart returns why [Client.Run] could not set up its files. It changes nothing.
func (c *Client) CheckStart(context.Context) error {
	if c.identity == nil {
		return nil
	}
	return c.identity.checkFiles()
}

// Run obtains and renews the client certificate, as far as the options ask for
// that. When ctx ends it closes the connections and returns nil. It fails only if
// the files can't be set up. Call it once.
//
// With rotation, one goroutine of client-go's outlives Run: it sleeps until the
// next renewal is due and then ends without acting.
func (c *Client) Run(ctx context.Context) error {
	defer c.CloseConnections()
	if c.identity != nil {
		if err := c.identity.maintain(ctx, c.config); err != nil {
			return err
		}
	}
	<-ctx.Done()
	return nil
}
