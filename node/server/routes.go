package server

import (
	"net/http"
	"strings"

	"k8s.io/utils/ptr"
)

func (s *Server) addRoutes() {
	s.addOwnHealth()
	s.mux.HandleFunc("GET /pods", s.servePods)
	s.mux.HandleFunc("GET /pods/{$}", s.servePods)
	s.mux.HandleFunc("GET /configz", s.serveConfig)
	if s.opts.Explain != nil {
		s.replaceable.Handle("/explain", s.opts.Explain)
		s.replaceable.Handle("/explain/", s.opts.Explain)
	}
	s.addOwnMetrics()
	if ptr.Deref(s.opts.Config.EnableDebuggingHandlers, true) {
		s.addDebuggingRoutes()
	} else {
		disableDebugging(s.replaceable)
	}
}

func (s *Server) addDebuggingRoutes() {
	if s.opts.Logs != nil {
		s.mux.HandleFunc("GET /containerLogs/{namespace}/{pod}/{container}", s.serveLogs)
	}
	if s.opts.CRI != nil {
		s.addStreamRoutes()
	} else if s.opts.Exec != nil {
		s.handleStream(execPatterns, s.serveExec)
	}
	if s.opts.Exec != nil {
		s.replaceable.Handle("/run/{namespace}/{pod}/{container}", only(http.MethodPost, s.serveRun))
		s.replaceable.Handle("/run/{namespace}/{pod}/{uid}/{container}", only(http.MethodPost, s.serveRun))
	}
	if s.opts.RunningPods != nil {
		s.replaceable.Handle("/runningpods/{$}", only(http.MethodGet, s.serveRunningPods))
	}
	if s.opts.Checkpointer != nil {
		s.replaceable.Handle("/checkpoint/{namespace}/{pod}/{container}", only(http.MethodPost, s.serveCheckpoint))
	}
	if !ptr.Deref(s.opts.Config.EnableSystemLogHandler, true) {
		s.replaceable.Handle("/logs/", disabled("logs endpoint is disabled."))
	} else if s.opts.NodeLogDir != "" {
		s.replaceable.Handle("/logs/{path...}", only(http.MethodGet, s.serveNodeLogs))
	}
	if ptr.Deref(s.opts.Config.EnableProfilingHandler, true) {
		s.mux.HandleFunc("GET /debug/pprof/{name}", serveProfile)
	} else {
		s.replaceable.Handle("/debug/pprof/", disabled("profiling endpoint is disabled."))
	}
	if !ptr.Deref(s.opts.Config.EnableDebugFlagsHandler, true) {
		s.replaceable.Handle("/debug/flags/v", disabled("flags endpoint is disabled."))
	} else if s.opts.Log != nil {
		s.replaceable.HandleFunc("/debug/flags/v", s.serveVerbosity)
	}
	s.addPages()
}

// route serves a request to the HTTPS port that has passed the guard.
func (s *Server) route(w http.ResponseWriter, r *http.Request) {
	if hasRoute(s.replaceable, r) && !hasRoute(s.mux, r) {
		s.replaceable.ServeHTTP(w, r)
		return
	}
	s.mux.ServeHTTP(w, r)
}

func hasRoute(mux *http.ServeMux, r *http.Request) bool {
	_, pattern := mux.Handler(r)
	return pattern != ""
}

// readOnlyRoutes are those of the kubelet's read-only port. They are named one by one,
// so that no route that a program adds is open to everyone.
func (s *Server) readOnlyRoutes() http.Handler {
	mux := http.NewServeMux()
	s.health.addPublicRoutes(mux)
	for _, pattern := range []string{
		"GET /pods", "GET /pods/{$}", "GET /stats/summary", "POST /stats/summary",
		"GET /metrics", "GET /metrics/cadvisor", "GET /metrics/probes", "GET /metrics/resource",
	} {
		mux.HandleFunc(pattern, s.serveExactRoute)
	}
	mux.Handle("GET /metrics/slis", s.metrics["/metrics/slis"])
	disableDebugging(mux)
	return mux
}

// serveExactRoute passes over a wider route that a program has added, such as "/".
func (s *Server) serveExactRoute(w http.ResponseWriter, r *http.Request) {
	handler, pattern := s.mux.Handler(r)
	if pathOf(pattern) != pathOf(r.Pattern) {
		handler = http.NotFoundHandler()
	}
	handler.ServeHTTP(w, r)
}

// pathOf returns a pattern without its method and host.
func pathOf(pattern string) string {
	_, path, _ := strings.Cut(pattern, "/")
	return "/" + path
}

func disableDebugging(mux *http.ServeMux) {
	for _, pattern := range []string{
		"/run/", "/exec/", "/attach/", "/portForward/", "/containerLogs/", "/runningpods/", "/logs/", "/debug/pprof/",
	} {
		mux.Handle(pattern, disabled("Debug endpoints are disabled."))
	}
}

// disabled answers for a route that a setting has turned off.
func disabled(message string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, message, http.StatusMethodNotAllowed)
	}
}

// only refuses other methods. A method in the pattern would hide the route from hasRoute,
// and the answer would be 404.
func only(method string, handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Method != method {
			w.Header().Set("Allow", method)
			writeError(w, &requestError{http.StatusMethodNotAllowed, "405: Method Not Allowed"})
			return
		}
		handler(w, r)
	}
}
