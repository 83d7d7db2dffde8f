package server

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// accepted fails the test for an error that would not be answered with 400.
func accepted(t *testing.T, err error) bool {
	t.Helper()
	if known, ok := errors.AsType[*requestError](err); err != nil && (!ok || known.code != http.StatusBadRequest) {
		t.Errorf("%v is not a bad request", err)
	}
	return err == nil
}

// A query is a bad request, or gives options that the API's validation would pass.
func FuzzLogQuery(f *testing.F) {
	for _, seed := range []string{
		"", "follow&previous=FALSE&tailLines=0&limitBytes=1&sinceSeconds=1", "tailLines=-1", "limitBytes=0", "sinceSeconds=0",
		"tailLines=99999999999999999999", "sinceTime=2020-01-01T00:00:00Z", "sinceTime=2020-01-01T00:00:00Z&sinceSeconds=1",
		"sinceTime=", "stream=Stdout", "stream=Stderr&tailLines=1", "stream=stdin", "%zz&;=",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		query := (&url.URL{RawQuery: raw}).Query()
		opts, err := parseLogOptions(query)
		if !accepted(t, err) {
			return
		}
		for name, number := range map[string]*int64{"tailLines": opts.TailLines, "limitBytes": opts.LimitBytes, "sinceSeconds": opts.SinceSeconds} {
			if query.Has(name) != (number != nil) || number != nil && (*number < 0 || *number == 0 && name != "tailLines") {
				t.Errorf("%s is wrong in %v", name, opts)
			}
		}
		if opts.SinceTime != nil && opts.SinceSeconds != nil {
			t.Errorf("%v has two starts", opts)
		}
		if s := opts.Stream; s != nil && (opts.TailLines != nil || *s != v1.LogStreamStdout && *s != v1.LogStreamStderr) {
			t.Errorf("the stream is wrong in %v", opts)
		}
	})
}

// A query is a bad request, or gives streams and ports that CRI allows.
func FuzzStreamQuery(f *testing.F) {
	for _, seed := range []string{
		"", "input=1&output=1&error=1", "error=1&tty=1", "output=1&error=1&tty=1", "output=true",
		"port=80,443&port=65535", "port=0", "port=65536", "port=-1", "port=80,", "port=%00",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		query := (&url.URL{RawQuery: raw}).Query()
		var want nodekit.StreamRequest
		if err := parseStdio(query, &want); accepted(t, err) && (want.TTY && want.Stderr || !want.Stdin && !want.Stdout && !want.Stderr) {
			t.Errorf("got %+v", want)
		}
		if !accepted(t, parsePortForward(query, nil, &want)) {
			return
		}
		ports := want.Ports
		named := strings.FieldsFunc(strings.Join(query[v1.PortHeader], ","), func(c rune) bool { return c == ',' })
		if len(ports) != len(named) || slices.ContainsFunc(ports, func(port int32) bool { return port < 1 || port > 65535 }) {
			t.Errorf("got the ports %v from %q", ports, named)
		}
	})
}
