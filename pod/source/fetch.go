package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"
)

const (
	// fetchTimeout covers redirects and the body too.
	fetchTimeout   = 10 * time.Second
	maxRedirects   = 10
	maxHeaderBytes = 256 << 10
)

// manifestURL fetches a manifest over HTTP.
type manifestURL struct {
	// name is the URL without the parts that may be secret.
	name    string
	request *http.Request
	client  *http.Client
}

// newManifestURL returns an error that quotes neither argument.
func newManifestURL(raw string, header http.Header) (*manifestURL, error) {
	request, err := http.NewRequest(http.MethodGet, raw, nil)
	if err != nil || request.URL.Host == "" {
		return nil, errors.New("must be a URL with a host")
	}
	target := request.URL
	if target.Scheme != "http" && target.Scheme != "https" {
		return nil, errors.New("must start with http:// or https://")
	}
	for name, values := range header {
		for _, value := range values {
			request.Header.Add(name, value)
		}
	}
	// As a header, the login follows the same redirects as the other secrets.
	if target.User != nil && request.Header.Get("Authorization") == "" {
		password, _ := target.User.Password()
		request.SetBasicAuth(target.User.Username(), password)
	}
	target.User = nil
	return &manifestURL{
		name:    (&url.URL{Scheme: target.Scheme, Host: target.Host, Path: target.Path}).String(),
		request: request,
		client: &http.Client{
			Transport:     &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, MaxResponseHeaderBytes: maxHeaderBytes},
			CheckRedirect: checkRedirect,
			Timeout:       fetchTimeout,
		},
	}, nil
}

// checkRedirect keeps the secrets with the host and port that they are for. By itself,
// net/http holds back only the headers that it knows, and gives the query away as Referer.
func checkRedirect(next *http.Request, via []*http.Request) error {
	if len(via) > maxRedirects {
		return fmt.Errorf("stopped after %d redirects", maxRedirects)
	}
	if via[len(via)-1].URL.Scheme == "https" && next.URL.Scheme != "https" {
		// Whoever can change a manifest on its way owns the node.
		return errors.New("refusing a redirect from https to http")
	}
	if next.URL.Host != via[0].URL.Host {
		clear(next.Header)
	}
	return nil
}

// fetch returns the body of a 200 answer. Its error quotes no URL, and no answer's body.
func (u *manifestURL) fetch(ctx context.Context) ([]byte, error) {
	response, err := u.client.Do(u.request.Clone(ctx))
	if err != nil {
		return nil, fetchError(err)
	}
	defer response.Body.Close()
	if code := response.StatusCode; code != http.StatusOK {
		return nil, fmt.Errorf("can't fetch it: %d %s", code, http.StatusText(code))
	}
	if response.ContentLength > maxManifestSize {
		return nil, errTooLarge
	}
	content, err := io.ReadAll(io.LimitReader(response.Body, maxManifestSize+1))
	if err != nil {
		return nil, fetchError(err)
	}
	if len(content) > maxManifestSize {
		return nil, errTooLarge
	}
	return content, nil
}

// fetchError drops the URL from an error, and the local port, which would make each
// repeat of a failure look new.
func fetchError(err error) error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	if withPort, ok := errors.AsType[*net.OpError](err); ok {
		err = &net.OpError{Op: withPort.Op, Net: withPort.Net, Addr: withPort.Addr, Err: withPort.Err}
	}
	return fmt.Errorf("can't fetch it: %w", err)
}
