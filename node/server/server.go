package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/http"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
)

// Pods is the part of pod/store that a [Server] reads.
type Pods interface {
	All() iter.Seq[*nodekit.PodSnapshot]
}

// Options configure a [Server]. The zero value refuses everyone on the HTTPS
// port, for want of an API server to ask.
type Options struct {
	// Config gives the addresses, TLS, authentication and authorization settings
	// and the enable… switches, and is shown at /configz. Unset fields have the
	// defaults of a configuration file. It must not change afterwards.
	Config *kubeletconfig.KubeletConfiguration

	// Logs serves /containerLogs. Without it, that route is missing.
	Logs LogReader
	// CRI serves exec, attach and port-forward. Without it, Exec serves exec. The
	// routes that neither serves are missing, and [Server.Handle] may supply them.
	CRI StreamingRuntime
	// Exec also serves /run.
	Exec ExecFunc
	// RunningPods serves /runningpods, and Checkpointer /checkpoint. Without one, its
	// route is missing.
	RunningPods  RunningPodLister
	Checkpointer Checkpointer
	// Explain serves /explain and all below it. Package node/explain has one.
	Explain http.Handler
	// NodeLogDir is what /logs serves, usually /var/log. Without it, that route is missing.
	NodeLogDir string
	// NoLogQuery overrides enableSystemLogQuery, as turning off the gate NodeLogQuery does.
	NoLogQuery bool

	// API says how to reach the API server, which reviews tokens and rights and
	// issues the certificate for serverTLSBootstrap. Without it, no token is accepted,
	// the Webhook mode allows nothing, and only a certificate issued earlier is served.
	API *rest.Config
	// Node returns the node as the agent knows it, and must not block or return nil.
	// Only serverTLSBootstrap needs it: the certificate names the node's addresses,
	// and is not requested until one is an IP address.
	Node func() *v1.Node
	// CertDir keeps certificates that are self-signed or issued. Without it, a
	// self-signed one is made anew at each start.
	CertDir string

	// Healthy is the health check "syncloop", under the rules of [Server.AddHealthCheck].
	// Nil always passes.
	Healthy func() error
	// Log serves PUT /debug/flags/v and the health check "log". Without it, both are missing.
	Log Log
	// Version is the kubelet's that /statusz shows, such as v1.34.3. Without it, that route is missing.
	Version string
	// Flags are what /flagz shows, by name, and must hold no secret. If nil, that route is missing.
	Flags map[string]string
	// Middleware wraps the routes of the HTTPS port, as for tracing. It sees only
	// requests that are authorized.
	Middleware func(http.Handler) http.Handler

	// Listen opens the ports in place of [net.Listen].
	Listen func(network, address string) (net.Listener, error)
}

// A Server serves one node.
type Server struct {
	nodeName string
	pods     Pods
	opts     Options

	mux           *http.ServeMux
	replaceable   *http.ServeMux          // the routes that give way to those of mux
	metrics       map[string]*metricsPath // by path
	health        health
	authenticator *authenticator
	authorizer    *authorizer
	certificate   certificateSource
	tls           *tls.Config
	listening     chan struct{}
	requests      *requestMetrics
}

// New checks the options and the files that they name, and returns a server.
func New(nodeName string, pods Pods, opts Options) (*Server, error) {
	if nodeName == "" || pods == nil {
		return nil, errors.New("server: a node name and pods are required")
	}
	opts.Config = cmp.Or(opts.Config, &kubeletconfig.KubeletConfiguration{})
	if opts.Middleware == nil {
		opts.Middleware = func(routes http.Handler) http.Handler { return routes }
	}
	s := &Server{nodeName: nodeName, pods: pods, opts: opts, mux: http.NewServeMux(), metrics: map[string]*metricsPath{}}
	s.replaceable = http.NewServeMux()
	s.listening = make(chan struct{})
	if err := s.secure(); err != nil {
		return nil, fmt.Errorf("server: %w", err)
	}
	s.addRoutes()
	s.addPortMetrics()
	return s, nil
}

// secure sets up authentication, authorization and TLS.
func (s *Server) secure() (err error) {
	config := s.opts.Config
	if s.authenticator, err = newAuthenticator(config.Authentication, s.opts.API); err != nil {
		return err
	}
	if s.authorizer, err = newAuthorizer(s.nodeName, config.Authorization, s.opts.API); err != nil {
		return err
	}
	if s.certificate, err = newCertificateSource(s.nodeName, s.opts); err != nil {
		return err
	}
	s.tls, err = newTLSConfig(config, s.certificate, s.authenticator.clientCAs)
	return err
}

// Handle adds a route to the HTTPS port. Like [http.ServeMux.Handle], whose
// patterns it takes, it panics on a conflict. Call it before [Server.Run].
// The server's own /run, /runningpods, /checkpoint, /explain, /logs, /statusz, /flagz,
// /metrics/slis and /debug/flags/v are no conflict: they get the requests that no added route takes.
//
// The path's first segment decides what rights a caller needs: those in the
// package guide, log for /logs, checkpoint for /checkpoint, and otherwise proxy.
func (s *Server) Handle(pattern string, handler http.Handler) {
	s.mux.Handle(pattern, handler)
}

// Run serves until ctx ends, and then cuts every connection and returns nil. It
// fails if a port can't be opened. Call it once.
func (s *Server) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	listen := s.opts.Listen
	if listen == nil {
		listen = net.Listen
	}
	// open stops the ports that are open already if it fails.
	open := func(p port, handler http.Handler, tlsConfig *tls.Config) error {
		listener, err := listen("tcp", p.address())
		if err != nil {
			cancel()
			return errors.Join(err, group.Wait())
		}
		group.Go(func() error { return serve(ctx, listener, handler, tlsConfig) })
		return nil
	}

	secure, readOnly, healthz := portsOf(s.opts.Config)
	if secure.isOn() {
		stop, err := s.certificate.start(ctx)
		if err != nil {
			return fmt.Errorf("serving certificate: %w", err)
		}
		defer stop()
		routes := s.opts.Middleware(http.HandlerFunc(s.route))
		if err := open(secure, s.requests.count("readwrite", s.guard(routes)), s.tls); err != nil {
			return err
		}
	}
	if readOnly.isOn() {
		if err := open(readOnly, s.requests.count("readonly", s.readOnlyRoutes()), nil); err != nil {
			return err
		}
	}
	if healthz.isOn() {
		mux := http.NewServeMux()
		s.health.addPublicRoutes(mux)
		if err := open(healthz, mux, nil); err != nil {
			return err
		}
	}
	close(s.listening)
	<-ctx.Done()
	return group.Wait()
}

// Listening returns a channel that is closed once [Server.Run] has opened its ports.
func (s *Server) Listening() <-chan struct{} { return s.listening }
