package server

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/go-logr/logr"
)

// guard lets through only requests that are authenticated and authorized.
func (s *Server) guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		logger := logr.FromContextOrDiscard(r.Context())
		refuse := func(code int, message string) {
			w.Header().Set("Connection", "close") // An unauthenticated client may not hold a connection.
			http.Error(w, message, code)
		}
		user, err := s.authenticator.authenticate(r)
		if err != nil {
			logger.V(1).Info("Refused an unauthenticated request", "from", r.RemoteAddr, "reason", err.Error())
			refuse(http.StatusUnauthorized, "Unauthorized")
			return
		}
		need := rightFor(r)
		allowed, err := s.authorizer.authorize(r.Context(), user, need)
		request := fmt.Sprintf("(user=%s, verb=%s, resource=nodes, subresource(s)=%v)", user.Username, need.verb, need.subresources)
		switch {
		case allowed:
			r.Header.Del("Authorization") // so that no handler or runtime can leak it
			next.ServeHTTP(w, r)
		case err != nil:
			logger.Error(err, "Failed to authorize a request", "request", request)
			refuse(http.StatusInternalServerError, "Authorization error "+request)
		default:
			logger.V(1).Info("Refused a forbidden request", "request", request)
			refuse(http.StatusForbidden, "Forbidden "+request)
		}
	})
}

// A right is a verb on any one of some subresources of the Node.
type right struct {
	verb         string
	subresources []string
}

func rightFor(r *http.Request) right {
	var verb string
	switch r.Method {
	case http.MethodGet, http.MethodHead:
		verb = "get"
	case http.MethodPut:
		verb = "update"
	case http.MethodPatch:
		verb = "patch"
	case http.MethodDelete:
		verb = "delete"
	default:
		verb = "create"
	}
	// Split and then unescape, as ServeMux does, so that both see the same route.
	segment, _, _ := strings.Cut(strings.TrimPrefix(r.URL.EscapedPath(), "/"), "/")
	segment, _ = url.PathUnescape(segment)
	switch segment {
	case "exec", "attach", "portForward", "run":
		return right{"create", []string{"proxy"}}
	case "stats", "metrics", "checkpoint", "statusz":
		return right{verb, []string{segment}}
	case "flagz":
		return right{verb, []string{"configz"}}
	case "logs":
		return right{verb, []string{"log"}}
	case "runningpods", "explain":
		return right{verb, []string{"pods", "proxy"}}
	case "pods", "healthz", "configz":
		return right{verb, []string{segment, "proxy"}}
	default:
		return right{verb, []string{"proxy"}}
	}
}
