package testbed

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"

	"k8s.io/client-go/rest"
)

// startProxy serves the API under an identity, through a test's handler, and returns its URL.
func startProxy(t TB, identity *rest.Config, wrap func(http.Handler) http.Handler) string {
	t.Helper()
	upstream, err := url.Parse(identity.Host)
	must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(upstream)
	proxy.FlushInterval, proxy.ErrorLog = -1, log.New(io.Discard, "", 0)
	proxy.Transport, err = rest.TransportFor(identity)
	must(t, err)
	pair, err := tls.X509KeyPair(ServingPair(t, ownIP()))
	must(t, err)

	listener := Listen(t)
	server := &http.Server{Handler: wrap(proxy), ErrorLog: proxy.ErrorLog, TLSConfig: &tls.Config{Certificates: []tls.Certificate{pair}}}
	go func() { _ = server.ServeTLS(listener, "", "") }() // It ends with Close.
	t.Cleanup(func() { server.Close() })
	return "https://" + listener.Addr().String()
}
