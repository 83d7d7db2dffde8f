package testbed

import (
	"context"
	"net/http"
	"sync"
)

// Link is a node's way to its API server, which a test can cut. Give its method Proxy to
// [NodeOptions]. The zero value is up.
type Link struct {
	mu    sync.Mutex
	isCut bool
	// spell ends when the link is cut or mended. It is nil until a request needs it.
	spell    context.Context
	endSpell context.CancelFunc
}

// Cut breaks the requests under way. Later ones get no answer until [Link.Mend] breaks them too.
func (l *Link) Cut() { l.set(true) }

// Mend lets new requests through.
func (l *Link) Mend() { l.set(false) }

func (l *Link) set(isCut bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.spell != nil {
		l.endSpell()
	}
	l.isCut, l.spell = isCut, nil
}

func (l *Link) state() (spell context.Context, isCut bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.spell == nil {
		l.spell, l.endSpell = context.WithCancel(context.Background())
	}
	return l.spell, l.isCut
}

// Proxy is for [NodeOptions.Proxy].
func (l *Link) Proxy(apiServer http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		spell, isCut := l.state()
		ctx, cancel := context.WithCancel(request.Context())
		defer cancel()
		defer context.AfterFunc(spell, cancel)()
		if isCut {
			<-ctx.Done()
			panic(http.ErrAbortHandler)
		}
		apiServer.ServeHTTP(w, request.WithContext(ctx))
	})
}
