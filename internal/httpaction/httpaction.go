// Package httpaction carries out an HTTPGetAction, for probes and lifecycle
// handlers alike.
//
// Each request has a connection of its own, without proxy, compression or
// certificate check. Redirects are followed within one host name.
package httpaction

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	v1 "k8s.io/api/core/v1"
)

const (
	maxBodyBytes  = 10 << 10
	maxShownBytes = 1 << 10
	maxRequests   = 10 // in one chain of redirects
)

// Request says what to get.
type Request struct {
	Action *v1.HTTPGetAction
	// Container gives the numbers of named ports.
	Container *v1.Container
	// PodIP is the host, unless the action names one.
	PodIP netip.Addr
	// UserAgent is sent unless the action has that header.
	UserAgent string
	// Dial is optional.
	Dial DialFunc
	// BodyTimeout, if positive, limits the time spent on a body that may be a stream.
	BodyTimeout time.Duration
}

// Response is what the endpoint answered. The body of any but a redirect is dropped,
// since it must never reach an event.
type Response struct {
	StatusCode int
	// RedirectBody is up to 1 KiB of the body of a redirect that was not followed, in valid UTF-8.
	RedirectBody string
}

// NoAnswerError says that the endpoint could not be reached, did not speak HTTP,
// redirected without end or ran out of time.
type NoAnswerError struct{ Err error }

func (e *NoAnswerError) Error() string { return e.Err.Error() }

// Unwrap returns Err.
func (e *NoAnswerError) Unwrap() error { return e.Err }

// Get makes the request and reads at most 10 KiB of the body, until ctx ends. Any
// status code is a response, whatever becomes of the body. An error is a
// [*NoAnswerError], unless the action is unusable.
func Get(ctx context.Context, r Request) (Response, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request, err := r.build(ctx)
	if err != nil {
		return Response{}, err
	}
	client := http.Client{
		Transport:     &transport{dial: r.Dial, h2c: r.Action.Protocol != nil && *r.Action.Protocol == v1.HTTPProtocolHTTP2},
		CheckRedirect: stayOnHost,
	}
	response, err := client.Do(request)
	if err != nil {
		return Response{}, &NoAnswerError{err}
	}
	defer response.Body.Close()
	// A short body of known length is no stream, and is not worth a timer.
	isShort := response.ContentLength >= 0 && response.ContentLength <= maxBodyBytes
	if r.BodyTimeout > 0 && !isShort {
		defer time.AfterFunc(r.BodyTimeout, cancel).Stop()
	}
	body := io.LimitReader(response.Body, maxBodyBytes)
	var shown []byte
	if response.StatusCode >= http.StatusMultipleChoices && response.StatusCode < http.StatusBadRequest {
		shown, _ = io.ReadAll(io.LimitReader(body, maxShownBytes))
	}
	_, _ = io.Copy(io.Discard, body)
	return Response{StatusCode: response.StatusCode, RedirectBody: strings.ToValidUTF8(string(shown), "")}, nil
}

func (r Request) build(ctx context.Context) (*http.Request, error) {
	address, err := Address(r.Action.Host, r.Action.Port, r.Container, r.PodIP)
	if err != nil {
		return nil, err
	}
	// The path may carry a query. One that is no URL reference is taken literally.
	target, err := url.Parse(r.Action.Path)
	if err != nil || target.Opaque != "" {
		target = &url.URL{Path: r.Action.Path}
	}
	target.Scheme = strings.ToLower(cmp.Or(string(r.Action.Scheme), "http"))
	if target.Scheme != "http" && target.Scheme != "https" {
		return nil, fmt.Errorf("scheme %q is neither HTTP nor HTTPS", r.Action.Scheme)
	}
	target.Host, target.User = address, nil
	// Package url leaves a query as it is, and a space would break the request line.
	target.RawQuery = strings.ReplaceAll(target.RawQuery, " ", "%20")
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}

	header := request.Header
	for i, h := range r.Action.HTTPHeaders {
		if !httpguts.ValidHeaderFieldName(h.Name) || !httpguts.ValidHeaderFieldValue(h.Value) {
			return nil, fmt.Errorf("httpHeaders[%d] (%q) is not a valid header", i, h.Name)
		}
		header.Add(h.Name, h.Value)
	}
	if header["User-Agent"] == nil {
		header["User-Agent"] = []string{r.UserAgent}
	}
	if accept := header["Accept"]; accept == nil {
		header["Accept"] = []string{"*/*"}
	} else if accept[0] == "" {
		delete(header, "Accept")
	}
	request.Host = cmp.Or(header.Get("Host"), request.Host)
	return request, nil
}

func stayOnHost(next *http.Request, via []*http.Request) error {
	if next.URL.Hostname() != via[0].URL.Hostname() {
		return http.ErrUseLastResponse
	}
	if len(via) >= maxRequests {
		return errors.New("stopped after 10 redirects")
	}
	return nil
}
