package httpaction

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
)

// maxResponseBytes bounds all that is read of one response, header included.
const maxResponseBytes = 256 << 10

// transport makes one request on one connection, which ends with the response's
// body or the request's context.
type transport struct {
	dial DialFunc
	h2c  bool
}

func (t *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, target := request.Context(), request.URL
	port := target.Port()
	switch target.Scheme {
	case "http":
		port = cmp.Or(port, "80")
	case "https":
		port = cmp.Or(port, "443")
	default:
		return nil, fmt.Errorf("unsupported protocol scheme %q", target.Scheme)
	}
	conn, err := t.dial.Connect(ctx, net.JoinHostPort(target.Hostname(), port), Reset)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })

	exchange := exchangePlain
	if target.Scheme == "https" || t.h2c {
		exchange = exchangeNegotiated
	}
	response, release, err := exchange(conn, request)
	finish := func() {
		stop()
		conn.Close()
		release()
	}
	if err != nil {
		finish()
		return nil, cmp.Or(ctx.Err(), err)
	}
	response.Body = &body{response.Body, finish}
	return response, nil
}

// body never closes the reader within, which would drain an endless response.
type body struct {
	io.Reader
	finish func()
}

func (b *body) Close() error {
	if b.finish != nil {
		b.finish()
		b.finish = nil
	}
	return nil
}

var buffers = sync.Pool{New: func() any {
	return bufio.NewReadWriter(bufio.NewReader(nil), bufio.NewWriter(nil))
}}

// exchangePlain speaks HTTP/1.1 on the caller's goroutine. Nearly all probes come
// this way, and an [http.Transport] would start three goroutines for each.
func exchangePlain(conn net.Conn, request *http.Request) (_ *http.Response, release func(), _ error) {
	limited := &io.LimitedReader{R: conn, N: maxResponseBytes}
	buffer := buffers.Get().(*bufio.ReadWriter)
	buffer.Reader.Reset(limited)
	buffer.Writer.Reset(conn)
	release = func() { buffers.Put(buffer) }

	last := *request
	last.Close = true
	if err := cmp.Or(last.Write(buffer.Writer), buffer.Flush()); err != nil {
		return nil, release, err
	}
	for {
		response, err := http.ReadResponse(buffer.Reader, request)
		if err != nil && limited.N == 0 {
			err = fmt.Errorf("the response header exceeds %d bytes", maxResponseBytes)
		}
		if err != nil || response.StatusCode/100 != 1 || response.StatusCode == http.StatusSwitchingProtocols {
			return response, release, err
		}
	}
}

// exchangeNegotiated leaves TLS and HTTP/2 to net/http.
func exchangeNegotiated(conn net.Conn, request *http.Request) (_ *http.Response, release func(), _ error) {
	var protocols http.Protocols
	secure := request.URL.Scheme == "https"
	protocols.SetHTTP1(secure)
	protocols.SetHTTP2(secure)
	protocols.SetUnencryptedHTTP2(!secure)

	// net/http dials again if an HTTP/2 server refuses the stream.
	unused := make(chan net.Conn, 1)
	unused <- conn
	full := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			select {
			case conn := <-unused:
				return conn, nil
			default:
				return nil, net.ErrClosed
			}
		},
		Protocols:              &protocols,
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true}, // A pod has no certificate that a node could check.
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxResponseBytes,
		HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: maxResponseBytes},
	}
	ctx, cancel := context.WithCancel(request.Context())
	response, err := full.RoundTrip(request.WithContext(ctx))
	return response, cancel, err
}
