package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit/internal/podspec"
)

// A streamPreparer has the runtime expect the stream that r asks of pod, and
// returns the URL at which it does.
type streamPreparer func(r *http.Request, pod *v1.Pod) (string, error)

func (s *Server) addStreamRoutes() {
	transport := &http.Transport{
		DisableKeepAlives: true,
		// A runtime that streams over TLS signs its own certificate, and CRI has no way
		// to learn it. The URL, which came over the runtime's socket, is good for one use.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}
	for pattern, prepare := range map[string]streamPreparer{
		"/exec/{namespace}/{pod}/{container}":         s.prepareExec,
		"/exec/{namespace}/{pod}/{uid}/{container}":   s.prepareExec,
		"/attach/{namespace}/{pod}/{container}":       s.prepareAttach,
		"/attach/{namespace}/{pod}/{uid}/{container}": s.prepareAttach,
		"/portForward/{namespace}/{pod}":              s.preparePortForward,
		"/portForward/{namespace}/{pod}/{uid}":        s.preparePortForward,
	} {
		handler := func(w http.ResponseWriter, r *http.Request) {
			if target, err := s.streamURL(r, prepare); err != nil {
				writeError(w, err)
			} else {
				proxyStream(w, r, target, transport)
			}
		}
		s.mux.HandleFunc("GET "+pattern, handler)  // WebSocket
		s.mux.HandleFunc("POST "+pattern, handler) // SPDY
	}
}

func (s *Server) streamURL(r *http.Request, prepare streamPreparer) (*url.URL, error) {
	snapshot, err := s.targetPod(r)
	if err != nil {
		return nil, err
	}
	if r.Header.Get("Upgrade") == "" {
		return nil, badRequest("Upgrade request required")
	}
	target, err := prepare(r, snapshot.Pod)
	if err != nil {
		return nil, err
	}
	return url.Parse(target)
}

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

// stdio is which of a process's streams a client wants.
type stdio struct{ stdin, stdout, stderr, tty bool }

func parseStdio(query url.Values) (stdio, error) {
	on := func(name string) bool { return query.Get(name) == "1" }
	tty := on(v1.ExecTTYParam)
	// A terminal has only one output.
	want := stdio{on(v1.ExecStdinParam), on(v1.ExecStdoutParam), on(v1.ExecStderrParam) && !tty, tty}
	if !want.stdin && !want.stdout && !want.stderr {
		return want, badRequest("you must specify at least 1 of stdin, stdout, stderr")
	}
	return want, nil
}

func (s *Server) prepareExec(r *http.Request, pod *v1.Pod) (string, error) {
	query := r.URL.Query()
	want, err := parseStdio(query)
	if err != nil {
		return "", err
	}
	if !query.Has(v1.ExecCommandParam) {
		return "", badRequest("you must specify a command")
	}
	id, err := s.runningContainer(r.Context(), pod, r.PathValue("container"))
	if err != nil {
		return "", err
	}
	reply, err := s.opts.CRI.RuntimeService().Exec(r.Context(), &runtimeapi.ExecRequest{
		ContainerId: id, Cmd: query[v1.ExecCommandParam],
		Stdin: want.stdin, Stdout: want.stdout, Stderr: want.stderr, Tty: want.tty,
	})
	return reply.GetUrl(), err
}

func (s *Server) prepareAttach(r *http.Request, pod *v1.Pod) (string, error) {
	want, err := parseStdio(r.URL.Query())
	if err != nil {
		return "", err
	}
	name := r.PathValue("container")
	id, err := s.runningContainer(r.Context(), pod, name)
	if err != nil {
		return "", err
	}
	// Whether there is a terminal was settled when the container was made.
	if spec, ok := podspec.Find(pod, name); ok {
		want.tty = spec.TTY
	}
	reply, err := s.opts.CRI.RuntimeService().Attach(r.Context(), &runtimeapi.AttachRequest{
		ContainerId: id,
		Stdin:       want.stdin, Stdout: want.stdout, Stderr: want.stderr && !want.tty, Tty: want.tty,
	})
	return reply.GetUrl(), err
}

// parsePorts may find none. Only plain WebSocket names its ports ahead; SPDY does so stream by stream.
func parsePorts(query url.Values) (ports []int32, err error) {
	for _, list := range query[v1.PortHeader] {
		for text := range strings.SplitSeq(list, ",") {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil || port == 0 {
				return nil, badRequest("port %q is not a number from 1 to 65535", text)
			}
			ports = append(ports, int32(port))
		}
	}
	return ports, nil
}

func (s *Server) preparePortForward(r *http.Request, pod *v1.Pod) (string, error) {
	ports, err := parsePorts(r.URL.Query())
	if err != nil {
		return "", err
	}
	var failure error
	for sandbox, err := range s.opts.CRI.Sandboxes(r.Context(), &runtimeapi.PodSandboxFilter{
		State:         &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(pod.UID)},
	}) {
		if failure = err; err == nil {
			reply, err := s.opts.CRI.RuntimeService().PortForward(r.Context(), &runtimeapi.PortForwardRequest{PodSandboxId: sandbox.GetId(), Port: ports})
			return reply.GetUrl(), err
		}
	}
	return "", cmp.Or(failure, badRequest("pod %q is not running", pod.Name))
}

// runningContainer asks the runtime, because the pod's status may lag, as it
// does while a postStart hook runs.
func (s *Server) runningContainer(ctx context.Context, pod *v1.Pod, name string) (id string, err error) {
	for container, err := range s.opts.CRI.Containers(ctx, &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
		LabelSelector: map[string]string{
			kubelettypes.KubernetesPodUIDLabel:        string(pod.UID),
			kubelettypes.KubernetesContainerNameLabel: name,
		},
	}) {
		return container.GetId(), err
	}
	return "", notFound("container not found (%q)", name)
}
