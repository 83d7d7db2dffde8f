package offline

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"
)

// link is what requests have shown of the way to the API server.
type link struct {
	// hasAnswered means that one has succeeded.
	hasAnswered bool
	// failingSince is zero unless the last found no server.
	failingSince time.Time
}

func (l link) hasFailedFor(patience time.Duration) bool {
	return !l.failingSince.IsZero() && time.Since(l.failingSince) >= patience
}

// transport learns from the API server's answers, and gives them again while that is away.
type transport struct {
	cache *Cache
	next  http.RoundTripper
}

func (c *Cache) transport(next http.RoundTripper) http.RoundTripper { return transport{c, next} }

func (t transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	c := t.cache
	q, isCached := queryOf(request)
	switch {
	case !isCached:
		return t.send(request)
	case q.verb == verbWatch:
		return t.watch(request, q)
	case !c.canReplay(q):
		return t.ask(request, q)
	case c.isOffline():
		return t.replayOrAsk(request, q)
	case c.hasSynced():
		return t.askDespiteOutage(request, q)
	default:
		return t.askAtStart(request, q)
	}
}

// askAtStart holds a request that finds no server until it is known whether pods are recalled.
// They would otherwise wait for its timeout, or for its sender's back-off.
func (t transport) askAtStart(request *http.Request, q query) (*http.Response, error) {
	c := t.cache
	ctx, cancel := context.WithCancel(request.Context())
	defer cancel()
	defer context.AfterFunc(c.gaveUp, cancel)()
	response, err := t.ask(request.WithContext(ctx), q)
	if !foundNoServer(response, err) {
		return response, nil
	}
	select {
	case <-ctx.Done():
	case <-c.synced:
	}
	if !c.isOffline() {
		return response, err
	}
	if saved := c.replay(request, q); saved != nil {
		return saved, nil
	}
	return response, err
}

// askDespiteOutage is for a link that came up just long enough for the list of pods.
func (t transport) askDespiteOutage(request *http.Request, q query) (*http.Response, error) {
	c := t.cache
	response, err := t.ask(request, q)
	var isDown bool
	c.change(func() { isDown = c.link.hasFailedFor(c.opts.Patience) })
	if !foundNoServer(response, err) || !isDown {
		return response, err
	}
	if saved := c.replay(request, q); saved != nil {
		return saved, nil
	}
	return response, err
}

func (t transport) replayOrAsk(request *http.Request, q query) (*http.Response, error) {
	saved := t.cache.replay(request, q)
	if saved == nil {
		return t.ask(request, q)
	}
	if request.Body != nil {
		request.Body.Close()
	}
	return saved, nil
}

// ask learns from the whole answer. The body that it returns is in memory, and need not be closed.
func (t transport) ask(request *http.Request, q query) (*http.Response, error) {
	response, err := t.send(request)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return nil, err
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	t.cache.learnAnswer(q, response.StatusCode, body)
	return response, nil
}

func (t transport) watch(request *http.Request, q query) (*http.Response, error) {
	if request.URL.Query().Get("resourceVersion") == replayedVersion {
		return t.cache.replayWatch(request), nil
	}
	response, err := t.send(request)
	if err == nil && response.StatusCode == http.StatusOK {
		t.cache.tapWatch(q, response)
	}
	return response, err
}

func (t transport) send(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	t.cache.change(func() {
		link := &t.cache.link
		if !foundNoServer(response, err) {
			link.failingSince = time.Time{}
			link.hasAnswered = link.hasAnswered || response.StatusCode < http.StatusMultipleChoices
		} else if link.failingSince.IsZero() {
			link.failingSince = time.Now()
		}
	})
	return response, err
}

// foundNoServer also counts a gateway's word for that.
func foundNoServer(response *http.Response, err error) bool {
	if err != nil {
		return true
	}
	code := response.StatusCode
	return code == http.StatusBadGateway || code == http.StatusServiceUnavailable || code == http.StatusGatewayTimeout
}
