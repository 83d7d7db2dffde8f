//go:build e2e

package chaos

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
)

// proxy stands between the agent and the API server, and can turn bad.
type proxy struct {
	lies, losesAnswers atomic.Bool
	requests           atomic.Int64
	watches            sync.Map // *http.Request to its context.CancelFunc
}

// A lie is an answer that the API server never gave.
type lie struct {
	code              int
	contentType, body string
}

func statusLie(code int, reason string) lie {
	const status = `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": %d, "reason": %q, "details": {"name": "made-up"}}`
	return lie{code, "application/json", fmt.Sprintf(status, code, reason)}
}

var lies = []lie{
	{http.StatusNotFound, "text/plain", "no route"},
	{http.StatusConflict, "text/plain", "conflict"},
	{http.StatusForbidden, "text/html", "<h1>Forbidden</h1>"},
	{http.StatusOK, "text/html", "<h1>Please log in</h1>"},
	{http.StatusOK, "application/json", "{}"},
	{http.StatusBadGateway, "", ""},
	statusLie(http.StatusNotFound, "NotFound"),
	statusLie(http.StatusUnprocessableEntity, "Invalid"),
	statusLie(http.StatusGone, "Expired"),
}

func (p *proxy) wrap(apiServer http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n := p.requests.Add(1)
		switch {
		case p.lies.Load() && n%4 != 0:
			l := lies[n%int64(len(lies))]
			w.Header().Set("Content-Type", l.contentType)
			w.WriteHeader(l.code)
			fmt.Fprint(w, l.body)
		case r.URL.Query().Has("watch"):
			ctx, cancel := context.WithCancel(r.Context())
			p.watches.Store(r, cancel)
			defer p.watches.Delete(r)
			apiServer.ServeHTTP(w, r.WithContext(ctx))
		case p.losesAnswers.Load():
			apiServer.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		default:
			apiServer.ServeHTTP(w, r)
		}
	})
}

func (p *proxy) cutWatches() {
	for _, cancel := range p.watches.Range {
		cancel.(context.CancelFunc)()
	}
}
