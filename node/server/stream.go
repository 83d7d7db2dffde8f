package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// A StreamingRuntime has a server of its own for streams. Each method has that expect
// one, and returns the URL at which it does. The error wraps [nodekit.ErrNotRunning] if
// the container or pod does not run. A *criclient.Client is one.
type StreamingRuntime interface {
	ExecURL(ctx context.Context, request nodekit.StreamRequest) (string, error)
	AttachURL(ctx context.Context, request nodekit.StreamRequest) (string, error)
	PortForwardURL(ctx context.Context, request nodekit.StreamRequest) (string, error)
}

var (
	execPatterns        = []string{"/exec/{namespace}/{pod}/{container}", "/exec/{namespace}/{pod}/{uid}/{container}"}
	attachPatterns      = []string{"/attach/{namespace}/{pod}/{container}", "/attach/{namespace}/{pod}/{uid}/{container}"}
	portForwardPatterns = []string{"/portForward/{namespace}/{pod}", "/portForward/{namespace}/{pod}/{uid}"}
)

// A streamParser fills in what a query asks of a pod.
type streamParser func(query url.Values, pod *v1.Pod, request *nodekit.StreamRequest) error

func (s *Server) handleStream(patterns []string, handler http.HandlerFunc) {
	for _, pattern := range patterns {
		s.mux.Handle("GET "+pattern, handler)  // WebSocket
		s.mux.Handle("POST "+pattern, handler) // SPDY
	}
}

func (s *Server) addStreamRoutes() {
	transport := &http.Transport{
		DisableKeepAlives: true,
		// A runtime that streams over TLS signs its own certificate, and CRI has no way
		// to learn it. The URL, which came over the runtime's socket, is good for one use.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}
	proxy := func(parse streamParser, prepare streamPreparer) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if target, err := s.streamURL(r, parse, prepare); err != nil {
				writeError(w, err)
			} else {
				proxyStream(w, r, target, transport)
			}
		}
	}
	s.handleStream(execPatterns, proxy(parseExec, s.opts.CRI.ExecURL))
	s.handleStream(attachPatterns, proxy(parseAttach, s.opts.CRI.AttachURL))
	s.handleStream(portForwardPatterns, proxy(parsePortForward, s.opts.CRI.PortForwardURL))
}

// A streamPreparer is a method of StreamingRuntime.
type streamPreparer func(context.Context, nodekit.StreamRequest) (string, error)

func (s *Server) streamRequest(r *http.Request, parse streamParser) (nodekit.StreamRequest, error) {
	snapshot, err := s.targetPod(r)
	if err != nil {
		return nodekit.StreamRequest{}, err
	}
	if r.Header.Get("Upgrade") == "" {
		return nodekit.StreamRequest{}, badRequest("Upgrade request required")
	}
	pod := snapshot.Pod
	request := nodekit.StreamRequest{
		Pod:       refOf(pod),
		Container: r.PathValue("container"),
	}
	err = parse(r.URL.Query(), pod, &request)
	return request, err
}

// streamURL leaves it to the runtime whether the container runs, because the pod's
// status may lag, as it does while a postStart hook runs.
func (s *Server) streamURL(r *http.Request, parse streamParser, prepare streamPreparer) (*url.URL, error) {
	request, err := s.streamRequest(r, parse)
	if err != nil {
		return nil, err
	}
	target, err := prepare(r.Context(), request)
	switch {
	case err == nil:
		return url.Parse(target)
	case !errors.Is(err, nodekit.ErrNotRunning):
		return nil, err
	case request.Container == "":
		return nil, badRequest("pod %q is not running", request.Pod.Name)
	default:
		return nil, containerNotFound(request.Container)
	}
}

func containerNotFound(name string) error { return notFound("container not found (%q)", name) }

func proxyStream(w http.ResponseWriter, r *http.Request, target *url.URL, transport http.RoundTripper) {
	proxy := httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL, r.Out.Host = target, "" },
		Transport: transport,
		ErrorLog:  errorLog(logr.FromContextOrDiscard(r.Context())),
		ModifyResponse: func(response *http.Response) error {
			// A client that took anything else for success would talk to a plain HTTP server.
			if code := response.StatusCode; code != http.StatusSwitchingProtocols && code < http.StatusBadRequest {
				return fmt.Errorf("it answered %d to an upgrade", code)
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			writeError(w, &requestError{http.StatusBadGateway, "the runtime's streaming server failed: " + err.Error()})
		},
	}
	proxy.ServeHTTP(w, r)
}

func parseStdio(query url.Values, request *nodekit.StreamRequest) error {
	on := func(name string) bool { return query.Get(name) == "1" }
	request.TTY = on(v1.ExecTTYParam)
	request.Stdin = on(v1.ExecStdinParam)
	request.Stdout = on(v1.ExecStdoutParam)
	request.Stderr = on(v1.ExecStderrParam) && !request.TTY // A terminal has only one output.
	if !request.Stdin && !request.Stdout && !request.Stderr {
		return badRequest("you must specify at least 1 of stdin, stdout, stderr")
	}
	return nil
}

func parseExec(query url.Values, _ *v1.Pod, request *nodekit.StreamRequest) error {
	if err := parseStdio(query, request); err != nil {
		return err
	}
	if request.Command = query[v1.ExecCommandParam]; len(request.Command) == 0 {
		return badRequest("you must specify a command")
	}
	return nil
}

func parseAttach(query url.Values, pod *v1.Pod, request *nodekit.StreamRequest) error {
	if err := parseStdio(query, request); err != nil {
		return err
	}
	// Whether there is a terminal was settled when the container was made.
	if spec, ok := podspec.Find(pod, request.Container); ok {
		request.TTY = spec.TTY
	}
	if request.TTY {
		request.Stderr = false
	}
	return nil
}

// parsePortForward may find no port. SPDY names them stream by stream.
func parsePortForward(query url.Values, _ *v1.Pod, request *nodekit.StreamRequest) error {
	for _, list := range query[v1.PortHeader] {
		for text := range strings.SplitSeq(list, ",") {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil || port == 0 {
				return badRequest("port %q is not a number from 1 to 65535", text)
			}
			request.Ports = append(request.Ports, int32(port))
		}
	}
	return nil
}
