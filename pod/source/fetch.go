package source

import (
	"context"
	"crypto/tls"
	"crypto/x509"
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

var (
	errTooManyRedirects = fmt.Errorf("stopped after %d redirects", maxRedirects)
	errInsecureRedirect = errors.New("refusing a redirect from https to http")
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
		return errTooManyRedirects
	}
	if via[len(via)-1].URL.Scheme == "https" && next.URL.Scheme != "https" {
		// Whoever can change a manifest on its way owns the node.
		return errInsecureRedirect
	}
	if next.URL.Host != via[0].URL.Host {
		clear(next.Header)
	}
	return nil
}

// fetch returns the body of a 200 answer. Its error quotes no URL, and nothing of the answer.
func (u *manifestURL) fetch(ctx context.Context) ([]byte, error) {
	response, err := u.client.Do(u.request.Clone(ctx))
	if err != nil {
		return nil, fmt.Errorf("can't fetch it: %w", plainCause(err))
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
		return nil, fmt.Errorf("can't fetch it: %w", plainCause(err))
	}
	if len(content) > maxManifestSize {
		return nil, errTooLarge
	}
	return content, nil
}

// plainCause says why a request failed, in words that are safe to show and stay the same
// while the failure lasts. Those of net/http are neither: they quote the URL and malformed
// answers, which may echo its secrets, and they have ports, addresses and times.
func plainCause(err error) error {
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		if lookup.IsNotFound {
			return errors.New("no such host")
		}
		return errors.New("the DNS lookup of the host failed")
	}
	if late, ok := errors.AsType[net.Error](err); ok && late.Timeout() {
		return errors.New("timed out")
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return errors.New("the server's certificate has expired or is not yet valid")
	}
	if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return unverified
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		if op.Op == "proxyconnect" {
			return fmt.Errorf("the proxy: %w", plainCause(op.Err))
		}
		return op.Err
	}
	for _, plain := range []error{errTooManyRedirects, errInsecureRedirect, http.ErrSchemeMismatch, context.Canceled, io.ErrUnexpectedEOF, io.EOF} {
		if errors.Is(err, plain) {
			return plain
		}
	}
	return errors.New("the answer or its redirect is malformed, or a proxy refused the request")
}
