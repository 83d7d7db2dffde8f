package server

import (
	"context"
	"crypto/tls"
	"errors"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
)

const (
	maxHeaderBytes = 1 << 20 // an exec's whole command is in its URL
	readTimeout    = 30 * time.Second
	idleTimeout    = 90 * time.Second
)

// serve answers on one port until ctx ends, and waits for its handlers.
func serve(ctx context.Context, listener net.Listener, handler http.Handler, tlsConfig *tls.Config) (err error) {
	defer listener.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	logger := logr.FromContextOrDiscard(ctx)
	logger.V(2).Info("Serving", "address", listener.Addr().String(), "tls", tlsConfig != nil)

	var handlers sync.RWMutex // held for reading by each handler
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handlers.RLock()
			defer handlers.RUnlock()
			if ctx.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			handler.ServeHTTP(w, r)
		}),
		TLSConfig:      tlsConfig,
		MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout:    readTimeout,
		IdleTimeout:    idleTimeout,
		ErrorLog:       errorLog(logger),
		BaseContext:    func(net.Listener) context.Context { return ctx },
		ConnContext:    withConnection,
	}
	context.AfterFunc(ctx, func() { server.Close() })
	tracked := closingListener{listener, ctx}
	if tlsConfig != nil {
		err = server.ServeTLS(tracked, "", "")
	} else {
		err = server.Serve(tracked)
	}
	if ctx.Err() != nil {
		err = nil
	}
	stop()
	handlers.Lock()
	defer handlers.Unlock()
	return err
}

// closingListener closes its connections when ctx ends. An http.Server forgets
// those that became streams.
type closingListener struct {
	net.Listener
	ctx context.Context
}

func (l closingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &closingConn{Conn: conn, forget: context.AfterFunc(l.ctx, func() { conn.Close() })}
	c.alive, c.die = context.WithCancel(context.Background())
	return c, nil
}

type closingConn struct {
	net.Conn
	forget func() bool
	// alive ends when the client has gone, or the connection is closed.
	alive context.Context
	die   context.CancelFunc
}

func (c *closingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	// net/http interrupts its own reads with deadlines.
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.die()
	}
	return n, err
}

func (c *closingConn) Close() error {
	c.forget()
	c.die()
	return c.Conn.Close()
}

type connectionKey struct{}

func withConnection(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, connectionKey{}, conn)
}

// whileConnected returns a request's context that also ends with its connection, which
// an http.Server no longer watches once it has become a stream. It is released with ctx.
func whileConnected(ctx context.Context) context.Context {
	conn, ok := ctx.Value(connectionKey{}).(*closingConn)
	if !ok {
		return ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(conn.alive, cancel)
	context.AfterFunc(ctx, func() { stop() })
	return ctx
}

// errorLog passes on net/http's complaints. Anyone can cause those, so only a
// handler's panic is loud.
func errorLog(logger logr.Logger) *log.Logger { return log.New(logWriter{logger}, "", 0) }

type logWriter struct{ logger logr.Logger }

func (w logWriter) Write(line []byte) (int, error) {
	if text := strings.TrimSpace(string(line)); strings.Contains(text, "panic serving") {
		w.logger.Error(nil, "A handler panicked", "detail", text)
	} else {
		w.logger.V(2).Info("HTTP connection failed", "detail", text)
	}
	return len(line), nil
}
