package image

import (
	"cmp"
	"net"
	"path"
	"slices"
	"strings"
)

// pattern matches image repositories. Its host's labels may hold globs.
type pattern struct {
	host, port, path string
}

// parsePattern reads "host[:port][/path]", and the URLs that docker login writes.
func parsePattern(s string) pattern {
	s = strings.TrimPrefix(strings.TrimPrefix(s, "https://"), "http://")
	var p pattern
	p.host, p.path, _ = strings.Cut(s, "/")
	if host, port, err := net.SplitHostPort(p.host); err == nil {
		p.host, p.port = host, port
	}
	p.host = strings.Trim(p.host, "[]")
	return p
}

// parseKey reads the key of a credential, where the path of the registry's API
// stands for the registry, and Docker Hub has an older name.
func parseKey(key string) pattern {
	p := parsePattern(key)
	if strings.HasPrefix(p.path, "v1/") || strings.HasPrefix(p.path, "v2/") {
		p.path = p.path[len("v1/"):]
	}
	if p.host == "index.docker.io" {
		p.host = "docker.io"
	}
	return p
}

func (p pattern) matches(repository string) bool {
	target := parsePattern(repository)
	return p.port == target.port && strings.HasPrefix(target.path, p.path) &&
		slices.EqualFunc(strings.Split(p.host, "."), strings.Split(target.host, "."), func(glob, label string) bool {
			matched, _ := path.Match(glob, label) // A malformed glob matches nothing.
			return matched
		})
}

// keyring is credentials with the repositories that they are for.
type keyring []keyringEntry

type keyringEntry struct {
	pattern    pattern
	credential credential
}

// lookUp returns the credentials for a repository. Reverse order puts literal hosts
// before globs and longer paths before shorter; equals keep their order.
func (k keyring) lookUp(repository string) []credential {
	matching := slices.DeleteFunc(slices.Clone(k), func(e keyringEntry) bool { return !e.pattern.matches(repository) })
	slices.SortStableFunc(matching, func(a, b keyringEntry) int {
		return cmp.Or(cmp.Compare(b.pattern.host, a.pattern.host), cmp.Compare(b.pattern.path, a.pattern.path))
	})
	var credentials []credential
	for _, entry := range matching {
		credentials = append(credentials, entry.credential)
	}
	return credentials
}
