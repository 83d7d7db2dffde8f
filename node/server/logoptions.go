package server

import (
	"errors"
	"net/url"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// renameTail turns the older parameter tail into tailLines, which it overrides.
func renameTail(query url.Values) url.Values {
	switch tail := query.Get("tail"); tail {
	case "":
	case "all":
		query.Del("tailLines")
	default:
		query.Set("tailLines", tail)
	}
	return query
}

func parseLogOptions(query url.Values) (*v1.PodLogOptions, error) {
	// As in the API, a flag that is present is set unless it is 0 or false.
	flag := func(name string) bool {
		return query.Has(name) && query.Get(name) != "0" && !strings.EqualFold(query.Get(name), "false")
	}
	var problems []error
	number := func(name string, least int64) *int64 {
		if !query.Has(name) {
			return nil
		}
		n, err := strconv.ParseInt(query.Get(name), 10, 64)
		if err != nil || n < least {
			problems = append(problems, badRequest("%s must be a whole number, at least %d", name, least))
		}
		return &n
	}
	opts := &v1.PodLogOptions{
		Follow:       flag("follow"),
		Previous:     flag("previous"),
		Timestamps:   flag("timestamps"),
		SinceSeconds: number("sinceSeconds", 1),
		TailLines:    number("tailLines", 0),
		LimitBytes:   number("limitBytes", 1),
	}
	if query.Has("sinceTime") {
		since, err := time.Parse(time.RFC3339, query.Get("sinceTime"))
		if err != nil || opts.SinceSeconds != nil {
			problems = append(problems, badRequest("sinceTime must be an RFC 3339 time, and excludes sinceSeconds"))
		}
		opts.SinceTime = &metav1.Time{Time: since}
	}
	switch stream := query.Get("stream"); stream {
	case "", v1.LogStreamAll:
	case v1.LogStreamStdout, v1.LogStreamStderr:
		if opts.Stream = &stream; opts.TailLines != nil {
			problems = append(problems, badRequest("tailLines can't be used with one stream"))
		}
	default:
		problems = append(problems, badRequest("stream must be All, Stdout or Stderr"))
	}
	return opts, errors.Join(problems...)
}
